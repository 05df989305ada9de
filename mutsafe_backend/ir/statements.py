"""Statements: loop nests that define a value or check a condition.

A program holds them one by one; a kernel holds several over shared loops.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from .expr import TRUE, Aggregate, Attend, Combiner, Const, Expr, Load, Scalar, Scan, Switch, const, identity
from .index import Component, Index, Var, hint, variables
from .traversal import Rewriter, lookups_in, postorder
from .values import Host, Origin, Value

_Self = TypeVar("_Self", bound="Statement")


@dataclass(frozen=True, eq=False, kw_only=True)
class Statement:
    loops: tuple[Var, ...]
    body: Expr
    origins: tuple[Origin, ...]  # Of every operator that went into it; its own comes last.

    @property
    def origin(self) -> Origin:
        return self.origins[-1]

    @functools.cached_property
    def components(self) -> tuple[Var, ...]:
        return tuple(var for var in self.loops if isinstance(var, Component))

    @functools.cached_property
    def axes(self) -> tuple[Var, ...]:
        """The loops that it shares with the rest of its kernel."""
        return tuple(var for var in self.loops if not isinstance(var, Component))

    @functools.cached_property
    def instances(self) -> list[Any]:
        """A statement of the same type for each iteration of its components, in order."""
        if not self.components:
            return [self]
        points = itertools.product(*(range(hint(var.extent)) for var in self.components))
        return [self.rewritten(Rewriter(dict(zip(self.components, point)))) for point in points]

    @property
    def reduced(self) -> tuple[Var, ...]:
        """The loops that it combines over. In a program, an `Aggregate` is always a whole body."""
        body = self.body.cases[0] if isinstance(self.body, Switch) else self.body
        return body.over if isinstance(body, Aggregate) else ()

    @property
    def attends(self) -> bool:
        """Whether its loops have `Roles`, so that no pass may split, merge or share them."""
        return isinstance(self.body, Attend)

    @functools.cached_property
    def scanned(self) -> tuple[Var, ...]:
        """The loop that the statement scans along, if any. In a program, a `Scan` is a whole body but for a cast."""
        steps = (node.step for node in self.nodes if isinstance(node, Scan))
        return tuple(dict.fromkeys(var for step in steps for var in variables(step)))

    @property
    def scatters(self) -> bool:
        """Whether several iterations may write to one address."""
        return isinstance(self, Update) and bool(self.combiner or lookups_in(self.address))

    def roots(self) -> tuple[Expr, ...]:
        """All expressions that it evaluates."""
        return (self.body,)

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return list(postorder(self.roots()))

    @functools.cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @property
    def hosts(self) -> list[Host]:
        return [node.host for node in self.nodes if isinstance(node, Scalar)]

    def rewritten(self: _Self, rewriter: Rewriter) -> _Self:
        return replace(self, loops=rewriter.loops(self.loops), body=rewriter.expr(self.body))


@dataclass(frozen=True, eq=False, kw_only=True)
class Check(Statement):
    """Raises `error` unless `body` is true in every iteration."""

    error: str  # The name of an exception, such as "builtins.IndexError".
    message: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Store(Statement):
    """Writes `body` to `result` at `address`, which counts in elements of the body's dtype."""

    result: Value
    address: Index

    @functools.cached_property
    def addresses(self) -> Collection[Index]:
        """Where one iteration of its axes writes."""
        return dict.fromkeys(instance.address for instance in self.instances)

    def roots(self) -> tuple[Expr, ...]:
        return (self.body, *(lookup.source for lookup in lookups_in(self.address)))

    def rewritten(self: _Self, rewriter: Rewriter) -> _Self:
        assert isinstance(self, Store)
        return replace(Statement.rewritten(self, rewriter), address=rewriter.index(self.address))

    @property
    def element(self) -> Load:
        """The load of the element that this iteration stores."""
        return Load(self.result, self.address, TRUE, self.body.dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class Define(Store):
    """A store that gives every element of `result`, each once. `reason` is set on a copy that eager does not make."""

    reason: str | None = None

    def iteration_of(self, address: Index) -> dict[Var, Index]:
        """Its loops in the iteration that stores to `address`. The result's layout must be nested."""
        layout = self.result.elements.layout
        return dict(zip(self.loops, (c for c, size in zip(layout.coordinates(address), layout.sizes) if size != 1)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Update(Store):
    """A store whose `result` is `destination`, but for the elements written where `mask` holds.

    With a combiner the body is combined with what is there, once for every iteration, so repeated
    addresses accumulate. Without one the last iteration wins on a CPU, and any on a GPU, as in eager.
    """

    destination: Value
    mask: Expr = TRUE
    combiner: Combiner | None = None

    def roots(self) -> tuple[Expr, ...]:
        return (*super().roots(), self.mask)

    def rewritten(self: _Self, rewriter: Rewriter) -> _Self:
        assert isinstance(self, Update)
        return replace(Store.rewritten(self, rewriter), mask=rewriter.expr(self.mask))


@dataclass(frozen=True, eq=False, kw_only=True)
class Partial(Store):
    """The first half of a reduction down the rows `over`, which are among its loops.

    The rows are taken in runs of `run`, in the kernel's order. Run number p combines its bodies into
    `result` at `p * result.layout.strides[0] + address`, starting from the combiner's identity. So
    every element of `result` is defined, and a later statement combines the runs.

    If all its axes are rows it is a histogram: a scatter, of whose destination each run has a private copy.
    """

    over: tuple[Var, ...]
    combiner: Combiner
    run: Index

    @property
    def is_histogram(self) -> bool:
        return len(self.over) == len(self.axes)

    @property
    def neutral(self) -> Const:
        """What each run starts from. Added to an element that a scatter misses, -0.0 keeps even the sign of a zero."""
        is_negative_zero = self.is_histogram and self.combiner == "add"
        return const(-0.0, self.body.dtype) if is_negative_zero else identity(self.combiner, self.body.dtype)

    def rewritten(self: _Self, rewriter: Rewriter) -> _Self:
        assert isinstance(self, Partial)
        return replace(Store.rewritten(self, rewriter), over=rewriter.loops(self.over))


class Roles(NamedTuple):
    """The loops of a statement whose body is an `Attend`.

    No key's or value's element varies with the `query`. Only the value does with the `feature`, which it alone brings.
    """

    attend: Attend
    heads: tuple[Var, ...]
    query: Var
    key: Var
    feature: Var | None

    @staticmethod
    def of(statement: Statement) -> Roles:
        attend, loops = statement.body, list(statement.loops)
        assert isinstance(attend, Attend)
        feature = None if attend.value is None else loops.pop()
        return Roles(attend, tuple(loops[:-1]), loops[-1], attend.over[0], feature)


def origins_of(statements: Iterable[Statement]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for statement in statements for origin in statement.origins))


def roots_of(statements: Iterable[Statement]) -> list[Expr]:
    return [root for statement in statements for root in statement.roots()]
