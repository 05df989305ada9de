"""Scalar expressions: what is computed for one iteration.

Expressions are interned, so a repeated subexpression is one node. Every node has a dtype and holds
a value of exactly that type. The half-precision types only pass through loads, casts and `where`;
arithmetic on them is spelled out in float32, with a cast wherever eager rounds.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from . import arithmetic
from .index import Index, Lookup, Var, leaves_of
from .interned import Interned
from .values import Host, Value, View

HALF_TYPES = (torch.float16, torch.bfloat16)
INTEGER_TYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
KERNEL_TYPES = (torch.float32, torch.float64, *HALF_TYPES, *INTEGER_TYPES, torch.bool)
COMPLEX_TYPES = (torch.complex64, torch.complex128)  # Kernels take their parts, through real views.
SCORE_TILE = 64

# Operands of an operation share one dtype, but for the condition of `where`.
# add, sub, mul, neg, abs    Integers wrap. Not for bool.
# div                        Floats: IEEE division. Integers: truncating; the divisor is never 0 or -1.
# fmod                       The remainder of truncating division, with the same promise for integers.
# fma                        Floats only: a * b + c, rounded once.
# minimum, maximum           NaN if either operand is.
# and, or, xor, not          Bitwise on integers, logical on bool.
# shl, shr                   The count lies in [0, bits). shr keeps the sign.
# cast, bitcast              To the node's dtype, as `Tensor.to` and `Tensor.view` do.
COMPARISONS = ("eq", "ne", "lt", "le")
EXACT_FUNCTIONS = ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")  # Floats only, named as in C.
TRANSCENDENTALS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
)
_WORK = dict.fromkeys(TRANSCENDENTALS, 12) | {"div": 4, "sqrt": 4, "fmod": 20}
_WORK |= dict.fromkeys(("sin", "cos", "tan", "pow"), 30)  # These reduce their arguments in extended precision.

Combiner: TypeAlias = Literal["add", "mul", "minimum", "maximum"]
# `cummin` and `cummax` are `minimum` and `maximum` that take the later of equal operands, such as 0.0 and -0.0.
ScanCombiner: TypeAlias = Literal["add", "mul", "cummin", "cummax", "logaddexp"]
AttentionForm: TypeAlias = Literal["softmax", "safe_softmax", "add", "maximum"]
Operand: TypeAlias = "Expr | float"


class Expr(metaclass=Interned):
    dtype: torch.dtype
    children: tuple[Expr, ...]  # The operands, then the sources of the lookups in its indices.
    loops: frozenset[Var]  # The loop variables that it depends on.

    def __post_init__(self) -> None:
        leaves = [leaf for index in self.indices() for leaf in leaves_of(index)]
        children = (*self.operands(), *(leaf.source for leaf in leaves if isinstance(leaf, Lookup)))
        loops = frozenset(leaf for leaf in leaves if isinstance(leaf, Var)).union(*(c.loops for c in children))
        self.__dict__.update(children=children, loops=loops)

    def operands(self) -> tuple[Expr, ...]:
        return ()

    def indices(self) -> tuple[Index, ...]:
        return ()

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def eq(self, other: Operand) -> Expr:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Expr:
        return apply("ne", self, other)

    def to(self, dtype: torch.dtype) -> Expr:
        if dtype == self.dtype:
            return self
        if isinstance(self, Const) and (dtype.is_floating_point or math.isfinite(self.number)):
            return const(self.number, dtype)
        if isinstance(self, Op) and self.name == "cast" and _holds_exactly(self.dtype, self.args[0]):
            return self.args[0].to(dtype)
        return Op("cast", (self,), dtype)

    def rounded(self, dtype: torch.dtype) -> Expr:
        """The number after it was kept as a `dtype`, in its own type again."""
        return self.to(dtype).to(self.dtype)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """A number that `dtype` holds exactly. Build it with `const`."""

    number: float
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Scalar(Expr):
    """A Python number that is known only at run time: float64, int64 or bool."""

    host: Host
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Position(Expr):
    """An index as an int64 number."""

    index: Index
    dtype = torch.int64

    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Negative(Expr):
    """Whether an index is below zero. Build it with `below`."""

    index: Index
    dtype = torch.bool

    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """An element of a value. `address` counts in elements of `dtype`, which need not be the value's own.

    Where `mask` is false, the address may be invalid, nothing is read, and the result is unspecified.
    """

    value: Value
    address: Index
    mask: Expr
    dtype: torch.dtype

    @staticmethod
    def of(view: View, at: Sequence[Index]) -> Load:
        return Load(view.value, view.layout.address(at), TRUE, view.dtype)

    def operands(self) -> tuple[Expr, ...]:
        return (self.mask,)

    def indices(self) -> tuple[Index, ...]:
        return (self.address,)


@dataclass(frozen=True, eq=False)
class Op(Expr):
    """One of the operations listed at the top. Build it with `apply`, `where` or `Expr.to`."""

    name: str
    args: tuple[Expr, ...]
    dtype: torch.dtype

    def operands(self) -> tuple[Expr, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class Switch(Expr):
    """The case with the number `index`, which counts the iterations of `Component`s. Build it with `switch`."""

    index: Index
    cases: tuple[Expr, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__.update(dtype=self.cases[0].dtype)

    def operands(self) -> tuple[Expr, ...]:
        return self.cases

    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


class Aggregate(Expr):
    """One number for all that `body` is in the loops `over`."""

    over: tuple[Var, ...]
    body: Expr

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__.update(dtype=self.body.dtype, loops=self.loops.difference(self.over))

    def operands(self) -> tuple[Expr, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Reduce(Aggregate):
    """`body` combined over the loops in `over`, in any order. Its dtype is float32, float64, int32 or int64."""

    combiner: Combiner
    over: tuple[Var, ...]
    body: Expr


@dataclass(frozen=True, eq=False)
class Product(Reduce):
    """An element of a matrix product: a float32 sum, which may be as inexact as a BLAS's and fuse its products."""

    @property
    def factors(self) -> tuple[Expr, ...] | None:
        """The element of the small operand and that of the large one, unless simplifying has merged them."""
        return self.body.args if isinstance(self.body, Op) and self.body.name == "mul" else None


