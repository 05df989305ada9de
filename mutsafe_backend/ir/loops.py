"""The loop IR: a kernel as a tree of instructions, which says how it is computed.

`schedule/` builds the plain tree of a kernel and rewrites it for a machine. An emitter prints the result.
An expression is computed by the first instruction that needs it. It is then known to the end of that
instruction's body, or until a `Local` that it reads is assigned.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import torch

from .expr import TRUE, Combiner, Const, Expr, Load, ScanCombiner
from .index import Index, Symbol, Var
from .kernel import Kernel
from .statements import Statement, roots_of
from .traversal import Rewriter, lookups_in

# `softmax` carries a running maximum, and the sum of exponentials relative to it.
Monoid: TypeAlias = Combiner | ScanCombiner | Literal["softmax"]


@dataclass(frozen=True, eq=False, repr=False)
class Local:
    """Mutable memory of one thread or program: the state that a loop carries, or scratch."""

    name: str
    dtype: torch.dtype
    axes: tuple[Var, ...] = ()  # What its contents vary with. Along the axis of a `Block`, each lane has its own.
    size: Index | None = None  # The length of an array.
    on_heap: bool = False

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """What a `Local` holds now. `place` is 0 unless it is an array."""

    local: Local
    place: Index

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__.update(dtype=self.local.dtype, loops=self.loops.union(self.local.axes))

    def indices(self) -> tuple[Index, ...]:
        return (self.place,)


@dataclass(frozen=True, eq=False)
class Active(Expr):
    """Whether this lane of the `Block` over `var` lies before the block's `stop`."""

    var: Var
    dtype = torch.bool

    def indices(self) -> tuple[Index, ...]:
        return (self.var,)


class Instruction:
    """A node of the tree."""

    def roots(self) -> tuple[Expr, ...]:
        """The expressions that it evaluates itself, leaving out those of its body."""
        return ()

    def assigned(self) -> tuple[Local, ...]:
        """The locals that it changes itself."""
        return ()

    def rewritten(self, rewriter: Rewriter) -> Instruction:
        return self


Body: TypeAlias = tuple[Instruction, ...]


@dataclass(frozen=True)
class Let(Instruction):
    """Computes expressions ahead of their uses. `eviction` tells a GPU's cache whether its loads will be repeated."""

    exprs: tuple[Expr, ...]
    eviction: Literal["evict_first", "evict_last"] | None = None

    def roots(self) -> tuple[Expr, ...]:
        return self.exprs

    def rewritten(self, rewriter: Rewriter) -> Let:
        return replace(self, exprs=tuple(map(rewriter.expr, self.exprs)))


@dataclass(frozen=True)
class Bind(Instruction):
    """Gives an index a name."""

    name: Var | Symbol
    index: Index


@dataclass(frozen=True)
class Declare(Instruction):
    """Creates a `Local`. One that is no array starts as the constant `initial`."""

    local: Local
    initial: Const | None = None

    def assigned(self) -> tuple[Local, ...]:
        return (self.local,)


@dataclass(frozen=True)
class Assign(Instruction):
    """Evaluates all `values`, and then puts each in its target."""

    targets: tuple[Read, ...]
    values: tuple[Expr, ...]

    def roots(self) -> tuple[Expr, ...]:
        return self.values

    def assigned(self) -> tuple[Local, ...]:
        return tuple(target.local for target in self.targets)

    def rewritten(self, rewriter: Rewriter) -> Assign:
        return replace(self, values=tuple(map(rewriter.expr, self.values)))


@dataclass(frozen=True)
class Accumulate(Instruction):
    """Combines a tuple of terms into a tuple of state. `schedule/monoids.py` spells it out as an `Assign`.

    The state of a reduction is read only after its loop. That of a scan is read in the same iteration.
    """

    monoid: Monoid
    state: tuple[Read, ...]
    terms: tuple[Expr, ...]
    is_scan: bool = False

    def roots(self) -> tuple[Expr, ...]:
        return self.terms

    def assigned(self) -> tuple[Local, ...]:
        return tuple(part.local for part in self.state)

    def rewritten(self, rewriter: Rewriter) -> Accumulate:
        return replace(self, terms=tuple(map(rewriter.expr, self.terms)))


