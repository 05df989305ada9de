"""What an instruction does to the registers and the memory of the threads that take it."""

import contextlib

import numpy as np

from . import arithmetic
from .numbers import decode, encode, flushed, is_float, rounding, width

WARP = 32
_DIRECTED = frozenset(("rz", "rm", "rp"))


def execute(instruction, threads):
    _RULES.get(instruction.name, _calculate)(instruction, threads, *instruction.operands)


def _calculate(instruction, threads, target, *sources):
    name, modifiers = instruction.name, instruction.modifiers
    if "cc" in modifiers or name in ("addc", "subc", "madc"):
        return _with_carry(instruction, threads, target, *sources)
    if name not in arithmetic.RULES or not modifiers <= arithmetic.MODIFIERS:
        raise NotImplementedError(f"the simulator does not know {instruction}")
    result_type, types = arithmetic.signature(name, modifiers, instruction.types)
    numbers = [decode(threads.read(source), type) for source, type in zip(sources, types)]
    if "ftz" in modifiers and is_float(types[0]):
        numbers = [flushed(each, types[0]) for each in numbers]
    if name == "cvt" and len(numbers) == 2:  # The first goes into the upper half.
        numbers = [np.stack(numbers[::-1])]
    with rounding(modifiers) if modifiers & _DIRECTED else contextlib.nullcontext():
        result = arithmetic.RULES[name](instruction, *numbers)
        if "ftz" in modifiers and is_float(result_type):
            result = flushed(result, result_type)
        if "sat" in modifiers:
            assert is_float(result_type), instruction
            result = np.clip(np.nan_to_num(result), 0, 1)
        bits = encode(result, result_type)
    for register, part in zip(target.split("|"), np.atleast_2d(bits), strict=True):
        threads.write(register, part)


def _with_carry(instruction, threads, target, *sources):
    size = width(instruction.types[0])
    *factors, term = (decode(threads.read(source), instruction.types[0]) for source in sources)
    first = arithmetic.product(instruction, *factors) if len(factors) == 2 else factors[0]
    carry = threads.read("carry").astype(object) if instruction.name.endswith("c") else 0
    first, term = first.astype(object) % 2**size, term.astype(object) % 2**size
    total = first - term - carry if instruction.name.startswith("sub") else first + term + carry
    threads.write(target, (total % 2**size).astype(np.uint64))
    if "cc" in instruction.modifiers:
        threads.write("carry", (total >> size & 1).astype(np.uint64))


