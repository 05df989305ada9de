"""Compiles and runs one call for `explain`, and gathers the findings."""

import collections
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...compat.dynamo_frames import watching_frames
from ...compat.schemas import is_token
from ...cudagraphs import trial_captures
from ...errors import MutsafeWarning
from ...options import parse_options
from ..formatting import error_summary
from ..journal import intercepting
from ..record import Compilation, Refusal, recording
from ..sandbox.lazy_modules import initialized
from ..sandbox.observation import observe
from ..sandbox.user_call import Compiler, UserCall, fresh_dynamo
from .findings import AOTGraphFindings, Findings, Uncompiled
from .plan_summary import summarize_plan
from .profile import Profiler
from .uncompiled import left_by_dynamo, recompilations


def examine(call: UserCall, compiler: Compiler) -> Findings:
    return _run(call, compiler, None)


def examine_and_time(call: UserCall, compiler: Compiler) -> Findings:
    # The dry runs of `verify` would be timed too, and the first compilation has been dumped.
    compiler = replace(compiler, options={**compiler.options, "verify": False, "dump_dir": None})
    profiler = Profiler(parse_options(None, compiler.options))
    with intercepting(profiler.intercept):
        return _run(call, compiler, profiler)


def _run(call: UserCall, compiler: Compiler, profiler: Profiler | None) -> Findings:
    with (
        initialized(call) as inputs,
        fresh_dynamo(),
        recording() as compilations,
        recording(Refusal) as refusals,
        trial_captures(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "mutsafe: a graph runs uncompiled", MutsafeWarning)  # The report says so.
        with watching_frames() as incidents:
            seen = observe(call.through(compiler), inputs)
        if seen.error:
            raise seen.error
        uncompiled = [Uncompiled("graph", each.reason, each.source) for each in refusals]
        uncompiled += dict.fromkeys(left_by_dynamo(incidents, has_graphs=bool(compilations or refusals)))
        pairs = list(_summaries(compilations))
        summaries = [summary for _, summary in pairs]
        notes = [*_notes(pairs, uncompiled, seen.backward_error), *recompilations(incidents)]
        timings = profiler.timings([compilation for compilation, _ in pairs]) if profiler else None
        outside = profiler.seconds_outside(call.through(compiler), inputs) if profiler and uncompiled else None
    return Findings(call.name, summaries, uncompiled, notes, timings, outside)


def _summaries(compilations: Sequence[Compilation]) -> Iterator[tuple[Compilation, AOTGraphFindings]]:
    for number, graph in enumerate(dict.fromkeys(each.graph for each in compilations)):
        own = [each for each in compilations if each.graph is graph]
        entries = [each for each in own if each.aot_graph.is_entry]
        backward = next(
            (each for each in own if each.aot_graph.kind == "backward" and not each.aot_graph.is_gradient), None
        )
        placeholders = entries[-1].aot_graph.module.graph.find_nodes(op="placeholder")
        placeholders = [node for node in placeholders if not is_token(node)]
        is_as_captured = len(entries) == 1 and len(placeholders) == len(graph.input_names)
        names = {node.name: name for node, name in zip(placeholders, graph.input_names) if is_as_captured}
        for each in sorted(own, key=lambda each: each.aot_graph.kind == "subgraph"):
            if each.aot_graph.kind == "subgraph" or each.aot_graph.is_gradient:
                yield each, summarize_plan(each, number, {}, None)
            else:
                yield each, summarize_plan(each, number, names, backward if each is entries[-1] else None)


def _notes(
    pairs: Sequence[tuple[Compilation, AOTGraphFindings]],
    uncompiled: Sequence[Uncompiled],
    backward_error: Exception | None,
) -> Iterator[str]:
    if not pairs and not uncompiled:
        yield "Dynamo captured no tensor operation: the call has none, or compilation is disabled for it"
    entries = collections.Counter(summary.graph for each, summary in pairs if each.aot_graph.is_entry)
    for graph in (graph for graph, count in entries.items() if count > 1):
        yield f"Graph {graph} is listed first for separate inputs, then as it was compiled for inputs that overlap"
    if backward_error:
        yield f"Backward raised {error_summary(backward_error)}"
