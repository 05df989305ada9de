"""What `report.profile()` measures. No test looks at how long anything takes."""

import itertools
import json
import re

import pytest
import torch
from torch import nn

from mutsafe_backend import explain
from mutsafe_backend.diagnostics import journal
from mutsafe_backend.diagnostics.explain import clock, profile, stopwatch

from ..support import mixed, ramp
from .test_explain import MARKUP, Parsed, layer, only

pytestmark = pytest.mark.usefixtures("kernels_run")


@pytest.fixture(autouse=True)
def small_probe(monkeypatch):
    monkeypatch.setattr(clock, "_PROBE_BYTES", 1 << 16)
    yield
    clock.copy_bandwidth.cache_clear()


def profiled(report):
    """The printed profile, and each timing together with the step that it is of."""
    text, data = str(report.profile()), json.loads(json.dumps(report.to_dict()))
    return text, [each | data["halves"][each["half"]]["steps"][each["step"]] for each in data["profile"]]


def test_every_step_of_forward_and_backward_is_timed_and_the_slowest_is_first(options, monkeypatch):
    ticks = itertools.accumulate(itertools.count())  # Each lap is longer than the one before.
    monkeypatch.setattr(stopwatch, "synchronized_clock", lambda devices: next(ticks))
    report = explain(layer, **options)(mixed(40, 36), mixed(36, 38).requires_grad_(), torch.zeros(()))
    steps = {(n, step) for n, half in enumerate(report.to_dict()["halves"]) for step in range(len(half["steps"]))}
    text, timings = profiled(report)
    assert sorted((each["half"], each["step"]) for each in timings) == sorted(steps)
    assert all(a["seconds"] > b["seconds"] for a, b in itertools.pairwise(timings)) and timings[0]["half"] == 1
    product = only(each for each in timings if each["kind"] == "call" and each["half"] == 0)
    assert (product["reads"], product["writes"]) == (["float32[40, 36]", "float32[36, 38]"], ["float32[40, 38]"])
    assert product["bytes"] == 4 * (40 * 36 + 36 * 38 + 40 * 38) and product["bandwidth"] > 0
    assert re.search(r"16.9 KiB +\d+% +forward 0 +call +mm .*\n +float32\[40, 36\], .* -> float32\[40, 38\]", text)


def test_a_kernel_counts_only_the_elements_that_it_touches_and_each_once(options):
    def update(cache, position, line):
        cache[position] = line[2:] + line[1:-1] + line[:-2]

    _, timings = profiled(explain(update, **options)(torch.zeros(1000, 100), 7, ramp(102)))
    assert only(timings)["bytes"] == 4 * (102 + 100)


def test_sizes_that_depend_on_data_are_those_of_the_call(options):
    report = explain(lambda x: x[x > 93].exp(), fullgraph=True, dynamic=True, **options)(ramp(100))
    last = only(each for each in profiled(report)[1] if "aten.exp.default" in each["operators"])
    assert (last["writes"], last["bytes"]) == (["float32[7]"], 2 * 4 * 7)


def test_dry_runs_do_not_advance_the_calls_state_and_the_caller_keeps_its_own(options):
    def append(cache, position):
        cache.index_copy_(0, position, torch.rand(1))
        position.add_(1)
        torch._dynamo.graph_break()
        cache.index_fill_(0, position, 1)  # A second step of the position would be out of bounds.

    cache, position, state = torch.zeros(2), torch.tensor([0]), torch.get_rng_state()
    assert {each["half"] for each in profiled(explain(append, **options)(cache, position))[1]} == {0, 1}
    assert cache.tolist() == [0, 0] and position.item() == 0 and torch.equal(torch.get_rng_state(), state)


def test_a_graph_that_runs_several_times_adds_up(options):
    def block(x):
        torch._dynamo.graph_break()
        return x.sin()

    timing = only(profiled(explain(lambda x: block(block(block(x))), **options)(ramp(10)))[1])
    assert (timing["runs"], timing["bytes"]) == (3, 3 * 80)


