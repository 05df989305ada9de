"""What nodes read and write, and when two accesses may touch the same memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..ir.arithmetic import Range, bounds, less, mod, nonnegative
from ..ir.expr import Load, Reduce
from ..ir.index import Index, Mod, Var, by_varying_part, hint, stride_along, variables
from ..ir.kernel import Kernel
from ..ir.layout import axes
from ..ir.program import Call, Node, Program, subject, updates_of
from ..ir.statements import Partial, Statement, Store, Update
from ..ir.traversal import loads_in
from ..ir.values import Host, Value, View

Borrows = Mapping[Value | Host, tuple[Value, ...]]


@dataclass(frozen=True)
class Access:
    """Elements of `size` bytes at `address`, over all its loops. No address means the whole value."""

    value: Value
    address: Index | None = None
    size: int = 1
    load: Load | None = None  # The expression that makes it, in a kernel.
    update: Value | None = None  # The value that starts as a copy of this one, if that is why it is read.


def borrows_in(program: Program) -> Borrows:
    returns = program.returned_by_calls
    return {subject(r.item): r.borrows for r in returns if r.borrows and isinstance(r.item, View | Host)}


def reads(node: Node | Kernel, borrows: Borrows) -> list[Access]:
    hosts: list[Value | Host] = []
    if isinstance(node, Call):
        views = (view for view in node.operands if isinstance(view, View) and view.value not in node.updates)
        found = [_viewed(view) for view in views]
        hosts = [operand for operand in node.operands if isinstance(operand, Host)]
    else:
        found = [access_of(load) for load in node.loads]
    parts: Sequence[Node] = node.statements if isinstance(node, Kernel) else [node]
    found += [Access(old, update=new) for part in parts for new, old in updates_of(part).items()]
    used = dict.fromkeys((*hosts, *(access.value for access in found)))
    return found + [Access(value) for item in used for value in borrows.get(item, ())]


def writes(node: Node, value: Value) -> list[Access]:
    if isinstance(node, Call):
        return [_viewed(view) for view in node.operands if isinstance(view, View) and view.value is value]
    assert isinstance(node, Store)
    return [Access(value, node.address, node.body.dtype.itemsize) if isinstance(node, Update) else Access(value)]


def access_of(load: Load) -> Access:
    return Access(load.value, load.address, load.dtype.itemsize, load)


def _viewed(view: View) -> Access:
    return Access(view.value, view.layout.address(axes(view.sizes)), view.dtype.itemsize)


def overlaps(read: Access, written: Iterable[Access]) -> bool:
    return not all(_disjoint(read, write) for write in written)


def _disjoint(a: Access, b: Access) -> bool:
    if a.address is None or b.address is None:
        return False
    if _apart(span_of(a), span_of(b)):
        return True
    # Interleaved regions, such as two columns, lie apart within each period of some stride.
    strides = (c for address in (a.address, b.address) for part, c in by_varying_part(address).items() if part)
    for period in dict.fromkeys(strides) if a.size == b.size else ():
        if less(1, period):
            left, right = mod(a.address, period), mod(b.address, period)
            if _is_linear(left) and _is_linear(right) and _apart(bounds(left), bounds(right)):
                return True
    return False


def _is_linear(index: Index) -> bool:
    return not any(isinstance(atom, Mod) for part in by_varying_part(index) for atom in part)


def span_of(access: Access) -> Range | None:
    """The first and the last byte that an access may touch, if they are known."""
    found = None if access.address is None else bounds(access.address * access.size)
    return found and (found[0], found[1] + access.size - 1)


def precedes(a: Range, b: Range) -> bool:
    """Whether `a` is known to end before `b` begins."""
    return less(a[1], b[0])


def _apart(a: Range | None, b: Range | None) -> bool:
    return a is not None and b is not None and (precedes(a, b) or precedes(b, a))


def is_injective(address: Index, loops: Sequence[Var]) -> bool:
    """Whether no two iterations share an address."""
    if any(len(part) > 1 or (part and not isinstance(part[0], Var)) for part in by_varying_part(address)):
        return False
    steps = [
        (stride if nonnegative(stride) else -stride, var) for var in loops if (stride := stride_along(address, var))
    ]
    reach: Index = 0
    for stride, var in sorted(steps, key=lambda step: (hint(step[0]), hint(step[1].extent))):
        if not less(reach, stride):
            return False
        reach += stride * (var.extent - 1)
    return len(steps) == len(loops)


def races(store: Store, load: Load, statements: Sequence[Statement]) -> bool:
    """Whether `load` could see what `store` writes, if the statements were one kernel and the two one buffer."""
    size = store.body.dtype.itemsize
    if not overlaps(access_of(load), writes(store, store.result)):
        return False
    is_same_element = load.address in store.addresses and load.dtype.itemsize == size
    if isinstance(store, Partial) or not is_same_element or not is_injective(store.address, store.loops):
        return True
    # An element that is handed on to other iterations is loaded by several warps, at different times.
    own = set(variables(store.address))
    for statement in statements:
        if load in statement.loads:
            reductions = [n.body for n in statement.nodes if isinstance(n, Reduce) and not own.issuperset(n.over)]
            if not own.issuperset(statement.axes) or load in loads_in(reductions):
                return True
    return False


def race_reason(store: Store, source: Value) -> str:
    return f"{store.origin.operator} reads elements of {source} that it also overwrites"
