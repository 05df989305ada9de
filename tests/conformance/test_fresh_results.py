"""Results are new tensors wherever eager's are, even when they equal another tensor."""

import torch
import torch.nn.functional as F

from tests.support import conformance, mixed, ramp


@conformance
def test_stack_of_one_is_a_copy(compile):
    """Stacking or concatenating one tensor copies it before a later in-place activation."""

    def f(act):
        kept = torch.stack([act], 1), torch.cat([act])
        F.leaky_relu(act, 0.3, inplace=True)
        return kept

    act = ramp(5) - 4
    return act, compile(f)(act)


@conformance
def test_neutral_arithmetic_gives_new_tensor(compile):
    """Scaling by one gives a tensor that the caller can change without touching the input."""

    def f(signal, gain):
        return signal * gain

    signal = ramp(2, 5)
    scaled = compile(f)(signal, 1.0)
    scaled.neg_()
    return signal, scaled


@conformance
def test_written_back_scatter_stays_separate(compile):
    """A scatter result that is copied into the input and returned does not alias the input."""

    def f(state, edge):
        following = torch.slice_scatter(state, edge, 1, 0, 2)
        state.copy_(following)
        return following

    state, edge = ramp(3, 7), -ramp(3, 2)
    following = compile(f)(state, edge)
    following.mul_(0.5)
    return state, edge, following


@conformance
def test_equal_outputs_stay_separate(compile):
    """Two outputs computed the same way in training are two tensors."""

    def f(w):
        return w.cos(), w.cos()

    w = ramp(6).requires_grad_()
    first, second = compile(f)(w)
    (first + 2 * second).sum().backward()
    return first, second, w.grad


@conformance
def test_equal_outputs_differ_in_grad_mode(compile):
    """The same expression with and without gradient tracking gives two distinct outputs."""

    def f(w):
        live = w * 7
        with torch.no_grad():
            frozen = w * 7
        return live, frozen

    w = ramp(4).requires_grad_()
    live, frozen = compile(f)(w)
    live.sum().backward()
    return live, frozen, w.grad


@conformance
def test_identity_decompositions_stay_fresh(compile):
    """Operators that happen to change nothing still return new tensors."""

    def f(x):
        shuffled = F.channel_shuffle(x, 2 if x.is_cuda else 1)  # On CUDA, one group gives an alias.
        return F.pixel_shuffle(x, 1), x.roll(0, 1), x.repeat(1, 1, 1, 1), shuffled, x.rot90(0)

    x = torch.randn(1, 4, 3, 3)
    return x, compile(f)(x)


@conformance
def test_contiguous_of_mutated_strided_input(compile):
    """contiguous() of a gapped input is a copy, also when the input is later updated in training."""

    def f(x):
        copy = x.contiguous()
        x.mul_(2)
        return copy

    base = mixed(8).requires_grad_() * 1
    return compile(f)(base[::2]), base


@conformance
def test_constants_and_scalars(compile):
    """Tensor literals are fresh on every call, and changing Python scalars are not baked in."""

    def f(x, temperature, k):
        total = torch.tensor([1.0, 2.0, 3.0])
        total += x.detach()[0]
        y = torch.where(x > 0, x / temperature, -1.0)[:, [2, 0, 1]] * torch.tensor(2.0) + k
        y[0, 0] = 5
        return y * torch.tensor([0.5, 1.0, 1.5]), total, torch.tensor([7, 8])

    f, x, results = compile(f, fullgraph=True), torch.randn(2, 3, requires_grad=True), []
    for temperature, k in ((0.5, 2), (0.7, 3), (1.3, 4)):
        results.append(f(x, temperature, k))
        results[-1][0].sum().backward()
        results[-1][2].add_(1)
    return results, x.grad
