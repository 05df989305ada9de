"""Matrix products with few rows are kernels, together with the work before and after them."""

import pytest
import torch
import torch.nn.functional as F

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.lowering.ops import matmul
from mutsafe_backend.quirks.kernel_probe import int4_block
from tests.support import assert_same
from tests.support.plans import copies, kernels, library_calls


def whole_numbers(*sizes, dtype=torch.float32):
    """Their sums are exact in any order, so a wrong term cannot hide in the tolerance."""
    return torch.randint(-3, 4, sizes).to(dtype)


@pytest.fixture
def run(compile, target, device, monkeypatch):
    """Compares a program with eager, and returns what was compiled."""
    if target == "aten":
        pytest.skip("there are no kernels")
    monkeypatch.setattr(matmul, "PRODUCT_DEVICES", {torch.device(device).type})

    def run(program, *args, **settings):
        expected, actual = ([each.clone() for each in args] for _ in range(2))
        with recording() as compilations:
            assert_same([program(*expected), expected], [compile(program, **settings)(*actual), actual])
        return compilations

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_remainder_of_rows_columns_and_terms(dtype, run):
    shapes = [(1, 2, 16), (2, 67, 45), (7, 603, 130), (15, 37, 67)]
    operands = [whole_numbers(*each, dtype=dtype) for m, n, k in shapes for each in ((m, k), (n, k), (k, n))]

    def program(*operands):
        triples = zip(operands[::3], operands[1::3], operands[2::3])
        return [(x @ along.t(), x @ across, along @ x.t()) for x, along, across in triples]

    assert not library_calls(run(program, *operands))


def test_the_work_around_a_product_is_in_its_kernel(run):
    def program(x, gate, up, bias, state):
        state += F.silu(F.linear(x * 2, gate, bias)) * F.linear(x * 2, up)

    operands = (whole_numbers(*sizes) for sizes in ((3, 40), (70, 40), (70, 40), (70,), (3, 70)))
    compilations = run(program, *operands)
    assert len(kernels(compilations)) == 1 and not library_calls(compilations) and not copies(compilations)


def scaled_result(x, weight, scales):
    return F.linear(x, weight.to(x.dtype)) * scales


def scaled_weight(x, weight, scales):
    return x @ (weight.to(x.dtype) * scales[:, None]).t()


def scaled_weight_across(x, weight, scales):
    return x @ (weight.view(64, -1).to(x.dtype) * scales)


def int4_in_groups(x, weight, scales):
    nibbles = torch.stack([weight[:, :32] & 15, weight[:, :32] >> 4], -1).view(len(weight), 2, 32)
    return F.linear(x, ((nibbles - 8).to(x.dtype) * torch.stack([scales, -scales], 1)[..., None]).flatten(1))


def int4_down_the_columns(x, weight, scales):
    words = weight.view(torch.int32).view(16, 1, 90)[:8]
    nibbles = (words >> torch.arange(0, 32, 4, dtype=torch.int32)[:, None]) & 15
    return x @ ((nibbles - 8).view(2, 32, 90).to(x.dtype) * torch.stack([scales, -scales])[:, None]).view(64, 90)


def with_zero_points(x, weight, scales):
    levels = weight.view(90, 2, 32).to(x.dtype) - weight[:, :2, None].to(x.dtype) + 3
    return F.linear(x, (levels * scales[:, None, None]).view(90, 64))


QUANTIZED = [scaled_result, scaled_weight, scaled_weight_across, int4_in_groups, int4_down_the_columns]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("program", [*QUANTIZED, with_zero_points, torch._weight_int8pack_mm])
def test_quantized_weights_are_never_stored_dequantized(program, dtype, run):
    weight = torch.randint(-128, 128, (90, 64), dtype=torch.int8)
    compilations = run(program, whole_numbers(5, 64, dtype=dtype), weight, whole_numbers(90, dtype=dtype))
    assert not library_calls(compilations)
    assert max(store.result.layout.numel for kernel in kernels(compilations) for store in kernel.stores) == 5 * 90


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [(1, 128, torch.float32), (70, 64, torch.float16), (3, 80, torch.float32), (3, 64, torch.bfloat16)],
)
def test_atens_packed_int4(rows, columns, dtype, run, device):
    if device != "cpu":
        pytest.skip("the format is a CPU's")
    weight = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (columns, 96), dtype=torch.int32), 1)
    x, affine = whole_numbers(rows, 96, dtype=dtype), whole_numbers(3, columns, 2, dtype=dtype)
    compilations = run(lambda x, w, affine: torch._weight_int4pack_mm_for_cpu(x, w, 32, affine) + 1, x, weight, affine)
    assert bool(library_calls(compilations)) == (columns == 80 or dtype == torch.bfloat16 or not int4_block())


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w: x[:, :2] @ w,
        lambda x, w: w.mT @ x[:, :3].mT,
        lambda x, w: torch.baddbmm(x[:, :2, :1], x[:, :2], w),
        lambda x, w: x[0, :1] @ w[:, :, ::2],
        lambda x, w: w[0].t().mv(x[1, 0]),
        lambda x, w: x[:2, :1] @ w[(x[0, 0, :2] > 0).long()],
        lambda x, w: x[0, :4, :1].expand(4, 48) @ w[0, :1].expand(48, 80),
        lambda x, w: x[0, :4] @ torch.ones(48, 80),
        lambda x, w: (x[0, :4] @ w[0]).view(4, 5, 16).transpose(0, 1).contiguous() + w[1, 0, :16],
        lambda x, w: (x[0, :4] @ w[0]).softmax(-1).argmax(-1),
        lambda x, w: x[0, :4].copy_(x[0, :4] @ w[0, :, :48]),
        lambda x, w: w[0, :4].add_(x[0, :4] @ w[0]),
    ],
)
def test_batches_views_gathers_and_writes(program, run):
    assert not library_calls(run(program, whole_numbers(3, 6, 48), whole_numbers(3, 48, 80)))


