"""Lays out `explain`'s findings as tables, and prints them."""

import os
from collections.abc import Iterable

from ..formatting import byte_size, counted, duration, parse_source, short_operator, short_source, tensor_type
from .findings import AOTGraphFindings, Findings, Step
from .folding import folded, groups_of
from .layout import Row, Table, aligned


def headline(findings: Findings) -> str:
    graphs = {aot_graph.graph for aot_graph in findings.halves}
    return f"{findings.function}: {counted(len(graphs), 'compiled graph')}, {_totals(findings.halves)}"


def graph_title(aot_graph: AOTGraphFindings) -> str:
    return f"graph {aot_graph.graph}, {aot_graph.kind}: {_totals([aot_graph])}"


def graph_notes(aot_graph: AOTGraphFindings) -> list[str]:
    if aot_graph.cuda_graph is None:
        return []
    if aot_graph.cuda_graph.captured:
        return ["replayed as a CUDA graph"]
    return [f"launched without a CUDA graph, because {aot_graph.cuda_graph.reason}"]


def step_table(aot_graph: AOTGraphFindings) -> Table:
    rows = [
        Row((places(step.sources), str(number), step.kind, what_runs(step)), step.sources)
        for number, step in enumerate(aot_graph.steps)
    ]
    return Table("steps", ("where", "step", "kind", "what"), rows)


def what_runs(step: Step) -> str:
    return ", ".join(dict.fromkeys(map(short_operator, step.operators))) or step.name


def detail_tables(aot_graph: AOTGraphFindings) -> list[Table]:
    writes = [_row(each.source, str(each.step), each.target) for each in aot_graph.in_place]
    copies = [
        _row(c.source, "after" if c.step is None else str(c.step), c.kind, c.tensor, byte_size(c.bytes), c.reason)
        for c in aot_graph.copies
    ]
    own = [each for each in aot_graph.saved if not each.is_input]
    saved = [_row(each.source, each.name, tensor_type(each.dtype, each.shape), byte_size(each.bytes)) for each in own]
    if inputs := [each for each in aot_graph.saved if each.is_input]:
        saved.append(_row("", counted(len(inputs), "input"), "", "no new memory"))
    total = byte_size(sum(each.bytes for each in own))
    tables = [
        Table("written in place", ("where", "step", "tensor"), writes),
        Table("copies", ("where", "step", "kind", "tensor", "size", "reason"), copies),
        Table(f"saved for backward: {total}", ("where", "tensor", "type", "size"), saved),
    ]
    return [table for table in (_call_table(aot_graph), *map(folded, tables), _unfused_table(aot_graph)) if table.rows]


def _call_table(aot_graph: AOTGraphFindings) -> Table:
    """One row for each reason why steps are library calls."""
    rows = []
    for calls in groups_of((step for step in aot_graph.steps if step.kind == "call"), lambda step: step.reason):
        operators = ", ".join(dict.fromkeys(map(what_runs, calls)))
        sources = list(dict.fromkeys(source for call in calls for source in call.sources))
        rows.append(Row((str(len(calls)), operators, calls[0].reason), sources))
    return Table("library calls", ("count", "what", "reason"), rows)


def _unfused_table(aot_graph: AOTGraphFindings) -> Table:
    """The refused fusions, with each piece of advice once, under the rows that it is for."""
    rows = [
        _row(each.source, *map(short_operator, (each.producer, each.consumer)), each.reason, note=each.advice)
        for each in aot_graph.unfused
    ]
    table = folded(Table("not fused", ("where", "producer", "consumer", "reason"), rows))
    rows = []
    for *others, last in groups_of(table.rows, lambda row: row.note):
        which = f" these {len(others) + 1}" * bool(others)
        rows += [*(row._replace(note="") for row in others), last._replace(note=f"to fuse{which}: {last.note}")]
    return table._replace(rows=rows)


def uncompiled_table(findings: Findings) -> Table:
    rows = [_row(each.source, each.kind, each.reason) for each in findings.uncompiled]
    taken = "" if findings.uncompiled_seconds is None else f": {duration(findings.uncompiled_seconds)}"
    return Table(f"ran uncompiled{taken}", ("where", "kind", "reason"), rows)


def places(sources: Iterable[str]) -> str:
    """Groups source lines by file, as in `model.py:12,14 utils.py:3`."""
    lines: dict[str, set[int]] = {}
    for file, line, _ in filter(None, map(parse_source, sources)):
        lines.setdefault(file, set()).add(line)
    return " ".join(f"{os.path.basename(file)}:{','.join(map(str, sorted(each)))}" for file, each in lines.items())


def as_text(findings: Findings) -> str:
    lines = [headline(findings), *findings.notes]
    for aot_graph in findings.halves:
        lines += [
            "",
            graph_title(aot_graph),
            *(f"  {note}" for note in graph_notes(aot_graph)),
            *aligned(folded(step_table(aot_graph)), "  "),
        ]
        for table in detail_tables(aot_graph):
            lines += [f"  {table.title}", *aligned(table, "    ")]
    if (table := uncompiled_table(findings)).rows:
        lines += ["", table.title, *aligned(table, "  ")]
    return "\n".join(lines)


def _row(source: str, *cells: str, note: str = "") -> Row:
    return Row((short_source(source), *cells), [source], note)


def _totals(aot_graphs: list[AOTGraphFindings]) -> str:
    kinds = [step.kind for aot_graph in aot_graphs for step in aot_graph.steps]
    copies = [copy.bytes for aot_graph in aot_graphs for copy in aot_graph.copies]
    counts = [counted(kinds.count(kind), kind) for kind in ("kernel", "call")]
    return ", ".join([*counts, counted(len(copies), "copy") + f" ({byte_size(sum(copies))})" * bool(copies)])
