"""What rules build a program with."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..ir import arithmetic
from ..ir.expr import (
    COMPLEX_TYPES,
    HALF_TYPES,
    KERNEL_TYPES,
    TRUE,
    Combiner,
    Const,
    Expr,
    Load,
    Moment,
    Reduce,
    Scalar,
    const,
    position,
    where,
)
from ..ir.index import Index, Lookup, Symbolic, Var
from ..ir.layout import Layout, axes, iterations, loops_of, sorted_loops
from ..ir.program import Call, Node, Returned
from ..ir.statements import Check, Define
from ..ir.values import Host, Origin, Value, View
from ..runtime.names import name_of
from .externals import Externals
from .history import History
from .reasons import NO_COPY_KERNEL
from .table import EmitterChoice, aten, require

NUMBER_TYPES: dict[type, torch.dtype] = {float: torch.float64, bool: torch.bool, int: torch.int64}
NUMBER_TYPES |= {torch.SymFloat: torch.float64, torch.SymBool: torch.bool, torch.SymInt: torch.int64}


@dataclass(frozen=True)
class Number:
    """A Python number that is known only at run time."""

    host: Host
    dtype: torch.dtype


@dataclass(frozen=True)
class Over:
    """A rule's result whose dimensions, leaving out those of size 1, are run over by `loops`."""

    loops: Sequence[Var]
    body: Expr


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which eager computes on `dtype`."""
    return torch.float32 if dtype in HALF_TYPES else dtype


def counting_type(count: Index) -> torch.dtype:
    """The type for numbers below `count`. A vector holds twice as many of 32 bits."""
    return torch.int32 if arithmetic.less(count, 1 << 31) else torch.int64


def fits(operand: Any, dtype: torch.dtype) -> bool:
    """Whether `operand` is surely in the range of `dtype`. If not, some of eager's operators wrap it and some raise."""
    if isinstance(operand, Symbolic | Number):
        return dtype.is_floating_point or dtype in (torch.int64, torch.bool)
    if not isinstance(operand, int | float) or dtype == torch.bool:
        return True
    if dtype.is_floating_point:
        return not torch.finfo(dtype).max < abs(operand) < math.inf
    return torch.iinfo(dtype).min <= operand <= torch.iinfo(dtype).max


