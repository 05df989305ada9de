"""The simulator's two kinds of memory: a plan's buffers, and the immutable values that they stand for."""

from dataclasses import dataclass, field

from .evaluation import addresses


class Fault(Exception):
    """An access to memory that is not there, or the use of something undefined."""


@dataclass(eq=False)
class Block:
    """Each byte holds a token, its place in the element that it was stored with, and that element's width."""

    valid: set[int]
    bytes: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    lenders: list = field(default_factory=list)


def write(block, address, width, token):
    for place in range(width):
        if address * width + place not in block.valid:
            raise Fault("write out of bounds")
        block.bytes[address * width + place] = token, place, width


def read(block, address, width, symbols):
    try:
        found = [block.bytes[address * width + place] for place in range(width)]
    except KeyError:
        raise Fault("read of memory that was never written") from None
    token = found[0][0]
    if found != [(token, place, width) for place in range(width)]:
        token = hash(tuple(found))
    for lender, view in block.lenders:
        token = hash((token, *read_view(lender, view, symbols)))
    return token


def read_view(block, view, symbols):
    return [read(block, address, view.dtype.itemsize, symbols) for address in addresses(view.layout, symbols)]


def write_view(block, view, symbols, token_of):
    for number, address in enumerate(addresses(view.layout, symbols)):
        write(block, address, view.dtype.itemsize, token_of(number))


def bytes_of(value, symbols):
    width = value.dtype.itemsize
    return {address * width + place for address in addresses(value.layout, symbols) for place in range(width)}


class PlannedMemory:
    """A block for each buffer that exists. The caller and borrowers keep theirs after a free, as tensors do."""

    def __init__(self, plan, symbols):
        self.plan, self.symbols, self.blocks, self.given = plan, symbols, {}, {}
        self.constants = {plan.entry.get(constant) for constant in plan.program.constants}

    def enter(self):
        self.given = dict(self.blocks)
        for value in self.plan.program.donated:
            if self.plan.entry[value] not in self.plan.taken:
                self.given[self.plan.entry[value]].valid = set()

    def allocate(self, buffer):
        self.blocks[buffer] = self._allocate(buffer.first)

    def free(self, buffer):
        if buffer in self.constants or not self.blocks.pop(buffer, None):
            raise Fault(f"{buffer} cannot be freed")

    def leaks(self):
        return self.blocks.keys() - self.constants - set(self.plan.exit.values())

    def in_any_order(self, launches, order):
        return order(launches)

    def _block(self, buffer):
        if buffer not in self.blocks:
            raise Fault(f"{buffer} has no memory")
        return self.blocks[buffer]

    def _allocate(self, value):
        return Block(set(range(max(bytes_of(value, self.symbols), default=-1) + 1)))

    def block(self, value, placement):
        return self._block(placement[value])

    def fresh_block(self, value, placement):
        self.blocks[placement[value]] = self._allocate(value)
        return self.blocks[placement[value]]

    def begin_update(self, result, destination, placement):
        """The destination is wherever the plan says that the result is."""

    def copy(self, step):
        source, target = self._block(step.source), self._block(step.target)
        width = step.value.dtype.itemsize
        for address in addresses(step.value.layout, self.symbols):
            token = read(source, address, width, self.symbols)
            write(target, address, width, token)
            if not source.lenders:
                span = range(address * width, (address + 1) * width)
                target.bytes.update({byte: source.bytes[byte] for byte in span})

    def final_block(self, given):
        return self.given[self.plan.entry[given]]

    def returned_block(self, value):
        return self._block(self.plan.exit[value])


class IdealMemory:
    """A block for each value, whatever the plan says, with the interface that `Program` describes."""

    def __init__(self, plan, symbols):
        self.program, self.symbols, self.blocks = plan.program, symbols, {}

    def enter(self):
        """Every value may be written once, and never again."""

    def allocate(self, buffer):
        """A value gets its block as it is defined."""

    def free(self, buffer):
        """A value lasts for ever."""

    def leaks(self):
        return set()

    def in_any_order(self, launches, order):
        """An update starts from a copy of its destination, which must be complete by then."""
        return launches

    def block(self, value, placement=None):
        return self.blocks.get(value) or self.fresh_block(value, placement)

    def fresh_block(self, value, placement):
        self.blocks[value] = Block(bytes_of(value, self.symbols))
        return self.blocks[value]

    def begin_update(self, result, destination, placement):
        self.fresh_block(result, placement).bytes.update(self.block(destination).bytes)

    def copy(self, step):
        """A value is the same wherever it is kept."""

    def final_block(self, given):
        block = self.block(self.program.obligations.get(given, given))
        # A constant is never returned, so what is returned in its name is another block.
        return Block(block.valid, block.bytes) if given in self.program.constants else block

    def returned_block(self, value):
        return self.block(value)
