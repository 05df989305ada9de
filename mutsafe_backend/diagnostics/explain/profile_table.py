"""Lays out a profile, for the terminal and for the HTML page's chart."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..formatting import byte_size, counted, duration, plural, short_operator
from .findings import Findings, Step, Timing
from .folding import groups_of, numbers
from .layout import Row, Table, aligned
from .tables import places, uncompiled_table

_LONGEST = 20  # Rows that are printed.
_MOST_OPERATORS, _MOST_TENSORS = 4, 3


class Bar(NamedTuple):
    """Steps that do the same work at the same lines on the same shapes, as those of repeated layers do."""

    graph: str
    step: Step
    timings: Sequence[Timing]

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.timings)

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self.timings)

    @property
    def runs(self) -> int:
        return sum(each.runs for each in self.timings)

    @property
    def share_of_bandwidth(self) -> float | None:
        bandwidth = self.timings[0].bandwidth
        return self.bytes / self.seconds / bandwidth if bandwidth and self.bytes and self.seconds else None

    @property
    def steps(self) -> str:
        return f"{self.graph} {numbers(sorted(each.step for each in self.timings))}"

    @property
    def what(self) -> str:
        return _some(list(dict.fromkeys(map(short_operator, self.step.operators))), _MOST_OPERATORS) or self.step.name

    @property
    def shapes(self) -> str:
        first = self.timings[0]
        text = " -> ".join(map(_tallied, (first.reads, first.writes))).strip()
        copies = _tallied(map(str, first.inner_copies))
        return (text if first.reads or first.writes else "") + f"; copies {copies} inside" * bool(copies)


def bars_of(findings: Findings) -> list[Bar]:
    """The profile with repeated steps folded, slowest first."""

    def step_of(timing: Timing) -> Step:
        return findings.halves[timing.half].steps[timing.step]

    def likeness(timing: Timing) -> object:
        step = step_of(timing)
        return timing.half, step.kind, *map(tuple, (step.operators, step.sources, timing.reads, timing.writes))

    def title(timing: Timing) -> str:
        half = findings.halves[timing.half]
        return f"graph {half.graph} " * any(each.graph for each in findings.halves) + half.kind

    groups = groups_of(findings.profile or (), likeness)
    return sorted((Bar(title(each[0]), step_of(each[0]), each) for each in groups), key=lambda bar: -bar.seconds)


def profile_headline(bars: Sequence[Bar]) -> str:
    seconds = sum(bar.seconds for bar in bars)
    text = f"{duration(seconds)} in {counted(sum(len(bar.timings) for bar in bars), 'step')}"
    for kind in dict.fromkeys(bar.step.kind for bar in bars):
        text += f", {sum(bar.seconds for bar in bars if bar.step.kind == kind) / seconds:.0%} in {plural(kind)}"
    rates = sorted({each.bandwidth for bar in bars for each in bar.timings if each.bandwidth})
    return text + f"; a plain copy moves {' or '.join(f'{rate / 1e9:.3g} GB/s' for rate in rates)}" * bool(rates)


def profile_table(bars: Sequence[Bar]) -> Table:
    seconds = sum(bar.seconds for bar in bars)
    header = ("time", "share", "runs", "moved", "bandwidth", "step", "kind", "what", "where")
    rows = []
    for bar in bars:
        bandwidth = "" if bar.share_of_bandwidth is None else f"{bar.share_of_bandwidth:.0%}"
        figures = duration(bar.seconds), f"{bar.seconds / seconds:.0%}", str(bar.runs), byte_size(bar.bytes), bandwidth
        cells = *figures, bar.steps, bar.step.kind, bar.what, places(bar.step.sources)
        rows.append(Row(cells, bar.step.sources, bar.shapes))
    return Table(profile_headline(bars), header, rows)


def profile_text(findings: Findings) -> str:
    bars = bars_of(findings)
    table = profile_table(bars)
    title = table.title if bars else "no compiled step ran"
    lines = [f"{findings.function}: {title}", *aligned(table._replace(rows=table.rows[:_LONGEST]), "  ")]
    if rest := bars[_LONGEST:]:
        steps = counted(sum(len(bar.timings) for bar in rest), "other step")
        lines.append(f"  {duration(sum(bar.seconds for bar in rest))} in {steps}")
    if (table := uncompiled_table(findings)).rows:
        lines += [table.title, *aligned(table, "  ")]
    return "\n".join(lines)


def _some(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + f", {len(items) - most} more" * (len(items) > most)


def _tallied(items: Iterable[str]) -> str:
    return _some([f"{count}x " * (count > 1) + item for item, count in Counter(items).items()], _MOST_TENSORS)