class Builder:
    """Appends nodes to a program, on behalf of one FX node at a time."""

    def __init__(self, emitter_for: EmitterChoice) -> None:
        self.emitter_for = emitter_for
        self.nodes: list[Node] = []
        self.borrows: dict[Value | Host, tuple[Value, ...]] = {}
        self.computed: set[Value] = set()  # The values that kernels define from scratch.
        self._constants: dict[Value, Const] = {}  # The values whose elements are all one known number.
        self.history, self.externals = History(), Externals()
        self.is_written_back = False  # Whether the node's result is later scattered or copied into a base.
        self.is_read_by_kernels = False  # Whether nothing seems to need the node's result in memory.
        self.begin("", Origin("", ""), [])

    def begin(self, name: str, origin: Origin, results: list[View | None]) -> None:
        self.origin = origin
        self.results = results  # The values that the node is to define, in their traced layouts.
        self.declined = ""  # Why no rule lowers the node.
        self._name, self._temporaries = name, 0

    @property
    def out(self) -> View:
        return next(result for result in self.results if result)

    @property
    def device(self) -> torch.device:
        return self.out.value.device

    def temporary(self, dtype: torch.dtype, layout: Layout, device: torch.device | None = None) -> Value:
        self._temporaries += 1
        return Value(f"{self._name}.{self._temporaries}", dtype, device or self.device, layout)

    def load(self, operand: Any, at: Sequence[Index] = (), dtype: torch.dtype | None = None) -> Expr:
        """A tensor's element at the coordinates `at`, broadcasting it as eager does; or a number."""
        require(dtype is None or fits(operand, dtype), "a number may be out of the range of the tensor's type")
        return self.converted(operand, at, dtype)

    def converted(self, operand: Any, at: Sequence[Index], dtype: torch.dtype | None) -> Expr:
        """Loads an operand like `load`, but a number that is out of range wraps or becomes infinite."""
        element: Expr
        if isinstance(operand, View) and operand.value.device != self.device:
            element = self._item(operand)
        elif isinstance(operand, View):
            require(operand.ndim <= len(at) and operand.layout.numel != 0)
            coordinates = map(_broadcast, at[len(at) - operand.ndim :], operand.sizes)
            element = Load.of(operand, list(coordinates))
        elif isinstance(operand, Number):
            element = Scalar(operand.host, operand.dtype)
        elif isinstance(operand, Symbolic):
            element = position(operand)
        else:
            require(isinstance(operand, bool | int | float) and dtype is not None)
            # Eager takes integers up to 2 ** 64, which must not wrap on their way to a float.
            is_float = isinstance(operand, float) or (dtype is not None and dtype.is_floating_point)
            element = const(operand, torch.float64 if is_float else torch.int64)
        return element.to(dtype) if dtype else element

    def widened(self, operand: View, at: Sequence[Index]) -> Expr:
        return self.load(operand, at, arithmetic_type(operand.dtype))

    def _item(self, scalar: View) -> Expr:
        if (known := self._constants.get(scalar.value)) and known.dtype == scalar.dtype:
            return known
        host = Host(self.temporary(scalar.dtype, scalar.layout).name)
        self.call(aten.item.default, (scalar,), returns=(Returned(host, ()),), reason="a GPU's kernel takes the number")
        return Scalar(host, torch.float64 if scalar.dtype.is_floating_point else torch.int64).to(scalar.dtype)

    def define(self, value: Value, body: Expr | Over) -> View:
        elements = value.elements
        at = axes(elements.sizes)
        if isinstance(body, Over):
            loops = iter(body.loops)
            at, body = tuple(0 if size == 1 else next(loops) for size in elements.sizes), body.body
        loops_used = loops_of(at)
        require(body.loops <= set(loops_used))
        self.computed.add(value)
        if isinstance(body := body.to(elements.dtype), Const):
            self._constants[value] = body
        self.nodes.append(
            Define(
                result=value,
                loops=loops_used,
                address=elements.layout.address(at),
                body=body,
                origins=(self.origin,),
            )
        )
        return value.whole()

    def copy(self, source: View, value: Value) -> View:
        """Define `value` as the elements of `source`, by a kernel if there can be one."""
        self.history.note_copy(value, source)
        if pair := self.copyable(value.whole(), source):
            return self.define(value, Load.of(pair[1], axes(pair[1].sizes)))
        empty = self.allocate(replace(value, name=f"{value.name}.empty"))
        self.call(aten.copy_.default, (value.whole(), source), updates={value: empty}, reason=NO_COPY_KERNEL)
        return value.whole()

    def allocate(self, value: Value) -> Value:
        """Define `value` with unspecified contents."""
        geometry, kind = (value.layout.sizes, value.layout.strides), {"dtype": value.dtype, "device": value.device}
        self.call(
            torch.empty_strided, geometry, kind, returns=(Returned(value.whole(), ()),), reason="it only allocates"
        )
        return value

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, **fields: Any) -> None:
        """Append a library call. `fields` are the other fields of `Call`."""
        fields.setdefault("reason", self.declined)
        args, kwargs = self.externals.as_data((tuple(args), kwargs or {}))
        named = name_of(function) or self.externals.add(function)
        self.nodes.append(Call(function=named, args=args, kwargs=kwargs, origin=self.origin, **fields))

    def compiles(self, *views: View) -> bool:
        """Whether one kernel can access all these tensors."""
        device = views[0].value.device
        return self.emitter_for(device) is not None and all(
            view.dtype in KERNEL_TYPES and not view.negated and view.value.device == device and view.layout.numel != 0
            for view in views
        )

    def copyable(self, target: View, source: View) -> tuple[View, View] | None:
        """Both views as a kernel takes them to copy one to the other, if one can."""
        if target.dtype == source.dtype in COMPLEX_TYPES and not (source.negated or target.negated):
            if target.conjugated != source.conjugated:
                return None
            target, source = target.as_real(), source.as_real()
        return (target, source) if self.compiles(target, source) else None

    def reduce(self, combiner: Combiner, body: Expr, keep: Sequence[Var], over: Sequence[Var]) -> Expr:
        """`body` combined over the loops `over`, as an expression in the loops `keep`."""
        return self.stored(Reduce(combiner, sorted_loops(over), body), keep) if over else body

    def stored(self, body: Expr, loops: Sequence[Var]) -> Expr:
        """Stores `body` in a temporary value, and returns the load of that."""
        value = self.temporary(body.dtype, Layout.over(loops))
        self.define(value, Over(loops, body))
        return Load.of(value.whole(), loops)

    def sum(self, body: Expr, keep: Sequence[Var], over: Sequence[Var]) -> Expr:
        return self.reduce("add", body, keep, over)

    def mean(self, body: Expr, keep: Sequence[Var], over: Sequence[Var]) -> Expr:
        return self.sum(body, keep, over) / position(iterations(over)).to(body.dtype)

    def moments(self, body: Expr, keep: Sequence[Var], over: Sequence[Var]) -> tuple[Expr, Expr]:
        """The mean, and the sum of squared deviations from it."""
        if not over:
            return body, body - body
        loops = sorted_loops(over)
        return self.stored(Moment("mean", loops, body), keep), self.stored(Moment("squares", loops, body), keep)

    def check(self, condition: Expr, error: type[Exception], message: str) -> None:
        if condition is not TRUE:
            loops, name = sorted_loops(condition.loops), name_of(error)
            assert name, f"a program cannot name {error}"
            self.nodes.append(Check(loops=loops, body=condition, error=name, message=message, origins=(self.origin,)))

    def lookup(self, index: Expr, size: Index, error: type[Exception], *, wraps: bool = False) -> Index:
        """A position along a dimension of `size`, from data. `wraps` counts negative ones from the end."""
        require(index.dtype in (torch.int32, torch.int64) and arithmetic.less(0, size))
        index, limit = index.to(torch.int64), position(size)
        if wraps:
            index = where(index < 0, index + limit, index)
        valid = (index >= 0) & (index < limit)
        extent = f" of size {size}" if isinstance(size, int) else ""
        self.check(valid, error, f"an index is out of bounds for a dimension{extent}")
        return 0 if size == 1 else Lookup(index, size)


def _broadcast(coordinate: Index, size: Index) -> Index:
    # Sizes that are spelled differently are equal or this one is 1. The minimum is right in both cases.
    if isinstance(coordinate, Var) and coordinate.extent != size:
        return arithmetic.minimum(coordinate, size - 1)
    return 0 if size == 1 else coordinate


def partition_loops(at: Sequence[Index], dims: Sequence[int]) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
    """The loops outside `dims` and the loops of `dims`."""
    chosen = {dim % max(len(at), 1) for dim in dims}
    return (
        loops_of([coordinate for dim, coordinate in enumerate(at) if dim not in chosen]),
        loops_of([coordinate for dim, coordinate in enumerate(at) if dim in chosen]),
    )


def replaced(at: Sequence[Index], dim: int, *coordinates: Index) -> tuple[Index, ...]:
    """`at` with these coordinates, or none, in place of the one of `dim`."""
    dim %= len(at)
    return (*at[:dim], *coordinates, *at[dim + 1 :])
