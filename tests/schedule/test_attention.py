"""Attention with a few queries is generated on a CPU, and copies neither the cache nor its grouped heads."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attention

from mutsafe_backend.diagnostics.record import recording
from tests.support import assert_same
from tests.support.plans import copies, kernels, library_calls

fused_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@pytest.fixture(autouse=True)
def on_a_cpu(target, device):
    if target == "aten" or device != "cpu":
        pytest.skip("only a CPU's attention is generated")
    torch.manual_seed(0)


def operands(batches=2, heads=6, shared=6, queries=1, length=37, depth=24, dtype=torch.float32):
    query = torch.randn(batches, queries, heads, depth, dtype=dtype).transpose(1, 2)
    return query, *(torch.randn(batches, shared, length, depth, dtype=dtype) for _ in range(2))


@pytest.mark.parametrize(
    "sizes",
    [{}, {"batches": 1, "heads": 1, "shared": 1}, {"shared": 2, "queries": 3}, {"shared": 1, "length": 600}],
    ids=str,
)
@pytest.mark.parametrize("mask", [None, torch.bool, torch.float32], ids=str)
def test_groups_masks_and_scales(sizes, mask, compile):
    def program(q, k, v, bias):
        return attention(q, k, v, bias, enable_gqa=True, scale=0.3 if mask is torch.bool else None)

    q, k, v = operands(**sizes)
    bias = torch.randn(len(q), 1, q.shape[2], k.shape[2])
    bias = {None: None, torch.bool: bias > 0, torch.float32: bias[0, 0]}[mask]
    with recording() as compilations:
        assert_same(program(q, k, v, bias), compile(program)(q, k, v, bias))
    assert not library_calls(compilations)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_no_further_from_the_exact_result_than_eager(dtype, compile):
    given = operands(dtype=dtype)
    exact = attention(*(each.double() for each in given))
    with recording() as compilations:
        eager, compiled = ((each(*given) - exact).norm() for each in (attention, compile(attention)))
    assert compiled <= eager and not library_calls(compilations)


def test_rows_that_see_no_key_and_nans(compile):
    q, k, v = operands(batches=5)
    mask = torch.zeros(5, 1, 1, 37)
    mask[0], mask[1:, ..., 20:], mask[4, ..., 3] = -math.inf, -math.inf, math.inf
    k[1, 0, 30, 0], v[2, 1, 30, 5], q[3, 2, 0, 0] = math.nan, math.nan, math.nan

    def program(q, k, v, mask):
        result, logarithms = fused_attention(q, k, v, attn_mask=mask)
        return result, logarithms[:4]  # After an infinite score eager's may be infinite or NaN.

    assert_same(program(q, k, v, mask), compile(program)(q, k, v, mask))


def test_a_decode_step_with_repeated_heads_copies_nothing(compile):
    def step(q, keys, values, new, place):
        keys.index_copy_(2, place, new)
        values.index_copy_(2, place, -new)
        k, v = (each[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for each in (keys, values))
        return attention(q, k, v, torch.arange(keys.shape[2]) <= place[:, None])

    q, *cache = operands(shared=2, length=100)
    ours, rest = [each.clone() for each in cache], (torch.randn(2, 2, 1, 24), torch.tensor([60]))
    with recording() as compilations:
        assert_same([step(q, *cache, *rest), cache], [compile(step)(q, *ours, *rest), ours])
    assert not library_calls(compilations) and not copies(compilations)
    assert max(s.result.layout.numel for kernel in kernels(compilations) for s in kernel.stores) == cache[0].numel()


def test_a_growing_cache(compile):
    compiled = compile(attention, dynamic=True)
    with recording() as compilations:
        for length in (37, 2, 1500):
            given = operands(length=length)
            assert_same(attention(*given), compiled(*given))
    assert len(compilations) == 1 and not library_calls(compilations)


def test_atens_backward_takes_the_generated_results(compile):
    def train(function):
        torch.manual_seed(0)
        given = [each.clone().requires_grad_() for each in operands(queries=2)]
        return torch.autograd.grad(function(*given).square().sum(), given)

    assert_same(train(attention), train(compile(attention)))


@pytest.mark.parametrize(("queries", "is_causal"), [(16, False), (2, True)])
def test_many_queries_and_causal_attention_stay_atens(queries, is_causal, compile):
    given = operands(queries=queries)
    with recording() as compilations:
        assert_same(*(each(*given, is_causal=is_causal) for each in (attention, compile(attention))))
    assert library_calls(compilations) == [str(fused_attention.default)]
