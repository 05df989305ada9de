"""`explain`'s findings as one HTML page: the source, the steps and the buffers' lifetimes side by side."""

import linecache
from collections.abc import Iterable
from html import escape

from ..formatting import byte_size, parse_source
from . import page_assets, tables
from .chart import chart
from .findings import AOTGraphFindings, Findings, Lifetime
from .folding import repeats_in
from .layout import Table
from .profile_table import bars_of

_CONTEXT = 3  # Lines of source around each one that something came from.
_LANE = 14  # The width of a buffer's bar, in pixels.


def as_html(findings: Findings) -> str:
    page = _Page()
    main = [f"<p class=note>{escape(note)}</p>" for note in findings.notes]
    main += [page.table(table) for table in [tables.uncompiled_table(findings)] if table.rows]
    main += [chart(bars, page.link) for bars in [bars_of(findings)] if bars]
    main += map(page.aot_graph, findings.halves)
    title = escape(tables.headline(findings))
    return (
        f"<!doctype html>\n<html lang=en><head><meta charset=utf-8><title>{title}</title>"
        f"<meta name=viewport content='width=device-width'><style>{page_assets.STYLE}</style></head>\n"
        f"<body><header><h1>{title}</h1>{page_assets.LEGEND}</header>\n"
        f"<aside>{page.sources()}</aside>\n<main>{''.join(main)}</main>\n"
        f"<script>{page_assets.SCRIPT}</script></body></html>\n"
    )


class _Page:
    def __init__(self) -> None:
        self._lines: dict[str, dict[int, tuple[str, str]]] = {}  # The id and the code of each line, in each file.

    def aot_graph(self, aot_graph: AOTGraphFindings) -> str:
        bars, width = _lifetimes(aot_graph)
        marks = {each.step: "<b class=inplace>in place</b>" for each in aot_graph.in_place}
        marks |= {each.step: "<b class=copied>copy</b>" for each in aot_graph.copies if each.step is not None}
        rows, repeats = [], repeats_in(tables.step_table(aot_graph))
        for number, step in enumerate(aot_graph.steps):
            what = f"{escape(tables.what_runs(step))} {marks.get(number, '')}"
            what += f" <b class=times>{repeats[number]}x</b>" if repeats.get(number, 1) > 1 else ""
            if step.code:
                what = f"<details><summary>{what}</summary><pre>{escape(step.code)}</pre></details>"
            rows.append(
                f"<tr{self.link(step.sources)}{' class=repeat' * (number not in repeats)}>"
                f"<td class=number>{number}<td class={step.kind}>{step.kind}"
                f"<td class=what>{what}<td class=where>{escape(tables.places(step.sources))}"
                f"<td class=lanes style='min-width:{width}px;width:{width}px'>{''.join(bars[number])}</tr>\n"
            )
        notes = "".join(f"<p class=note>{escape(note)}</p>" for note in tables.graph_notes(aot_graph))
        if hidden := len(rows) - len(repeats):
            notes += f"<label><input type=checkbox> show the {hidden} steps that repeat an earlier one</label>"
        return (
            f"<section><h2>{escape(tables.graph_title(aot_graph))}</h2>{notes}<table class=steps>"
            f"<tr><th>step<th>kind<th>what<th>where<th>buffers</tr>\n{''.join(rows)}</table>"
            f"{''.join(map(self.table, tables.detail_tables(aot_graph)))}</section>"
        )

    def table(self, table: Table) -> str:
        header = "".join(f"<th>{name}" for name in table.header)
        rows = (
            f"<tr{self.link(row.sources)}><td>{'<td>'.join(map(escape, row.cells))}</tr>\n"
            + f"<tr class=advice><td><td colspan={len(row.cells) - 1}>{escape(row.note)}</tr>\n" * bool(row.note)
            for row in table.rows
        )
        return f"<h3>{escape(table.title)}</h3><table><tr>{header}</tr>\n{''.join(rows)}</table>"

    def sources(self) -> str:
        """Renders the source lines that the tables link to, so it must be called after they are rendered."""
        parts = []
        for file, used in self._lines.items():
            parts.append(f"<h2>{escape(file)}</h2>")
            text = dict(enumerate(linecache.getlines(file), 1)) or {line: code for line, (_, code) in used.items()}
            shown = {near for line in used for near in range(line - _CONTEXT, line + _CONTEXT + 1)} & text.keys()
            for line in sorted(shown):
                attributes = f" id={used[line][0]}" if line in used else ""
                attributes += " class=gap" * (line - 1 not in shown)
                parts.append(f"<div{attributes}><i>{line}</i>{escape(text[line].rstrip())}</div>\n")
        return "".join(parts)

    def link(self, sources: Iterable[str]) -> str:
        ids = []
        for file, line, code in filter(None, map(parse_source, sources)):
            used = self._lines.setdefault(file, {})
            ids.append(used.setdefault(line, (f"f{list(self._lines).index(file)}l{line}", code))[0])
        return f" data-lines='{' '.join(ids)}'"


def _lifetimes(aot_graph: AOTGraphFindings) -> tuple[list[list[str]], int]:
    """Draws each buffer's lifetime as a bar, and returns the pieces beside each step and their total width.

    Buffers that never live together share a lane.
    """
    bars: list[list[str]] = [[] for _ in aot_graph.steps]
    ends: list[int] = []
    spans = [(_span(buffer, len(aot_graph.steps)), buffer) for buffer in aot_graph.buffers]
    for span, buffer in sorted(spans, key=lambda pair: pair[0].start):
        lane = next((lane for lane, end in enumerate(ends) if end <= span.start), len(ends))
        ends[lane : lane + 1] = [span.stop]
        title = escape(f"{buffer.name}, {byte_size(buffer.bytes)}")
        for step in span:
            classes = [buffer.role, *["first"] * (step == span[0]), *["last"] * (step == span[-1])]
            classes += ["write"] if step in buffer.writes else ["read"] * (step in buffer.reads)
            bars[step].append(
                f"<span class='{' '.join(classes)}' style='left:{lane * _LANE}px' title='{title}'></span>"
            )
    return bars, _LANE * len(ends)


def _span(buffer: Lifetime, steps: int) -> range:
    """The steps that a buffer's bar covers.

    A read-only input is drawn only while it is in use, or a model's parameters would fill the page.
    """
    if buffer.role == "input" and buffer.writes:
        return range(steps)
    uses = buffer.reads + buffer.writes
    return range(min(uses), steps if buffer.role == "output" else max(uses) + 1)
