"""A graph from the cache does all that a compiled one does."""

import builtins
import errno
import gc
import re

import pytest
import torch

from mutsafe_backend import MismatchError, MutsafeError, MutsafeWarning, backend, explain
from mutsafe_backend.frontend.capture import replay
from mutsafe_backend.runtime import cache
from tests.runtime.processes import fresh_processes
from tests.support import Compiler, assert_same, mixed, ramp
from tests.support.devices import turn_off_tf32

from . import programs
from .programs import is_served

CASES = [
    "writes_and_views",
    "overlapping_inputs",
    "training",
    "unused_result",
    "nested_bodies",
    "effect",
    "accumulated_gradient",
]


def eager(function, **_):
    return function


@pytest.mark.parametrize("name", CASES)
def test_a_second_process_compiles_nothing(name, compile, anew):
    case = getattr(programs, name)
    (expected, _), (cold, first_log), (warm, log) = (anew(case, each) for each in (eager, compile, compile))
    assert re.search(r"to [1-9]\d* kernel", first_log) and is_served(log)
    assert_same(expected, cold)
    assert_same(expected, warm)
    assert gc.isenabled()


@pytest.mark.parametrize("name", ["unused_result", "second_derivative"])
def test_a_backward_pass_that_was_never_stored_is_compiled(name, compile, anew):
    anew(programs.training, compile)
    actual, log = anew(getattr(programs, name), compile)
    assert "it is loaded" in log and "backward: compiled" in log
    assert_same(anew(getattr(programs, name), eager)[0], actual)


def test_batched_gradients_run_uncompiled(target, anew):
    def case(compile):
        x = mixed(3).requires_grad_()
        return torch.autograd.grad(compile(lambda x: x.sin() * x)(x), x, torch.eye(3), is_grads_batched=True)

    for _ in range(2):
        with pytest.warns(MutsafeWarning, match="batched"):
            actual, log = anew(case, Compiler(target=target))
        assert_same(case(eager), actual)
    assert "it is loaded" in log


def test_a_second_trace_that_saves_other_values_is_noticed(compile, anew, monkeypatch):
    anew(programs.training, compile)
    monkeypatch.setattr(replay, "digest_of_cut", lambda forward: "another")
    with pytest.raises(MutsafeError, match="saves other values"):
        anew(programs.unused_result, compile)
    assert "compiled for the cache" in anew(programs.unused_result, compile)[1]


def test_dynamic_shapes_are_served_at_other_sizes(compile, anew):
    def case(compile, rows, order):
        x = mixed(rows, 40).requires_grad_()
        y = compile(lambda x: x.softmax(1).cumsum(0).sin(), dynamic=True)(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=order > 1)
        return torch.autograd.grad(slope.square().sum(), x) if order > 1 else slope

    anew(case, compile, 5, 1)
    for order in (1, 2):
        actual, log = anew(case, compile, 70, order)
        assert is_served(log) if order == 1 else "it is loaded" in log
        assert_same(case(eager, 70, order), actual, tolerance=1e-3)


def test_guards_that_compiling_added_are_checked_and_installed(compile, anew):
    def case(compile, *sizes):
        # Only AOTAutograd's trace of backward asks whether the windows cover every element.
        compiled = compile(lambda x: x.unfold(0, 2, 2).sin().sum(1), dynamic=True)
        leaves = [mixed(size).requires_grad_() for size in sizes]
        return [torch.autograd.grad(compiled(x).sum(), x) for x in leaves]

    anew(case, compile, 8)
    for sizes in ((8, 9, 3, 12), (9,), (3,)):
        assert_same(case(eager, *sizes), anew(case, compile, *sizes)[0])


def test_an_error_names_the_line_where_the_program_is_now(compile, anew):
    def case(blank_lines):
        scope = {}
        exec(builtins.compile("\n" * blank_lines + "f = lambda x, i: x[i] + 1", "moved.py", "exec"), scope)
        with pytest.raises(IndexError, match=f"moved.py:{blank_lines + 1}"):
            compile(scope["f"])(ramp(3), torch.tensor([7]))

    anew(case, 0)
    assert is_served(anew(case, 5)[1])


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[::-1]])
def test_damaged_entries_are_rebuilt(damage, compile, anew, stored_graphs):
    expected, _ = anew(programs.training, compile)
    for path in stored_graphs.rglob("*.graph"):
        path.write_bytes(damage(path.read_bytes()))
    for is_rebuilt in (False, True):
        actual, log = anew(programs.training, compile)
        assert is_served(log) == is_rebuilt
        assert_same(expected, actual)


def test_a_whole_entry_that_cannot_be_unpickled_is_rebuilt(compile, anew, stored_graphs):
    expected, _ = anew(programs.training, compile)
    for path in stored_graphs.rglob("*.graph"):
        cache.write(path.name, b"no pickle")
    actual, log = anew(programs.training, compile)
    assert "cannot be read" in log and is_served(anew(programs.training, compile)[1])
    assert_same(expected, actual)


