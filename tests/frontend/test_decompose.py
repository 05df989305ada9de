"""Stage 4 with the user's table: what is applied, what is repaired and what is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import get_decompositions
from torch._dynamo.exc import BackendCompilerFailed

from mutsafe_backend import DecompositionError, MutsafeWarning
from mutsafe_backend.errors import warn
from mutsafe_backend.frontend.decompose.driver import decompose
from mutsafe_backend.frontend.passes.mutation_check import check_mutations, updated_inputs
from tests.support import assert_matches_eager, assert_same, ramp
from tests.support.graphs import assert_values_are_truthful, calls, operators, traced

aten = torch.ops.aten


def applied(table, module):
    decomposed = decompose(module, table, fuses=lambda node: True, strict=False, warn=warn)
    check_mutations(decomposed, stage="test", updates=updated_inputs(module))
    return decomposed


def silu(x):
    return x * x.sigmoid()


def silu_in_place(x):
    return x.mul_(x.sigmoid())


def test_table_applies_recursively_and_leaves_the_original_alone():
    x = torch.randn(5)
    module = traced(F.silu, x)
    decomposed = applied({aten.silu.default: silu, aten.sigmoid.default: lambda x: 1 / (1 + (-x).exp())}, module)
    assert not {aten.silu.default, aten.sigmoid.default} & set(operators(decomposed))
    assert operators(module) == [aten.silu.default]
    assert_same(F.silu(x), decomposed(x))


def test_pieces_say_where_they_came_from():
    module = traced(F.silu, torch.randn(5))
    calls(module)[0].meta["stack_trace"] = "the user's line"
    pieces = calls(applied({aten.silu.default: silu, aten.sigmoid.default: lambda x: (x / 2).tanh() / 2 + 0.5}, module))
    assert {(piece.meta["original_aten"], piece.meta["stack_trace"]) for piece in pieces} == {
        (aten.silu.default, "the user's line")
    }


def test_like_calls_are_traced_once_and_get_storages_of_their_own():
    traces = []

    def counted(x):
        traces.append(x.shape)
        return silu(x)

    x = torch.randn(4, 4)
    module = traced(lambda x: (F.silu(x)[1], F.silu(x).t(), F.silu(F.silu(x)), F.silu(x[:2])), x)
    decomposed = applied({aten.silu.default: counted}, module)
    assert traces == [(4, 4), (2, 4)]
    assert_values_are_truthful(decomposed, x)


def test_calls_that_differ_in_a_constant_or_in_a_repeated_argument_are_told_apart():
    x, y = ramp(3, dtype=torch.int64), ramp(3, dtype=torch.int64) * 5
    module = traced(lambda x, y: (x - 1, x - 1.0, x - 2, x - x, x - y, y - x), x, y)
    assert_same(module(x, y), applied({aten.sub.Tensor: lambda a, b: a + -b}, module)(x, y))


def test_writes_to_temporaries_are_made_functional():
    def by_halves(x):
        out = x.clone()
        low, high = out.unsafe_chunk(2)
        low.mul_(x[:2].sigmoid())
        out[2:] *= high.sigmoid()
        return out

    x = torch.randn(4, 3)
    assert_same(F.silu(x), applied({aten.silu.default: by_halves}, traced(F.silu, x))(x))


def test_input_update_survives():
    x = torch.randn(4)
    decomposed = applied({aten.silu.default: silu}, traced(lambda x: x.copy_(F.silu(x)), x))
    wanted = F.silu(x)
    decomposed(x)
    assert_same(wanted, x)


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (silu_in_place, "silu_in_place of aten.silu.default writes its argument 'self'"),
        (lambda x: (x[0].zero_(), silu(x))[1], "writes its argument"),
        (lambda x: (x.detach().unsafe_split(1)[0].zero_(), silu(x))[1], "writes its argument"),
        (lambda x: silu(x.t_()).t(), "writes its argument"),
        (lambda x: silu(x)[:1], r"shape \(1, 3\).*operator returns.*shape \(2, 3\)"),
        (lambda x: silu(x).double(), "torch.float64"),
        (lambda x: (silu(x), x), "returns 2 results"),
        (lambda x: None, "returns None"),
        (lambda x, y: x, "raised TypeError"),
    ],
)
def test_bad_decomposition_is_refused(function, complaint):
    with pytest.raises(DecompositionError, match=complaint):
        applied({aten.silu.default: function}, traced(F.silu, torch.randn(2, 3)))


def test_refusal_comes_before_anything_runs_and_names_the_line(compile):
    def f(x):
        x.add_(1)
        return F.silu(x)

    x = ramp(3)
    with pytest.raises(BackendCompilerFailed, match=r"silu_in_place.*test_decompose.py:\d+: return F.silu") as caught:
        compile(f, options={"decompositions": {aten.silu: silu_in_place}})(x)
    assert isinstance(caught.value.inner_exception, DecompositionError)
    assert_same(ramp(3), x)


def test_view_must_stay_a_view():
    x = torch.randn(2, 3)
    module = traced(torch.t, x)
    assert_values_are_truthful(applied({aten.t.default: lambda x: x.permute(1, 0)}, module), x)
    with pytest.raises(DecompositionError, match="view of its argument"):
        applied({aten.t.default: lambda x: x.permute(1, 0).clone()}, module)


def test_not_implemented_keeps_the_operator():
    module = traced(F.silu, torch.randn(3))
    assert operators(applied({aten.silu.default: lambda x: NotImplemented}, module)) == [aten.silu.default]


@pytest.mark.parametrize(
    ("fn", "table"),
    [
        (lambda x: x * 1, {aten.mul.Tensor: lambda x, one: x}),
        (lambda x: x.clone(), {aten.clone.default: lambda x: x}),
        (F.silu, {aten.silu.default: lambda x: silu(x.contiguous())}),
        (F.silu, {aten.silu.default: lambda x: silu(torch.stack([x, x]))[1]}),
        (lambda x: tuple(x[:1].aminmax(dim=0)), {aten.aminmax.default: lambda x, dim: (x.sum(dim),) * 2}),
    ],
    ids=["argument", "own operator", "other strides", "part of a temporary", "one tensor twice"],
)
def test_results_get_the_operators_layout_and_freshness(fn, table):
    x = torch.randn(2, 3, 4).permute(2, 0, 1)
    module = traced(fn, x)
    decomposed = applied(table, module)
    assert_values_are_truthful(decomposed, x)
    wanted, got = module(x), decomposed(x)
    if isinstance(wanted, torch.Tensor):
        assert_same((x, wanted), (x, got))
    else:
        assert_same([x, *(each.contiguous() for each in wanted)], [x, *(each.contiguous() for each in got)])


@pytest.mark.parametrize(("start", "dynamic"), [(4, False), (0, False), (0, True)])
def test_scatter_keeps_the_strides_and_offset_of_its_input(start, dynamic):
    def slice_scatter(x, source, dim, start, end):
        out = x.clone()
        out[start:end] = source
        return out

    x, source = ramp(20)[start:16:2], -ramp(3)
    module = traced(lambda x, source: x.slice_scatter(source, 0, 1, 4), x, source, dynamic=dynamic)
    assert_same(module(x, source), applied({aten.slice_scatter.default: slice_scatter}, module)(x, source))


def test_torchs_own_mutating_decompositions_are_made_functional(target):
    def case(compile):
        norm, x = torch.nn.BatchNorm1d(4).eval(), torch.randn(4, 4, requires_grad=True)
        out = compile(lambda x: norm(x).t().diagonal_scatter(x[0]))(x)
        out.square().sum().backward()
        return out, x.grad, dict(norm.named_buffers())

    table = get_decompositions([aten._native_batch_norm_legit_no_training, aten.diagonal_scatter])
    assert_matches_eager(case, target=target, decompositions=table)


def test_constant_in_a_decomposition_is_fresh_on_every_call():
    module = traced(torch.ones_like, torch.randn(2))
    decomposed = applied({aten.ones_like.default: lambda x, **_: torch.tensor([1.0, 1.0])}, module)
    decomposed(torch.randn(2)).add_(1)
    assert_same(torch.ones(2), decomposed(torch.randn(2)))


@pytest.mark.parametrize(
    ("unsafe", "safe"),
    [
        (lambda x: x.unsafe_split(2), aten.split.Tensor),
        (lambda x: x.unsafe_split_with_sizes([1, 3]), aten.split_with_sizes.default),
        (lambda x: x.unsafe_chunk(2), aten.split.Tensor),
        (lambda x: [aten._unsafe_view(x, [2, 6])], aten.view.default),
    ],
)
def test_unsafe_views_become_safe_and_admit_that_they_alias(unsafe, safe):
    x = torch.randn(4, 3)
    decomposed = applied({}, traced(lambda x: [unsafe(x + n)[-1].t() for n in range(3)], x))
    assert safe in operators(decomposed)
    assert not [operator for operator in operators(decomposed) if "unsafe" in str(operator)]
    assert_values_are_truthful(decomposed, x)


def test_new_tensor_is_not_recorded_as_an_alias():
    x = torch.randn(2, 4, 3)
    assert_values_are_truthful(applied({}, traced(lambda x: F.channel_shuffle(x, 1)[1], x)), x)


def test_table_applies_in_subgraphs(compile):
    def f(x):
        return torch.cond(x.sum() > 0, F.silu, lambda x: F.silu(x) * 2, (x,))

    # A wrong decomposition, so that its use shows.
    compiled = compile(f, fullgraph=True, options={"decompositions": {aten.silu: lambda x: x.clone().add_(100)}})
    assert_same(ramp(3) + 100, compiled(ramp(3)))
    assert_same((100 - ramp(3)) * 2, compiled(-ramp(3)))


def test_symbolic_sizes(target):
    def mean(x, dims, keepdim=False):
        return x.sum(dims, keepdim).div_(x.size(dims[0]))

    def case(compile):
        f = compile(lambda x: x.mean([1]).sin(), dynamic=True)
        return [f(torch.randn(shape)) for shape in ((3, 5), (4, 9))]

    assert_matches_eager(case, target=target, decompositions={aten.mean.dim: mean})


def test_data_dependent_sizes_stay_bound(target):
    def masked_select(x, mask):
        return x[mask.nonzero()[:, 0]]

    def case(compile):
        f = compile(lambda x: (picked := x.masked_select(x > 0)).new_ones(picked.size(0) + 1).cumsum(0), fullgraph=True)
        return [f(ramp(6) - shift) for shift in (2, 5)]

    assert_matches_eager(case, target=target, decompositions={aten.masked_select.default: masked_select})


def test_pieces_bind_the_data_dependent_symbol_of_their_operator():
    module = traced(lambda x: x.masked_select(x > 0), torch.randn(6), dynamic=True)
    decomposed = applied({aten.masked_select.default: lambda x, mask: x[mask.nonzero()[:, 0]]}, module)
    (nonzero,) = decomposed.graph.find_nodes(op="call_function", target=aten.nonzero.default)
    assert list(nonzero.meta["unbacked_bindings"]) == list(calls(module)[-1].meta["unbacked_bindings"])


def test_guard_that_would_never_be_checked_keeps_the_operator():
    module = traced(F.silu, torch.randn(7), dynamic=True)
    calls(module)[0].meta["val"].fake_mode.shape_env.freeze()  # As it is when a backward graph is compiled.
    with pytest.warns(MutsafeWarning, match="no guard can check"):
        decomposed = applied({aten.silu.default: lambda x: silu(x) if x.size(0) > 4 else x * 0}, module)
    assert operators(decomposed) == [aten.silu.default]
