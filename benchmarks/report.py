"""A run's results as Markdown tables and a chart, and their comparison with an earlier run's."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .measure import DYNAMO, NUMBA, TUNED
from .workloads import SIMULATION

Run = Mapping[str, Any]
Entry = Mapping[str, Any]  # One workload: its group, and the measurements of each backend.

_mean = statistics.geometric_mean


def speedup(entry: Entry, over: str = "inductor") -> float:
    return entry[over]["time_over_mutsafe"]


def markdown(run: Run) -> str:
    entries = run["workloads"]
    sections = [
        run["machine"],
        _table(["Group", "Speed over eager", "Over Inductor", "Worst"], _summary_rows(entries)),
        _table(
            ["Workload", "Eager, ms", "Inductor, ms", "mutsafe, ms", "Over Inductor", "Of the limit"],
            ([name, *_time_cells(entry, run["copy_bandwidth"])] for name, entry in entries.items()),
        ),
        _table(
            ["Workload", "Peak MB: Inductor", "mutsafe", "Saved MB: Inductor", "mutsafe"],
            ([name, *_memory_cells(entry)] for name, entry in entries.items()),
        ),
    ]
    if timed := {name: entry for name, entry in entries.items() if "cold_seconds" in entry["mutsafe"]}:
        sections += _first_call_tables(timed)
    if tuned := {name: entry for name, entry in entries.items() if TUNED in entry}:
        header = ["Workload", "Tuned Inductor, ms", "Over it", "Over the better of eager and Inductor", "GB/s read"]
        sections.append(_table(header, ([name, *_decode_cells(entry)] for name, entry in tuned.items())))
    if simulations := {name: entry for name, entry in entries.items() if entry["group"] == SIMULATION}:
        header = ["Workload", "Over the better of eager and Inductor", "Numba, ms", "Over Numba"]
        sections.append(_table(header, _simulation_rows(simulations)))
    return "\n\n".join(sections) + "\n"


def _groups(entries: Mapping[str, Entry]) -> dict[str, list[Entry]]:
    names = dict.fromkeys(entry["group"] for entry in entries.values())
    return {name: [entry for entry in entries.values() if entry["group"] == name] for name in names}


def _summary_rows(entries: Mapping[str, Entry]) -> Iterator[list[str]]:
    for group, members in _groups(entries).items():
        speeds = list(map(speedup, members))
        ratios = [_mean(speedup(entry, "eager") for entry in members), _mean(speeds), min(speeds)]
        yield [group, *(f"{ratio:.2f}x" for ratio in ratios)]


def _first_call_tables(entries: Mapping[str, Entry]) -> list[str]:
    """The ratios by group, and the seconds. aot_eager's are shown for a run of release 0.1.0, which lacks others."""
    rivals = {
        ("inductor", "cold"): "Cold call, sooner than Inductor's",
        ("inductor", "warm"): "Warm call, sooner than Inductor's",
        (DYNAMO, "warm"): 'Warm call, time over backend="eager"',
        ("aot_eager", "warm"): "Warm call, time over aot_eager's",
    }
    timed = [(b, kind) for b, kind in rivals if all(f"{kind}_seconds" in e.get(b, ()) for e in entries.values())][:3]

    def ratios(members: Sequence[Entry]) -> Iterator[str]:
        for backend, kind in timed:
            found = [entry[backend][f"{kind}_seconds"] / entry["mutsafe"][f"{kind}_seconds"] for entry in members]
            power = 1 if backend == "inductor" else -1
            yield from (f"{ratio**power:.2f}x" for ratio in (_mean(found), min(found)))

    columns = sorted([*timed, ("mutsafe", "cold"), ("mutsafe", "warm")], key=lambda column: column[1])
    return [
        _table(
            ["Group", *(title for rival in timed for title in (rivals[rival], "Worst"))],
            ([group, *ratios(members)] for group, members in _groups(entries).items()),
        ),
        _table(
            ["Workload", *(f"{kind.title()} s: {backend}" for backend, kind in columns)],
            ([name, *(f"{e[b][f'{kind}_seconds']:.2f}" for b, kind in columns)] for name, e in entries.items()),
        ),
    ]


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
    better, over_loops = (f"{_mean(ratios):.2f}x" if ratios else "" for ratios in groups)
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


def _memory_cells(entry: Entry) -> Iterator[str]:
    for key in ("peak_bytes", "saved_bytes"):
        yield from (f"{entry[backend][key] / 1e6:.1f}" for backend in ("inductor", "mutsafe"))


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