def test_a_full_disk_only_stops_the_storing(compile, anew, monkeypatch):
    def write(path, data, write=cache._write):
        if path.suffix == ".graph":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(cache, "_write", write)
    with pytest.warns(MutsafeWarning, match="No space left"):
        actual, log = anew(programs.training, compile)
    assert "not cached, because cannot write" in log
    assert_same(anew(programs.training, eager)[0], actual)


def _train():
    turn_off_tf32()  # As in the test's own process, since it is part of the key.
    torch.manual_seed(0)
    return [each.tolist() for each in programs.training(Compiler(strict=True))[2]]


def test_processes_store_one_graph_at_once(anew):
    with fresh_processes(2) as pool:
        results = [each.result() for each in [pool.submit(_train) for _ in range(2)]]
    ours, log = anew(_train)
    assert results == [ours, ours] and "is loaded from" in log


def test_what_was_warned_of_is_not_stored(target, anew, monkeypatch):
    faults = iter(["a fault", None] * 2)
    monkeypatch.setattr(backend, "check_plan", lambda plan: next(faults))
    for _ in range(2):
        with pytest.warns(MutsafeWarning, match="a fault"):
            assert "not cached" in anew(programs.writes_and_views, Compiler(target=target))[1]


def test_the_stages_can_be_seen_although_the_graph_is_stored(compile, anew, tmp_path, target):
    anew(programs.writes_and_views, compile)
    anew(programs.writes_and_views, Compiler(target=target, strict=True, dump_dir=tmp_path / "dump"))
    assert list(tmp_path.glob("dump/*/inference/08-plan.txt"))
    report = explain(programs.shift, target=target, strict=True)(ramp(9, 4), mixed(9, 4))
    assert any(step["kind"] == "kernel" for step in report.to_dict()["halves"][0]["steps"])


def test_verify_finds_a_wrong_entry_and_removes_it(compile, anew, target, monkeypatch):
    def case(compile):
        return compile(lambda x: x.sin())(mixed(4))

    def swapping(module, *args, decompose=backend.decompose, **keywords):
        module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)[0].target = cos
        return decompose(module, *args, **keywords)

    cos, verifying = torch.ops.aten.cos.default, Compiler(target=target, strict=True, verify=True)
    with monkeypatch.context() as patch:
        patch.setattr(backend, "decompose", swapping)
        anew(case, compile)
    with pytest.raises(MismatchError, match="came from the cache"):
        anew(case, verifying)
    anew(case, verifying)
    actual, log = anew(case, verifying)
    assert is_served(log) and "matches eager" in log
    assert_same(case(eager), actual)


def test_the_profiler_names_the_kernels_of_a_stored_graph(compile, anew):
    anew(programs.writes_and_views, compile)
    with torch.profiler.profile() as profiler:
        assert is_served(anew(programs.writes_and_views, compile)[1])
    assert any(event.name.startswith("fused_") for event in profiler.events())


def test_a_checkpoint_with_dropout_is_traced_again(compile, anew):
    anew(programs.checkpoint_twice, compile)
    actual, log = anew(programs.checkpoint_twice, compile)
    assert "it is loaded" in log
    assert_same(anew(programs.checkpoint_twice, eager)[0], actual)


def test_inputs_that_cannot_be_pickled_are_compiled_and_not_stored(compile, anew):
    def case(compile):
        x = mixed(5).requires_grad_()
        torch._dynamo.mark_dynamic(x, 0, specialize_on=[lambda size: size == 8])
        return torch.autograd.grad(compile(programs.cube)(x).sum(), x)

    assert_same(case(eager), anew(case, compile)[0])


def test_an_optimizer_is_served_and_updates_its_own_tensors(compile, anew):
    anew(programs.optimizer, compile)

    def case(compile):
        torch.manual_seed(1)
        return programs.optimizer(compile)

    actual, log = anew(case, compile)
    assert is_served(log)
    assert_same(case(eager), actual)


def test_operands_that_overlap_only_at_other_sizes_are_not_served(compile, anew):
    def add_left_to_right(x, y):
        x[:, 2 : 2 + len(y)] += x[:, : len(y)]

    def call(columns):
        compile(add_left_to_right, dynamic=True)(ramp(3, 12), ramp(columns))

    anew(call, 2)
    assert is_served(anew(call, 2)[1])
    with pytest.raises(Exception, match="overlaps another of its operands"):
        anew(call, 7)


def test_a_trace_with_fewer_copies_cuts_in_the_same_place(compile, anew):
    def shifted(x):
        y = x.sin()
        y[1:] = y[:-1].clone()
        return y * x

    def case(compile):
        x = mixed(4, 6).requires_grad_()
        (slope,) = torch.autograd.grad(compile(shifted, dynamic=True)(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    anew(case, compile)
    actual, log = anew(case, compile)
    assert "it is loaded" in log
    assert_same(case(eager), actual)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older torch refuses a write in a loop's condition")
def test_a_loop_that_writes_its_surroundings_runs_in_a_second_process(compile, anew):
    def count(probes):
        def is_unfinished(n):
            probes.add_(5)
            return n < 3

        return torch.while_loop(is_unfinished, lambda n: (n + 1,), (torch.tensor(0),)), probes.clone()

    with torch.no_grad():
        for _ in range(2):
            assert_same(count(ramp(2)), anew(compile(count), ramp(2))[0])
