"""Runs a kernel. Each warp goes on alone until it meets a barrier, which is as far apart as a GPU may let them get.

The same warp of many programs runs at once, as one array of threads.
"""

import numpy as np

from .instructions import COLLECTIVES, WARP, execute, parameter
from .memory import Fault
from .numbers import literal

PROGRAMS_AT_ONCE = 256
_UNSET = 0xA5A5A5A5A5A5A5A5


class Trap(Exception):
    """A device assert has failed."""


class Threads:
    """Registers, and a `mask` of the threads that take the current instruction. None means all."""

    def __init__(self, memory, count, fixed):
        self.memory, self.count, self.mask = memory, count, None
        self.fixed = {name: np.broadcast_to(np.uint64(bits), count) for name, bits in fixed.items()}
        self.registers = dict(self.fixed)

    def read(self, word):
        if word not in self.registers:
            bits = literal(word)
            self.registers[word] = np.full(self.count, _UNSET if bits is None else bits, np.uint64)
        return self.registers[word]

    def write(self, word, bits):
        self.registers[word] = bits if self.mask is None else np.where(self.mask, bits, self.read(word))

    def active(self, each):
        return each if self.mask is None else each[self.mask]

    def spread(self, bits):
        """The reverse of `active`."""
        if self.mask is None:
            return bits
        each = np.zeros(self.count, np.uint64)
        each[self.mask] = bits
        return each

    def addresses(self, address):
        return self.active(self.read(address.base)) + np.uint64(address.offset % 2**64)


def run(module, memory, programs, warps, symbols):
    """`warps` go in the order given. `symbols(warp, programs)` has each array's address for their threads."""
    for first in range(0, programs, PROGRAMS_AT_ONCE):
        numbers = np.arange(first, min(first + PROGRAMS_AT_ONCE, programs), dtype=np.uint64)
        lanes = np.tile(np.arange(WARP, dtype=np.uint64), len(numbers))
        running = []
        for warp in warps:
            places = {"%ctaid.x": numbers.repeat(WARP), "%tid.x": warp * WARP + lanes, "%laneid": lanes}
            threads = Threads(memory, len(lanes), places | symbols(warp, len(numbers)))
            running.append(_until_barriers(module, module.entry, threads, np.ones(len(lanes), bool)))
        with np.errstate(all="ignore"):
            while running:
                running = [warp for warp in running if next(warp, False)]


def _until_barriers(module, function, threads, mask):
    """Yields whenever all threads wait at a barrier. Those that have parted at a branch meet again at a label."""
    instructions, labels = function.instructions, set(function.labels.values())
    ready, waiting = {0: mask}, {}
    while ready or waiting:
        if not ready:
            yield True
            ready, waiting = waiting, {}
        at = min((at for at, mask in ready.items() if _may_go(instructions[at], mask)), default=None)
        if at is None:
            raise Fault("a part of a warp waits for the rest for ever")
        mask = ready.pop(at)
        taking = None if mask.all() else mask
        while True:
            instruction, at = instructions[at], at + 1
            threads.mask = _guarded(instruction, threads, mask) if instruction.guard else taking
            if instruction.name in ("bra", "ret"):
                leaving = mask if threads.mask is None else threads.mask
                if instruction.name == "bra":
                    _join(ready, function.labels[instruction.operands[0]], leaving)
                _join(ready, at, mask & ~leaving)
                break
            if instruction.name == "bar":
                _join(ready if "warp" in instruction.modifiers else waiting, at, mask)
                break
            if instruction.name == "call":
                _call(module, threads, *instruction.operands)
            else:
                execute(instruction, threads)
            if ready and (at in labels or not _may_go(instructions[at], mask)):
                _join(ready, at, mask)
                break


def _guarded(instruction, threads, mask):
    return mask & ((threads.read(instruction.guard.lstrip("!")) != 0) != instruction.guard.startswith("!"))


def _may_go(instruction, mask):
    if instruction.name not in COLLECTIVES and instruction.name != "bar":
        return True
    warps = mask.reshape(-1, WARP)
    return (warps == warps[:, :1]).all()


def _join(groups, at, mask):
    if mask.any():
        groups[at] = groups.get(at, False) | mask


def _call(module, caller, *operands):
    *results, name, arguments = operands
    if name == "__assertfail":
        raise Trap
    function = module.functions[name]
    given = {parameter(own): caller.read(parameter(each)) for own, each in zip(function.parameters, arguments)}
    callee = Threads(caller.memory, caller.count, caller.fixed | given)
    mask = np.ones(caller.count, bool) if caller.mask is None else caller.mask
    assert not any(_until_barriers(module, function, callee, mask)), "libdevice has no barriers"
    for register, bits in callee.registers.items():
        if register.startswith("func_retval0+"):
            caller.write(register.replace("func_retval0", results[0][0]), bits)
