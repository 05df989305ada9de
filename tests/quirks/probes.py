"""A probe for each entry in mutsafe_backend/quirks/table.py, under the entry's name.

A probe returns whether stock torch misbehaves. One that takes an `operator` is run for each that the entry lists.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan
from torch.utils.checkpoint import checkpoint

from ..support import mixed, ramp
from ..support.graphs import operators, traced
from .stock import (
    channels_last,
    differs,
    fake_differs,
    functionalized,
    on_fakes,
    pure_calls,
    raises,
    shares_memory,
    with_aot,
    without_dynamo,
)

aten = torch.ops.aten

PROBES = {}


def probe(function):
    PROBES[function.__name__] = function
    return function


def _dtype(tensor):
    return tensor.dtype


def _order(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]


def _denies_alias(operator, result, source):
    return shares_memory(result, source) and not any(each.alias_info for each in operator._schema.returns)


@probe
def unsafe_views(operator):
    x = ramp(4)
    result = operator(
        x, {aten._unsafe_view: [2, 2], aten.unsafe_split_with_sizes: [1, 3]}.get(operator.overloadpacket, 2)
    )
    return _denies_alias(operator, result[0], x)


@probe
def undeclared_aliases(operator):
    x = ramp(4)
    if operator is aten.lift:
        return _denies_alias(operator.default, operator(x), x)
    return _denies_alias(operator.source_Tensor, operator(ramp(2), x), x)


@probe
def views_without_inverse(operator):
    view = {
        aten.as_strided: lambda x: x[1].as_strided([2], [1], 1),
        aten.as_strided_: lambda x: x[1].as_strided_([2], [1], 1),
        aten.expand: lambda x: x.expand(2, 2, 3),
        aten.unfold: lambda x: x.unfold(1, 1, 2),
        aten._reshape_alias: lambda x: aten._reshape_alias(x, [2], [2]),
    }[operator]

    def write(x):
        base = x * 1
        view(base).fill_(10)
        return base

    write(ramp(2, 3))
    try:
        return differs(without_dynamo, write, ramp(2, 3))
    except RuntimeError:
        return True


@probe
def scatter_into_broadcast():
    return fake_differs(_order, lambda x, row: x.expand(3, 4).select_scatter(row, 0, 1), ramp(4), ramp(4))


@probe
def copy_of_a_number():
    (copy,) = pure_calls(lambda x: x.copy_(2.5), ramp(3))[:1]
    return copy.target is aten.copy.default and copy.args[1] == 2.5


@probe
def polygamma_in_place():
    return raises("alias annotations", without_dynamo(lambda x: (x + 1).polygamma_(2)), ramp(3))


@probe
def copy_to():
    return raises("alias annotations", without_dynamo(lambda x: torch.ops.prims.copy_to(x + 1, x)), ramp(3))


@probe
def fused_optimizers():
    def step(weight, grad, mean, square, count):
        numbers = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-8}
        torch._fused_adam_([weight], [grad], [mean], [square], [], [count], amsgrad=False, maximize=False, **numbers)

    return raises("non-functional tensor", with_aot(step), *(ramp(3) for _ in range(4)), ramp())


@probe
def versions_of_lists():
    def bumps(x):
        before = x._version
        torch._foreach_add_([x], 1)
        return x._version - before

    return bumps(ramp(3)) != functionalized(bumps)(ramp(3))[0]


@probe
def matrix_rank_with_out():
    return differs(with_aot, lambda x, out: torch.linalg.matrix_rank(x, out=out), torch.eye(3), torch.tensor(0))


@probe
def batch_norm_writes():
    mean = torch.zeros(3)
    aten.native_batch_norm(ramp(4, 3), None, None, mean, torch.ones(3), True, 0.1, 1e-5)
    return bool(mean.any()) and not aten.native_batch_norm.default._schema.is_mutable


@probe
def batch_norm_with_out():
    def normalize(x, mean, variance, *out):
        torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5, out=out)

    calls = pure_calls(normalize, ramp(4, 3), ramp(3), ramp(3), ramp(4, 3), ramp(3), ramp(3))
    return any(call.target is aten.native_batch_norm.default for call in calls)  # It writes, in a pure graph.


@probe
def batch_norm_in_evaluation():
    def evaluate(x, mean, variance):
        aten._native_batch_norm_legit(x, None, None, mean, variance, False, 0.1, 1e-5)
        return torch._functionalize_has_data_mutation(mean.elem)

    return functionalized(evaluate)(ramp(4, 3), ramp(3), ramp(3))[0]


@probe
def batch_norm_with_update():
    return fake_differs(
        _dtype, aten._batch_norm_with_update, ramp(4, 3).half(), *(ramp(3) for _ in range(4)), 0.1, 1e-5
    )


@probe
def norms_of_mixed_types():
    return fake_differs(_dtype, aten.native_layer_norm, ramp(4, 3).bfloat16(), [3], ramp(3), ramp(3), 1e-5)


@probe
def group_norm_rounding():
    """The mean of these two lies halfway between two numbers of their type."""
    x = torch.tensor([[[256.0, 258.0]]], dtype=torch.bfloat16, device="cuda")
    return F.group_norm(x, 1).flatten().tolist() != [-1.0, 1.0]


@probe
def bernoulli_in_place():
    return differs(with_aot, lambda x: (x.t() * 1).bernoulli_(0.5), ramp(8, 8))


@probe
def normal_with_gaps():
    return differs(with_aot, lambda x: x[:, ::2].normal_(), ramp(8, 8))


@probe
def normal_of_mixed_types():
    return fake_differs(_dtype, torch.normal, ramp(3).bfloat16(), ramp(3))


@probe
def dropout_of_everything():
    return differs(with_aot, lambda x: F.dropout(x, 1.0), ramp(8))


@probe
def zeros_in_scattered_products():
    def gradient(x):
        product = x.scatter_reduce(0, torch.zeros(3, dtype=torch.int64), x.requires_grad_(), "prod")
        return torch.autograd.grad(product.sum(), x, create_graph=True)

    return raises("data-dependent", lambda: bool(on_fakes(gradient, ramp(3))))


@probe
def dropout_without_a_mode():
    return differs(with_aot, lambda x: torch.native_dropout(x, 0.5, None)[0] + x, ramp(16))


@probe
def dropout_of_nothing():
    return any(
        differs(with_aot, lambda x, how=how: F.dropout(x, **how).add_(1), ramp(8))
        for how in ({"p": 0.0}, {"training": False})
    )


def _traced_operators(fn, *args):
    with torch._dispatch.python.enable_python_dispatcher():
        return operators(traced(fn, *args))


@probe
def upsampling_decomposed():
    return aten.upsample_nearest2d.default not in _traced_operators(
        lambda x: F.interpolate(x, scale_factor=2.0), ramp(1, 2, 3, 3)
    )


@probe
def upsampling_backward():
    def backward(grad):
        return aten.upsample_linear1d_backward(grad, grad.shape[2:], [*grad.shape[:2], 2], False)

    return raises("Expected IntList", on_fakes, backward, ramp(2, 3, 4), dynamic=True)


@probe
def shrinks_decomposed(operator):
    return operator not in _traced_operators(lambda x: operator(x, 0.5), ramp(3))


@probe
def shrinks_backward(operator):
    return raises("symbolic shapes", on_fakes, operator, ramp(3), ramp(3), 0.5, dynamic=True)


@probe
def unique_along_a_dimension(operator):
    """Only the last dimension has an unknown size, and eager puts it outermost."""
    values = on_fakes(lambda x: operator(x, dim=-1)[0], ramp(3, 4))
    return [isinstance(size, int) for size in values.shape] != [True, False] or str(values.stride(0)) != "1"


@probe
def embedding_bag():
    table, ids, offsets = ramp(5, 4).bfloat16(), torch.tensor([0, 4, 1]), torch.tensor([0, 2])
    return fake_differs(torch.Tensor.size, lambda *given: aten._embedding_bag(*given)[1], table, ids, offsets)


@probe
def power_of_bools():
    return fake_differs(_dtype, lambda x: x**True, mixed(4) > 0)


@probe
def promoted_floats():
    return fake_differs(_dtype, F.huber_loss, ramp(3), ramp(3).double())


@probe
def lenient_fake_kernels():
    x = mixed(3).long()
    return raises("not implemented for 'Long'", F.gelu, x) and on_fakes(F.gelu, x).shape == x.shape


@probe
def quantized_results():
    return fake_differs(_dtype, lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.qint8), ramp(3))


def _in_some_layout(fn, *shape):
    """Whether the fake strides of `fn` are wrong for any order of its operand's dimensions."""
    orders = itertools.permutations(range(len(shape)))
    return any(fake_differs(_order, fn, torch.empty_permuted(shape, order).fill_(0.5)) for order in orders)


