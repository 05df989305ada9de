"""`verify` changes nothing in a sound program, and leads from a wrong one to its kernel."""

import inspect
import logging
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mutsafe_backend import MismatchError, MutsafeWarning

from ..support import assert_matches_eager, mixed, ramp
from ..support.training import adamw, train

pytestmark = pytest.mark.usefixtures("kernels_run")


@pytest.fixture
def verified(options, tmp_path):
    def compile(fn, verify="all", dynamic=None, **more):
        settings = options | {"verify": verify, "dump_dir": tmp_path} | more
        return torch.compile(fn, backend="mutsafe", dynamic=dynamic, options=settings)

    return compile


@pytest.fixture
def passed(caplog):
    """The calls that were verified so far."""
    caplog.set_level(logging.INFO, "mutsafe_backend")
    return lambda: [int(number) for number in re.findall(r"call (\d+) of graph \d+ matches eager", caplog.text)]


def mismatch(call):
    with pytest.raises(MismatchError) as caught:
        call()
    return str(caught.value)


def reproducer_in(message):
    return Path(shlex.split(message.partition("To reproduce it: ")[2])[1])


def exit_code_of(script):
    """The fault that `miscompile` puts in exists only in this process."""
    with pytest.raises(SystemExit) as caught:
        runpy.run_path(str(script))
    return caught.value.code


def line_of(function, word):
    lines, first = inspect.getsourcelines(function)
    return next(f"{__file__}:{first + n}: {line.strip()}" for n, line in enumerate(lines) if word in line)


@pytest.mark.parametrize(("verify", "calls"), [(False, []), (True, [1]), (2, [1, 2]), ("all", [1, 2, 3, 4])])
def test_each_update_lands_once(verified, passed, verify, calls):
    compiled, base = verified(lambda a, b: a.add_(1) + b, verify), torch.zeros(4)
    results = [compiled(base[:3], base[1:]).tolist() for _ in range(4)]
    assert (base.tolist(), base._version, results[-1]) == ([4, 4, 4, 0], 4, [8, 8, 4])
    assert passed() == calls


def test_the_environment_turns_it_on(monkeypatch, options, passed):
    monkeypatch.setenv("MUTSAFE_VERIFY", "1")
    compiled = torch.compile(lambda x: x * 2, backend="mutsafe", options=options)
    assert compiled(compiled(ramp(2))).tolist() == [4, 8]
    assert passed() == [1]


def test_training_with_dropout_goes_as_in_eager(options, passed):
    def case(compile):
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh())
        compiled, x, hooked = compile(model), torch.randn(6, 8), []
        model[1].weight.register_hook(lambda gradient: hooked.append(1))
        return train(model, adamw(model), lambda: compiled(x).square().mean()), torch.rand(3), hooked

    assert_matches_eager(case, target=options["target"], verify="all")
    assert passed() == [1, 2, 3]


def test_an_optimizer_steps_once_although_its_graph_holds_the_parameters(options, passed):
    def case(compile):
        weight = nn.Parameter(mixed(3))
        weight.grad, optimizer = ramp(3), torch.optim.SGD([weight], lr=0.1, momentum=0.5)
        optimizer.step()
        address, step = weight.data_ptr(), compile(optimizer.step)
        step(), step()
        return weight, optimizer.state[weight], weight._version, weight.data_ptr() == address

    assert_matches_eager(case, target=options["target"], verify="all")
    assert passed() == [1, 2]


def test_a_wrong_optimizer_step_is_caught(verified, miscompile):
    miscompile("add")
    weight = nn.Parameter(ramp(3))
    weight.grad = ramp(3)
    message = mismatch(verified(torch.optim.SGD([weight], lr=0.1).step))
    assert "self.param_groups[0]['params'][0] differs" in message and "first kernel that diverges" in message
    assert weight.tolist() == [1, 2, 3] and exit_code_of(reproducer_in(message)) == 1


def test_checkpoints_inside_and_around_the_graph(options, passed):
    def case(compile):
        x = mixed(3, 4).requires_grad_()
        inner = compile(lambda x: checkpoint(lambda y: torch.dropout(y.sin(), 0.5, True), x, use_reentrant=False).cos())
        checkpoint(lambda x: inner(x).exp(), x, use_reentrant=False).sum().backward()
        return x.grad

    assert_matches_eager(case, target=options["target"], verify=1)
    assert passed() == [1]


def test_an_error_that_eager_raises_too_is_no_mismatch(verified):
    with pytest.raises(IndexError, match="out of bounds"):
        verified(lambda x, index: x[index] + 1)(ramp(3), torch.tensor([5]))