def test_repeated_layers_are_one_row(options):
    model = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(16, 16, bias=False), nn.Tanh())))
    with torch.no_grad():
        report = explain(model, **options)(mixed(64, 16))
    text, timings = profiled(report)
    assert len(timings) == 6 and re.search(r" 3 +27 KiB .* inference 0, 2, \.\.\. +call +mm", text)


def test_the_call_is_repeated_in_the_modes_in_which_it_was_explained(options):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        report = explain(nn.Linear(40, 40), **options)(mixed(40, 40))
    before, timings = report.to_dict()["halves"], profiled(report)[1]
    assert report.to_dict()["halves"] == before and only(before)["kind"] == "inference"
    assert ["bfloat16[40, 40]"] in [each["writes"] for each in timings if each["kind"] == "call"]


def test_a_copy_inside_a_library_call_is_seen(options):
    text, timings = profiled(explain(lambda x, y: (x[::2, ::2] @ y).sin(), **options)(mixed(80, 60), mixed(30, 50)))
    assert [each["inner_copies"] for each in timings if each["inner_copies"]] in ([[[40, 30]]], [[[30, 40]]])
    assert re.search(r"copies \[\d0, \d0\] inside", text)


def test_a_subgraph_counts_in_the_step_that_runs_it(options):
    report = explain(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), **options)(ramp(4))
    timings = profiled(report)[1]
    assert {each["half"] for each in timings} == {0} and "cond" in [each["name"] for each in timings]


def test_the_page_has_a_chart_once_the_report_is_profiled(options, tmp_path):
    def bars():
        report.write_html(tmp_path / "page.html")
        tags = Parsed((tmp_path / "page.html").read_text("utf-8")).tags
        assert "img" not in [tag for tag, _ in tags]
        return [each["class"] for _, each in tags if each.get("class", "").startswith("meter")]

    def function(x):
        return (x @ x).sin()

    function.__name__ = MARKUP
    report = explain(function, **options)(mixed(40, 40))
    assert bars() == []
    report.profile()
    assert sorted(bars()) == ["meter of-call", "meter of-kernel", "meter of-rate", "meter of-rate"]


def test_the_graph_cache_keeps_no_stopwatch(options, monkeypatch):
    def function(x):
        return x.sinh()

    explain(function, **options)(ramp(3)).profile()
    monkeypatch.setattr(stopwatch.Stopwatch, "__call__", lambda *_: pytest.fail("a plain call was timed"))
    monkeypatch.setattr(journal, "is_recording", lambda: False)  # Or nothing would be loaded.
    torch.testing.assert_close(torch.compile(function, backend="mutsafe", options=options)(ramp(3)), ramp(3).sinh())


def test_operands_of_one_shape_are_counted(options):
    text, _ = profiled(explain(lambda a, b: (a @ b).sin(), **options)(mixed(40, 40), mixed(40, 40)))
    assert "2x float32[40, 40] -> float32[40, 40]" in text


def test_the_time_outside_the_graphs_is_given_with_what_ran_there(options, monkeypatch):
    ticks = itertools.count()  # The sandbox cannot rewind an iterator.
    for module in (stopwatch, profile):
        monkeypatch.setattr(module, "synchronized_clock", lambda devices: next(ticks) * 1e-6)

    @torch.compiler.disable
    def slow(x):
        next(itertools.islice(ticks, 7000, None))

    def f(x):
        slow(x)
        return x.sin()

    report = explain(f, **options)(ramp(4))
    assert report.to_dict()["uncompiled_seconds"] is None
    assert re.search(r"ran uncompiled: 7 ms\n.*\n.*test_profile.py:\d+ +graph break", str(report.profile()))
    assert report.to_dict()["uncompiled_seconds"] == pytest.approx(7e-3, abs=1e-5)