@dataclass(frozen=True)
class Fold(Instruction):
    """Creates `result`, as the first `count` elements of `array` combined."""

    result: Local
    combiner: Combiner
    array: Local
    count: Index

    def assigned(self) -> tuple[Local, ...]:
        return (self.result,)


@dataclass(frozen=True)
class Transpose(Instruction):
    """Creates the array `tile`. Element `i * pitch + j` is what lies `i + j * stride` after the load `corner`.

    If it `stores`, the tile exists already, and its elements go to those places instead.
    """

    tile: Local
    pitch: int
    corner: Load
    stride: Index
    height: Index
    width: Index
    stores: bool = False

    def assigned(self) -> tuple[Local, ...]:
        return () if self.stores else (self.tile,)


@dataclass(frozen=True)
class Matrix:
    """Elements of a value or of an array, at even steps from `corner`."""

    corner: Load | Read
    strides: tuple[Index, Index]

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.corner, (self.strides[1], self.strides[0]))

    def moved(self, down: Index, across: Index) -> Matrix:
        corner, step = self.corner, down * self.strides[0] + across * self.strides[1]
        if isinstance(corner, Read):
            return Matrix(Read(corner.local, corner.place + step), self.strides)
        return Matrix(Load(corner.value, corner.address + step, corner.mask, corner.dtype), self.strides)

    def at(self, down: Index, across: Index) -> Read:
        element = self.moved(down, across).corner
        assert isinstance(element, Read)
        return element


@dataclass(frozen=True)
class Multiply(Instruction):
    """Sets `result[i, j]` to the sum over k of `left[i, k] * right[j, k]`, for `sizes` of i, j and k.

    If it `adds` that to the result instead, `right` is contiguous along j. Otherwise both operands are along k.
    """

    result: Matrix
    left: Matrix
    right: Matrix
    sizes: tuple[Index, Index, Index]
    adds: bool = False

    def roots(self) -> tuple[Expr, ...]:
        addresses = (index for operand in (self.left, self.right) for index in operand.corner.indices())
        return tuple(lookup.source for address in addresses for lookup in lookups_in(address))

    def assigned(self) -> tuple[Local, ...]:
        return (self.result.at(0, 0).local,)


@dataclass(frozen=True)
class MultiplyBlocks(Instruction):
    """Adds the matrix product of two blocks of a GPU's lanes, which have one type, to the float32 block `result`."""

    result: Local
    left: Local
    right: Local

    def assigned(self) -> tuple[Local, ...]:
        return (self.result,)


@dataclass(frozen=True, eq=False, kw_only=True)
class Assert(Statement):
    """An instruction that performs the kernel's check with this `number`."""

    number: int
    message: str


@dataclass(frozen=True)
class Perform(Instruction):
    """Evaluates stores and assertions, and only then lets any of them take effect."""

    statements: tuple[Statement, ...]

    def roots(self) -> tuple[Expr, ...]:
        return tuple(roots_of(self.statements))

    def rewritten(self, rewriter: Rewriter) -> Perform:
        return Perform(tuple(statement.rewritten(rewriter) for statement in self.statements))


@dataclass(frozen=True)
class Barrier(Instruction):
    """Waits for all threads of a GPU's program."""


@dataclass(frozen=True, kw_only=True)
class Compound(Instruction):
    """An instruction that holds others."""

    body: Body


class Kind(enum.Enum):
    """What a loop promises about its iterations, or how it is to run."""

    PARALLEL = enum.auto()  # They are independent.
    SEQUENTIAL = enum.auto()  # They run in order.
    REDUCING = enum.auto()  # They are independent but for an `Accumulate`, in any order and grouping.
    VECTOR = enum.auto()  # They are independent, and run in a CPU's vector lanes.
    UNROLLED = enum.auto()  # They are few, and written out.


