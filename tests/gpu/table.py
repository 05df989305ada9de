"""The short table that ends a run, made from what results.json holds."""

from .workloads import BACKENDS, INDUCTOR, INDUCTOR_GRAPHED, OURS, OURS_GRAPHED, TARGETS

_VERDICTS = {0: "PASSED", 1: "NOT PASSED: see failures.txt", 3: "PASSED, but a target for speed is missed"}


def lines(run):
    machine = run["machine"]
    yield ", ".join(f"{key} {value}" for key, value in machine.items() if value and key != "is_stub")
    yield from _aligned(
        ["part", "status", "passed", "failed", "skipped", "not run", "of", "s", "CPU s"],
        [_part_row(name, part) for name, part in run["parts"].items()],
    )
    if rows := [
        _timing_row(run, name) for name in TARGETS if _timing(run, name) or _first_calls(run, name).strip("-/")
    ]:
        yield ""
        header = ["ms", "eager", "Inductor", "+graphs", "mutsafe", "+graphs", "speedup", "+graphs", "target"]
        yield from _aligned([*header, "GB/s", "of copy", "first call, s"], rows)
        yield "In bfloat16. +graphs is mode='reduce-overhead' (*: no graph ran). Speedups are over the like Inductor."
        yield "First calls are Inductor's/mutsafe's, from empty caches, taken while other processes compile."
    yield ""
    if machine.get("is_stub"):
        yield "CUDA was a STUB: no kernel ran, and times are the host's alone."
    if not run["values_compared"]:
        yield "Values were NOT COMPARED (--no-values). Shapes, strides, dtypes, aliasing and errors were."
    if rows and not _has_targets(run):
        yield "The targets are not judged: they are for a real GPU at --scale gpu."
    if any(part["chosen"] < (part["available"] or 0) for part in run["parts"].values()):
        yield "Only some cases were chosen."
    yield f"{_VERDICTS[run['exit_status']]} ({run['seconds']:.0f} s)"


def missed_targets(run):
    return [name for name in TARGETS if _verdict(run, name) == "MISSED"]


def _part_row(name, part):
    counts = [part[status] for status in ("passed", "failed", "skipped")]
    is_partial = part["status"] == "passed" and part["chosen"] < part["available"]
    total, left = ("?", "?") if part["available"] is None else (part["available"], part["available"] - sum(counts))
    status = "passed in part" if is_partial else part["status"]
    return [name, status, *counts, left, total, round(part["seconds"]), round(part["cpu_seconds"])]


def _timing_row(run, name):
    data, target = _timing(run, name), TARGETS[name]
    seconds = {backend: found.get("seconds") for backend, found in data.get("backends", {}).items()}
    times = [_time_cell(data.get("backends", {}).get(backend, {})) for backend in BACKENDS]
    speedups = _speedup(data, OURS, INDUCTOR), _speedup(data, OURS_GRAPHED, INDUCTOR_GRAPHED)
    bandwidth = data.get("least_bytes") and seconds.get(target.ours) and data["least_bytes"] / seconds[target.ours]
    return [
        name,
        *times,
        *(_cell(speedup, "{:.2f}x") for speedup in speedups),
        f"{target.speedup}x{' +graphs' * (target.ours == OURS_GRAPHED)} {_verdict(run, name)}".strip(),
        _cell(bandwidth and bandwidth / 1e9, "{:.0f}"),
        _cell(bandwidth and bandwidth / data["copy_bandwidth"], "{:.0%}"),
        _first_calls(run, name),
    ]


def _time_cell(found):
    return _cell(found.get("seconds", 0) * 1e3, "{:.3g}") + "*" * (found.get("replays") == 0)


def _timing(run, name):
    return _data(run, "timings", name)


def _first_calls(run, name):
    seconds = (_data(run, "first-calls", f"{name} {backend}").get("seconds") for backend in (INDUCTOR, OURS))
    return "/".join(_cell(each, "{:.1f}") for each in seconds)


def _data(run, part, case):
    return run["parts"].get(part, {"cases": {}})["cases"].get(case, {"data": {}})["data"]


def _speedup(data, ours, rival):
    mine, theirs = (data.get("backends", {}).get(backend, {}).get("time_over_mutsafe") for backend in (ours, rival))
    return mine and theirs and theirs / mine


def _has_targets(run):
    return (run["settings"]["device"], run["settings"]["scale"]) == ("cuda", "gpu") and not run["machine"].get(
        "is_stub"
    )


def _verdict(run, name):
    target = TARGETS[name]
    speedup = _speedup(_timing(run, name), target.ours, target.rival)
    if not (speedup and _has_targets(run)):
        return ""
    return "met" if speedup >= target.speedup else "MISSED"


def _cell(number, form):
    return form.format(number) if number else "-"


def _aligned(header, rows):
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for first, *rest in cells:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
