"""Replayed calls give eager's values: with the recording driver, and again on a GPU if there is one."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mutsafe_backend import explain
from mutsafe_backend.cudagraphs import arena, capture, replayer
from tests.support import Compiler, assert_same
from tests.support.training import adamw, mlp, train
from tests.triton.conftest import NO_GPU

from .recording import Driver

compile = Compiler(target="triton", strict=True, cudagraphs=True)


@pytest.fixture(params=["recorded", pytest.param("cuda", marks=NO_GPU)])
def seen(request, monkeypatch):
    """The inputs that each capture stages, and the capture of each replay."""
    log = SimpleNamespace(captures=[], replays=[])
    init, replay = capture.Capture.__init__, capture.Capture.replay

    def noted_init(self, interface, launch, inputs, staged, record):
        init(self, interface, launch, inputs, staged, record)
        log.captures.append([tuple(inputs[n].shape) for n in staged])

    monkeypatch.setattr(capture.Capture, "__init__", noted_init)
    monkeypatch.setattr(capture.Capture, "replay", lambda self, x: log.replays.append(id(self)) or replay(self, x))
    monkeypatch.setattr(arena, "_arenas", {})
    with torch.device("cuda") if request.param == "cuda" else Driver().installed():
        yield log


def check(case):
    torch.manual_seed(0)
    expected = case(lambda fn, **_: fn)
    torch.manual_seed(0)
    assert_same(expected, case(compile))


def decode(cache, weight, token, position):
    cache.index_copy_(0, position, (token @ weight).tanh())
    return (cache @ token.t()).softmax(0), position + 1


def tokens(count):
    """All alive at once, so that no two have one address."""
    return [(torch.randn(1, 8), torch.tensor([n % 16])) for n in range(count)]


def test_a_cache_is_written_where_it_lies_and_earlier_results_stay(seen):
    def case(compile):
        step, cache, weight = compile(decode), torch.zeros(16, 8), torch.randn(8, 8)
        return [step(cache, weight, *token) for token in tokens(8)], cache, cache._version > 7

    check(case)
    assert list(map(sorted, seen.captures)) == [[(1,), (1, 8)]]
    assert len(seen.replays) == 6


def test_a_new_cache_gets_a_capture_of_its_own_and_is_not_copied(seen):
    def case(compile):
        step, weight, caches = compile(decode), torch.randn(8, 8), [torch.zeros(16, 8) for _ in range(3)]
        requests = [tokens(10) for _ in caches]
        return [step(cache, weight, *token) for cache, each in zip(caches, requests) for token in each], caches

    check(case)
    assert len(seen.captures) == 3 and not any((16, 8) in staged for staged in seen.captures)


def test_layers_that_take_turns_end_up_with_a_capture_each(seen):
    def case(compile):
        step, layers = compile(decode), [(torch.zeros(16, 8), nn.Parameter(torch.randn(8, 8))) for _ in range(3)]
        with torch.no_grad():
            return [step(*layer, *token) for token in tokens(6) for layer in layers], layers

    check(case)
    assert len(set(seen.replays[-3:])) == 3 and not any((16, 8) in staged for staged in seen.captures[-3:])


def test_a_written_input_that_keeps_moving_is_copied_back(seen):
    def update(state, x):
        state[1:].add_(x[:-1])
        return state, state[2:].view(torch.int32), state.sum()

    def case(compile):
        step, wholes = compile(update), torch.randn(7, 9)
        return [step(row[2:], torch.arange(7.0)) for row in wholes], wholes, wholes._version > 0

    check(case)
    assert len(seen.replays) >= 4


def test_inputs_of_many_dtypes_and_layouts_are_staged_together(seen):
    def mix(a, b, c, d, e):
        return (a * b + c).to(torch.bfloat16), d & (c > 0), e.t() + 1, e[1:], a.sum().long()

    def case(compile):
        def inputs():
            wide, mask = torch.randn(5, 7, dtype=torch.float64), torch.rand(3) > 0.5
            return wide[1:4, ::3], torch.randn(3).half().expand(3, 3), torch.randn(4)[1:], mask, torch.randn(3, 2).t()

        step, calls = compile(mix), [inputs() for _ in range(5)]
        return [step(*each) for each in calls], calls

    check(case)
    assert [len(staged) for staged in seen.captures] == [5] and len(seen.replays) == 3


def test_an_input_that_is_read_beyond_its_elements_is_never_staged(seen):
    def case(compile):
        step, wholes = compile(lambda x: x.as_strided((8,), (1,)) * 2), [torch.randn(8) for _ in range(4)]
        return [step(whole[:4]) for whole in [*wholes, *wholes]]

    check(case)
    assert seen.replays and not any(seen.captures)


def test_an_input_that_only_gives_its_shape_may_lose_its_storage(seen):
    def case(compile):
        step, x = compile(lambda x, model: (x + 1, torch.rand_like(model))), torch.randn(8)
        models = [torch.ones(16)[8:] for _ in range(6)]
        results = [step(x, model) for model in models[:5]]
        models[5].untyped_storage().resize_(0)
        return results, step(x, models[5])

    check(case)
    assert seen.captures == [[]] and len(seen.replays) == 5


def test_an_input_that_is_read_after_it_gave_its_shape_is_staged(seen):
    def case(compile):
        step = compile(lambda x: torch.bernoulli(x, 0.5) * x + torch.empty_like(x).bernoulli_(0.5))
        return [step(row) for row in torch.rand(6, 8)]

    check(case)
    assert seen.captures == [[(8,)]]


def test_a_random_operator_never_gets_an_aligned_copy_of_an_unaligned_input(seen):
    def case(compile):
        step, rows = compile(lambda x: torch.poisson(x) + 1), torch.rand(8, 16)
        return [step(row[:8]) for row in rows[:4]], [step(row[1:9]) for row in rows]

    check(case)
    assert seen.captures == [[(8,)]] and len(seen.replays) == 2


def test_inputs_that_come_to_overlap_are_still_noticed(seen):
    def case(compile):
        step, x, y = compile(lambda a, b: a.add_(1) * b), torch.randn(8), torch.randn(8)
        return [step(x[:4], other) for other in [y[:4]] * 4 + [x[2:6]] * 4 + [y[4:]]], x

    check(case)
    assert len(seen.replays) >= 6


def test_training_replays_forward_and_backward(seen):
    def case(compile):
        model, batches = mlp(), iter([torch.randn(4, 8) for _ in range(8)])
        loss = compile(lambda x: F.dropout(model(x), 0.25).square().mean())
        return train(model, adamw(model), lambda: loss(next(batches)), steps=8), torch.rand(2)

    check(case)
    assert len(seen.replays) >= 10
    assert not any((4, 16) in staged for staged in seen.captures), "what forward saves is lent, and not copied"


def test_no_replay_changes_what_an_unfinished_backward_needs(seen):
    def case(compile):
        weight, gradients = torch.randn(8, 8, requires_grad=True), []
        loss = compile(lambda x: ((x @ weight).sin() @ weight).tanh().sum())
        for batches in torch.randn(3, 3, 4, 8):
            losses = [loss(x) for x in batches]
            gradients += [torch.autograd.grad(each, weight, retain_graph=True) for each in losses * 2]
        return gradients

    check(case)
    assert len(seen.replays) >= 12


def test_a_saved_result_that_the_caller_overwrites_is_still_refused(seen):
    step, x = compile(lambda x: x.exp()), torch.randn(8, requires_grad=True)
    for _ in range(3):
        y = step(x)
    with torch.no_grad():
        y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert seen.replays


def test_sizes_and_integers_each_get_their_own_capture(seen):
    def case(compile):
        step, x = compile(lambda x, n, scale: x[:n] * scale + n, dynamic=True), torch.randn(16)
        return [step(x, n, scale) for n, scale in [(3, 2), (5, 2), (5, -2)] * 4]

    check(case)
    assert len(set(seen.replays)) >= 3


def test_captures_are_bounded_and_unused_ones_make_way(seen, monkeypatch):
    monkeypatch.setattr(arena, "MOST_OF_ONE_GRAPH", 3)
    monkeypatch.setattr(arena, "PATIENCE", 12)
    step, x = compile(lambda x: x.cumsum(0) + 1, dynamic=True), torch.ones(32)
    for length in range(2, 12):
        for _ in range(2):
            assert step(x[:length])[-1] == length + 1
    assert len(seen.captures) == len(seen.replays) == 3
    for _ in range(8):
        assert step(x[:20])[-1] == 21
    assert len(seen.captures) == 4 and len(seen.replays) > 3


def test_a_capture_that_would_hold_too_much_is_dropped(seen, monkeypatch):
    monkeypatch.setattr(arena, "SHARE_OF_MEMORY", 1e-12)
    report = explain(lambda x: x.sin() + 1, target="triton", cudagraphs=True)(torch.randn(1024))
    assert "without a CUDA graph, because a capture would hold too much" in str(report)


def test_large_results_are_not_worth_copying(seen, monkeypatch):
    monkeypatch.setattr(replayer, "BYTES_PER_LAUNCH", 1024)
    step, x = compile(lambda x: x + 1), torch.zeros(512)
    assert [step(x).sum() for _ in range(3)] == [512] * 3 and not seen.captures


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_capture_serves_in_and_out_of_inference_mode(seen, mode):
    def case(compile):
        step, cache, weight = compile(decode), torch.zeros(16, 8), torch.randn(8, 8)
        results = []
        for context in (mode, torch.no_grad):
            given = tokens(4)
            with context():
                results += [step(cache, weight, *token) for token in given]
        return results, cache

    check(case)
    assert len(seen.replays) >= 4


def test_hooks_and_dispatch_modes_get_plain_launches(seen):
    step, x = compile(lambda x: (x @ x).sin().sum()), torch.randn(4, 4, requires_grad=True)
    for _ in range(3):
        step(x)
    replays = len(seen.replays)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        step(x)
    with FlopCounterMode(display=False) as counter:
        step(x)
    assert len(seen.replays) == replays > 0 and counter.get_total_flops() == 128


def test_threads_on_their_own_streams_and_on_one_get_their_own_results(seen):
    device = torch.empty(0).device
    step, weight = compile(decode), torch.randn(8, 8)
    step(torch.zeros(16, 8), weight, *tokens(1)[0])
    work = [(torch.zeros(16, 8), tokens(12)) for _ in range(4)]
    expected = [[decode(cache, weight, *token) for token in given] for cache, given in work]
    expected, results = (expected, [cache.clone() for cache, _ in work]), [None] * 4
    streams = [torch.cuda.Stream() if device.type == "cuda" and n < 2 else None for n in range(4)]

    def run(n):
        with device if device.type == "cuda" else contextlib.nullcontext(), torch.cuda.stream(streams[n]):
            results[n] = [step(work[n][0], weight, *token) for token in work[n][1]]

    for cache, _ in work:
        cache.zero_()
    torch.get_device_module(device).synchronize()
    threads = [threading.Thread(target=run, args=(n,)) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    torch.get_device_module(device).synchronize()
    assert_same(expected, (results, [cache for cache, _ in work]))
    assert len(seen.replays) >= 24


calls = []


@torch.library.custom_op("replay::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return x * len(calls)


counted.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: counted(x) + 1, "replay.counted.default may do work on the host"),
        (lambda x: x.nonzero() + 1, "aten.nonzero.default makes the host wait for a result, at test_replay.py"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond runs in Python"),
        (lambda x: x.sin() + 1, ""),
    ],
)
def test_explain_says_why_a_graph_is_not_captured(seen, fn, reason):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = explain(fn, target="triton", cudagraphs=True)(torch.ones(4))
    found = report.to_dict()["halves"][0]["cuda_graph"]
    assert found["captured"] == (not reason) and reason in found["reason"]
    assert (f"without a CUDA graph, because {reason}" if reason else "replayed as a CUDA graph") in str(report)


def test_on_a_cpu_the_option_changes_nothing():
    report = explain(lambda x: x.sin() + 1, cudagraphs=True)(torch.ones(4, device="cpu"))
    assert report.to_dict()["halves"][0]["cuda_graph"] == {"captured": False, "reason": "it has no CUDA tensors"}
    assert explain(lambda x: x.sin())(torch.ones(4, device="cpu")).to_dict()["halves"][0]["cuda_graph"] is None