def layers(x, weight, cache, position):
    hidden = (x * 0.1).sin() @ weight
    hidden = hidden.tanh() @ weight
    cache.index_copy_(0, position, hidden[:1])
    hidden = cache @ weight
    return hidden.cos()


def operands(requires_grad=False):
    return mixed(40, 40).requires_grad_(requires_grad), mixed(40, 40) / 70, ramp(33, 40), torch.tensor([1])


@pytest.mark.parametrize(("word", "dynamic"), [("sin", False), ("tanh", True), ("index_copy", False), ("cos", False)])
def test_it_names_the_first_wrong_kernel_and_spares_the_inputs(verified, miscompile, word, dynamic):
    miscompile(word)
    arguments = operands()
    message = mismatch(lambda: verified(layers, dynamic=dynamic)(*arguments))
    assert re.match(r"MismatchError: call 1 of graph \d+ differs from eager: (cache|result\[0\]) differs", message)
    assert re.findall(f"{re.escape(__file__)}.*", message) == [line_of(layers, word)]
    assert torch.equal(arguments[2], ramp(33, 40))


def test_it_names_a_wrong_kernel_of_backward(verified, miscompile):
    miscompile("tanh_backward")
    message = mismatch(lambda: verified(layers, dynamic=True)(*operands(requires_grad=True)))
    assert "the gradient of x differs" in message and "backward kernel" in message
    assert line_of(layers, "tanh") in message
    assert exit_code_of(reproducer_in(message)) == 1


def test_it_finds_a_fault_that_only_later_data_shows(verified, miscompile, passed):
    miscompile("relu")
    compiled = verified(lambda x: x.relu())
    compiled(-ramp(3))
    assert "call 2 of" in mismatch(lambda: compiled(ramp(3)))
    assert passed() == [1]


def test_the_reproducer_fails_until_the_fault_is_gone(verified, miscompile, monkeypatch):
    def branch(whole, part, scale):
        part.mul_(scale)
        noise = torch.rand_like(whole)
        return torch.cond(noise.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (whole + noise,))

    miscompile("sin")
    base = ramp(3, 4)
    message = mismatch(lambda: verified(branch)(base, base[1:, ::2], 2))
    assert "subgraph kernel" in message
    assert exit_code_of(reproducer_in(message)) == 1
    monkeypatch.undo()
    assert exit_code_of(reproducer_in(message)) == 0


class Wave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def test_the_reproducer_holds_an_autograd_function(verified, miscompile, monkeypatch, capsys):
    miscompile("cos")
    script = reproducer_in(mismatch(lambda: verified(lambda x: Wave.apply(x) + 1)(ramp(3).requires_grad_())))
    assert exit_code_of(script) == 1 and "the gradient of args[0] differs" in capsys.readouterr().out
    monkeypatch.undo()
    assert exit_code_of(script) == 0


def test_a_wrong_decomposition_is_named_and_copied_into_the_reproducer(verified, tmp_path, capsys):
    slope = 1.1

    def gate(x):
        return torch.sigmoid(slope * x)

    def bent_silu(x):
        return x * gate(x)

    def layer(state):
        (x,) = state.values()
        return nn.functional.silu(x.mul_(2))

    folder = tmp_path / "it's a $(folder)"
    compiled = verified(layer, decompositions={torch.ops.aten.silu: bent_silu}, dump_dir=folder)
    message = mismatch(lambda: compiled({"a\nraise SystemExit(7)\r'\"": mixed(5).requires_grad_() * 1}))
    assert re.search(r"decomposition \S*bent_silu of aten.silu.default is wrong", message)
    assert line_of(layer, "silu") in message and re.search(r"diverges is \w*sigmoid", message)
    script = reproducer_in(message)
    assert folder in script.parents
    imported = re.findall(r"^(?:from|import) (\w+)", script.read_text(), re.M)
    assert set(imported) == {"__future__", "pathlib", "torch", "mutsafe_backend"}
    assert exit_code_of(script) == 1 and "DIFFERS from eager: result[0] differs" in capsys.readouterr().out


def test_a_graph_with_an_effect_is_passed_over(verified, capfd):
    def noisy(x):
        torch.ops.aten._print("only once")
        return x + 1

    with pytest.warns(MutsafeWarning, match="is not verified, because it has an effect"):
        assert verified(noisy)(ramp(2)).tolist() == [2, 3]
    assert capfd.readouterr().out.count("only once") == 1
