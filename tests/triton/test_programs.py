"""Whole programs through all ten stages and Triton's kernels: on the GPU if there is one, else in the interpreter."""

import math

import pytest
import torch
import torch.nn.functional as F

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.plan import Invoke
from tests.support import assert_same

from .scrutiny import in_mode


@pytest.fixture
def target():
    return "triton"


@pytest.fixture
def check(compile, launches):
    """Compares a program with eager on what `make` returns, and then on what each of `later` does.

    Returns the launches of the last call. Arguments are compared afterwards too, with all their storage.
    """

    def observe(function, make):
        torch.manual_seed(0)
        args = make()
        bases = [arg._base for arg in args if isinstance(arg, torch.Tensor) and arg._base is not None]
        return function(*args), args, bases

    def run(program, make, *later, **keywords):
        compiled = compile(program, fullgraph=True, **keywords)
        with recording() as compilations:
            for each in (make, *later):
                launches.clear()
                assert_same(observe(program, each), observe(compiled, each))
        (compilation,) = compilations
        calls = [step.call for step in compilation.plan.work if isinstance(step, Invoke)]
        assert [call.origin.operator for call in calls if call.function != "torch.empty_strided"] == []
        return len(launches)

    return run


@pytest.mark.parametrize("rows, dtype", [(12, torch.bfloat16), (600, torch.float32)], ids=str)
def test_a_residual_norm_gelu_and_softmax_take_one_launch_and_three_backward(compile, launches, rows, dtype):
    def block(x, residual, weight, bias):
        return F.gelu(F.layer_norm(x + residual, weight.shape, weight, bias)).softmax(-1)

    inputs = [torch.randn(*sizes, dtype=dtype, requires_grad=True) for sizes in ((rows, 96), (rows, 96), (96,), (96,))]
    tangent = torch.randn(rows, 96, dtype=dtype)
    with recording() as compilations:
        result = compile(block, fullgraph=True)(*inputs)
        assert len(launches) == 1
        gradients = torch.autograd.grad(result, inputs, tangent)
    assert 1 <= len(launches) - 1 <= 3
    assert not any(isinstance(step, Invoke) for compilation in compilations for step in compilation.plan.work)
    expected = block(*inputs)
    assert_same([expected, *torch.autograd.grad(expected, inputs, tangent)], [result, *gradients])


def test_an_update_in_place_is_one_launch(check):
    def update(x, y):
        x.mul_(0.5).add_(y)
        y[:, ::2].sub_(1)

    assert check(lambda x, y: x.mul_(0.5).add_(y).sum(-1), lambda: (torch.randn(9, 70)[2:7], torch.randn(5, 70))) == 1
    assert check(update, lambda: (torch.randn(5, 70), torch.randn(5, 70))) in (1, 2)


def shift(x):
    x[1:] = x[:-1].clone()


def transpose(x):
    x.copy_(x.t().clone())


def centre(x):
    x -= x[0].clone()


def relax(x):
    x[1:-1] = (x[:-2] + x[2:]) / 2


@pytest.mark.parametrize("program", [shift, transpose, centre, relax])
def test_writes_over_what_other_programs_read(check, program):
    assert check(program, lambda: (torch.randn(300, 300),)) >= 1


