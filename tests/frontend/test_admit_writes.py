"""Writes that functionalization gets wrong by itself."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mutsafe_backend import MutsafeWarning, UnsupportedError

from ..support import Compiler, assert_same, conformance, outcome, ramp, runs_uncompiled


@torch.library.custom_op("admit::double_then_add", mutates_args=["target"])
def double_then_add(target: torch.Tensor, terms: list[torch.Tensor]) -> None:
    target.mul_(2)
    for term in terms:
        target.add_(term.clone())


@conformance
def test_custom_operator_sees_its_own_writes(compile):
    def f(x, y):
        double_then_add(x, [x, y[0].expand(6)])
        work = y * 2
        double_then_add(work[1:5], [work[2:]])
        return work

    x, y = ramp(6), -ramp(6)
    return compile(f)(x, y), x, y


@conformance
def test_custom_operator_on_a_view_in_another_dtype(compile):
    def f(waves):
        double_then_add(torch.view_as_real(waves)[:, 1], [])

    waves = torch.complex(ramp(4), -ramp(4))
    return compile(f)(waves), waves


@runs_uncompiled("returns something other than new tensors")
def test_custom_operator_that_writes_and_returns_an_alias(compile):
    with torch.library._scoped_library("admit_alias", "FRAGMENT") as library:
        library.define("bump(Tensor(a!) x) -> Tensor(a!)")
        library.impl("bump", lambda x: x.add_(1), "CompositeExplicitAutograd")
        x = ramp(3)
        return compile(lambda x: torch.ops.admit_alias.bump(x).mul_(2) + 1)(x), x


@conformance
def test_write_through_windows_of_a_gapped_input_in_training(compile):
    def f(x, gain):
        x.unfold(0, 2, 3).mul_(gain)
        return x.sin()

    weight, gain = ramp(20).requires_grad_(), ramp(2).requires_grad_()
    activation = weight * 0.1
    out = compile(f)(activation[3::2], gain)
    (out.sum() + activation.sum()).backward()
    return out, activation, weight.grad, gain.grad


@conformance
def test_layout_survives_a_write(compile):
    def f(x):
        x.lerp_(torch.ones(4, 3).t(), 0.5)
        row = x[0].contiguous()
        x.neg_()
        return row

    buffer = ramp(3, 8)
    return compile(f)(buffer[:, ::2]), buffer


@conformance
def test_foreach_entries_are_written_in_order(compile):
    x, y = ramp(3), ramp(3) * 10
    compile(lambda x, y: torch._foreach_add_([x, y, x], [y, x, y]))(x, y)
    return x, y


@conformance
def test_unsafe_chunks_inside_inference_mode(compile):
    def f(x):
        with torch.inference_mode():
            work = x * 2
            work.unsafe_chunk(2)[1].neg_()
            return work + 1

    return compile(f)(ramp(4))


@conformance
def test_write_through_windows_under_a_checkpoint(compile):
    def block(x):
        work = x * 2
        work.unfold(0, 2, 3).mul_(3)
        return work.sin()

    x = ramp(8).requires_grad_()
    out = compile(lambda x: checkpoint(block, x, use_reentrant=False))(x)
    out.sum().backward()
    return out, x.grad


@runs_uncompiled("body of a higher-order operator")
def test_restrided_writes_inside_a_branch(compile):
    def taken(x):
        work = x * 2
        work.unfold(0, 2, 3).mul_(3)
        work.unsafe_split(4)[1].add_(1)
        return work

    return compile(lambda x: torch.cond(x.sum() > 0, taken, torch.neg, (x,)))(ramp(8))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="in older torch, a nested region cannot be trained uncompiled")
@runs_uncompiled("body of a higher-order operator")
def test_restrided_writes_inside_a_nested_region(compile):
    @torch.compiler.nested_compile_region
    def region(x):
        work = x * 2
        work.unfold(0, 2, 3).mul_(3)
        return work.sin()

    x = ramp(8).requires_grad_()
    out = compile(lambda x: region(region(x)))(x)
    out.sum().backward()
    return out, x.grad


@conformance
def test_plain_writes_inside_a_branch(compile):
    def taken(x):
        work = x * 2
        work[1::3] += x[:1].expand(3)
        return work

    return compile(lambda x: torch.cond(x.sum() > 0, taken, torch.neg, (x,)))(ramp(8))


@conformance
def test_overlapping_views_that_nothing_writes_are_ordinary_code(compile):
    def f(x, total):
        total.add_(x.unfold(0, 3, 1).sum(0) + x[:1].expand(3) + x.as_strided((3,), (2,)))

    x, total = ramp(6), ramp(3)
    return compile(f)(x, total), total


@runs_uncompiled("overlaps another of its operands")
def test_operands_that_eager_refuses(compile):
    return outcome(lambda: compile(lambda x: x[1:].add_(x[:-1]))(ramp(5)))


@runs_uncompiled("draws other numbers")
def test_normal_noise_in_a_tensor_with_gaps(compile):
    x = ramp(64)
    return compile(lambda x: x[::2].normal_())(x), x


@runs_uncompiled("overwrites a tensor that its backward pass needs")
def test_backward_that_would_raise_need_not_run(compile):
    return compile(lambda x: x.exp().add_(1))(ramp(3).requires_grad_())


@runs_uncompiled("has no derivative")
def test_backward_that_does_not_exist_need_not_run(compile):
    return compile(lambda x: torch.special.zeta(x + 1, 2.0))(ramp(3).requires_grad_())


@conformance
def test_compiled_autograd(compile):
    x = ramp(4).requires_grad_()
    loss = x.sin().square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        compile(lambda loss: loss.backward())(loss)
    return x.grad


def smear(x):
    x.unfold(0, 3, 1).add_(1)


def test_one_warning_gives_the_reason_and_the_line(target):
    f = Compiler(target=target)(smear)
    with pytest.warns(MutsafeWarning, match=r"overlap each other, at .*\.py:\d+: x\.unfold\(0, 3, 1\)") as caught:
        f(ramp(6)), f(ramp(6))
    assert len(caught) == 1


def test_strict_raises_instead(compile):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        compile(smear)(ramp(6))
    assert isinstance(caught.value.inner_exception, UnsupportedError)


def test_an_inference_tensor_is_written_inside_the_functions_own_inference_mode(compile):
    @torch.inference_mode()
    def f(cache, x):
        cache[:, :2] = x
        return cache.softmax(1), cache[0]

    with torch.inference_mode():
        caches = ramp(2, 5), ramp(2, 5)
    assert_same(*((each(cache, -ramp(2, 2)), cache) for each, cache in zip((f, compile(f)), caches)))


def test_a_function_that_switches_streams_runs_in_python(compile):
    was_traced = []

    def f(x):
        was_traced.append(torch.compiler.is_compiling())
        with torch.fx.traceback.annotate({"stream": 1}):  # All that Dynamo keeps of `with stream:`.
            return x * 2

    with pytest.warns(MutsafeWarning, match="switches streams"):
        assert_same(ramp(3) * 2, compile(f, options={"strict": False})(ramp(3)))
    assert was_traced == [False]


def test_a_write_is_not_moved_behind_a_synchronisation(compile, monkeypatch):
    if not hasattr(torch.ops.streams, "synchronize_device"):
        pytest.skip("this torch breaks the graph at a synchronisation")
    x, seen = ramp(3), []
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda *_: seen.append(x.clone()))

    def f(x):
        x.mul_(2)
        torch.ops.streams.synchronize_device("cpu", 0)

    with pytest.warns(MutsafeWarning, match="synchronises"):
        compile(f, options={"strict": False})(x)
    assert_same([ramp(3) * 2], seen)


@conformance
def test_enable_grad_has_no_effect_inside_inference_mode(compile):
    def f(x):
        with torch.inference_mode(), torch.enable_grad():
            doubled = x * 2
        return (doubled + x).sum()

    x = ramp(3).requires_grad_()
    compile(f, fullgraph=True)(x).backward()
    return x.grad


@runs_uncompiled("nested body enters inference mode")
def test_inference_mode_under_a_checkpoint(compile):
    def block(x):
        with torch.inference_mode():
            doubled = x.view(-1) * 2
        return x.sin() + doubled.sum()

    x = ramp(3, 2).requires_grad_()
    compile(lambda x: checkpoint(block, x, use_reentrant=False))(x).sum().backward()
    return x.grad


@conformance
def test_gradients_resume_after_the_functions_own_inference_mode(compile):
    def f(weight, statistics):
        with torch.inference_mode():
            statistics[1:].add_(weight[:2])
            scale = weight[1:].exp()
        return weight[1:] * scale.clone()

    weight, statistics = ramp(3).requires_grad_(), ramp(3)
    compile(f, fullgraph=True)(weight, statistics).sum().backward()
    return weight.grad, statistics