def _move(instruction, threads, target, source):
    size = width(instruction.types[0])
    if isinstance(source, tuple):
        piece = size // len(source)
        parts = (decode(threads.read(each), f"b{piece}") << n * piece for n, each in enumerate(source))
        threads.write(target, sum(parts))
    elif isinstance(target, tuple):
        whole = threads.read(source)
        for n, each in enumerate(target):
            threads.write(each, whole >> n * size // len(target))
    else:
        threads.write(target, threads.read(source))


def _select(instruction, threads, target, chosen, other, condition):
    threads.write(target, np.where(threads.read(condition), threads.read(chosen), threads.read(other)))


def _vector(operand):
    return operand if isinstance(operand, tuple) else (operand,)


def _load(instruction, threads, targets, address, policy=None):
    (type,), targets = instruction.types, _vector(targets)
    size = width(type) // 8
    if parameter(address.base) in threads.registers:
        elements = [threads.read(parameter(address.base, address.offset + n * size)) for n in range(len(targets))]
    else:
        loaded = threads.memory.load(threads.addresses(address), size, len(targets), _programs(instruction, threads))
        elements = map(threads.spread, loaded)
    for target, bits in zip(targets, elements):
        threads.write(target, encode(decode(bits, type), type) if type[0] in "su" else bits)


def _store(instruction, threads, address, sources, policy=None):
    size, elements = width(instruction.types[0]) // 8, [threads.read(source) for source in _vector(sources)]
    if "param" in instruction.modifiers:
        for n, bits in enumerate(elements):
            threads.write(parameter(address.base, address.offset + n * size), bits)
    else:
        elements = list(map(threads.active, elements))
        threads.memory.store(threads.addresses(address), size, elements, _programs(instruction, threads))


def _programs(instruction, threads):
    return threads.active(threads.read("%ctaid.x")) if "global" in instruction.modifiers else None


def parameter(name, offset=0):
    """The register that stands for a part of a function's parameter. A kernel's are in memory."""
    return f"{name}+{offset}"


def _atomic(instruction, threads, *operands):
    (type,), (*targets, address, sources) = instruction.types, operands
    (name,) = instruction.modifiers & {"add", "min", "max"}

    def combined(old, new):
        numbers = [decode(old, type), decode(new, type)]
        if type == "f32":  # The hardware's atomics flush these.
            numbers = [flushed(each, type) for each in numbers]
        return encode(arithmetic.RULES[name](instruction, *numbers), type)

    elements = [threads.active(threads.read(source)) for source in _vector(sources)]
    earlier = threads.memory.combine(threads.addresses(address), width(type) // 8, elements, combined)
    for target, bits in zip(_vector(*targets) if targets else (), earlier):
        threads.write(target, threads.spread(bits))


def _shuffle(instruction, threads, target, source, partner, bound, members):
    own, partner = np.arange(threads.count), (threads.read(partner) % WARP).view(np.int64)
    (mode,) = instruction.modifiers - {"sync"}
    assert bound == ("0" if mode == "up" else "31"), instruction
    below = np.where(own % WARP >= partner, own - partner, own)
    lanes = {"bfly": own ^ partner, "idx": own & -WARP | partner, "up": below}[mode]
    threads.write(target, threads.read(source)[lanes])


def _reduce_warp(instruction, threads, target, source, members):
    (name,), (type,) = instruction.modifiers - {"sync"}, instruction.types
    function = getattr(np, {"add": "add", "min": "minimum", "max": "maximum"}.get(name, f"bitwise_{name}"))
    own = decode(threads.read(source), type)
    is_member = threads.read(members)[:, None] >> np.arange(WARP, dtype=np.uint64) & 1
    terms = np.where(is_member, own.reshape(-1, WARP).repeat(WARP, 0), 0 if name in ("add", "xor") else own[:, None])
    threads.write(target, encode(function.reduce(terms, axis=1), type))


def _matrix_addresses(instruction, threads, address, number):
    """Of each thread's two halves of an 8 by 8 matrix, whose rows' addresses eight threads give."""
    own = np.arange(threads.count)
    starts = threads.spread(threads.addresses(address))
    for half in range(2):
        row, column = own % WARP // 4, own % 4 * 2 + half
        if "trans" in instruction.modifiers:
            row, column = column, row
        yield threads.active(starts[(own & -WARP) + 8 * number + row] + 2 * column.astype(np.uint64))


def _load_matrices(instruction, threads, targets, address):
    places = [list(_matrix_addresses(instruction, threads, address, n)) for n in range(len(targets))]
    for target, halves in zip(targets, places):
        low, high = (threads.memory.load(half, 2, 1)[0] for half in halves)
        threads.write(target, threads.spread(high << 16 | low))


def _store_matrices(instruction, threads, address, sources):
    for n, source in enumerate(sources):
        for half, places in enumerate(_matrix_addresses(instruction, threads, address, n)):
            threads.memory.store(places, 2, [threads.active(threads.read(source)) >> 16 * half])


_RULES = {"mov": _move, "cvta": _move, "selp": _select, "ld": _load, "st": _store, "atom": _atomic, "red": _atomic}
_RULES |= {"shfl": _shuffle, "redux": _reduce_warp, "ldmatrix": _load_matrices, "stmatrix": _store_matrices}
_RULES |= {"createpolicy": lambda *_: None}
COLLECTIVES = frozenset(("shfl", "redux", "ldmatrix", "stmatrix"))
