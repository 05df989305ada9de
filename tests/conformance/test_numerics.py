"""Rounding, wrapping, special values and random numbers."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same, conformance, outcome
from tests.support.training import mlp, state


@conformance
def test_integer_division(compile):
    """Signs round as in eager, and a zero divisor raises instead of killing the process."""
    f = compile(lambda a, b: (a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc")))
    a = torch.tensor([7, -7, 7, -7, 2**62 + 1])
    return f(a, torch.tensor([2, 2, -2, -2, 3])), outcome(lambda: f(a, torch.tensor([1, 0, 1, 1, 1])))


@conformance
def test_narrow_integers_wrap(compile):
    """Each step wraps in its own type."""
    f = compile(lambda a, b: ((a + 200) // 2, (b * 3) > 0, (a - 250).float(), (b + b).abs()))
    return f(torch.arange(256).to(torch.uint8), torch.arange(-128, 128).to(torch.int8))


@conformance
def test_not_a_number_propagates(compile):
    """NaN, infinities and signed zeros go through maxima, clamps and softmax as in eager."""

    def f(x):
        return x.amax(1), x.argmax(1), x.relu(), x.clamp(-1, 1), torch.minimum(x, -x), x.softmax(1), x * 0, 1 / -x

    x = torch.randn(5, 70)
    x[0, 33], x[1, 69], x[2], x[3] = float("nan"), float("inf"), float("-inf"), 0.0
    return compile(f)(x)


@conformance
def test_long_and_offset_reductions(compile):
    """A long sum does not drift, and a variance survives a large mean."""
    f = compile(lambda a, b: (a.sum(), a.mean(), b.var(1)))
    return f(torch.full((6_000_001,), 0.1), torch.randn(3, 5000) + 1000)


@conformance
def test_half_precision_rounds_where_eager_does(compile):
    """Adding and removing a large number loses the same bits."""
    f = compile(lambda x: (((x + 256) - 256).float(), (x.float() * 1.001).bfloat16().float()))
    return f(torch.randn(300).bfloat16())


@conformance
def test_bf16_autocast(compile):
    """bf16 autocast entered inside and around the compiled call, with a float32 island."""
    model, x = mlp(), torch.randn(4, 8)

    def f(x):
        with torch.autocast("cpu", torch.bfloat16):
            h = model(x)
            with torch.autocast("cpu", enabled=False):
                island = x @ model[0].weight.t()
        return h, island, h.float().softmax(-1)

    f, results = compile(f, fullgraph=True), []
    for outer in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=outer):
            h, island, probabilities = f(x)
        grads = torch.autograd.grad(h.float().square().mean() + island.mean(), list(model.parameters()))
        results.append((h, island, probabilities.bfloat16(), [g.bfloat16() for g in grads]))
    return results


NORMS = {
    "batch": lambda x, weight, bias, *running: F.batch_norm(x, *running, weight, bias, training=True),
    "frozen": lambda x, weight, bias, *running: F.batch_norm(x, *running, weight, bias),
    "untracked": lambda x, weight, bias, *_: F.batch_norm(x, None, None, weight, bias, training=True),
    "unscaled": lambda x, weight, bias, *running: F.batch_norm(x, *running, None, bias, training=True),
    "instance": lambda x, weight, bias, *running: F.instance_norm(x, *running, weight, bias),
    "group": lambda x, weight, bias, *_: F.group_norm(x, 2, weight, bias),
    "layer": lambda x, weight, bias, *_: F.layer_norm(x, weight.shape, weight, bias),
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_norm_of_half_precision_with_float32_parameters_keeps_float32_statistics(compile, norm):
    """That is what autocast gives on a CPU. A mean of 20 in bfloat16 would be off by several percent of the spread."""

    def run(function):
        torch.manual_seed(0)
        with torch.device("cpu"):
            x, tangent = (torch.randn(4, 6, 6) + 20).bfloat16().requires_grad_(), torch.randn(4, 6, 6).bfloat16()
            parameters, running = torch.randn(2, 6, requires_grad=True), [torch.zeros(6), torch.ones(6)]
        y = function(x, *parameters, *running)
        return y, running, torch.autograd.grad(y, (x, parameters), tangent)

    # Eager's own layer norm sums its parameters' gradients in half precision.
    assert_same(run(lambda x, *rest: norm(x.float(), *rest).bfloat16()), run(compile(norm, fullgraph=True)))


@conformance
def test_dropout_same_seed(compile):
    """Random operators draw eager's numbers and leave the generator where eager leaves it."""

    def f(x, image):
        noise = torch.randn_like(x) + torch.empty_like(x).uniform_() + torch.bernoulli(torch.full_like(x, 0.3))
        drop_path = x.new_empty(x.shape[0], 1).bernoulli_(0.7)
        return F.dropout(x.t(), 0.4), F.dropout(x, 0.2) * drop_path + noise, F.dropout2d(image, 0.5)

    x = torch.randn(6, 8, requires_grad=True)
    out = compile(f, fullgraph=True)(x, torch.randn(2, 4, 3, 3))
    (out[0].sum() + out[1].square().sum()).backward()
    return out, x.grad, torch.rand(4)


