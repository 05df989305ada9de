"""The profile as a bar chart on `explain`'s HTML page."""

from collections.abc import Callable, Iterable, Sequence
from html import escape

from ..formatting import byte_size, duration
from .profile_table import Bar, profile_headline
from .tables import places

_SHOWN = 12  # Bars that are not folded away.
_LEGEND = """<p>Bars are <span class=of-kernel>generated kernels</span>, <span class=of-call>library calls</span> and
<span class=of-copy>copies</span>. A step near 100% of the bandwidth waits for memory, and one above it runs from a
cache.</p>"""
_HEADER = "<tr><th>step<th colspan=2>time<th>runs<th>moved<th colspan=2>share of bandwidth</tr>\n"


def chart(bars: Sequence[Bar], link: Callable[[Iterable[str]], str]) -> str:
    """`link` gives the attribute that ties a row to its source lines."""
    total = sum(bar.seconds for bar in bars)
    rows = [f"<tr{link(bar.step.sources)}>{_cells(bar, bars[0].seconds, total)}</tr>\n" for bar in bars]
    text = f"<h2>time: {escape(profile_headline(bars))}</h2>{_LEGEND}{_table(rows[:_SHOWN])}"
    if rest := bars[_SHOWN:]:
        summary = f"{len(rest)} more, with {duration(sum(bar.seconds for bar in rest))}"
        text += f"<details><summary>{summary}</summary>{_table(rows[_SHOWN:])}</details>"
    return f"<section>{text}</section>"


def _table(rows: Sequence[str]) -> str:
    return f"<table class=chart>{_HEADER}{''.join(rows)}</table>"


def _cells(bar: Bar, longest: float, total: float) -> str:
    share = bar.share_of_bandwidth
    details = " &middot; ".join(escape(part) for part in (bar.steps, places(bar.step.sources), bar.shapes) if part)
    return (
        f"<td class=label>{escape(bar.what)}<small>{details}</small>"
        f"<td class=time>{_meter(bar.step.kind, bar.seconds / longest)}"
        f"<td class=figure>{duration(bar.seconds)}<small>{bar.seconds / total:.0%}</small>"
        f"<td class=figure>{bar.runs}<td class=figure>{byte_size(bar.bytes)}"
        f"<td class=rate>{'' if share is None else _meter('rate', share)}"
        f"<td class=figure>{'' if share is None else format(share, '.0%')}"
    )


def _meter(kind: str, fraction: float) -> str:
    return f"<div class='meter of-{kind}'><div style='width:{min(fraction, 1):.1%}'></div></div>"
