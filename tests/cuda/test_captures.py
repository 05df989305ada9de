"""Torch's real CUDA graphs and allocator under `cudagraphs`, judged by the stub's counts. `test_replay` has values."""

import gc
import threading
from unittest import mock

import pytest
import torch

from mutsafe_backend import explain
from mutsafe_backend.codegen.triton.batch import BatchLauncher
from mutsafe_backend.cudagraphs import arena
from tests.support import Compiler

from . import stub
from .conftest import ON_STUB
from .models import Decoder, Encoder, convolutions, tokens

pytestmark = ON_STUB
compile = Compiler(strict=True, cudagraphs=True)


@pytest.fixture(autouse=True)
def own_arena(monkeypatch):
    monkeypatch.setattr(arena, "_arenas", type(arena._arenas)())


@pytest.fixture
def decode():
    return torch.no_grad()(torch.compile(Decoder(), backend="mutsafe", mode="reduce-overhead", fullgraph=True))


def counts_of(call, arguments):
    with stub.counting() as counts:
        for each in arguments:
            call(*each)
    return counts


def test_a_replayed_decode_step_makes_two_launches_outside_its_graph_and_never_waits(decode):
    given = tokens(13)
    assert counts_of(decode, given[:3]).captures == 1
    counts = counts_of(decode, given[3:])
    assert (counts.replays, counts.launches, counts.syncs, counts.captures) == (10, 20, 0, 0), counts


@pytest.mark.parametrize(("make", "shape"), [(Encoder, (2, 16, 64)), (convolutions, (2, 8, 12, 12))])
def test_forward_and_backward_are_replayed_in_steady_memory(make, shape):
    model = make()
    step = compile(lambda x: model(x).square().mean())
    batches = [(torch.randn(shape, device="cuda"),) for _ in range(16)]

    def train(x):
        model.zero_grad()
        step(x).backward()

    counts_of(train, batches[:8])
    reserved, counts = torch.cuda.memory_reserved(), counts_of(train, batches[8:])
    assert (counts.replays, counts.triton, counts.library, counts.syncs, counts.captures) == (16, 0, 0, 0, 0), counts
    assert torch.cuda.memory_reserved() == reserved


@pytest.mark.parametrize("dtype", [torch.uint32, torch.float8_e8m0fnu], ids=str)
def test_types_that_foreach_copy_refuses_are_copied_in_and_out(dtype):
    step = compile(lambda x: (x.view(torch.uint8) + 1).view(dtype))
    given = [(torch.empty(16, dtype=dtype, device="cuda"),) for _ in range(5)]
    assert counts_of(step, given).replays == 3 and step(*given[0]).dtype == dtype


def test_the_generator_advances_as_in_eager():
    model, x = Encoder(), torch.randn(2, 16, 64, device="cuda")
    offsets = []
    for step in (model, compile(model)):
        torch.manual_seed(0)
        with torch.no_grad():
            counts = counts_of(step, [(x,)] * 4)
        offsets.append(torch.cuda.default_generators[0].get_offset())
    assert offsets[0] == offsets[1] > 0 and counts.replays == 3


@pytest.mark.parametrize("lead", [0, 400])
def test_a_generator_state_that_is_swapped_in_is_the_one_that_advances(lead):
    def fn(x):
        return torch.nn.functional.dropout(x, 0.5) + 1

    x, generator, offsets = torch.ones(64, device="cuda"), torch.cuda.default_generators[0], []
    for step in (fn, compile(fn)):
        torch.manual_seed(0)
        counts_of(step, [(x,)] * 3)
        own, fork = generator.graphsafe_get_state(), generator.clone_state()
        fork.set_offset(fork.get_offset() + lead)
        generator.graphsafe_set_state(fork)
        counts_of(step, [(x,)] * 3)
        generator.graphsafe_set_state(own)
        counts = counts_of(step, [(x,)] * 4)
        offsets.append((own.get_offset(), fork.get_offset()))
    assert offsets[0] == offsets[1] and counts.replays == 4