@dataclass(frozen=True, eq=False)
class Dot(Aggregate):
    """Inside an `Attend`: the float32 sum of a query's element `body` times a key's element, over one loop."""

    over: tuple[Var, ...]
    body: Expr
    key: Expr

    def operands(self) -> tuple[Expr, ...]:
        return self.body, self.key


@dataclass(frozen=True, eq=False)
class Attend(Aggregate):
    """A float32 reduction over the keys of the score `body`, which is computed from `Dot`s and never stored.

    The softmax forms sum `value`, weighted by the softmax of the score. For a query whose scores are all -inf,
    `softmax` gives NaN and `safe_softmax` zero. `add` sums the score, times `value` if there is one.

    `over` is the loop over the keys, and then that of each `Dot`. See `Roles` for its statement's loops.
    `is_needed` is the same throughout each square of `SCORE_TILE` queries and keys. Where it is false, that square
    would leave the result as it is.
    """

    form: AttentionForm
    over: tuple[Var, ...]
    body: Expr
    value: Expr | None
    is_needed: Expr

    def operands(self) -> tuple[Expr, ...]:
        return (self.body, self.is_needed) if self.value is None else (self.body, self.value, self.is_needed)

    @property
    def neutral(self) -> Const:
        """The score of a key that counts for nothing."""
        return const(0 if self.form == "add" else -math.inf, torch.float32)


@dataclass(frozen=True, eq=False)
class Moment(Aggregate):
    """The mean of the float `body`, or the sum of its squared deviations from that, as accurate as Welford's.

    Only programs have it. Fusion expands it into sums, once it knows how the elements lie in memory.
    """

    kind: Literal["mean", "squares"]
    over: tuple[Var, ...]
    body: Expr


@dataclass(frozen=True, eq=False)
class Scan(Expr):
    """`body` combined over the iterations of one loop up to this one, in order but in any grouping.

    `step` counts those iterations: it is the loop variable, or counts down from the loop's end.
    """

    combiner: ScanCombiner
    step: Index
    body: Expr

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__.update(dtype=self.body.dtype)

    def operands(self) -> tuple[Expr, ...]:
        return (self.body,)

    def indices(self) -> tuple[Index, ...]:
        return (self.step,)


def const(number: float, dtype: torch.dtype) -> Const:
    """`number` converted as eager converts it: floats round and integers wrap."""
    if dtype == torch.bool:
        return Const(bool(number), dtype)
    if dtype.is_floating_point:
        return Const(_round(float(number), dtype), dtype)
    limits = torch.iinfo(dtype)
    return Const((int(number) - limits.min) % (1 << limits.bits) + limits.min, dtype)


def _round(number: float, dtype: torch.dtype) -> float:
    if dtype == torch.float64 or not math.isfinite(number) or number == 0:
        return number
    if dtype in HALF_TYPES:
        number = _round(number, torch.float32)
        if math.isinf(number):
            return number
    limits = torch.finfo(dtype)
    spacing = max(math.ldexp(1.0, math.frexp(number)[1] - 1), limits.tiny) * limits.eps
    rounded = abs(round(number / spacing) * spacing)
    return math.copysign(rounded if rounded <= limits.max else math.inf, number)


TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)


def work_of(nodes: Iterable[Expr]) -> int:
    """Roughly how many instructions these nodes take, for heuristics."""
    return sum(_WORK.get(node.name, 1) for node in nodes if isinstance(node, Op))


