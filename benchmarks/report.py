"""A run's results as Markdown tables and a chart, and their comparison with an earlier run's."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .measure import NUMBA, TUNED
from .workloads import SIMULATION

Run = Mapping[str, Any]
Entry = Mapping[str, Any]  # One workload: its group, and the measurements of each backend.


def speedup(entry: Entry, over: str = "inductor") -> float:
    return entry[over]["time_over_mutsafe"]


def markdown(run: Run) -> str:
    entries = run["workloads"]
    first_calls = all("cold_seconds" in entry["mutsafe"] for entry in entries.values())
    sections = [
        run["machine"],
        _table(
            ["Group", "Speed over eager", "Over Inductor", "Worst"]
            + ["Cold call, sooner than Inductor's", "Worst", "Warm call, time over aot_eager's", "Worst"] * first_calls,
            _summary_rows(entries, first_calls),
        ),
        _table(
            ["Workload", "Eager, ms", "Inductor, ms", "mutsafe, ms", "Over Inductor", "Of the limit"],
            ([name, *_time_cells(entry, run["copy_bandwidth"])] for name, entry in entries.items()),
        ),
        _table(
            ["Workload", "Peak MB: Inductor", "mutsafe", "Saved MB: Inductor", "mutsafe"]
            + ["Cold s: Inductor", "mutsafe", "Warm s: aot_eager", "mutsafe"] * first_calls,
            ([name, *_cost_cells(entry, first_calls)] for name, entry in entries.items()),
        ),
    ]
    if tuned := {name: entry for name, entry in entries.items() if TUNED in entry}:
        header = ["Workload", "Tuned Inductor, ms", "Over it", "Over the better of eager and Inductor", "GB/s read"]
        sections.append(_table(header, ([name, *_decode_cells(entry)] for name, entry in tuned.items())))
    if simulations := {name: entry for name, entry in entries.items() if entry["group"] == SIMULATION}:
        header = ["Workload", "Over the better of eager and Inductor", "Numba, ms", "Over Numba"]
        sections.append(_table(header, _simulation_rows(simulations)))
    return "\n\n".join(sections) + "\n"


def _summary_rows(entries: Mapping[str, Entry], first_calls: bool) -> Iterator[list[str]]:
    mean = statistics.geometric_mean
    for group in dict.fromkeys(entry["group"] for entry in entries.values()):
        members = [entry for entry in entries.values() if entry["group"] == group]
        speeds = list(map(speedup, members))
        ratios = [mean(speedup(entry, "eager") for entry in members), mean(speeds), min(speeds)]
        if first_calls:
            cold = [entry["inductor"]["cold_seconds"] / entry["mutsafe"]["cold_seconds"] for entry in members]
            warm = [entry["mutsafe"]["warm_seconds"] / entry["aot_eager"]["warm_seconds"] for entry in members]
            ratios += [mean(cold), min(cold), mean(warm), max(warm)]
        yield [group, *(f"{ratio:.2f}x" for ratio in ratios)]


def _time_cell(found: Mapping[str, Any]) -> str:
    mark = "" if found.get("matches_eager", True) else " †"
    return f"{found['seconds'] * 1e3:.3g} ±{found['spread'] * 50:.0f}%{mark}"


def _over_the_better(entry: Entry) -> float:
    return min(speedup(entry), speedup(entry, "eager"))


def _simulation_rows(entries: Mapping[str, Entry]) -> Iterator[list[str]]:
    for name, entry in entries.items():
        loops = [_time_cell(entry[NUMBA]), f"{speedup(entry, NUMBA):.2f}x"] if NUMBA in entry else ["", ""]
        yield [name, f"{_over_the_better(entry):.2f}x", *loops]
    groups = list(map(_over_the_better, entries.values())), [speedup(e, NUMBA) for e in entries.values() if NUMBA in e]
    better, over_loops = (f"{statistics.geometric_mean(ratios):.2f}x" if ratios else "" for ratios in groups)
    yield ["Geometric mean", better, "", over_loops]


def _decode_cells(entry: Entry) -> Iterator[str]:
    ours = entry["mutsafe"]
    yield _time_cell(entry[TUNED])
    yield from (f"{ratio:.2f}x" for ratio in (speedup(entry, TUNED), _over_the_better(entry)))
    yield f"{ours['least_bytes'] / ours['seconds'] / 1e9:.1f}" if ours["least_bytes"] else ""


def _time_cells(entry: Entry, bandwidth: float) -> Iterator[str]:
    yield from (_time_cell(entry[backend]) for backend in ("eager", "inductor", "mutsafe"))
    yield f"{speedup(entry):.2f}x"
    ours = entry["mutsafe"]
    share = ours["least_bytes"] / bandwidth / ours["seconds"] if ours["least_bytes"] else ours["library_share"]
    yield f"{share:.0%}" if share else ""


def _cost_cells(entry: Entry, first_calls: bool) -> Iterator[str]:
    for key in ("peak_bytes", "saved_bytes"):
        yield from (f"{entry[backend][key] / 1e6:.1f}" for backend in ("inductor", "mutsafe"))
    if first_calls:
        for key, rival in (("cold_seconds", "inductor"), ("warm_seconds", "aot_eager")):
            yield from (f"{entry[backend][key]:.2f}" for backend in (rival, "mutsafe"))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def regressions(run: Run, earlier: Run, tolerance: float) -> list[str]:
    """Times are compared as ratios to eager's in the same run, so the two may come from different machines."""
    found = []
    for name in [name for name in run["workloads"] if name in earlier["workloads"]]:
        now, before = run["workloads"][name], earlier["workloads"][name]
        if speedup(now, "eager") < speedup(before, "eager") * (1 - tolerance):
            found.append(f"{name}: {speedup(now, 'eager'):.2f}x eager's speed, was {speedup(before, 'eager'):.2f}x")
        for key in ("peak_bytes", "saved_bytes"):
            if now["mutsafe"][key] > before["mutsafe"][key] * (1 + tolerance):
                found.append(f"{name}: {now['mutsafe'][key]} {key.replace('_', ' ')}, was {before['mutsafe'][key]}")
    return found


def draw_chart(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    entries = run["workloads"]
    figure = Figure(figsize=(8, 1 + 0.27 * len(entries)), layout="constrained")
    axes = figure.subplots()
    for group in dict.fromkeys(entry["group"] for entry in entries.values()):
        ratios = {name: speedup(entry) for name, entry in entries.items() if entry["group"] == group}
        bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, label=group)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    axes.set_xlabel("mutsafe's speed over Inductor's")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)
