"""`audit` finds each kind of difference, and takes rounding for none."""

import itertools
import re

import pytest
import torch
from torch import nn

from mutsafe_backend import OptionError, audit

from ..support import assert_same, changed_after_torch_2_14, ramp


def shift(x):
    x[1:] = x[:-1].clone()


@changed_after_torch_2_14("Inductor gets the shift right")
def test_inductor_is_flagged_on_a_shift():
    x = ramp(1000)
    verdict = audit(shift, backend="inductor")(x)
    assert not verdict.ok and not verdict
    assert re.fullmatch(r"shift under inductor DIFFERS from eager: x differs in \d+ of 1000 .*", str(verdict))
    assert torch.equal(x, ramp(1000))


def test_mutsafe_passes_on_overlapping_arguments(options, kernels_run):
    base = ramp(12)
    verdict = audit(lambda a, *, b: a.mul_(2) + b, **options)(base[2:8], b=base[4:10])
    assert verdict.ok and "matches eager: 3 tensors" in str(verdict)
    assert torch.equal(base, ramp(12)) and base._version == 0


def test_a_module_and_the_random_state_are_left_alone(options, kernels_run):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    x, before, seed = ramp(8, 4), {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    verdict = audit(model, **options)(x)
    assert verdict.ok and "4 gradients" in str(verdict)
    assert_same((before, seed), (dict(model.state_dict()), torch.get_rng_state()))
    assert all(parameter.grad is None for parameter in model.parameters())


def replaced_by(wrong):
    """A backend that ignores the graph."""
    return lambda graph, inputs: lambda x: (wrong(x),)


def outside(x):
    x.as_strided((1,), (1,), 0).zero_()
    return x + 1


def refuse(x):
    raise RuntimeError("no such luck")


FAULTS = {
    "one value": (
        lambda x: x + 1,
        lambda x: (x + 1).index_put((torch.tensor(1), torch.tensor(2)), torch.tensor(8.01)),
        r"result differs in 1 of 6 elements: at \[1, 2\] eager has 10, compiled has 8.01",
    ),
    "a slight error": (lambda x: x.exp(), lambda x: x.exp() * 1.0002, "result differs in 6 of 6"),
    "NaN": (lambda x: x.sum(), lambda x: x.sum() * torch.nan, "result differs: eager has 39, compiled has nan"),
    "an integer": (lambda x: x.argmax(), lambda x: x.argmin(), "eager has 5, compiled has 0"),
    "a lost update": (lambda x: x.add_(1) * 2, lambda x: (x + 1) * 2, "x differs in 6 of 6"),
    "a stray write": (lambda x: x + 1, outside, "the storage around x differs in 1 of 9"),
    "dtype": (lambda x: x + 1, lambda x: (x + 1).double(), "compiled has a torch.float64 tensor"),
    "shape": (lambda x: x + 1, lambda x: (x + 1).flatten(), r"compiled has .* of shape \[6\]"),
    "an alias": (lambda x: x * 1, lambda x: x, "result shares memory with x when compiled, but not in eager"),
    "a lost alias": (lambda x: x[0], lambda x: x[0].clone(), "shares memory with x in eager, but not when compiled"),
    "strides": (lambda x: x.T * 2, lambda x: (x.T * 2).contiguous(), r"strides \(1, 3\) in eager, but \(2, 1\)"),
    "offset": (lambda x: (x * 2)[1], lambda x: x[1] * 2, "storage offset 3 in eager, but 0"),
    "version": (lambda x: x.add_(1) * 2, lambda x: x.data.add_(1) * 2, "version counter of x"),
    "a draw": (lambda x: x + torch.rand(3), lambda x: x + 0.5, "does not draw the random numbers that eager draws"),
    "an error": (lambda x: x + 1, refuse, r"eager returns, but compiled raises RuntimeError \(no such luck\)"),
    "a lost error": (lambda x: x[x.long()], lambda x: x + 0, "eager raises IndexError"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_finds(fault):
    function, wrong, words = FAULTS[fault]
    verdict = audit(function, replaced_by(wrong))(ramp(3, 3)[1:])
    assert not verdict.ok
    assert re.search(f"DIFFERS from eager: .*{words}", str(verdict)), verdict


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda x: x * x.detach(), "the gradient of x differs in 3 of 3"),
        (lambda x: (x * x).detach(), "requires_grad=True in eager|the gradient of x differs"),
        (lambda x: (x * x).exp().log_(), "eager's backward works, but compiled raises"),
    ],
)
def test_it_finds_a_fault_in_backward(wrong, words):
    assert re.search(words, str(audit(lambda x: x * x, replaced_by(wrong))(ramp(3).requires_grad_())))


def test_it_names_a_buffer_whose_update_is_lost():
    def forgetful(graph, inputs):
        return lambda *args: graph(*(arg.clone() for arg in args))

    model = nn.Sequential(nn.BatchNorm1d(4))
    assert "Sequential.0.running_mean differs" in str(audit(model, forgetful)(ramp(3, 4)))