def _statistics(x):
    return [x.new_ones(x.shape[1]) for _ in range(4)]


def _padding(operator, x):
    return operator(x, [1] * 2 * (x.ndim - 2))


_CALLS = {
    aten.binary_cross_entropy: lambda op, x: op(x, x.contiguous(), None, 0),
    aten.floor_divide: lambda op, x: op(x[0].contiguous(), x),
    aten.isin: lambda op, x: op(x, x[0, 0, 0]),
    aten.nll_loss2d_forward: lambda op, x: op(x.new_ones(x.shape), x[:, 0].long(), None, 0, -100),
    aten.normal: lambda op, x: op(x, x),
    aten.upsample_bilinear2d: lambda op, x: op.default(x, [4, 4], False),
    aten.upsample_trilinear3d: lambda op, x: op.default(x, [4, 4, 4], False),
    aten.native_batch_norm: lambda op, x: op(x, *_statistics(x), True, 0.1, 1e-5),
    aten._native_batch_norm_legit: lambda op, x: op(x, *_statistics(x), True, 0.1, 1e-5),
    aten._native_batch_norm_legit_no_training: lambda op, x: op(x, *_statistics(x), 0.1, 1e-5)[0],
    aten._batch_norm_with_update: lambda op, x: op(x, *_statistics(x), 0.1, 1e-5)[0],
    aten.channel_shuffle: lambda op, x: op(x, 2),
    aten.native_channel_shuffle: lambda op, x: op(channels_last(x), 2),
    aten.index_fill: lambda op, x: op(x[..., ::2], 0, x.new_zeros(1).long(), 2.0),
    aten.log_sigmoid_forward: lambda op, x: op(x)[0],
    aten.max_pool3d_with_indices: lambda op, x: op(x.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2), [1, 1, 1]),
    aten.native_group_norm: lambda op, x: op(
        x.contiguous(memory_format=torch.channels_last), None, None, 2, 4, 9, 2, 1e-5
    ),
    aten.rrelu_with_noise: lambda op, x: op(x, torch.empty_like(x), 0.1, 0.3, True),
    **dict.fromkeys(
        (aten.reflection_pad2d, aten.reflection_pad3d, aten.replication_pad2d, aten.replication_pad3d), _padding
    ),
}
_VOLUMES = (aten.upsample_trilinear3d, aten.reflection_pad3d, aten.replication_pad3d)


