"""Compiling in one thread neither disturbs nor blocks another."""

import contextlib
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock

from mutsafe_backend import MutsafeWarning
from mutsafe_backend.compat import compile_lock as locking
from mutsafe_backend.compat.python_dispatch import python_kernels_in_this_thread
from mutsafe_backend.diagnostics.journal import Journal
from mutsafe_backend.frontend.capture.fixups import own_python_kernels

from ..support import Compiler, assert_same, ramp
from ..support.graphs import operators, traced

PATIENCE = 120


@contextlib.contextmanager
def another_thread_compiling(wait=queue.SimpleQueue.get):
    """Meanwhile, a backend in another thread has been called by Dynamo, and is in `wait(signals)`."""
    entered, signals = threading.Event(), queue.SimpleQueue()

    def backend(graph, inputs):
        entered.set()
        wait(signals)
        return graph

    thread = threading.Thread(
        target=torch.compile(lambda x: x + 1, backend=backend), args=(torch.ones(1, device="cpu"),)
    )
    thread.start()
    try:
        assert entered.wait(PATIENCE)
        yield
    finally:
        signals.put(None)
        thread.join()


def wait_inside_autograd(signals):
    """The hook is no Python function, so the thread waits in the engine, as it does for a GPU's own thread."""
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        x = torch.ones((), requires_grad=True, device="cpu")
        x.register_hook(signals.get)
        x.backward()


@pytest.mark.parametrize("results", [1, 2])
def test_every_aot_graph_is_compiled_under_dynamos_lock(results, compile, monkeypatch):
    held, begin = [], Journal.begin
    monkeypatch.setattr(Journal, "begin", lambda *args: held.append(compile_lock._is_owned()) or begin(*args))
    compile(lambda x: [x.sin(), x.cos()][:results])(ramp(3).requires_grad_())[0].sum().backward()
    assert held == [True, True]


def test_unused_results_are_noted_while_another_thread_compiles(compile):
    x, fn = ramp(3).requires_grad_(), compile(lambda x: (x * 2, (x * 0).sqrt()))
    first, second = (fn(x)[0].sum() for _ in range(2))
    torch.autograd.grad(first, x)
    with another_thread_compiling():
        assert_same((torch.full((3,), 2.0),), torch.autograd.grad(second, x))


def test_backward_does_not_wait_for_a_compilation_that_waits_for_autograd(target, monkeypatch):
    monkeypatch.setattr(locking, "_POLL_SECONDS", 0.05)
    x, unused = (ramp(3).requires_grad_() for _ in range(2))
    loss = Compiler(target=target)(lambda: (x.sin().sum(), (x * unused * 0).sqrt()))()[0]
    with another_thread_compiling(wait_inside_autograd), pytest.warns(MutsafeWarning, match="holds Dynamo's lock"):
        uncompiled = torch.autograd.grad(loss, [x, unused], retain_graph=True, allow_unused=True)
    compiled = torch.autograd.grad(loss, [x, unused], allow_unused=True)  # Another warning would be an error.
    assert_same([(x.detach().cos(), None) for _ in range(2)], [uncompiled, compiled])


def test_other_threads_keep_torchs_upsampling():
    def trace():
        with enable_python_dispatcher():
            return operators(traced(lambda x: F.interpolate(x, scale_factor=2.0), ramp(1, 2, 3, 3)))

    stock = trace()
    with python_kernels_in_this_thread(own_python_kernels()), ThreadPoolExecutor(1) as pool:
        assert trace() == [torch.ops.aten.upsample_nearest2d.default] != stock
        assert pool.submit(trace).result() == stock
    assert trace() == stock


FIRST_LOOKUPS = """
import threading
from importlib.metadata import EntryPoint
from torch._dynamo.backends import registry

registry.list_backends()
everyone_has_missed = threading.Barrier(3)

class Entry:
    def load(self):
        if not found:
            everyone_has_missed.wait(60)
        return EntryPoint("mutsafe", "mutsafe_backend.backend:mutsafe", "").load()

registry._BACKENDS["mutsafe"], found = Entry(), []
threads = [threading.Thread(target=lambda: found.append(registry.lookup_backend("mutsafe"))) for _ in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
assert len(found) == 3 and set(found) == {registry.lookup_backend("mutsafe")}
"""


def test_threads_may_name_the_backend_for_the_first_time_together():
    done = subprocess.run([sys.executable, "-c", FIRST_LOOKUPS], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
