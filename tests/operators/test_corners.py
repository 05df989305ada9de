"""Corners of single operators that a slice of the samples would rarely reach."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.plan import Launch

from ..support import assert_same, broken_in_torch_2_11, mixed, ramp


@pytest.fixture
def check(compile, target):
    def check(fn, *args, **keywords):
        def run(fn):
            torch.manual_seed(0)
            result = fn(*args)
            inputs = [each for each in args if each.requires_grad]
            return result, inputs and torch.autograd.grad(result.abs().sum(), inputs)

        with recording() as compilations:
            assert_same(run(fn), run(compile(fn, fullgraph=True, **keywords)))
        assert compilations
        assert target == "aten" or any(
            isinstance(step, Launch) for compilation in compilations for step in compilation.plan.work
        )

    return check


def _in_order(tensor, *order):
    """The same tensor, with its dimensions in this order in memory."""
    return torch.empty_permuted(tensor.shape, order).copy_(tensor)


def test_a_constant_is_shifted_in_all_64_bits(check):
    check(lambda count: (1 << count, 3 << count, -8 >> count), torch.tensor([0, 31, 32, 40, 63, 64]))


def test_an_integer_beyond_int64_keeps_its_sign_as_a_float(check):
    check(lambda x: (x * 2**63, x * 1e19 / (2**64 - 1), x < 2**63), mixed(5))


def test_a_number_on_the_left_is_rounded_to_half_precision(check):
    x = torch.tensor([0.0, 0.5, 100.0], dtype=torch.float16)
    check(lambda x: (torch.mul(70000, x), torch.div(70000, x), x * 70000), x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_of_pointwise_operators_on_mixed_layouts(check, dynamic):
    def fn(x, y):
        return torch.copysign(x, y), torch.xlogy(x, y), x.div(y, rounding_mode="floor"), torch.heaviside(x, y)

    check(fn, _in_order(mixed(3, 4, 5), 2, 1, 0), ramp(4, 5), dynamic=dynamic)


@pytest.mark.parametrize("training", [False, True])
def test_strides_of_batch_norm_on_a_transposed_input(check, training):
    def fn(x, weight):
        return functional.batch_norm(x, torch.zeros(4), torch.ones(4), weight, training=training)

    check(fn, _in_order(mixed(3, 4, 5), 0, 2, 1).requires_grad_(), ramp(4).requires_grad_())


def test_channels_stay_last(check):
    def fn(image, volume):
        return functional.channel_shuffle(image, 3) * 2, functional.pad(volume, [1] * 6, "reflect")

    check(fn, _in_order(mixed(2, 6, 3, 3), 0, 2, 3, 1), _in_order(mixed(2, 3, 3, 3, 3), 0, 2, 3, 4, 1))


def test_group_norm_keeps_channels_last(check):
    image = _in_order(mixed(2, 6, 5, 3), 0, 2, 3, 1).requires_grad_()
    check(lambda x, weight: functional.group_norm(x, 2, weight).relu(), image, ramp(6).requires_grad_())


def test_slope_of_hardsigmoid_in_float64(check):
    check(lambda x: functional.hardsigmoid(x) * 1000, mixed(9).double().requires_grad_())


def test_strides_and_numbers_of_normal(check):
    check(lambda mean, spread: torch.normal(mean, spread) * 2, mixed(1, 2, 3), _in_order(ramp(5, 2, 3), 2, 1, 0))


@broken_in_torch_2_11("the counts are traced in the dtype of the input")
def test_unique_along_a_dimension_counted_from_the_end(check):
    def fn(x):
        counts = x[0].unique_consecutive(dim=-1, return_counts=True)[1]
        return x.unique_consecutive(dim=-1).sum(), x.unique(dim=-1).sum(), counts

    check(fn, mixed(3, 4).repeat_interleave(2, 1))


def test_a_reduction_broadcast_into_another(check):
    check(lambda x, y: functional.cosine_similarity(x, y, dim=-1), mixed(1, 2, 3), ramp(2, 1, 3))


def test_gradient_of_batch_norm_with_given_statistics(check):
    def fn(x, weight, bias, mean, variance):
        return torch._native_batch_norm_legit(x, weight, bias, mean, variance, False, 0.1, 1e-5)[0]

    check(fn, *(each.requires_grad_() for each in (mixed(3, 2, 4), ramp(2), mixed(2))), mixed(2), ramp(2))


def test_a_backward_pass_with_an_effect(check):
    check(lambda x: torch.linalg.eigvals(x * 2), mixed(3, 3).requires_grad_())


def test_gradient_through_a_complex_result(check):
    check(lambda x: torch.fft.rfft(x * 2, n=10), mixed(3, 6).requires_grad_())


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_embedding_bags_whose_side_results_are_traced_with_other_shapes(check, mode, dtype, trains):
    def f(table, ids, offsets):
        return torch.nn.functional.embedding_bag(ids, table, offsets, mode=mode, include_last_offset=True) * 2

    check(f, mixed(5, 5).to(dtype).requires_grad_(trains), torch.tensor([0, 4, 1, 3, 2, 4]), torch.tensor([0, 2, 6]))


def test_unique_puts_its_dimension_outermost(check):
    check(lambda x: (x.unique(dim=1), x.unique_consecutive(dim=2), x * 2), mixed(3, 2, 4).repeat(1, 2, 1))


def test_an_unbatched_volume_is_pooled_with_its_channels_innermost(check):
    def fn(x):
        return functional.max_pool3d(x * 2, (2, 2, 4), return_indices=True)

    check(fn, _in_order(mixed(3, 4, 4, 4), 1, 2, 3, 0))


def test_a_bool_to_the_power_of_a_bool_stays_one(check):
    check(lambda x: (x**True, x**False, x**2, torch._foreach_pow([x, x], [True, 2])), mixed(6) > 0)


def test_statistics_of_a_half_precision_batch_norm_with_update(check):
    def fn(x, weight):
        return torch.ops.aten._batch_norm_with_update(x, weight, weight, weight * 2, weight * 3, 0.1, 1e-5)

    check(fn, mixed(4, 3, 2).half(), ramp(3).half())


def test_a_saved_copy_of_an_empty_tensor_reads_no_memory(compile):
    x = torch.empty(3, 0, 0, requires_grad=True)
    assert_same(tuple(torch.svd(x)), tuple(compile(torch.svd, fullgraph=True)(x)))


@pytest.mark.parametrize("rows", [1, 5])
def test_index_fill_keeps_the_order_of_a_tensor_with_gaps(check, rows):
    x = mixed(4, 3, rows, 2)[..., 0].permute(2, 1, 0)
    check(lambda x, index: x.index_fill(0, index, 2.0) * 2, x, torch.tensor([0]))


def test_some_results_are_contiguous_whatever_their_operands(check):
    def fn(x, classes):
        return functional.logsigmoid(x), functional.nll_loss(x, classes, reduction="none")

    check(fn, _in_order(mixed(2, 3, 4, 5), 3, 1, 0, 2), _in_order(ramp(2, 4, 5) % 3, 1, 0, 2).long())


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_bernoulli_in_place_draws_eagers_numbers_in_any_layout(check, order):
    def fn(x):
        alpha = checkpoint(functional.alpha_dropout, x, 0.5, True, use_reentrant=False)
        return functional.dropout(x * 2, inplace=True) + alpha

    check(fn, _in_order(mixed(2, 3, 4, 5), *order).requires_grad_())


def test_polygamma_in_place(check):
    check(lambda x: (x + 1).polygamma_(2), ramp(5))


def test_a_module_that_passes_inplace_by_position_returns_its_input(compile):
    x = mixed(5)
    assert compile(torch.nn.LeakyReLU(0.5, inplace=True), fullgraph=True)(x) is x
    assert_same(functional.leaky_relu(mixed(5), 0.5), x)


def test_a_cross_product_rounds_as_in_eager(compile):
    x, y = torch.randn(1, 3).half(), torch.randn(50, 3).half()
    assert torch.equal(compile(torch.linalg.cross, fullgraph=True)(x, y), torch.linalg.cross(x, y))
