"""How Triton spells the IR's constants and operations, such that they round as eager's do."""

import math
import re

import torch

from ...ir.expr import EXACT_FUNCTIONS, HALF_TYPES, TRANSCENDENTALS, Combiner, Const, Op
from ..emitter import IndexSyntax

_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shr": ">>"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}

_COMMON = {name: f"{{}} {symbol} {{}}" for name, symbol in _INFIX.items()} | {
    "abs": "tl.abs({})",
    "where": "tl.where({}, {}, {})",
    "minimum": "minimum({}, {})",
    "maximum": "maximum({}, {})",
}
_INTEGER = _COMMON | {"neg": "-{}", "not": "~{}", "div": "opaque({}) // {}", "fmod": "opaque({}) % {}"}
# In two steps, or LLVM drops the guard around a shift by too much and gives the GPU only 32 bits of the count.
_INTEGER |= {"shl": "{0} << ({1} & 32) << ({1} & 31)"}
# `tl.exp` and its like are fast approximations, and before Triton 3.8 `-x` is `0 - x`, which loses -0.0.
_FLOAT64 = (
    _COMMON
    | {name: f"libdevice.{name}({{}})" for name in (*EXACT_FUNCTIONS, *TRANSCENDENTALS)}
    | {name: f"libdevice.{name}({{}}, {{}})" for name in ("copysign", "pow", "atan2", "fmod")}
    | {"neg": "{} * -1.0", "div": "{} / {}", "sqrt": "tl.sqrt({})", "fma": "tl.fma({}, {}, {})"}
    | {"rint": "libdevice.nearbyint({})"}  # AMD's `rint` fails on float64.
)
_FLOAT32 = _FLOAT64 | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}

_ATOMICS = {"add": "tl.atomic_add", "minimum": "tl.atomic_min", "maximum": "tl.atomic_max"}

INDICES = IndexSyntax("floordiv({}, {})", "floormod({}, {})", "tl.minimum({}, {})", "({} // {})", "({} % {})")

# The functions that a kernel may call, each after those that it calls.
_LIBRARY = {
    "add": "(a, b):\n    return a + b",
    "mul": "(a, b):\n    return a * b",
    "minimum": "(a, b):\n    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "maximum": "(a, b):\n    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    # Triton infers contiguity from `//` and `%` as if no operand were negative. `opaque` hides what Triton knows
    # about a dividend, and `floordiv` divides only numbers that are not negative.
    "opaque": "(a):\n    return (tl.maximum(a, 0) + tl.minimum(a, 0)).to(a.dtype)",
    "floordiv": """(a, b):
    quotient = tl.where(a < 0, -1 - a, a) // b
    return tl.where(a < 0, -1 - quotient, quotient)""",
    "floormod": "(a, b):\n    return a - floordiv(a, b) * b",
    # Atomics order floats by their bits, so a NaN of one sign beats everything. It replaces any other that is met.
    **{
        f"atomic_{name}": f"""(pointer, term, mask, nan):
    earlier = {_ATOMICS[name]}(pointer, term, mask, sem="relaxed")
    {_ATOMICS[name]}(pointer, nan, mask & ((earlier != earlier) | (term != term)), sem="relaxed")"""
        for name in ("minimum", "maximum")
    },
}


def library_for(text: str) -> list[str]:
    """The definitions of the functions that `text` needs."""
    definitions: list[str] = []
    for name, rest in reversed(_LIBRARY.items()):
        if any(re.search(rf"(?<![\w.]){name}[(,]", user) for user in (text, *definitions)):
            definitions.insert(0, f"@triton.jit\ndef {name}{rest}\n")
    return definitions


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def constant(node: Const, shape: str = "()") -> str:
    """A typed constant: Triton would round a bare literal to float32 in a comparison or a call."""
    number, dtype = node.number, node.dtype
    if dtype in HALF_TYPES:
        return f"{constant(Const(number, torch.float32), shape)}.to({type_name(dtype)})"
    if number == 0 and math.copysign(1, number) < 0:  # `tl.full` drops the sign of a zero.
        return _from_bits(-(1 << 8 * dtype.itemsize - 1), dtype, shape)
    literal = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({shape}, {literal}, {type_name(dtype)})"


def operation(node: Op, operands: list[str]) -> str:
    source = node.args[-1].dtype
    if node.name == "bitcast" and torch.bool not in (source, node.dtype):
        return f"{operands[0]}.to({type_name(node.dtype)}, bitcast=True)"
    if node.name in ("cast", "bitcast"):
        return operands[0] + "".join(f".to({type_name(step)})" for step in _conversions(source, node.dtype))
    return spell(node.name, source, *operands)


def spell(name: str, dtype: torch.dtype, *operands: str) -> str:
    forms = _FLOAT64 if dtype == torch.float64 else _FLOAT32 if dtype.is_floating_point else _INTEGER
    return forms[name].format(*operands)


def atomic(combiner: Combiner, dtype: torch.dtype, arguments: str) -> str:
    """The text of an atomic update. `arguments` are the pointer, the term and the mask."""
    if combiner == "add" or not dtype.is_floating_point:
        return f'{_ATOMICS[combiner]}({arguments}, sem="relaxed")'
    nan = -1 if combiner == "minimum" else (1 << 8 * dtype.itemsize - 1) - 1
    return f"atomic_{combiner}({arguments}, {_from_bits(nan, dtype)})"


def _from_bits(bits: int, dtype: torch.dtype, shape: str = "()") -> str:
    return f"tl.full({shape}, {bits}, tl.int{8 * dtype.itemsize}).to({type_name(dtype)}, bitcast=True)"


def _conversions(source: torch.dtype, target: torch.dtype) -> list[torch.dtype]:
    """The types that eager converts through, which decide how a number rounds or wraps."""
    steps = [torch.float32] if source in HALF_TYPES or target in HALF_TYPES else []
    if source.is_floating_point and target in (torch.uint8, torch.int8, torch.int16):
        steps.append(torch.int64 if target == torch.uint8 else torch.int32)
    return [step for step in steps if step not in (source, target)] + [target]
