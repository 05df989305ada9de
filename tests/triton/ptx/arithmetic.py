"""Instructions that make a number of other numbers. Each rule is given the instruction and its operands' numbers.

The hardware's approximations (`ex2.approx` and its like) are correctly rounded here.
"""

import ctypes
import functools
import operator

import numpy as np

from .numbers import LIBM, decode, is_float, width

LIBM.fma.argtypes, LIBM.fma.restype = [ctypes.c_double] * 3, ctypes.c_double
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _plain(function):
    return lambda _, *numbers: function(*numbers)


def product(instruction, a, b):
    if "hi" not in instruction.modifiers:
        return a * b
    size = width(instruction.types[0])
    return a * b >> size if size < 64 else (a.astype(object) * b.astype(object) >> 64).astype(a.dtype)


def _fused(instruction, a, b, c):
    if instruction.types[0] == "f64":
        return np.frompyfunc(LIBM.fma, 3, 1)(a, b, c).astype(np.float64)
    return product(instruction, a, b) + c  # Float64 holds the product of narrower floats exactly.


def _quotient(instruction, a, b):
    return a / b if is_float(instruction.types[0]) else (a - np.fmod(a, b)) // b


def _extremum(of_numbers, with_nan, signs):
    def rule(instruction, a, b):
        result = (with_nan if "NaN" in instruction.modifiers else of_numbers)(a, b)
        if is_float(instruction.types[0]):  # -0.0 is the smaller zero.
            result = np.where((a == 0) & (b == 0), np.where(signs(np.signbit(a), np.signbit(b)), -0.0, 0.0), result)
        return result

    return rule


def _shift_right(instruction, a, count):
    return a >> np.minimum(count, 64).astype(a.dtype)


def _funnel_shift(instruction, low, high, count):
    count = count & 31 if "wrap" in instruction.modifiers else np.minimum(count, 32)
    return (high << 32 | low) << count >> 32 if "l" in instruction.modifiers else (high << 32 | low) >> count


def _extract_field(instruction, a, start, length):
    start, spare = (start & 255).astype(a.dtype), 64 - np.minimum(length & 255, 64).astype(a.dtype)
    return a >> start << spare >> spare


def _insert_field(instruction, field, into, start, length):
    mask = (1 << (length & 255)) - 1 << (start & 255)
    return into & ~mask | field << (start & 255) & mask


def _permute_bytes(instruction, low, high, selectors):
    result = 0
    for n in range(4):
        selector = selectors >> 4 * n
        byte = (high << 32 | low) >> 8 * (selector & 7) & 255
        result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * n
    return result


def _leading_zeros(instruction, a):
    return width(instruction.types[0]) - np.frompyfunc(int.bit_length, 1, 1)(a).astype(np.int64)


def _convert(instruction, a):
    target, source = instruction.types
    for name in instruction.modifiers & _TO_WHOLE.keys():
        a = _TO_WHOLE[name](a)
    if is_float(target):
        return a
    if not is_float(source):
        return decode(a.astype(np.uint64), target)
    size = width(target)
    least, beyond = (-(2 ** (size - 1)), 2 ** (size - 1)) if target[0] == "s" else (0, 2**size)
    inside = np.clip(np.nan_to_num(a), least, beyond).astype(np.int64 if least else np.uint64)
    return np.where(a >= beyond, beyond - 1, inside)


def _compare(instruction, a, b):
    (name,) = instruction.modifiers - {"ftz"}
    is_unordered = (a != a) | (b != b)
    if name in ("nan", "num"):
        return is_unordered == (name == "nan")
    return np.where(is_unordered, name.endswith("u"), _COMPARISONS[name.removesuffix("u")](a, b))


def _dot_product(instruction, a, b, c):
    def pieces(numbers, count, type):
        size = 32 // count
        return numbers.astype(np.uint32).view(f"{'i' if type[0] == 's' else 'u'}{size // 8}").reshape(-1, count)

    count = 4 if instruction.name == "dp4a" else 2
    first = 2 * ("hi" in instruction.modifiers)
    left, right = pieces(a, count, instruction.types[0]), pieces(b, 4, instruction.types[1])[:, first : first + count]
    return (left.astype(np.int64) * right).sum(1) + c.astype(np.int64)


RULES = {
    **{name: _plain(getattr(operator, name)) for name in ("add", "sub", "neg", "abs", "xor")},
    **{name: _plain(getattr(np, name)) for name in ("sqrt", "sin", "cos", "tanh")},
    **{"and": _plain(operator.and_), "or": _plain(operator.or_), "not": _plain(operator.invert)},
    **{"ex2": _plain(np.exp2), "lg2": _plain(np.log2), "rcp": _plain(np.reciprocal), "rem": _plain(np.fmod)},
    **{"mul": product, "mad": _fused, "fma": _fused, "div": _quotient, "dp2a": _dot_product, "dp4a": _dot_product},
    **{"shl": _plain(operator.lshift), "shr": _shift_right, "shf": _funnel_shift, "prmt": _permute_bytes},
    **{"bfe": _extract_field, "bfi": _insert_field, "clz": _leading_zeros, "popc": _plain(np.bitwise_count)},
    **{"cvt": _convert, "setp": _compare},
    "rsqrt": _plain(lambda a: 1 / np.sqrt(a)),
    "copysign": _plain(lambda sign, size: np.copysign(size, sign)),
    "min": _extremum(np.fmin, np.minimum, operator.or_),
    "max": _extremum(np.fmax, np.maximum, operator.and_),
}

# What the rules above take into account, or may ignore. Any other modifier stops the simulation.
MODIFIERS = frozenset(
    ("rn", "rz", "rm", "rp", "approx", "full", "ftz", "sat", "NaN", "lo", "hi", "wide", "l", "r", "wrap", "clamp")
).union(_TO_WHOLE, _COMPARISONS, (f"{name}u" for name in _COMPARISONS), ("nan", "num"))


@functools.cache
def signature(name, modifiers, types):
    """The types of the result and of the operands."""
    type = types[-1]
    if "wide" in modifiers:
        wide = f"{type[0]}{2 * width(type)}"
        return wide, (type, type, wide)
    counts_from = {"shl": 1, "shr": 1, "bfe": 1, "bfi": 2}.get(name, 4)
    return "pred" if name == "setp" else types[0], (*[type] * counts_from, "u32", "u32")