@pytest.mark.parametrize(
    "program",
    [
        lambda w, v, u: (w * (w @ v)[:, None]) @ u,
        lambda w, v, u: (w - (w @ v)[:, None] * v) @ u,
        lambda w, v, u: u[None] @ w.add_(v[:, None] * (u[None] - v[None] @ w)),
    ],
)
def test_a_product_in_the_large_operand_of_another(program, run):
    assert not library_calls(run(program, whole_numbers(32, 32), whole_numbers(32), whole_numbers(32)))


@pytest.mark.parametrize("depth", [4, 48])
def test_a_bias_that_is_larger_than_the_product_raises(depth, compile):
    with pytest.raises(RuntimeError, match="expand"):
        compile(lambda *operands: torch.addmm(*operands).relu())(
            torch.ones(5, 35), torch.ones(1, depth), torch.ones(depth, 35)
        )


def test_strided_scales_are_read_as_eager_reads_them(run):
    weight = torch.randint(-128, 128, (36, 64), dtype=torch.int8)
    run(lambda x, w, s: torch._weight_int8pack_mm(x, w, s[::2]), whole_numbers(2, 64), weight, whole_numbers(72))


def test_infinities_and_nans_spread_as_in_eager(run):
    x, w = whole_numbers(3, 37), whole_numbers(21, 37)
    x[0, 0], x[1, 36], w[20, 5], w[3, 36] = float("inf"), float("nan"), float("-inf"), float("inf")
    run(lambda x, w, across: (F.linear(x, w), x @ across), x, w, w.t().contiguous())


def test_a_weight_that_changes_between_calls_is_read_again(compile):
    layer, x = torch.nn.Linear(32, 48), torch.randn(2, 32)
    compiled = compile(layer)
    with torch.no_grad():
        for _ in range(2):
            assert_same(layer(x), compiled(x))
            layer.weight.data.mul_(-3)


def test_gradients(compile, run):
    def train(compile):
        torch.manual_seed(0)
        x, w = whole_numbers(4, 32).requires_grad_(), whole_numbers(48, 32).requires_grad_()
        result = compile(lambda x, w: F.linear(x, w).relu())(x, w)
        return result, torch.autograd.grad(result, (x, w), whole_numbers(4, 48))

    with recording() as compilations:
        assert_same(train(lambda f: f), train(compile))
    assert library_calls(compilations) == ["aten.mm.default"]  # The weight's gradient has many rows.


def test_rows_that_may_be_many_stay_with_the_library(run):
    assert not library_calls(run(F.linear, whole_numbers(32, 259), whole_numbers(50, 259)))
    assert library_calls(run(F.linear, whole_numbers(33, 259), whole_numbers(50, 259))) == ["aten.mm.default"]
    halves = whole_numbers(4, 40, dtype=torch.bfloat16), whole_numbers(40, 50, dtype=torch.bfloat16)
    assert library_calls(run(torch.mm, *halves, dynamic=True)) == ["aten.mm.default"]


def test_a_float32_kernel_for_a_few_dynamic_rows_takes_any_number(compile, run):
    def program(x, w):
        return F.linear(x + 1, w).relu() @ w, F.linear(x, w.to(torch.int8).float() * 2)

    compiled = compile(program, dynamic=True)
    with recording() as compilations:
        for rows in (4, 2, 150):
            x, w = whole_numbers(rows, 40), whole_numbers(50, 40)
            assert_same(program(x, w), compiled(x, w))
    assert len(compilations) == 1 and not library_calls(compilations)


def test_columns_and_terms_may_be_dynamic(compile, run):
    compiled = compile(lambda x, keys: (x @ keys.t()) @ keys, dynamic=True)
    with recording() as compilations:
        for length, width in ((40, 24), (2, 3), (1100, 70)):
            x, keys = whole_numbers(1, width), whole_numbers(length, width)
            assert_same((x @ keys.t()) @ keys, compiled(x, keys))
    assert len(compilations) == 1 and not library_calls(compilations)


def test_large_products_can_go_to_onednn(compile, target, device, monkeypatch):
    if target not in ("auto", "c") or device != "cpu" or not torch.backends.mkldnn.is_available():
        pytest.skip("needs C kernels and oneDNN")
    monkeypatch.setattr("mutsafe_backend.codegen.targets._prefers_onednn", lambda: True)

    def run(wrap):
        torch.manual_seed(0)
        x, first, second = (
            torch.randn(160, 200, requires_grad=True),
            torch.nn.Linear(200, 144),
            torch.nn.Linear(144, 190),
        )
        result = wrap(lambda x: second(first(x).tanh()))(x)
        return result, torch.autograd.grad(result, (x, first.weight, second.weight), result.detach())

    with recording() as compilations:
        assert_same(run(lambda function: function), run(compile))
    calls = [work.call.function for each in compilations for work in each.plan.work if hasattr(work, "call")]
    assert len(calls) == 6 and all(name.endswith("onednn_product") for name in calls)
