"""Floats that change between calls, or are computed from integers that do, have Python's values."""

import math

import torch

from mutsafe_backend.diagnostics.record import recording

from ..support import conformance, ramp

STEPS = (3, 12345, 2**24 + 1, 1700000003)


@conformance
def test_floats_of_a_step(compile):
    def fn(x, n):
        uniform = (n * 1103515245 + 12345) % 2**31 / 2**31
        written = x.clone().mul_(math.cos(n)), torch.add(x, uniform, out=x * 1), x.clone().gt_(uniform)
        return x + math.sin(n * 0.5), x * uniform, torch.sub(uniform, x), x > uniform, *written

    compiled = compile(fn, dynamic=True, fullgraph=True)
    return [compiled(ramp(6) / 6, step) for step in STEPS]


@conformance
def test_a_float_of_a_step_that_backward_needs(compile):
    compiled, x = compile(lambda x, n: (x * math.sin(n)).tanh().sum(), dynamic=True), ramp(4).requires_grad_()
    return [torch.autograd.grad(compiled(x, step), x) for step in STEPS]


@conformance
def test_a_float_argument_times_a_large_step(compile):
    compiled = compile(lambda x, n, rate: x * math.sin(rate * n), dynamic=True)
    return [compiled(ramp(4), step, 0.75) for step in STEPS]


@conformance
def test_a_threshold_is_rounded_to_the_tensors_type(compile):
    compiled = compile(lambda loss, counts, t: (loss > t, loss == t, counts > t), dynamic=True)
    return [compiled(torch.tensor(0.1), torch.tensor([3, 2**24 + 1]), t) for t in (0.5, 0.1, 2.0**24)]


@conformance
def test_remainders_of_a_float_argument(compile):
    compiled = compile(lambda x, t: (x * t, x * (t % 1), x.clamp(max=t % 1), x * (t // 0.1)), dynamic=True)
    return [compiled(ramp(4), t) for t in (0.25, -1.3, 2.5)]


def test_a_rate_and_a_step_that_both_change_share_one_graph(compile):
    compiled = compile(lambda x, n, rate: (x * (rate / (1 - 0.9**n)), x.sum() > rate), dynamic=True)
    with recording() as compilations:
        for n in range(2, 6):
            compiled(ramp(4), n, n / 10)
    assert len(compilations) == 1
