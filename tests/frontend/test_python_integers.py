"""Integers that change between calls have Python's arithmetic, which never wraps."""

import pytest
import torch

from mutsafe_backend.diagnostics.record import recording

from ..support import assert_matches_eager, conformance, ramp
from ..support.plans import kernels, library_calls

MULTIPLIER = 6364136223846793005
STEPS = (3, 5, 7, 2**31 + 11, 2**62 + 1)


def as_values(x, n):
    hashed = n * MULTIPLIER + 1
    numbers = hashed % 1000003, hashed // 2**70, (hashed >> 66) & 255, min(hashed, 9), n**3 % 11, (n << 40) % 13
    return [x + number for number in numbers]


def as_places_and_sizes(x, n):
    place = (n * MULTIPLIER + 1) % 5
    x[place] += 100
    return x[place + 1] * 2, torch.arange(place + 2) * 3


def as_an_unsigned_number(x, n):
    state = (n * MULTIPLIER + 1) % 2**64
    return x.double() * state, x + (state >> 33)


@pytest.mark.parametrize("fn", [as_values, as_places_and_sizes, as_an_unsigned_number])
def test_hashes_of_a_step(fn, target):
    def case(compile):
        compiled = compile(fn, dynamic=True, fullgraph=True)
        return [compiled(torch.arange(8), step) for step in STEPS]

    assert_matches_eager(case, target=target)


@conformance
def test_arguments_beyond_64_bits(compile):
    compiled = compile(lambda x, a, b: x * (b - a) + a % 1000, dynamic=True)
    return [compiled(torch.arange(3), start, start + 6) for start in (9, 2**63 + 5, 2**100 + 7)]


@conformance
def test_powers_of_a_size(compile):
    def fn(x):
        n = len(x)
        return x[:2] + n**5 % 1009 + n * (n + 1) * (2 * n + 1) * n * n // 10**12

    compiled = compile(fn, dynamic=True)
    return [compiled(torch.arange(length)) for length in (5, 70001)]


@conformance
def test_a_hash_of_a_number_from_a_tensor(compile):
    compiled = compile(lambda x, seed: x + seed.item() * MULTIPLIER % 1000003, fullgraph=True)
    return [compiled(torch.arange(2), torch.tensor(seed)) for seed in (3, 5)]


@conformance
def test_a_hash_that_backward_needs(compile):
    compiled = compile(lambda x, n: (x * (n * MULTIPLIER % 7)).sin()[: n * MULTIPLIER % 3 + 2] * (n % 4), dynamic=True)
    x = ramp(6).requires_grad_()
    return [torch.autograd.grad(compiled(x, step).sum(), x) for step in STEPS]


@conformance
def test_shifts_by_more_than_64_bits(compile):
    compiled = compile(lambda x, n: x + (n << 70) % 1009 + (n * MULTIPLIER**2 >> 100) + 2**n % 1009, dynamic=True)
    return [compiled(torch.arange(2), n) for n in (3, 64, 200)]


def test_a_number_that_eager_cannot_take_raises(compile):
    compiled = compile(lambda x, n: x + n * n, dynamic=True)
    assert compiled(torch.arange(2), 3).tolist() == [9, 10]
    with pytest.raises(Exception, match=r"too (big|large)|range|overflow|requires"):
        compiled(torch.arange(2), 2**40)


def test_arithmetic_in_python_does_not_split_kernels(compile):
    with recording() as compilations:
        compile(lambda x, n: (x.sin() + n * MULTIPLIER % 7).cos() * (n + 1), dynamic=True)(ramp(8), 5)
    assert len(kernels(compilations)) == 1


def test_arithmetic_on_sizes_stays_in_kernels(compile):
    def fn(x):
        batch, height, width = x.shape
        return x[:, ::2].reshape(batch * ((height + 1) // 2), width) * (batch * height * width // 3) + width % 4

    with recording() as compilations:
        compile(fn, dynamic=True)(ramp(3, 5, 7))
    assert library_calls(compilations) == []