SCATTERS = {
    "index_put": lambda x, at, new: x.index_put_((at[:3],), new[:3] * 2),
    "accumulate": lambda x, at, new: x.index_put_((at,), new, accumulate=True),
    "index_add": lambda x, at, new: x.index_add(0, at, new.relu(), alpha=2),
    "index_copy": lambda x, at, new: x.index_copy_(0, at[:3], new[:3]),
    "scatter_add": lambda x, at, new: x.scatter_add_(0, at[:, None].expand_as(new), new),
    "gather_from_itself": lambda x, at, new: x.index_add_(0, at, x[at.flip(0)]),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters(check, name):
    def make():
        return torch.randn(12, 64)[2:10], torch.tensor([7, 0, 3, 3, 3, 7]), torch.randn(6, 64)

    assert check(SCATTERS[name], make) >= 1


@pytest.mark.parametrize("mode", [None, "stressed", "simulated"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bool], ids=str)
def test_scattered_extrema_keep_a_nan_of_either_sign(check, dtype, mode):
    def program(x, at, new):
        return [x.scatter_reduce(0, at, new, reduce) for reduce in ("amax", "amin")]

    def make():
        """Every three numbers meet: one is there, and two arrive."""
        numbers = torch.tensor([0, 1, -1, 2, -2, math.inf, -math.inf, math.nan, -math.nan]).to(dtype)
        x, *new = torch.cartesian_prod(numbers, numbers, numbers).t().contiguous()
        return x.clone(), torch.arange(len(x)).repeat(2), torch.cat(new)

    with in_mode(mode):
        assert check(program, make)


@pytest.mark.parametrize("bad", [8, -9, 2**32])
def test_a_bad_index_raises_and_writes_nothing(compile, launches, bad):
    """On the CPU. A GPU's counterpart is among the tests that need one."""
    with torch.device("cpu"):
        arena, write = torch.zeros(32, 64), compile(lambda x, at: x.index_put_((at,), x[:2] + 1))
        with pytest.raises(IndexError, match="out of bounds"):
            write(arena[12:20], torch.tensor([1, bad]))
        assert launches and not arena.any()
        write(arena[12:20], torch.tensor([1, -1]))
        assert arena.sum(1).nonzero().flatten().tolist() == [13, 19]
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            compile(lambda a, b: a // b)(torch.tensor([4, 4]), torch.tensor([2, 0]))


def test_one_compilation_serves_many_sizes(check):
    def program(x, weight):
        x.mul_(weight)
        return x.softmax(-1), x.sum(0)

    sizes = [(5, 7), (3, 64), (300, 33), (2, 20000)]
    makers = [lambda size=size: (torch.randn(size), torch.randn(size[1])) for size in sizes]
    assert check(program, *makers, dynamic=True) >= 2


def test_a_later_call_may_be_misaligned(check):
    def at(offset):
        return lambda: (torch.randn(600)[offset:][:512].view(8, 64), torch.randn(80)[2 * offset :][:64])

    assert check(lambda x, bias: x.add_(bias).amax(-1), at(0), at(1), at(4), at(2)) == 1


def test_empty_tensors_launch_nothing(compile, launches):
    def program(x, y):
        return x.add_(1).softmax(-1), y.sum(-1), y * 2

    for sizes in ((0, 5), (0, 0)):
        x, y = torch.randn(sizes), torch.randn(sizes)
        assert_same(program(x, y), compile(program, dynamic=False)(x, y))
    assert not launches


def test_a_size_from_data_may_be_zero(compile, launches):
    def program(x):
        chosen = x[x > 0]
        return chosen * 2, chosen.exp().sum()

    compiled = compile(program, fullgraph=True)
    for x in (torch.randn(50), -torch.rand(50)):
        assert_same(program(x), compiled(x))
    assert launches


def tensors(count):
    return [torch.randn(8 * (1 + n % 40)) for n in range(count)]


def test_an_optimizer_step_over_two_hundred_tensors_takes_a_handful_of_launches(check):
    def step(weights, gradients, momenta):
        torch._foreach_lerp_(momenta, gradients, 0.1)
        torch._foreach_add_(weights, momenta, alpha=-0.01)

    assert 1 <= check(step, lambda: [tensors(200) for _ in range(3)]) <= 6


def test_so_does_a_step_with_several_kernels_for_each_tensor(check):
    def step(weights, gradients, counts):
        for weight, gradient, count in zip(weights, gradients, counts):
            count += 1
            weight -= gradient / (gradient.square().mean(-1, keepdim=True).sqrt().amax() * count)

    def make():
        return *([torch.randn(4, 16) for _ in range(30)] for _ in range(2)), [torch.rand(()) for _ in range(30)]

    assert 2 <= check(step, make) <= 8


def test_adamw(compile, launches):
    def train(wrap):
        torch.manual_seed(0)
        weights = [torch.nn.Parameter(each) for each in tensors(24)]
        optimizer = torch.optim.AdamW(weights, lr=0.1, foreach=True)
        step = wrap(optimizer.step)
        for _ in range(2):
            launches.clear()
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        return weights

    assert_same(train(lambda step: step), train(compile))
    assert 1 <= len(launches) <= 3


def test_reductions_and_scans_of_their_own_identity_compile(check):
    def program(x):
        zeros = torch.zeros_like(x)
        return zeros.sum(1), zeros.cumsum(1), torch.full_like(x[:2], -torch.inf).amax(), x + 1

    check(program, lambda: (torch.randn(5, 50),))


def test_a_long_tensor_of_odd_length(check):
    def make():
        return (torch.randn(141_149)[4:-4],)

    assert check(lambda x: x.mul_(2) + 1, make) == 1


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8], ids=str)
def test_a_shift_by_too_much_leaves_nothing_once_compiled(check, dtype):
    def make():
        counts = torch.tensor([0, 1, 7, 8, 31, 32, 33, 63, 64, 257, 2**32 + 1, -1, 1 - 2**32]).to(dtype)
        return torch.tensor([[1], [-3], [100]]).to(dtype), counts

    with in_mode("simulated"):
        assert check(lambda x, count: (x << count, x >> count), make)


def test_the_pieces_of_a_concatenation_share_launches(check):
    def make():
        return [torch.randn(n, 4 if n % 3 else 3) for n in range(1, 41)]

    # Lengths and offsets that allow wide accesses have variants of their own. So has the first piece, with no offset.
    assert check(lambda *pieces: torch.cat([piece.flatten() * 2 for piece in pieces]), make) <= 4 + 1


def test_clipping_sixty_gradients_takes_a_few_launches_for_each_size(check):
    def clip(*gradients):
        total = torch.nn.utils.get_total_norm(gradients, foreach=True)
        torch._foreach_mul_(gradients, (1 / total).clamp(max=1))
        return total

    assert check(clip, lambda: [torch.randn(size) for size in [(64,), (64, 64), (256, 64)] * 20]) <= 3 * 3
