"""A product, a softmax and a product are one kernel, whether written out or behind `flex_attention`."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from mutsafe_backend import MutsafeWarning
from mutsafe_backend.diagnostics.record import recording
from tests.support import Compiler, assert_same
from tests.support.plans import kernels, library_calls

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture
def run(compile, target):
    """Compares a program with eager, and checks how many attentions are fused."""
    if target == "aten":
        pytest.skip("there are no kernels")

    def run(program, *calls, fused=1, **settings):
        compiled = compile(program, **settings)
        with recording() as compilations:
            for args in calls:
                expected, actual = ([each.clone() for each in args] for _ in range(2))
                assert_same([program(*expected), expected], [compiled(*actual), actual])
        count = sum(kernel.statements[0].attends for kernel in kernels(compilations))
        assert count == fused
        assert not (count and {"aten.bmm.default", "aten.mm.default"} & set(library_calls(compilations)))
        return compilations

    return run


def operands(queries=70, keys=133, depth=24, features=40, heads=(2, 3), dtype=torch.float32):
    torch.manual_seed(0)
    shapes = ((queries, depth), (keys, depth), (keys, features))
    return [torch.randn(*heads, *shape).to(dtype) for shape in shapes]


def future(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)


def causal(q, k, v):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill(future(scores), -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("sizes", [(33, 33, 2, 33, ()), (64, 300, 64, 16, (1, 2)), (200, 65, 17, 35, (70,))], ids=str)
def test_every_remainder_of_the_tiles(sizes, run):
    run(causal, operands(*sizes))


def test_sizes_may_be_dynamic(run):
    run(causal, operands(), operands(129, 40, 7, 3, (4, 2)), operands(2, 300, 50, 9), dynamic=True)


@pytest.mark.parametrize(
    "score",
    [
        lambda q, k, x: 5 * (q @ k.mT / 5).tanh(),
        lambda q, k, x: (s := q @ k.mT) * s.sigmoid() + x,
        lambda q, k, x: (q @ k.mT).masked_fill(x.gt(1)[:, :1], -1e9) + x[0, 0].mT.contiguous().mT,
        lambda q, k, x: torch.where(x[:, :1, :1] > 0, q @ k.mT, -math.inf),
        lambda q, k, x: q[..., :8] @ k[..., :8].mT - (q[..., 8:] @ k[..., 8:].mT).abs() * x.half(),
        lambda q, k, x: torch.einsum("bhid,bhjd->bhij", q * 0.2, k[:, :1].expand_as(k)),
        lambda q, k, x: q @ k.mT + x[0, 0, 0][(torch.arange(70)[:, None] - torch.arange(133)).abs()],
    ],
)
def test_scores_with_masks_biases_and_two_products(score, run):
    run(lambda q, k, v, x: score(q / 4, k, x).softmax(-1) @ v, [*operands(), torch.randn(2, 3, 70, 133)])


@pytest.mark.parametrize(
    ("program", "fused"),
    [
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, 3),
        (lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v, 3),
        (lambda q, k, v: (q @ k.mT).softmax(-1)[..., :50] @ v[..., :50, :], 3),
        (lambda q, k, v: (q @ k.mT).softmax(-1).bfloat16().float() @ v.mul(1e-3), 3),
        (lambda q, k, v: ((scores := q @ k.mT).softmax(-1) @ v, scores.amax(-2)), 2),
        (lambda q, k, v: (q @ k.mT).log_softmax(-1).exp() @ v, 3),
        (lambda q, k, v: (e := (q @ k.mT / 2).exp().tril()) @ v / e.sum(-1, keepdim=True), 2),
        (lambda q, k, v: (q @ k.mT).flatten(-2).softmax(-1).view(2, 3, 70, 70) @ v, 0),
        (lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights), 0),
        (lambda q, k, v: ((scores := q @ k.mT).softmax(-1) @ v, scores.argmax(-1)), 0),
        (lambda q, k, v: torch.nn.functional.silu(q @ k.mT) @ v, 0),
    ],
)
def test_other_readers_of_the_scores_compute_them_again_or_keep_them_stored(program, fused, run):
    q, k, v = operands(keys=70)
    run(program, [q / 4, k, v], fused=fused)


@pytest.mark.parametrize("softmax", [torch.softmax, torch.ops.aten._safe_softmax.default])
def test_nans_infinities_and_rows_that_see_nothing(softmax, run):
    q, k, v = operands(150, 150, heads=(6,))
    hidden = future(q @ k.mT)
    hidden[5] = True
    q[0, 80, 0], k[1, 140, 0], k[2, 70, 3], v[3, 149, 1], v[4, 66, 2] = math.nan, math.nan, math.inf, math.nan, math.inf
    run(lambda q, k, v, hidden: softmax((q @ k.mT / 8).masked_fill(hidden, -math.inf), -1) @ v, [q, k, v, hidden])


def test_a_result_may_overwrite_an_operand(run):
    def program(q, k, v):
        q.copy_(causal(q, k, v))
        v += causal(q, k, v)

    run(program, operands(70, 70, 40, 40), fused=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_no_further_from_the_exact_result_than_eager(dtype, compile, run):
    given = operands(dtype=dtype)
    exact = flex_attention(*(each.double() for each in given))
    with recording() as compilations:
        eager, compiled = ((each(*given) - exact).norm() for each in (flex_attention, compile(flex_attention)))
    assert compiled <= 1.01 * eager and not library_calls(compilations)


def test_training_keeps_eagers_gradients(compile, run):
    def train(function):
        given = [each.requires_grad_() for each in operands()]
        return torch.autograd.grad(function(*given).square().sum(), given)

    assert_same(train(causal), train(compile(causal)))


def test_flex_attention_in_two_layers_with_grouped_heads_and_captured_tensors(run, device):
    documents, slopes = torch.arange(150) // 47, torch.rand(4)
    within = create_block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, 150, 150, device=device)
    window = create_block_mask(lambda b, h, i, j: (i > j) & (i - j < 30 + h), None, 4, 150, 150, device=device)

    def program(q, k, v):
        q = flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i) / 20, within, enable_gqa=True)
        return flex_attention(q, k, v, lambda s, b, h, i, j: s.tanh() + b, window, scale=0.3, enable_gqa=True)

    q, (_, k, v) = torch.randn(2, 150, 4, 16).transpose(1, 2), operands(1, 150, 16, 16, (2, 2))
    compilations = run(program, [q, k, v], fused=2)
    assert "flex_attention" not in str(library_calls(compilations))


def test_two_score_functions_on_equal_shapes_stay_apart(run):
    def program(q, k, v):
        return [flex_attention(q, k, v, mod) for mod in (lambda s, *at: s * 2, lambda s, *at: -s)]

    run(program, operands(), fused=2)


def test_flex_attention_with_dynamic_lengths(run):
    def program(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(i >= j, s, -math.inf))

    run(program, operands(), operands(90, 50), dynamic=True)


def test_flex_attention_with_its_statistics_or_one_query(run):
    run(lambda q, k, v: flex_attention(q, k, v, return_aux=AuxRequest(lse=True)), operands(), fused=3)
    run(flex_attention, operands(queries=1), fused=0)


def test_flex_attention_at_a_second_length(run):
    run(flex_attention, operands(48, 48), operands(70, 70), operands(90, 90), fused=2)


def test_flex_attention_that_cannot_be_traced_says_so_and_is_right(compile, target, run):
    given = operands(dtype=torch.float64)
    with pytest.raises(Exception, match=r"UnsupportedError: under `strict`.*runs unfused"):
        compile(flex_attention)(*given)
    with pytest.warns(MutsafeWarning, match="runs unfused"):
        assert_same(flex_attention(*given), Compiler(target=target)(flex_attention)(*given))


def test_a_mask_is_looked_through_once_for_all_heads_and_layers(run):
    compilations = run(lambda q, k, v: causal(causal(q, k, v), k, v), operands(200, 200, 24, 24), fused=2)
    stores = (store for kernel in kernels(compilations) for store in kernel.stores)
    assert sorted(s.result.layout.numel for s in stores if s.result.dtype == torch.int32) == [4 * 4, 2 * 3 * 4]


@pytest.fixture
def flex_trains_anywhere(monkeypatch):
    """Eager has a backward for every device, and only refuses to start on a CPU."""
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda query, key, value: None)


def gradients(function, given):
    given = [each.clone().requires_grad_() for each in given]
    results = function(*given)
    return results, torch.autograd.grad(sum(each.float().sin().sum() for each in results), given)


@pytest.mark.parametrize("dynamic", [False, True])
def test_flex_attention_trains_without_storing_its_scores(dynamic, flex_trains_anywhere, compile, run, device):
    window = create_block_mask(lambda b, h, i, j: (i > j) & (i - j < 40), None, None, 150, 170, device=device)

    def program(q, k, v):
        capped, lse = lambda s, b, h, i, j: 3 * (s / 3).tanh() + h * j / 99, AuxRequest(lse=True)
        result, statistics = flex_attention(q, k, v, capped, window, enable_gqa=True, return_aux=lse)
        return result, statistics.lse[..., 1:]  # The first query sees no key.

    given = torch.randn(1, 4, 150, 24), *operands(1, 170, 24, 40, (1, 2))[1:]
    with recording() as compilations:
        assert_same(gradients(program, given), gradients(compile(program, dynamic=dynamic), given))
    assert sum(kernel.statements[0].attends for kernel in kernels(compilations)) == 6
    assert not library_calls(compilations)
    assert max(s.result.bytes_hint for kernel in kernels(compilations) for s in kernel.stores) < 4 * 4 * 150 * 170 / 3


def test_flex_attention_trains_a_captured_bias(flex_trains_anywhere, compile, run):
    def program(q, k, v, slopes):
        return [flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i) / 50)]

    given = *operands(), torch.rand(3)
    assert_same(gradients(program, given), gradients(compile(program), given))
