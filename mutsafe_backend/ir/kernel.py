"""Kernels: statements that share their loops."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch

from .expr import Expr, Load, Product, Scalar, Scan
from .index import Index, Lookup, Symbol, Var, estimator, leaves_of
from .layout import iterations
from .statements import Check, Partial, Statement, Store, origins_of, roots_of
from .traversal import Rewriter, postorder
from .values import Origin, Value


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """Statements over parallel and reduction axes, each listed outermost first.

    One iteration of the parallel axes is a row. Rows may run in any order and at once. Every `Reduce`
    runs over all the reduction axes and may be used anywhere in its row, inside other reductions too.
    Every `Scan` runs along the one reduction axis, and all in one direction. Every `Partial` runs over
    all the rows, with one `run`. A kernel with none of these has no reduction axes. A store's loops are
    the parallel axes, or all axes, and any `Component`s of its own; a check may have any axes. An `Attend`
    is alone in its kernel.

    No statement loads what another stores. An iteration does all its loads before any of its stores,
    and a row does all its reductions before any of its stores. A store to a `delayed` value waits for the
    loads of all iterations that are at most `lag` away along the first axis, taken as a circle. No other
    order is promised, and that is all that a plan may rely on when it lets a kernel write where it reads.
    """

    name: str  # An identifier made of its operators' names.
    device: torch.device
    parallel_axes: tuple[Var, ...]
    reduction_axes: tuple[Var, ...]
    statements: tuple[Statement, ...]
    delayed: frozenset[Value] = frozenset()
    lag: int = 0
    is_unrolled: bool = False  # Whether short loops were written out, be it only for values that it never stores.

    @property
    def runs_alone(self) -> bool:
        """Whether it needs a batch of its own: to tell which check failed, or to make its last delayed stores."""
        return bool(self.checks or self.delayed)

    @functools.cached_property
    def by_instance(self) -> Kernel:
        """The kernel with a store for each iteration of a store's components, as schedules take it."""
        statements = tuple(each for statement in self.statements for each in statement.instances)
        return self if statements == self.statements else replace(self, statements=statements)

    @property
    def axes(self) -> tuple[Var, ...]:
        return (*self.parallel_axes, *self.reduction_axes)

    @property
    def arity(self) -> int:
        """How many arguments a launch gives it."""
        return len(self.values) + len(self.symbols) + len(self.scalars)

    def typical(self, size: Index) -> int:
        """What a size is likely to be in the calls whose speed matters."""
        return estimator(iterations(self.axes))(size)

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        """Every expression once, after its children."""
        return list(postorder(roots_of(self.statements)))

    @property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @property
    def scans(self) -> list[Scan]:
        return [node for node in self.nodes if isinstance(node, Scan)]

    @property
    def stores(self) -> list[Store]:
        return [statement for statement in self.statements if isinstance(statement, Store)]

    @property
    def checks(self) -> list[Check]:
        return [statement for statement in self.statements if isinstance(statement, Check)]

    @property
    def partials(self) -> list[Partial]:
        return [statement for statement in self.statements if isinstance(statement, Partial)]

    @property
    def origins(self) -> list[Origin]:
        return list(origins_of(self.statements))

    @property
    def indices(self) -> list[Index]:
        """Every index that an iteration evaluates."""
        return [*(index for node in self.nodes for index in node.indices()), *(s.address for s in self.stores)]

    @property
    def factors(self) -> tuple[list[Expr], list[Expr]] | None:
        """The small and the large factor of each `Product`. None if there are none, or simplifying has merged two."""
        pairs = [node.factors for node in self.nodes if isinstance(node, Product)]
        if not pairs or None in pairs:
            return None
        return [pair[0] for pair in pairs if pair], [pair[1] for pair in pairs if pair]

    def rewritten(self, rewriter: Rewriter) -> Kernel:
        return replace(self, statements=tuple(statement.rewritten(rewriter) for statement in self.statements))

    # A kernel is launched with a tensor for each of `values`, then `symbols`, then `scalars`.

    @functools.cached_property
    def values(self) -> list[Value]:
        return list(dict.fromkeys((*(load.value for load in self.loads), *(store.result for store in self.stores))))

    @functools.cached_property
    def symbols(self) -> list[Symbol]:
        indices = [*(var.extent for var in self.axes), *self.indices]
        indices += [leaf.extent for index in indices for leaf in leaves_of(index) if isinstance(leaf, Lookup)]
        indices += [partial.result.layout.strides[0] for partial in self.partials]
        return list(dict.fromkeys(leaf for index in indices for leaf in leaves_of(index) if isinstance(leaf, Symbol)))

    @functools.cached_property
    def scalars(self) -> list[Scalar]:
        return [node for node in self.nodes if isinstance(node, Scalar)]