@dataclass(frozen=True)
class Axis:
    """The part of a loop variable's range that a loop runs over."""

    var: Var
    start: Index
    stop: Index
    step: Index = 1


@dataclass(frozen=True)
class Loop(Compound):
    """A nest of loops of one kind, outermost first. An emitter gets one axis in each."""

    kind: Kind
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Block(Compound):
    """Runs `width` values of `var` at once, in the lanes of a GPU's program.

    Lanes from `stop` on are not `Active`, and neither load nor store. A `Reduce` or a `Scan` goes across all
    lanes, those too. `stop - start` is known to be a multiple of the gcd of `width` and a nonzero `multiple_of`.
    """

    var: Var
    start: Index
    stop: Index
    width: Symbol | int
    side: Literal[0, 1]  # Whether the lanes run down a two-dimensional block, or across it.
    multiple_of: int = 0


@dataclass(frozen=True)
class If(Compound):
    """Runs its body if a condition holds, which is the same in all lanes."""

    condition: Expr

    def roots(self) -> tuple[Expr, ...]:
        return (self.condition,)

    def rewritten(self, rewriter: Rewriter) -> If:
        return replace(self, condition=rewriter.expr(self.condition))


@dataclass(frozen=True)
class Epilogue(Compound):
    """Ends a CPU's schedule. It runs once all threads have done the rest, and sees their scratch on the heap."""


@dataclass(frozen=True)
class Schedule:
    """A kernel, and the instructions that compute it."""

    kernel: Kernel
    body: Body
    tasks: Index = 1  # On a CPU, one call of the body does those from `BEGIN` up to `END`.
    integers: Mapping[Symbol, Index] = field(default_factory=dict)  # Arguments beyond the kernel's own.
    replicated: frozenset[Expr] = frozenset()  # On a GPU, the loads that each row of a block makes for itself.


BEGIN, END = Symbol("begin", 0, 0), Symbol("end", 1, 1)
PROGRAM = Symbol("program", 0, 0)  # The number of a GPU's program.


def whole(loops: Iterable[Var]) -> tuple[Axis, ...]:
    return tuple(Axis(var, 0, var.extent) for var in loops)


def loop(kind: Kind, axes: Axis | Iterable[Axis], *body: Instruction) -> Loop:
    return Loop(kind, (axes,) if isinstance(axes, Axis) else tuple(axes), body=body)


def when(condition: Expr, *body: Instruction) -> Body:
    return body if condition is TRUE else (If(condition, body=body),)


def assign(target: Read, value: Expr) -> Assign:
    return Assign((target,), (value,))


def walk(body: Iterable[Instruction]) -> Iterator[Instruction]:
    """Every instruction, before those that it holds."""
    for instruction in body:
        yield instruction
        if isinstance(instruction, Compound):
            yield from walk(instruction.body)


def roots_in(body: Iterable[Instruction]) -> list[Expr]:
    return [root for instruction in walk(body) for root in instruction.roots()]


def assigned_in(body: Iterable[Instruction]) -> set[Local]:
    return {local for instruction in walk(body) for local in instruction.assigned()}


def transform(body: Iterable[Instruction], rule: Callable[[Instruction], Iterable[Instruction] | None]) -> Body:
    """Replaces each instruction by what `rule` makes of it, from the inside out. None leaves it as it is."""
    result: list[Instruction] = []
    for instruction in body:
        if isinstance(instruction, Compound):
            instruction = replace(instruction, body=transform(instruction.body, rule))
        replacement = rule(instruction)
        result += [instruction] if replacement is None else replacement
    return tuple(result)


def rewritten(body: Iterable[Instruction], rewriter: Rewriter) -> Body:
    return transform(body, lambda instruction: [instruction.rewritten(rewriter)])


def replaced(body: Iterable[Instruction], replacements: Mapping[Expr, Expr]) -> Body:
    """`body` with some expressions standing in for others."""
    return rewritten(body, Rewriter(replace=replacements)) if replacements else tuple(body)