def identity(combiner: Combiner | ScanCombiner, dtype: torch.dtype) -> Const:
    if combiner in ("add", "mul"):
        return const(combiner == "mul", dtype)
    least, most = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return const(most if combiner in ("minimum", "cummin") else least, dtype)


def position(index: Index) -> Expr:
    return const(index, torch.int64) if isinstance(index, int) else Position(index)


def as_index(expr: Expr) -> Index | None:
    """The index that an expression amounts to. Huge constants are left out, since indices do not wrap."""
    if isinstance(expr, Const) and expr.dtype == torch.int64 and abs(expr.number) < 1 << 24:
        return int(expr.number)
    return expr.index if isinstance(expr, Position) else None


def below(index: Index, limit: Index) -> Expr:
    if arithmetic.less(index, limit):
        return TRUE
    return FALSE if arithmetic.nonnegative(index - limit) else Negative(index - limit)


def is_inside(index: Index, extent: Index) -> Expr:
    return ~below(index, 0) & below(index, extent)


def uncast(expr: Expr) -> Expr:
    """What `expr` converts, if it is a cast."""
    return expr.args[0] if isinstance(expr, Op) and expr.name == "cast" else expr


_INDEX_FORMS: dict[str, Callable[[Index, Index], Expr]] = {
    "add": lambda a, b: position(a + b),
    "sub": lambda a, b: position(a - b),
    "lt": below,
    "le": lambda a, b: ~below(b, a),
}


def apply(name: str, *operands: Operand) -> Expr:
    args = _lifted(operands)
    dtype = args[0].dtype
    assert all(arg.dtype == dtype for arg in args) and dtype not in HALF_TYPES, (name, [a.dtype for a in args])
    if dtype == torch.bool and (folded := _fold_logic(name, args)):
        return folded
    if name in _INDEX_FORMS and (left := as_index(args[0])) is not None and (right := as_index(args[1])) is not None:
        return _INDEX_FORMS[name](left, right)
    if name in COMPARISONS and isinstance(args[0], Const) and isinstance(args[1], Const):
        return const(getattr(operator, name)(args[0].number, args[1].number), torch.bool)
    # These two are exact for every number, NaN and -0.0 included.
    if name in ("mul", "div") and isinstance(args[1], Const) and args[1].number == 1:
        return args[0]
    return Op(name, args, torch.bool if name in COMPARISONS else dtype)


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    yes, no = _lifted((then, otherwise))
    assert condition.dtype == torch.bool and yes.dtype == no.dtype, (condition.dtype, yes.dtype, no.dtype)
    if isinstance(condition, Const) or yes is no:
        return no if condition is FALSE else yes
    return Op("where", (condition, yes, no), yes.dtype)


def switch(index: Index, cases: Sequence[Expr]) -> Expr:
    if isinstance(index, int):
        return cases[index]
    return cases[0] if len(set(cases)) == 1 else Switch(index, tuple(cases))


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result &= condition
    return result


def _lifted(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return tuple(operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands)


def _fold_logic(name: str, args: tuple[Expr, ...]) -> Expr | None:
    if name == "not" and isinstance(args[0], Const):
        return FALSE if args[0] is TRUE else TRUE
    if name in ("and", "or"):
        neutral, absorbing = (TRUE, FALSE) if name == "and" else (FALSE, TRUE)
        if absorbing in args:
            return absorbing
        if args[0] is neutral or args[1] is neutral or args[0] is args[1]:
            return args[1] if args[0] is neutral else args[0]
    return None


def _holds_exactly(dtype: torch.dtype, expr: Expr) -> bool:
    if expr.dtype == torch.bool or (
        expr.dtype.is_floating_point and dtype.is_floating_point and dtype.itemsize > expr.dtype.itemsize
    ):
        return True
    return dtype in HALF_TYPES and _small_range(expr, depth=6) is not None


def _small_range(expr: Expr, depth: int) -> tuple[float, float] | None:
    """Bounds on an expression that is always a whole number of at most 256, as a quantized weight is."""
    found: tuple[float, float] | None = None
    if expr.dtype in (torch.uint8, torch.int8):
        return torch.iinfo(expr.dtype).min, torch.iinfo(expr.dtype).max
    if isinstance(expr, Const) and expr.number % 1 == 0:
        found = expr.number, expr.number
    elif isinstance(expr, Op) and expr.name in ("cast", "and", "add", "sub", "where") and depth:
        match expr.name, *(_small_range(arg, depth - 1) for arg in expr.args):
            case "cast", (low, high) if expr.dtype != torch.bool:
                found = low, high
            case "and", _, (low, high) if low >= 0:
                found = 0, high
            case "add", (a, b), (c, d):
                found = a + c, b + d
            case "sub", (a, b), (c, d):
                found = a - d, b - c
            case "where", _, (a, b), (c, d):
                found = min(a, c), max(b, d)
    return found if found and found[0] >= -256 and found[1] <= 256 else None
