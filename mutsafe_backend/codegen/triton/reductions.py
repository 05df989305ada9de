"""Combining a block along one axis, at once or in the steps of a loop."""

from collections.abc import Sequence

from ...ir.expr import Combiner, Expr, Op, Reduce, identity
from ...ir.index import Var
from ...ir.kernel import Kernel
from . import operations
from .body import Body


def padded(body: Body, combiner: Combiner, term: Expr, axis: Var) -> str:
    """`term`, with the identity beyond the end of `axis`."""
    return f"tl.where({axis}_ok, {body.names[term]}, {operations.constant(identity(combiner, term.dtype))})"


def reduce_at_once(body: Body, node: Reduce, axis: Var) -> str:
    total = body.reduce(node.combiner, padded(body, node.combiner, node.body, axis), axis)
    # Eager's sums start from 0.0, so they are never -0.0.
    return body.assign(f"{total} + 0.0" if node.combiner == "add" and node.dtype.is_floating_point else total)


class Accumulator:
    """A block of `axes` that each step of a loop is combined into, element by element.

    A floating-point sum `is_long` if its rounding errors could add up. It then carries them along.
    """

    def __init__(self, body: Body, combiner: Combiner, term: Expr, axes: Sequence[Var], *, is_long: bool) -> None:
        self.body, self.combiner, self.term = body, combiner, term
        neutral = operations.constant(identity(combiner, term.dtype), body.shape(axes))
        self.total = body.assign(neutral, "total")
        may_drift = is_long and combiner == "add" and term.dtype.is_floating_point
        self.error = body.assign(neutral, "error") if may_drift else None

    def step(self, axis: Var) -> None:
        total, error, term = self.total, self.error, padded(self.body, self.combiner, self.term, axis)
        if error:
            self.body.add(f"{total}, {error} = add_compensated({total}, {error}, {term})")
        else:
            self.body.add(f"{total} = {self.combiner}({total}, {term})")

    def finish(self, axis: Var) -> str:
        return self.body.assign(self.body.reduce(self.combiner, self.total, axis))


class SoftmaxAccumulator(Accumulator):
    """The maximum of `term`, and in the same pass the sum of `exp(term - maximum)`, which it names at the end."""

    def __init__(self, body: Body, term: Expr, normalizer: Reduce, axes: Sequence[Var]) -> None:
        super().__init__(body, "maximum", term, axes, is_long=False)
        self.normalizer = normalizer
        self.sum = body.assign(operations.constant(identity("add", term.dtype), body.shape(axes)), "sum")

    def step(self, axis: Var) -> None:
        term = padded(self.body, self.combiner, self.term, axis)
        self.body.add(f"{self.total}, {self.sum} = add_exponential({self.total}, {self.sum}, {term})")

    def finish(self, axis: Var) -> str:
        peak = super().finish(axis)
        rescaled = f"{self.sum} * libdevice.exp({self.total} - {peak})"
        self.body.names[self.normalizer] = self.body.assign(self.body.reduce("add", rescaled, axis))
        return peak


def softmax_normalizers(kernel: Kernel) -> dict[Reduce, Reduce]:
    """The sum of `exp(x - peak)`, for each `peak` that is the maximum of `x`."""
    found = {}
    for node in kernel.nodes:
        match node:
            case Reduce("add", _, Op("exp", (Op("sub", (x, Reduce("maximum") as peak)),))) if peak.body is x:
                found[peak] = node
    return found
