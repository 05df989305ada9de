"""Following one graph through the stages, for the logs, for `dump_dir` and for `explain`."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch.fx import GraphModule

from ..compat.inspection import input_names
from ..frontend.aot_graph import AOTGraph, BoxedFunction
from ..ir.plan import Copy, Invoke, Launch
from ..options import Options
from .dump import Dump
from .formatting import counted
from .listings import Product
from .record import Captured, Compilation, Refusal, is_recording, publish
from .torch_logs import TorchLogs, torch_logs_are_on

log = logging.getLogger("mutsafe_backend")

PATIENCE = 2.0  # Seconds after which the stages of an AOT graph are news, and no longer detail.
_STAGES = {4: "decomposed", 6: "lowered", 7: "fused", 9: "planned and checked", 10: "emitted"}
_numbers = itertools.count()
_Product = TypeVar("_Product", bound=Product)
Show = Callable[[str, Any], None]  # Gets the name and the result of a pass.
Interceptor = Callable[[Compilation], BoxedFunction]
_interceptors: list[Interceptor] = []  # Not thread-local: autograd compiles a backward graph on a thread of its own.


class Journal:
    """Follows one of Dynamo's graphs up to its AOT graphs."""

    def __init__(self, graph: GraphModule, options: Options) -> None:
        self.graph = Captured(next(_numbers), input_names(graph))
        self._dump = Dump.of_graph(options, f"graph{self.graph.number}", graph) if options.dump_dir else None
        self._torch_logs = TorchLogs(self.graph.number)
        log.info("graph %d: tracing %s", self.graph.number, counted(len(graph.graph.nodes), "node"))
        if self._dump:
            log.info("graph %d: writing its stages to %s", self.graph.number, self._dump.folder)

    @property
    def is_watched(self) -> bool:
        """Whether somebody wants to see the stages, which a graph from the cache would skip."""
        return bool(self._dump) or is_recording() or torch_logs_are_on()

    def note(self, text: str) -> None:
        log.info("graph %d: %s", self.graph.number, text)

    def refused(self, reason: str, source: str) -> None:
        log.info("graph %d: runs uncompiled because %s, at %s", self.graph.number, reason, source)
        publish(Refusal(self.graph, reason, source))

    def joint_passes(self) -> Show:
        """The callback that dumps the passes over one joint graph. Each new kind of aliasing is traced again."""
        return _passes(self._dump and self._dump.within("joint"), 3)

    def begin(self, aot_graph: AOTGraph) -> "Progress":
        kind = aot_graph.kind
        dump = self._dump and self._dump.within(kind)
        progress = Progress(f"graph {self.graph.number} {kind}", dump, partial(self._torch_logs.write, kind))
        progress.write(aot_graph)
        return progress


class Progress:
    """Writes out each stage of one AOT graph as it ends, so that a failure leaves those before it."""

    def __init__(self, title: str, dump: Dump | None, log_to_torch: Callable[[Product], None]) -> None:
        self._title, self._dump, self._log_to_torch = title, dump, log_to_torch
        self._start = self._latest = time.perf_counter()

    def write(self, product: Product) -> None:
        self._log_to_torch(product)
        if self._dump:
            self._dump.write(product)

    def stage(self, number: int, product: _Product) -> _Product:
        self.write(product)
        now = time.perf_counter()
        level = logging.INFO if now - self._start > PATIENCE else logging.DEBUG
        log.log(level, "%s: %s in %.2f s (stage %d of 10)", self._title, _STAGES[number], now - self._latest, number)
        self._latest = now
        return product

    def passes(self, stage: int) -> Show:
        return _passes(self._dump, stage)

    @property
    def rewrites(self) -> Show | None:
        return self._dump.write_rewrite if self._dump else None

    def not_captured(self, reason: str) -> None:
        log.info("%s: launched without a CUDA graph, because %s", self._title, reason)

    def finish(self, compilation: Compilation) -> Compilation:
        kinds: list[Any] = [type(step) for step in compilation.plan.work]
        nouns = {Launch: "kernel", Invoke: "call", Copy: "copy"}
        counts = ", ".join(counted(kinds.count(kind), noun) for kind, noun in nouns.items())
        log.info("%s: compiled in %.2f s to %s", self._title, time.perf_counter() - self._start, counts)
        publish(compilation)
        return replace(compilation, intercepted=_interceptors[-1](compilation)) if _interceptors else compilation


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Has each AOT graph that is compiled meanwhile run as what `interceptor` makes of it."""
    _interceptors.append(interceptor)
    try:
        yield
    finally:
        _interceptors.remove(interceptor)


def _passes(dump: Dump | None, stage: int) -> Show:
    return partial(dump.write_pass, stage) if dump else lambda name, product: None
