"""`explain`, which compiles and runs one call, and the report that it returns."""

import collections
import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import torch

from ...compat.inspection import graph_breaks
from ...cudagraphs import trial_captures
from ...errors import MutsafeWarning
from ...options import parse_options
from ..formatting import error_summary
from ..record import Compilation, Refusal, recording
from ..sandbox.observation import observe
from ..sandbox.user_call import UserCall, fresh_dynamo, require_callable
from .findings import AOTGraphFindings, Findings, Uncompiled
from .page import as_html
from .plan_summary import summarize_plan
from .tables import as_text

_ENTRIES = ("inference", "forward")


class Report:
    """The findings of `explain`. Print the report, read it with `to_dict()`, or browse it after `write_html(path)`."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    def __repr__(self) -> str:
        return as_text(self._findings)

    def to_dict(self) -> dict[str, Any]:
        """The findings as plain data that `json` can write."""
        return dataclasses.asdict(self._findings)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the findings as one HTML page that needs no other file and no network."""
        Path(path).write_text(as_html(self._findings), "utf-8", "backslashreplace")


def explain(fn: Callable[..., Any], **options: Any) -> Callable[..., Report]:
    """`explain(fn)(*args)` compiles and runs `fn`, forward and backward, and reports its kernels, calls and copies.

    It runs on copies: tensors, module state and random state are left as they were. `options` are the backend's.
    Like `torch.compiler.reset()`, it makes compiled functions compile again on their next call.
    """
    require_callable(fn, "explain")
    parse_options(None, options)

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, backend="mutsafe", options=options or None)

    def run(*args: Any, **kwargs: Any) -> Report:
        call = UserCall(fn, args, kwargs)
        with fresh_dynamo(), recording() as compilations, recording(Refusal) as refusals, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "mutsafe: a graph runs uncompiled", MutsafeWarning)  # The report says so.
            with trial_captures():
                seen = observe(call.through(compiled), call.inputs)
            breaks = [
                Uncompiled("graph break", _break_reason(reason), _source(stack)) for reason, stack in graph_breaks()
            ]
        if seen.error:
            raise seen.error
        uncompiled = [Uncompiled("graph", each.reason, each.source) for each in refusals] + list(dict.fromkeys(breaks))
        summaries = list(_summaries(compilations))
        return Report(Findings(call.name, summaries, uncompiled, list(_notes(summaries, seen.backward_error))))

    return run


def _summaries(compilations: Sequence[Compilation]) -> Iterator[AOTGraphFindings]:
    for number, graph in enumerate(dict.fromkeys(each.graph for each in compilations)):
        own = [each for each in compilations if each.graph is graph]
        entries = [each for each in own if each.aot_graph.kind in _ENTRIES]
        backward = next((each for each in own if each.aot_graph.kind == "backward"), None)
        placeholders = entries[-1].aot_graph.module.graph.find_nodes(op="placeholder")
        is_as_captured = len(entries) == 1 and len(placeholders) == len(graph.input_names)
        names = {node.name: name for node, name in zip(placeholders, graph.input_names) if is_as_captured}
        for each in sorted(own, key=lambda each: each.aot_graph.kind == "subgraph"):
            if each.aot_graph.kind == "subgraph":
                yield summarize_plan(each, number, {}, None)
            else:
                yield summarize_plan(each, number, names, backward if each is entries[-1] else None)


def _notes(summaries: Sequence[AOTGraphFindings], backward_error: Exception | None) -> Iterator[str]:
    entries = collections.Counter(each.graph for each in summaries if each.kind in _ENTRIES)
    for graph in (graph for graph, count in entries.items() if count > 1):
        yield f"Graph {graph} is listed first for separate inputs, then as it was compiled for inputs that overlap"
    if backward_error:
        yield f"Backward raised {error_summary(backward_error)}"


def _break_reason(reason: str) -> str:
    """Dynamo's title and explanation of a graph break, without its hints and its debugging aids."""
    gist = re.split(r"\n\s*(?:Hint:|Developer debug context:|\n)", reason.strip())[0]
    return " ".join(re.sub(r"\n\s*Explanation:", ":", gist).split())


def _source(stack: Sequence[FrameSummary]) -> str:
    return f"{stack[-1].filename}:{stack[-1].lineno}: {stack[-1].line}" if stack else ""
