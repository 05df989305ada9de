"""Scalar operations in C."""

import math

import torch

from ...ir.arithmetic import less
from ...ir.expr import EXACT_FUNCTIONS, HALF_TYPES, TRANSCENDENTALS, Const, Op, Position
from ...runtime.libraries import has_vector_form
from ..emitter import IndexSyntax

INDEX = IndexSyntax("floor_quotient({}, {})", "floor_rest({}, {})", "least({}, {})", "quotient({}, {})", "rest({}, {})")

_INTEGERS = {torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"}
_NUMBERS = {**_INTEGERS, torch.float32: "f32", torch.float64: "f64"}
_HALVES = {torch.float16: "f16", torch.bfloat16: "bf16"}
ELEMENT_NAME = {**_NUMBERS, **_HALVES}
MEMORY_TYPE = {**_NUMBERS, torch.bool: "u8", **dict.fromkeys(HALF_TYPES, "u16")}
# A bool is as wide as a float, so that masks and numbers fill vectors alike.
REGISTER_TYPE = {**_NUMBERS, torch.bool: "i32", **dict.fromkeys(HALF_TYPES, "f32")}

_FORMS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}", "fmod": "{} % {}"},
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "~{}", "shl": "{} << {}", "shr": "{} >> {}"},
    **{"eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "where": "{} ? {} : {}"},
    **{"minimum": "minimum({}, {})", "maximum": "maximum({}, {})", "abs": "{0} < 0 ? -{0} : {0}"},
}
_BUILTINS = {**{name: name for name in EXACT_FUNCTIONS}, "abs": "fabs", "fmod": "fmod", "fma": "fma"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}  # Up to sign. See `unknown_one` in the prelude.
_INLINE_FUNCTIONS = ("exp", "erf", "tanh")


def literal(constant: Const) -> str:
    number, kind = constant.number, REGISTER_TYPE[constant.dtype]
    if not constant.dtype.is_floating_point:
        # Untyped, it would be an int, and `1 << count` would have 32 bits.
        return f"({kind}){int(number) % (1 << 64)}u" if abs(number) >= 1 << 31 else f"({kind})({int(number)})"
    if math.isfinite(number):
        return f"({number!r}{'f' if kind == 'f32' else ''})"
    return f'({kind})__builtin_nan("")' if math.isnan(number) else f"({kind})({'-' * (number < 0)}__builtin_inf())"


def from_memory(text: str, dtype: torch.dtype) -> str:
    if dtype in _HALVES:
        return f"load_{_HALVES[dtype]}({text})"
    return f"((i32){text} != 0)" if dtype == torch.bool else text


def to_memory(text: str, dtype: torch.dtype) -> str:
    return f"store_{_HALVES[dtype]}({text})" if dtype in _HALVES else text


def rounded(text: str, dtype: torch.dtype) -> str:
    return f"round_{_HALVES[dtype]}({text})" if dtype in _HALVES else text


def operation(node: Op, operands: list[str]) -> str:
    """The C expression for an operation. The caller assigns it to a variable of its type, which wraps narrow ints."""
    source = node.args[0].dtype
    if node.name == "cast":
        return _cast(node, operands[0])
    if node.name == "bitcast":
        bits = f"BITS({MEMORY_TYPE[source]}, {MEMORY_TYPE[node.dtype]}, {to_memory(operands[0], source)})"
        return from_memory(bits, node.dtype)
    if node.dtype.is_floating_point and node.name in _NEUTRAL:
        is_neutral = (isinstance(arg, Const) and abs(arg.number) == _NEUTRAL[node.name] for arg in node.args)
        operands = [f"({text} * unknown_one)" if hide else text for text, hide in zip(operands, is_neutral)]
    if function := _function(node):
        return f"{function}({', '.join(operands)})"
    return f"{operands[0]} ^ 1" if node.name == "not" and source == torch.bool else _FORMS[node.name].format(*operands)


def _function(node: Op) -> str | None:
    suffix = "f" if node.dtype == torch.float32 else ""
    if node.name in TRANSCENDENTALS:
        return f"{node.name}_f32" if suffix and node.name in _INLINE_FUNCTIONS else node.name + suffix
    return (
        f"__builtin_{_BUILTINS[node.name]}{suffix}" if node.name in _BUILTINS and node.dtype.is_floating_point else None
    )


def declaration(node: Op) -> str | None:
    """The prototype of the C library's function for this operation, if it uses one."""
    function, kind = _function(node), REGISTER_TYPE[node.dtype]
    if node.name not in TRANSCENDENTALS or function is None or function.endswith("_f32"):
        return None
    simd = '_Pragma("omp declare simd notinbranch") ' if has_vector_form(function, len(node.args)) else ""
    return f"{simd}__attribute__((const)) {kind} {function}({', '.join([kind] * len(node.args))});"


def _cast(node: Op, text: str) -> str:
    (source,) = node.args
    if node.dtype == torch.bool:
        return f"{text} != 0"
    # AVX2 converts only between floats and 32-bit integers.
    is_small_index = isinstance(source, Position) and less(source.index, 1 << 31) and less(-(1 << 31), source.index)
    if is_small_index or (source.dtype.is_floating_point and node.dtype in _INTEGERS and node.dtype.itemsize < 4):
        text = f"(i32){text}"
    elif source.dtype == torch.int64 and node.dtype.is_floating_point:
        text = f"{REGISTER_TYPE[node.dtype]}_of_i64({text})"
    elif source.dtype.is_floating_point and node.dtype == torch.int64:
        text = f"i64_of_f64({text})"
    return rounded(f"({REGISTER_TYPE[node.dtype]}){text}", node.dtype)
