"""The choice, on each call, between replaying a capture, making one, and launching plainly."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..codegen.launcher import Launcher
from ..compat import cuda_graphs
from ..compat.tensor_state import FakeTensor
from ..frontend.aot_graph import AOTGraph
from ..ir.plan import Plan
from .arena import arena_of
from .capture import Capture
from .interface import Interface
from .obstacles import Uncapturable
from .placement import Placement, Whereabouts

# A launch from Python takes some microseconds, in which a GPU copies about so much.
BYTES_PER_LAUNCH = 4 << 20
_REMEMBERED_SIGNATURES = 256

_trials: list[None] = []  # Not thread-local: autograd runs backward on a thread of its own.


@contextlib.contextmanager
def trial_captures() -> Iterator[None]:
    """A context in which a first call also tries a capture, so that its replayer learns what stands in the way."""
    _trials.append(None)
    try:
        yield
    finally:
        _trials.pop()


class _Signature:
    """What is known of the calls that agree in all but their addresses."""

    def __init__(self, whereabouts: Whereabouts) -> None:
        self.whereabouts = whereabouts
        self.is_capturable = True
        # cuBLAS and cuDNN set themselves up on a thread's first call, which they cannot do in a capture.
        self.thread = threading.local()


class Replayer:
    """Stands in for a launcher's `run`. `obstacle` is why it launches plainly, and `report` is told each new one."""

    def __init__(self, aot_graph: AOTGraph, plan: Plan, launcher: Launcher, report: Callable[[str], None]) -> None:
        try:
            self._start(launcher, report, Interface(aot_graph, plan, launcher.externals))
        except Uncapturable as error:
            self._start(launcher, report, str(error))

    def _start(self, launcher: Launcher, report: Callable[[str], None], interface: Interface | str) -> None:
        """Begin with no captures. A text in place of the interface says why there can be none."""
        self._launcher, self._report, self._initial = launcher, report, interface
        self.obstacle: str | None = None
        self._signatures: dict[Hashable, _Signature] = {}
        self._token = object()  # The arena knows this replayer by it, and so does not keep it alive.
        self._is_capturable = isinstance(interface, Interface)
        if isinstance(interface, Interface):
            self._interface, self._arena = interface, arena_of(interface.device)
        else:
            self._note(interface)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._launcher, self._initial

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        launcher, interface = state
        self._start(launcher, _log_obstacle, interface)

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if not self._is_capturable:
            return self._launcher.run(inputs)
        interface = self._interface
        operands = [*inputs, *interface.constants]
        if any(type(operands[n]) is FakeTensor for n in interface.on_gpu[:1]) or cuda_graphs.is_capturing():
            del operands
            return self._launcher.run(inputs)
        self._launcher.check_inputs(inputs)
        operands[: len(inputs)] = inputs
        key = interface.signature(operands)
        with self._arena.lock:
            signature = self._signatures.get(key)
            if signature and (capture := self._capture_for(signature, inputs, operands)):
                outputs = capture.replay(inputs)
                inputs.clear()
                return outputs
        if signature is None:
            return self._first_call(key, inputs, operands)
        del operands  # The launcher frees each input after its last use.
        return self._launch(signature, inputs)

    def _first_call(self, key: Hashable, inputs: list[Any], operands: list[Any]) -> Sequence[Any]:
        interface, kept = self._interface, list(inputs) if _trials else None
        signature = _Signature(Whereabouts(interface, operands, self._arena.is_lent))
        operands.clear()
        outputs = self._launch(signature, inputs)
        results = (each for n, each in enumerate(outputs[: interface.results]) if n not in interface.viewed_inputs)
        copied = sum(each.nbytes for each in results if isinstance(each, Tensor) and each.layout == torch.strided)
        signature.whereabouts.spare_bytes = BYTES_PER_LAUNCH * interface.launches - copied
        if signature.whereabouts.spare_bytes < 0:
            signature.is_capturable = False
            self._note(f"copying its {copied >> 20} MiB of results out of a graph would take longer than its launches")
        with self._arena.lock:
            if len(self._signatures) >= _REMEMBERED_SIGNATURES:
                del self._signatures[next(iter(self._signatures))]
            self._signatures[key] = signature
            if kept is not None and signature.is_capturable:
                self._capture(signature, object(), signature.whereabouts.placements[0], kept)
        return outputs

    def _launch(self, signature: _Signature, inputs: list[Any]) -> Sequence[Any]:
        # In torch 2.11 a draw fails while any thread is capturing.
        with self._arena.lock if self._interface.draws else contextlib.nullcontext():
            outputs = self._launcher.run(inputs)
        signature.thread.is_warm = True
        return outputs

    def _capture_for(self, signature: _Signature, inputs: list[Any], operands: list[Any]) -> Capture | None:
        whereabouts, arena = signature.whereabouts, self._arena
        addresses = whereabouts.note_call(operands)
        if not signature.is_capturable or 0 in addresses or not self._may_replay_now():
            return None
        if capture := arena.idle_capture((signature, whereabouts.placements[0].key(addresses))):
            return capture
        whereabouts.note_moves(operands)
        for placement in whereabouts.placements:
            key = signature, placement.key(addresses)
            if capture := arena.idle_capture(key):
                return capture
            is_due = whereabouts.has_recurred(placement) and hasattr(signature.thread, "is_warm")
            if is_due and arena.has_room(self._token):
                return self._capture(signature, key, placement, inputs)
        return None

    def _may_replay_now(self) -> bool:
        """Whether torch's present state allows a replay.

        A dispatch mode wants to see each call. A saved-tensor hook may go on reading what is lent, on any stream.
        """
        interface = self._interface
        return not (
            cuda_graphs.is_dispatch_mode_active()
            or (interface.lends and cuda_graphs.has_saved_tensor_hooks())
            or (interface.draws and not self._arena.may_draw_on(cuda_graphs.current_stream(interface.device)))
        )

    def _capture(self, signature: _Signature, key: Hashable, placement: Placement, inputs: list[Any]) -> Capture | None:
        make = functools.partial(Capture, self._interface, self._launcher.run, inputs, placement.staged)
        try:
            return self._arena.add(self._token, key, make, lends=self._interface.lends)
        except torch.OutOfMemoryError:
            signature.is_capturable = False
            self._note("a capture would hold too much of the GPU's memory")
        except Uncapturable as error:
            self._is_capturable = False
            self._note(str(error))
        except RuntimeError as error:  # The plain launch that follows raises any that is not the capture's.
            self._is_capturable = False
            first = str(error.__context__ or error).partition("\n")[0]
            self._note(f"its capture failed, most likely on an operator that waits for the GPU: {first}")
        cuda_graphs.release_unused_pools()
        return None

    def _note(self, obstacle: str) -> None:
        if obstacle != self.obstacle:
            self.obstacle = obstacle
            self._report(obstacle)


def _log_obstacle(reason: str) -> None:
    logging.getLogger("mutsafe_backend").info("a stored graph is launched without a CUDA graph, because %s", reason)
