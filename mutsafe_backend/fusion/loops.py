"""Choosing, splitting, merging and matching the loops of statements."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch

from ..ir.arithmetic import ceildiv, exact_quotient, minimum, substitute
from ..ir.expr import Expr, Load, below
from ..ir.index import (
    Component,
    FloorDiv,
    Index,
    Mod,
    Var,
    by_varying_part,
    hint,
    stride_along,
    terms_of,
    variables,
)
from ..ir.layout import Layout, axes, iterations, sorted_loops
from ..ir.statements import Define, Statement, Store, roots_of
from ..ir.traversal import Rewriter, Substitution, guarded, postorder
from ..ir.values import Value


def all_loops(statements: Iterable[Statement]) -> list[Var]:
    return list(dict.fromkeys(var for statement in statements for var in (*statement.axes, *statement.reduced)))


def substituted(statements: Sequence[Statement], substitution: Substitution) -> list[Statement]:
    if all(var is new for var, new in substitution.items()):
        return list(statements)
    rewriter = Rewriter(substitution)
    return [statement.rewritten(rewriter) for statement in statements]


def indices_in(statements: Sequence[Statement]) -> list[Index]:
    nodes = postorder(roots_of(statements))
    addresses = [statement.address for statement in statements if isinstance(statement, Store)]
    return list(dict.fromkeys((*addresses, *(index for node in nodes for index in node.indices()))))


def outermost_first(loops: Iterable[Var], statements: Sequence[Statement]) -> list[Var]:
    """The order in which most bytes are accessed in sequence."""
    loads = dict.fromkeys(load for statement in statements for load in statement.loads)
    accesses: list[tuple[Index, float]] = [(load.address, load.dtype.itemsize) for load in loads]
    # A scattered store costs more than a scattered load.
    accesses += [(s.address, 1.5 * s.body.dtype.itemsize) for s in statements if isinstance(s, Store)]
    votes: dict[Var, list[tuple[float, float]]] = defaultdict(list)
    for address, size in accesses:
        weight = size * max(hint(iterations(variables(address))), 1)
        for var in variables(address):
            if stride := stride_along(address, var):
                votes[var].append((weight, math.log1p(abs(hint(stride)))))

    def typical_stride(var: Var) -> float:
        return sum(w * stride for w, stride in votes[var]) / sum(w for w, _ in votes[var]) if votes[var] else math.inf

    return sorted(loops, key=typical_stride, reverse=True)


def loop_order(statement: Statement) -> list[Var]:
    """The axes of a statement and the loops that it reduces, outermost first."""
    return outermost_first(all_loops([statement]), [statement])


def coalescing(statements: Sequence[Statement], *nests: tuple[str, Sequence[Var]]) -> dict[Var, Index]:
    """Merge neighbouring loops that every index runs through as one, and name them by the prefix of their nest."""
    indices = indices_in(statements)

    def continues(outer: Var, inner: Var) -> bool:
        strides = ((stride_along(index, outer), stride_along(index, inner)) for index in indices)
        return all(long is not None and short is not None and long == short * inner.extent for long, short in strides)

    substitution: dict[Var, Index] = {}
    for prefix, loops in nests:
        runs: list[list[Var]] = []
        for var in loops:
            if not runs or not continues(runs[-1][-1], var):
                runs.append([])
            runs[-1].append(var)
        for number, run in enumerate(runs):
            substitution |= {**dict.fromkeys(run, 0), run[-1]: Var(f"{prefix}{number}", iterations(run))}
    return substitution


def without_divisions(statement: Statement) -> Statement:
    """Split each loop that an index divides by a factor of its extent. Reshapes leave such divisions."""
    while split := next(_exact_splits(statement), None):
        var, inner, outer = split
        (statement,) = substituted([statement], {var: Var(f"{var}a", outer) * inner + Var(f"{var}b", inner)})
    return statement


def _exact_splits(statement: Statement) -> Iterator[tuple[Var, Index, Index]]:
    pending = indices_in([statement])
    while pending:
        for atom in itertools.chain.from_iterable(by_varying_part(pending.pop())):
            if isinstance(atom, FloorDiv | Mod):
                pending.append(atom.left)
                for var in variables(atom.left):
                    inner = (stride := stride_along(atom.left, var)) and exact_quotient(atom.right, stride)
                    outer = inner and exact_quotient(var.extent, inner)
                    if inner and outer and min(hint(inner), hint(outer)) > 1 and var not in statement.scanned:
                        yield var, inner, outer


class Chunks:
    """A loop cut into `count` chunks of at most `longest` iterations. The loop `number` runs over the chunks, and
    `within` over one of them."""

    def __init__(self, var: Var, longest: int) -> None:
        extent = var.extent
        # A step that divides the extent needs no mask, and lets producers fuse.
        factor = math.gcd(*terms_of(extent).values())
        divisors = (step for step in range(longest, longest // 4, -1) if factor % step == 0)
        step = max(divisors, key=lambda step: step & -step, default=longest)
        self.count = ceildiv(extent, step)
        self.number, self.within = axes((self.count, step), "chunk")
        self.length = minimum(step, extent - self.number * step)
        self.exists = below(self.number * step + self.within, extent)
        self._rewriter = Rewriter({var: self.number * step + self.within})

    def element(self, body: Expr) -> Expr:
        """`body` in these two loops. It is unspecified where `exists` is false."""
        return guarded(self._rewriter.expr(body), self.exists)


def set_aside(body: Expr, user: Statement, name: str, device: torch.device) -> Define:
    """A part of `user` as a value of its own, laid out in the order in which `user` runs."""
    loops = tuple(outermost_first(sorted_loops(body.loops), [user]))
    value = Value(name, body.dtype, device, Layout.over(loops))
    return Define(result=value, loops=loops, address=value.layout.address(loops), body=body, origins=(user.origin,))


def address_order(address: Index) -> list[Var] | None:
    """The axes of an address, outermost first, if it is linear in all of them."""
    strides = {var: stride_along(address, var) for var in variables(address) if not isinstance(var, Component)}
    if None in strides.values():
        return None
    return sorted(strides, key=lambda var: -abs(hint(strides[var] or 0)))


class Unifier:
    """Finds loops that serve two nests at once. Loops of the first nest stay as they are wherever possible."""

    def __init__(self, names: Iterator[str]) -> None:
        self._names = names
        self.first: dict[Var, Index] = {}
        self.second: dict[Var, Index] = {}

    def fresh(self, extent: Index) -> Var:
        return Var(next(self._names), extent)

    def match(self, first: Sequence[Var], second: Sequence[Var]) -> bool:
        """Make the n-th iteration of the one nest the n-th of the other, splitting loops where their extents differ."""
        ours, theirs = list(first), list(second)
        while ours and theirs:
            a, b = ours.pop(), theirs.pop()
            if a.extent == b.extent:
                self._replace(self.second, b, a, b in second)
            elif rest := exact_quotient(b.extent, a.extent):
                theirs.append(self.fresh(rest))
                self._replace(self.second, b, theirs[-1] * a.extent + a, b in second)
            elif rest := exact_quotient(a.extent, b.extent):
                ours.append(self.fresh(rest))
                inner = self.fresh(b.extent)
                self._replace(self.first, a, ours[-1] * b.extent + inner, a in first)
                self._replace(self.second, b, inner, b in second)
            else:
                return False
        return not ours and not theirs

    @staticmethod
    def _replace(substitution: dict[Var, Index], var: Var, new: Index, is_original: bool) -> None:
        if is_original:
            substitution[var] = new
        else:
            substitution.update({old: substitute(image, {var: new}) for old, image in substitution.items()})


def size_of(load: Load) -> int:
    """How many different elements the load typically reads."""
    return min(hint(iterations(load.loops)), hint(load.value.layout.numel))