def test_results_and_held_saves_never_share_memory_with_a_later_call():
    step, x = compile(lambda x: (x @ x).sin().sum(0)), torch.randn(8, 8, device="cuda", requires_grad=True)
    with stub.counting() as counts:
        results = [step(x) for _ in range(5)]
    saved = [[each for each in y.grad_fn.saved_tensors if each.data_ptr() != x.data_ptr()] for y in results]
    addresses = [each.data_ptr() for each in (*results, *(tensor for own in saved for tensor in own))]
    assert len(set(addresses)) == len(addresses) > 5 and counts.captures == 4
    del results, saved
    assert counts_of(step, [(x,)] * 5).captures == 0


def test_inside_the_users_own_capture_it_launches_plainly(decode):
    given = tokens(1) * 3
    counts_of(decode, given)
    with stub.counting() as counts, torch.cuda.graph(torch.cuda.CUDAGraph()):
        decode(*given[0])
    assert (counts.captures, counts.replays, counts.spoiled) == (1, 0, 0) and counts.captured > 5


def test_each_stream_has_its_own_capture_and_each_thread_warms_up_first(decode):
    given = tokens(1) * 3
    assert counts_of(decode, given).captures == 1
    with torch.cuda.stream(torch.cuda.Stream()):
        counts = counts_of(decode, given)
    assert (counts.captures, counts.replays) == (1, 2)
    found = []
    thread = threading.Thread(target=lambda: found.extend(counts_of(decode, [each]) for each in tokens(1) * 3))
    thread.start()
    thread.join()
    assert [(each.captures, each.replays) for each in found] == [(0, 0), (1, 1), (0, 1)]


def test_a_change_of_library_settings_is_not_replayed_over():
    step, x = compile(lambda x: (x @ x).sin()), torch.ones(8, 8, device="cuda")
    counts_of(step, [(x,)] * 2)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert counts_of(step, [(x,)]).replays == 0


def test_a_host_scalar_is_part_of_what_a_capture_fixes():
    step, x, scale = compile(lambda x, scale: x * scale.sqrt()), torch.ones(8, device="cuda"), torch.tensor(0.0)
    assert counts_of(step, [(x, scale)] * 3).replays == 2
    assert counts_of(step, [(x, scale.neg_())]).replays == 0


def test_a_python_float_that_changes_is_never_replayed_over():
    step, x = compile(lambda x, rate: x.mul_(1 - rate), dynamic=True), torch.ones(8, device="cuda")
    assert counts_of(step, [(x, n / 8) for n in range(2, 7)]).replays == 0
    assert counts_of(step, [(x, 0.125)] * 3).replays == 2


def test_a_spoiled_capture_gives_way_to_plain_launches_and_leaves_torch_usable(decode):
    def waiting(*args, launch=BatchLauncher.__call__):
        torch.cuda.current_stream().synchronize()
        return launch(*args)

    step, x = compile(lambda x: x.sin() + 1), torch.ones(8, device="cuda")
    with mock.patch.object(BatchLauncher, "__call__", waiting):
        counts = counts_of(step, [(x,)] * 4)
        report = explain(lambda x: x.cos() + 1, cudagraphs=True)(x)
    assert (counts.spoiled, counts.replays, counts.triton) == (1, 0, 4), counts
    assert torch.rand(4, device="cuda").shape == (4,)
    assert counts_of(decode, tokens(1) * 3).replays == 2
    assert "its capture failed" in str(report)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, host: x + host.view(1).expand(8).cuda(), "copies between the host and the GPU"),
        (lambda x, host: (x + 1, host.add_(1)), "which is on the host"),
        (lambda x, host: x * torch.rand(()), "draws random numbers on the host"),
        (lambda x, host: torch._scaled_dot_product_efficient_attention(x, x, x, None, False, 0.5)[0], "seed"),
    ],
    ids=["transfer", "host write", "host draw", "attention dropout"],
)
def test_what_needs_the_host_is_explained(fn, reason):
    report = explain(fn, cudagraphs=True)(torch.ones(1, 1, 8, 8, device="cuda"), torch.ones(()))
    assert reason in report.to_dict()["halves"][0]["cuda_graph"]["reason"]


def test_the_memory_of_captures_is_returned_with_their_function():
    def reserved():
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    x = torch.ones(1 << 18, device="cuda")
    before = reserved()
    assert counts_of(compile(lambda x: x.cumsum(0) + 1), [(x,)] * 3).replays == 2
    assert reserved() == before