def encoder(dtype):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(dtype), torch.randn(4, 16, 32, dtype=dtype)


def widened(scale=1.0):
    """A backend that computes in float32 and rounds only at the end, as fusing compilers tend to."""

    def backend(graph, inputs):
        return lambda *args: [(each * scale).bfloat16() for each in graph(*(arg.float() for arg in args))]

    return backend


def test_rounding_in_a_bfloat16_model_is_no_alarm_but_a_fifth_more_is():
    model, x = encoder(torch.bfloat16)
    assert not torch.allclose(model(x).float(), model.float()(x.float()), rtol=1.6e-2, atol=1e-5)
    model.bfloat16()
    assert (verdict := audit(model, widened())(x)).ok, verdict
    assert not audit(model, widened(1.2))(x).ok


def test_a_bfloat16_model_passes_under_mutsafe(options, kernels_run):
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.LayerNorm(32), nn.Softmax(-1))
    verdict = audit(model.bfloat16(), **options)(torch.randn(64, 32).bfloat16())
    assert verdict.ok, verdict


def test_cancellation_is_no_alarm():
    half = torch.randn(2500)
    x = torch.cat([half, -half.flip(0)])
    assert x.sum() != x.double().sum().float()
    verdict = audit(lambda x: x.sum(), replaced_by(lambda x: x.double().sum().float()))(x)
    assert verdict.ok and "it could hide an error: result" in str(verdict)


def test_a_huge_element_hides_no_error():
    x = torch.tensor([-3e38, 0.1, 0.2, 0.3])
    assert not audit(lambda x: x * 0.7, replaced_by(lambda x: x * 0.7 + 0.01))(x).ok


def test_no_verdict_if_nothing_was_captured():
    verdict = audit(lambda x: x.shape[0], "eager")(ramp(3))
    assert not verdict.ok and "captured no graph" in str(verdict)


def test_no_verdict_if_eager_does_not_repeat_itself():
    counter = itertools.count()
    tick = torch.compiler.disable(lambda: next(counter))
    verdict = audit(lambda x: x.sin() + tick(), "eager")(ramp(3))
    assert not verdict.ok and "eager does not repeat itself" in str(verdict)


def test_it_says_when_backward_cannot_run():
    def step(x):
        loss = x.sin().sum()
        loss.backward()
        return loss

    verdict = audit(step, "eager")(ramp(3).requires_grad_())
    assert verdict.ok and "1 gradient compared" in str(verdict) and "Backward was not run" in str(verdict)


def test_a_compiled_function_is_still_compared_with_eager():
    compiled = torch.compile(lambda x: x + 1, backend=replaced_by(lambda x: x + 2))
    assert "eager has 2, compiled has 3" in str(audit(compiled, replaced_by(lambda x: x + 2))(ramp(1)))


def test_gradients_through_cond_are_compared():
    verdict = audit(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "eager")(ramp(3).requires_grad_())
    assert str(verdict).endswith("1 gradient compared, 1 graph captured")


def test_audits_do_not_use_up_the_limit_on_recompiling():
    assert all(audit(shift, "eager")(ramp(*[2] * rank)).ok for rank in range(1, 11))


def test_mistakes_of_the_caller_raise():
    with pytest.raises(TypeError, match="audit takes a function or a module, not a Tensor"):
        audit(ramp(3))
    with pytest.raises(OptionError, match="unknown option 'stict'"):
        audit(shift, stict=True)
    with pytest.raises(Exception, match="Invalid backend: 'indutor'"):
        audit(shift, "indutor")
    with pytest.raises(TypeError, match="missing 1 required"):
        audit(shift)()


def test_an_update_that_nearly_cancels_is_no_alarm():
    weight = torch.nn.Parameter(torch.full((4,), 0.11))
    weight.grad = torch.ones(4)
    assert audit(torch.optim.Adam([weight], lr=0.1).step)().ok


def test_it_names_the_error_of_a_backend_that_raises():
    def broken(graph, inputs):
        raise ValueError("no such kernel")

    assert "compiled raises ValueError (no such kernel)" in str(audit(torch.sin, backend=broken)(torch.ones(2)))


def test_second_derivatives_are_compared_on_request(options, kernels_run):
    def impostor(x):
        return x.detach().sin() + (x - x.detach()) * x.detach().cos()

    x = ramp(3).requires_grad_()
    assert audit(torch.sin, order=2, **options)(x).ok and audit(torch.sin, replaced_by(impostor))(x).ok
    assert "the order-2 gradient of" in str(audit(torch.sin, replaced_by(impostor), order=2)(x))
    with pytest.raises(OptionError, match="`order` takes a whole number"):
        audit(torch.sin, order=0)


def test_it_stops_at_the_last_order_that_eager_has(options):
    verdict = audit(torch.nn.functional.hardsigmoid, order=2, **options)(ramp(3).requires_grad_())
    assert verdict.ok and "Backward was not run beyond order 1" in str(verdict)
