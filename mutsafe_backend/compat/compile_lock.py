"""Takes Dynamo's lock to compile after Dynamo has returned, since tracing changes state that all threads share."""

import contextlib
import contextvars
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import TypeVar

from torch._dynamo.convert_frame import CatchErrorsWrapper, compile_lock
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import _engine_run_backward

from .caches import new_fake_mode

_POLL_SECONDS = 1.0
_Result = TypeVar("_Result")


class WouldDeadlock(Exception):
    """Raised when the holder of Dynamo's lock waits for autograd, and so perhaps for the thread that wants the lock."""


def compiling_later() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Capture the present tracing context, to enter it again under the lock. Entry may raise WouldDeadlock."""
    context = TracingContext.try_get()
    return lambda: _compiling(context)


def compiling_during_a_call(mode: FakeTensorMode | None = None) -> contextlib.AbstractContextManager[None]:
    """A new tracing context under the lock, by default with static shapes. Entry may raise WouldDeadlock."""
    return _compiling(TracingContext(mode or new_fake_mode(is_static=True)))


def compiling_apart(mode: FakeTensorMode, work: Callable[[], _Result]) -> _Result:
    """Call `work` under the lock, in a tracing context of this mode. It may raise WouldDeadlock.

    It runs on a new thread, because a trace must not see the backward pass, transforms and hooks that this one is in.
    """
    outcome = Future[_Result]()

    def run() -> None:
        try:
            with _compiling(TracingContext(mode)):
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    thread.start()
    thread.join()
    return outcome.result()


@contextlib.contextmanager
def _compiling(context: TracingContext | None) -> Iterator[None]:
    _acquire()
    try:
        with tracing(context):
            yield
    finally:
        compile_lock.release()


def _acquire() -> None:
    """Wait for the lock, unless its holder is stuck in autograd.

    One thread runs all backward passes of a GPU. If a compiling thread has queued work there, that thread must go on.
    """
    earlier: set[FrameType] = set()
    while not compile_lock.acquire(timeout=_POLL_SECONDS):
        waiting = _compilations_inside_autograd()
        if waiting & earlier:
            raise WouldDeadlock
        earlier = waiting


def _compilations_inside_autograd() -> set[FrameType]:
    """The innermost frames of other threads that have entered autograd's engine from within Dynamo."""
    return {
        frame
        for thread, frame in sys._current_frames().items()
        if thread != threading.get_ident()
        and frame.f_code is _engine_run_backward.__code__
        and any(caller.f_code is CatchErrorsWrapper.__call__.__code__ for caller, _ in traceback.walk_stack(frame))
    }