@probe
def pointwise_strides():
    return _in_some_layout(lambda x: torch.copysign(x, x[0].contiguous()), 2, 3, 4)


@probe
def strides(operator):
    call = _CALLS.get(operator, lambda op, x: op(x))
    if operator is aten.index:
        rows = torch.tensor([1, 2, 1])
        return fake_differs(
            torch.Tensor.stride, lambda x, i: operator(x.diagonal(-1)[None], [None, i]), ramp(3, 4, 6), rows
        )
    if operator in (aten.upsample_bilinear2d, aten.upsample_trilinear3d):  # Only the stride of a lone channel differs.
        x = channels_last(ramp(2, 1, 3, 3, *[3] * (operator in _VOLUMES)))
        return fake_differs(torch.Tensor.stride, lambda x: call(operator, x), x)
    return _in_some_layout(lambda x: call(operator, x), 2, 4, 3, 3, *[3] * (operator in _VOLUMES))


@probe
def strides_on_cpu(operator):
    return strides(operator)


@probe
def padded_channels_last(operator):
    return strides(operator)


@probe
def roll_of_channels_last():
    return fake_differs(_order, lambda x: x.roll(1, 2), channels_last(ramp(2, 4, 3, 3)))


@probe
def contiguous_unshuffle(operator):
    return fake_differs(_order, operator, channels_last(torch.ones(2, 4, 6, 6, device="cuda")), 2)


@probe
def idle_channel_shuffle(operator):
    x = torch.ones(1, 4, 3, 3, device="cuda")
    return _denies_alias(operator, operator(x, 1), x)


@probe
def long_shifts():
    return differs(_with_dynamic_numbers, lambda x, n: x * ((n << 70) % 7), ramp(3), 5)


def _with_dynamic_numbers(fn):
    return with_aot(fn, dynamic=True)


@probe
def float_remainders():
    return differs(_with_dynamic_numbers, lambda x, t: x * (t // 0.1), ramp(3), 2.5)


@probe
def floats_of_integers():
    return differs(_with_dynamic_numbers, lambda x, n: x * math.sin(n * 0.5), ramp(3), 2**24 + 1)


@probe
def comparisons_with_floats():
    return differs(_with_dynamic_numbers, lambda x, t: x > t, torch.tensor(0.1), 0.1)


def _view_in_inference_mode(x):
    with torch.inference_mode():
        return x[1:] + 1


@probe
def inference_mode():
    """Dynamo's graph would never leave the mode after the error, and so spoil later tests."""
    return raises("inference tensor", without_dynamo(_view_in_inference_mode), ramp(3))


@probe
def nested_inference_mode():
    def nested(x, weight):
        return checkpoint(lambda x, weight: _view_in_inference_mode(x) + weight, x, weight, use_reentrant=False)

    return raises("inference tensor", without_dynamo(nested), ramp(3), ramp(2).requires_grad_())


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 1


@probe
def ignored_jvp():
    return differs(with_aot, lambda x: torch.func.jvp(_StraightThrough.apply, (x,), (x,)), ramp(3))


@probe
def scan_saves_carries():
    def cell(state, x):
        first = (state[0] + x @ weight).tanh()
        second = (state[1] + first @ weight).tanh()
        return [first, second], second.clone()

    weight, steps = ramp(3, 3).requires_grad_(), ramp(4, 2, 3).requires_grad_()
    return raises(
        "aliasing", with_aot(lambda steps: scan(cell, [torch.zeros(2, 3), torch.zeros(2, 3)], steps)[1]), steps
    )


def _fails_before_backward(words, fn):
    fn(ramp(3).requires_grad_())
    return raises(words, with_aot(fn), ramp(3).requires_grad_())


@probe
def overwritten_saved_tensor(operator):
    return _fails_before_backward(operator, lambda x: x.exp().add_(1))


@probe
def missing_derivative(operator):
    return _fails_before_backward(operator, lambda x: torch.special.zeta(x + 1, 2))
