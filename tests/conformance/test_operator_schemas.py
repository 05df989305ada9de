"""Written arguments are matched to their schema through lists, optionals and keywords."""

import torch

from tests.support import conformance, ramp


@conformance
def test_list_argument_before_the_target(compile):
    """The target is the argument after the list, and readers keep their place among the writes."""

    @torch.library.custom_op("conformance::fold_into", mutates_args=["acc"])
    def fold_into(terms: list[torch.Tensor], acc: torch.Tensor) -> None:
        for term in terms:
            acc.mul_(2).add_(term)

    def f(a, b, acc):
        before = acc + 1
        fold_into([a, b], acc)
        between = acc + 1
        fold_into([acc, a], b)
        fold_into([b], acc)
        return before, between

    a, b, acc = ramp(4), -ramp(4) * 3, ramp(4) * 7
    return a, b, acc, compile(f)(a, b, acc)


@conformance
def test_keyword_only_target(compile):
    """Writes to a keyword-only target stay in order with built-in writes."""
    with torch.library._scoped_library("conformance_keyword", "FRAGMENT") as lib:
        lib.define("blend(Tensor x, *, float keep, Tensor(a!) into) -> ()")

        def blend(x, *, keep, into):
            into.mul_(keep).add_(x)

        lib.impl("blend", blend, "CompositeExplicitAutograd")

        def f(x, state):
            torch.ops.conformance_keyword.blend(x, keep=0.5, into=state)
            seen = state + 7
            state.sub_(4)
            torch.ops.conformance_keyword.blend(seen, keep=3.0, into=state)
            return seen

        x, state = ramp(4), ramp(4) * 10
        return x, state, compile(f)(x, state)


@conformance
def test_optional_target_present_and_absent(compile):
    """An optional target is written when given, and does not displace the next one when absent."""

    @torch.library.custom_op("conformance::advance", mutates_args=["log", "state"])
    def advance(log: torch.Tensor | None, state: torch.Tensor) -> torch.Tensor:
        if log is not None:
            log.add_(state)
        state.mul_(3).sub_(1)
        return state.sum()

    advance.register_fake(lambda log, state: state.new_empty(()))

    def f(log, state):
        first = advance(None, state)
        advance(log, state)
        return first, advance(None, log)

    log, state = ramp(3), ramp(3) * 2
    return log, state, compile(f)(log, state)


@conformance
def test_list_of_targets_then_one_of_them(compile):
    """A write to a list of views is ordered against later writes to their base."""

    @torch.library.custom_op("conformance::number_off", mutates_args=["targets"])
    def number_off(targets: list[torch.Tensor], step: int) -> None:
        for i, target in enumerate(targets):
            target.mul_(step).add_(i)

    def f(grid, other):
        number_off([grid[2], other, grid[0]], 2)
        seen = grid.sum(0)
        number_off([grid], -1)
        return seen

    grid, other = ramp(3, 4), ramp(2)
    return grid, other, compile(f)(grid, other)


@conformance
def test_custom_op_with_optional_list_target(compile):
    """An optional list of tensors declared as mutated is updated."""
    with torch.library._scoped_library("conformance_optional", "FRAGMENT") as lib:
        lib.define("charge(Tensor fee, Tensor(a!)[]? accounts) -> ()")

        def charge(fee, accounts):
            for account in accounts or []:
                account.sub_(fee)

        lib.impl("charge", charge, "CompositeExplicitAutograd")

        def f(fee, a, b):
            torch.ops.conformance_optional.charge(fee, [a, b])
            return a * b

        fee, a, b = ramp(3), ramp(3) * 10, ramp(3) * 20
        return a, b, compile(f)(fee, a, b)


@conformance
def test_a_list_given_as_out(compile):
    """Its tensors are written, and their version counters move."""

    def f(x, a, b):
        torch.split_with_sizes_copy(x * 2, [2, 3], out=[a, b])

    a, b = torch.zeros(2), torch.zeros(3)
    compile(f)(ramp(5), a, b)
    return a, b, a._version > 0, b._version > 0


@conformance
def test_a_number_copied_where_the_schema_says_tensor(compile):
    def f(x, counts, waves):
        x[1:].copy_(0.1)
        counts.copy_(2**40 + 1)
        waves.copy_(1j)
        return x + 1

    tensors = ramp(3), torch.zeros(2, dtype=torch.int64), torch.zeros(2, dtype=torch.complex64)
    return compile(f)(*tensors), tensors