@conformance
def test_complex(compile):
    """Rotary embeddings and a Fourier layer in complex numbers, with conjugates and gradients."""

    def f(x, w):
        turn = torch.polar(torch.ones(4), torch.arange(4.0))
        rotated = torch.view_as_real(torch.view_as_complex(x.reshape(3, 4, 2)) * turn).flatten(1)
        spectrum = torch.fft.rfft(rotated) * w.conj()
        return torch.fft.irfft(spectrum), spectrum.mH @ spectrum, spectrum.conj().imag * 2

    x, w = torch.randn(3, 8, requires_grad=True), torch.randn(5, dtype=torch.cfloat, requires_grad=True)
    out = compile(f, fullgraph=True)(x, w)
    sum(part.abs().mean() for part in out).backward()
    return out, x.grad, w.grad


@conformance
def test_empty_and_zero_dim(compile):
    """A detection-style loss with no boxes, a 0-d parameter and a 0-d step counter."""
    model = mlp()

    def f(boxes, scale, step):
        step += 1
        h = model(boxes) * scale.exp()
        return h.softmax(0), h.sum() + scale.softmax(0) * step, torch.cat([torch.empty(0), h]), h.mean()

    boxes, scale = torch.randn(0, 8, requires_grad=True), torch.tensor(0.5, requires_grad=True)
    step = torch.tensor(0)
    out = compile(f, fullgraph=True)(boxes, scale, step)
    out[1].backward()
    return out, boxes.grad, scale.grad, step, state(model)


@conformance
def test_short_reduction_that_is_the_same_in_every_lane(compile):
    return compile(lambda a, b: F.cosine_similarity(a, b, dim=-1))(torch.randn(1, 2, 3), torch.randn(2, 1, 3))


@conformance
def test_gradient_that_is_a_lazy_zero(compile):
    """The derivative of `sgn` is a tensor of zeros that has no memory."""
    x = torch.randn(300, requires_grad=True)
    compile(lambda x: x.sin() * 2)(x).sgn().sum().backward()
    return x.grad.clone()


@conformance
def test_dropout_draws_eagers_numbers_in_any_layout_and_type(compile):
    f = compile(lambda *tensors: [F.dropout(x, 0.3) for x in tensors])
    x = torch.randn(6, 40)
    return f(x, x.t(), x[:, ::2], x.bfloat16(), x.double(), x[:1].expand(3, 40)), torch.rand(2)


@conformance
def test_half_precision_scatters_accumulate_as_eager_does(compile):
    """Rounding after every term, a bfloat16 sum of ones stops at 256."""

    def f(x, rows, ones):
        return x.index_add(0, rows, ones), x.scatter_add(0, rows[:, None].expand_as(ones), ones)

    x, ones = torch.zeros(4, 32, dtype=torch.bfloat16), torch.ones(600, 32, dtype=torch.bfloat16)
    return compile(f)(x, torch.zeros(600, dtype=torch.int64), ones)


@conformance
def test_numbers_that_do_not_fit_the_type(compile):
    """Some operators raise and others wrap."""
    small, half = torch.tensor([1, 100, -100], dtype=torch.int8), torch.ones(3, dtype=torch.float16)
    calls = [
        (lambda x: x.masked_fill(x > 0, -1e9), half),
        (lambda x: x.clamp(max=200), small),
        (lambda x: (x + 1).fill_(300), small),
        (lambda x: (x + 300, x < 200), small),
        (lambda x: x * 1e-3 * 1e6, half),
    ]
    return [outcome(lambda f=f, x=x: compile(f)(x)) for f, x in calls]


@conformance
def test_changing_number_that_stops_fitting_the_type(compile):
    f, x = compile(lambda x, most: x.clamp(max=most).float()), torch.tensor([1, 100, 200], dtype=torch.uint8)
    return [outcome(lambda most=most: f(x, most)) for most in (10, 20, 300)]


@conformance
def test_moving_half_precision_numbers_keeps_every_bit(compile):
    """Quantised weights are packed into buffers of such types."""
    f = compile(lambda x: [x.view(dtype).flip(0).view(torch.int16) for dtype in (torch.bfloat16, torch.float16)])
    return f(torch.arange(-(1 << 15), 1 << 15).to(torch.int16))


def test_half_precision_rounds_inside_an_operator_where_eager_does(compile):
    torch.manual_seed(0)
    x = (torch.randn(2, 128, 8) * 3).bfloat16()

    def f(x):
        _, _, inverse_deviation = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
        return x.log_softmax(-1), x.log_softmax(1), torch.special.xlog1py(x, x.abs()), inverse_deviation

    assert max((ours != eagers).float().mean() for ours, eagers in zip(compile(f)(x), f(x))) < 0.02


@conformance
def test_dropping_everything_draws_no_numbers(compile):
    return compile(lambda x: (F.dropout(x, 1.0), F.dropout(x, 0.5)))(torch.randn(20)), torch.rand(2)


@conformance
def test_a_constant_tensor_fills_integers_as_it_is_cast(compile):
    def fn(counts):
        return counts.fill_(torch.full((), float("nan"))) + 1

    return compile(fn)(torch.zeros(3, dtype=torch.int32))


@conformance
def test_logit_rounds_its_limit_as_eager_does(compile):
    x = torch.tensor([0.0, 0.5, 1.0, 2.0] * 16, dtype=torch.bfloat16, requires_grad=True)
    y = compile(lambda x: torch.logit(x, 1e-3) * 2)(x)
    return y, torch.autograd.grad(y.sum(), x)
