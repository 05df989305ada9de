"""Between a register's 64 bits and the numbers that they stand for in one of PTX's types.

Numbers are float64, int64, uint64 or bool, with one for each thread. A type such as `f16x2` gives two rows of them.
"""

import contextlib
import ctypes
import functools
import re

import numpy as np

LIBM = ctypes.CDLL("libm.so.6")
_ROUNDINGS = {"rm": 0x400, "rp": 0x800, "rz": 0xC00}  # As `fesetround` numbers them on x86.
_FLOATS = {"f16": (np.float16, np.uint16), "f32": (np.float32, np.uint32), "f64": (np.float64, np.uint64)}


@functools.cache
def width(type):
    """In bits, of a whole value."""
    return 1 if type == "pred" else int(re.search(r"\d+", type)[0]) * (2 if type.endswith("x2") else 1)


def is_float(type):
    return "f" in type


def literal(word):
    """The bits of a constant, or None if the word is a name."""
    if word[:2] in ("0f", "0F", "0d", "0D"):
        return int(word[2:], 16)
    return int(word.removesuffix("U"), 0) % 2**64 if word[0] in "-0123456789" else None


def decode(bits, type):
    if type == "pred":
        return bits != 0
    if type.endswith("x2"):
        return decode(np.stack([bits, bits >> 16]), type[:-2])
    if type == "bf16":
        return decode(bits << 16, "f32")
    if type in _FLOATS:
        real, whole = _FLOATS[type]
        return bits.astype(whole).view(real).astype(np.float64)
    spare = 64 - width(type)
    return (bits << spare).view(np.int64) >> spare if type[0] == "s" else bits << spare >> spare


def encode(numbers, type):
    if type.endswith("x2"):
        low, high = encode(numbers, type[:-2]) & 0xFFFF
        return high << 16 | low
    if type == "bf16":
        bits = encode(numbers, "f32")
        return np.where(np.isnan(numbers), np.uint64(0x7FFF), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    if type in _FLOATS:
        real, whole = _FLOATS[type]
        return numbers.astype(real).view(whole).astype(np.uint64)
    return numbers.astype(np.uint64)


def flushed(numbers, type):
    """With zero for what is subnormal."""
    smallest = 2.0 ** {"f16": -14, "f64": -1022}.get(type.removesuffix("x2"), -126)
    return np.where(abs(numbers) < smallest, np.copysign(0, numbers), numbers)


@contextlib.contextmanager
def rounding(modifiers):
    """NumPy rounds in the direction that an instruction asks for."""
    LIBM.fesetround(sum(mode for name, mode in _ROUNDINGS.items() if name in modifiers))
    try:
        yield
    finally:
        LIBM.fesetround(0)
