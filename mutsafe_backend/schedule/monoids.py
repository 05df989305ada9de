"""What each way of accumulating computes, in the IR's own expressions, so that it is written once for all targets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..ir.expr import AttentionForm, Combiner, Const, Expr, apply, const, identity, where
from ..ir.loops import Accumulate, Assign, Instruction, Monoid, Schedule, transform


def identities(step: Accumulate) -> tuple[Const, ...]:
    """The state before any term. The first of these also makes a tuple of terms count for nothing."""
    dtype = step.state[0].dtype
    if step.monoid == "softmax":
        return identity("maximum", dtype), const(0, dtype)
    return (identity(step.monoid, dtype),)


def combine(monoid: Monoid, earlier: Sequence[Expr], later: Sequence[Expr]) -> tuple[Expr, ...]:
    a, b = earlier[0], later[0]
    match monoid:
        case "cummin" | "cummax":
            return (where((b <= a if monoid == "cummin" else b >= a) | b.ne(b), b, a),)
        case "logaddexp":
            return (apply("log1p", _ratio(a, b)) + apply("maximum", a, b),)
        case "softmax":
            ratio, ours, theirs = _ratio(a, b), earlier[1], later[1]
            return apply("maximum", a, b), where(b > a, ratio * ours + theirs, ours + ratio * theirs)
    return (apply(monoid, a, b),)


def fold(monoid: Monoid, terms: Sequence[Expr], across: Callable[[Combiner, Expr], Expr]) -> tuple[Expr, ...]:
    """The state that many lanes of `terms` come to. `across` combines the lanes of one expression."""
    if monoid == "softmax":
        peak = across("maximum", terms[0])
        return peak, across("add", _ratio(terms[0], peak) * terms[1])
    assert monoid not in ("cummin", "cummax", "logaddexp"), "only scans have these"
    return (across(monoid, terms[0]),)


def rescaling(peak: Expr, higher: Expr) -> tuple[Expr, Expr]:
    """Once attention's running maximum has grown: what to subtract from scores, and the factor for earlier sums."""
    shift = where(higher.eq(-math.inf), 0, higher)
    return shift, apply("exp", peak - shift)


def normalizer(form: AttentionForm, total: Expr) -> Expr:
    """The factor for attention's weighted sums, given the `total` of its weights."""
    return 1 / (where(total.eq(0), 1, total) if form == "safe_softmax" else total)


def spell_out_monoids(schedule: Schedule) -> Schedule:
    """Turns each `Accumulate` into an assignment, once no rewrite is left to regroup it."""

    def assignment(step: Instruction) -> list[Assign] | None:
        if not isinstance(step, Accumulate):
            return None
        terms = [term.to(part.dtype) for term, part in zip(step.terms, step.state)]
        return [Assign(step.state, combine(step.monoid, step.state, terms))]

    return replace(schedule, body=transform(schedule.body, assignment))


def _ratio(a: Expr, b: Expr) -> Expr:
    """The smaller of `exp(a)` and `exp(b)` over the larger. Two equal infinities are not NaN apart."""
    return apply("exp", where(a.eq(b), 0.0, -apply("abs", a - b)))
