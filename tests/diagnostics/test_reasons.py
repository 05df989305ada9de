"""Why `explain` says that something is a library call, a copy, a separate kernel or uncompiled, and how it folds."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mutsafe_backend import explain

from ..support import mixed, ramp
from .test_explain import only, place_of


@torch.library.custom_op("reasons::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def graph_of(function, options, *args):
    report = explain(function, **options)(*args)
    graph = only(report.to_dict()["halves"])
    assert any(step["kind"] == "kernel" for step in graph["steps"])
    return graph, str(report)


def test_each_library_call_has_its_reason(options):
    def calls(x):
        heads = x.view(1, 1, 40, 40)
        library = x @ x, x.sort()[0], F.scaled_dot_product_attention(heads, heads, heads)
        return *library, x.prod(1), torch.rand_like(x), twice(x), x.histc(), x.to(torch.float8_e5m2), x.sin()

    graph, text = graph_of(calls, options, mixed(40, 40))
    reasons = {step["name"].split(".")[1]: step["reason"] for step in graph["steps"] if step["kind"] == "call"}
    expected = {
        "mm": "few rows",
        "sort": "tuned",
        "_scaled_dot_product_flash_attention_for_cpu": "up to 4 queries",
        "prod": "overflows",
        "rand_like": "random numbers",
        "twice": "`decompositions`",
        "histc": "no lowering rule",
        "_to_copy": "cannot access the type",
    }
    assert reasons.keys() == expected.keys()
    assert all(words in reasons[name] and reasons[name] in text for name, words in expected.items()), reasons
    assert {step["reason"] for step in graph["steps"] if step["kind"] == "kernel"} == {""}


def test_a_target_without_kernels_is_the_reason():
    (graph,) = explain(torch.sin, target="aten", strict=True)(ramp(3)).to_dict()["halves"]
    assert only(graph["steps"])["reason"] == "this target generates no kernels for cpu tensors"


def test_a_refused_fusion_names_the_step_between_and_gives_advice(options):
    def around(x):
        before = x.exp()
        middle = twice(before)
        return before + middle

    graph, text = graph_of(around, options, ramp(8))
    refused = only(graph["unfused"])
    assert graph["steps"][refused["between"]]["name"] == "reasons.twice.default"
    line = place_of(around, "twice").split(":")[1]
    assert refused["reason"] == f"step 1 (reasons.twice at test_reasons.py:{line}) has to run between them"
    assert "library call" in refused["advice"] and f"{refused['reason']}\n        to fuse: {refused['advice']}" in text


def test_the_passes_of_one_operator_are_not_blamed_on_the_program(options):
    graph, _ = graph_of(lambda x: x.softmax(0), options, mixed(4096, 64))
    assert "passes of one operator" in only({each["advice"] for each in graph["unfused"]})


def test_a_clone_is_a_copy_if_it_is_stored(options):
    def clones(x, y):
        needed = twice(x.T.contiguous())
        returned = y.clone()
        return needed, returned, x.clone().sin()

    graph, text = graph_of(clones, options, mixed(4, 6), ramp(5))
    needed, returned = sorted(graph["copies"], key=lambda copy: copy["tensor"])
    assert (needed["kind"], needed["bytes"], needed["source"]) == ("clone", 96, place_of(clones, "contiguous"))
    assert re.search(r"step \d \(reasons.twice .*\) needs in memory", needed["reason"])
    assert (returned["tensor"], returned["bytes"]) == ("y", 20) and "returns" in returned["reason"]
    assert "2 copies (116 B)" in text


IN_CALLS = {
    "clone": lambda x: x.view(torch.uint16).clone(),
    "copy_": lambda x: x.view(torch.uint16).slice_scatter(torch.ones(2, dtype=torch.uint16), 0, 0, 2),
    "as_strided_scatter": lambda x: x.as_strided_scatter(torch.ones(2, 2), (2, 2), (1, 1)),
    "uniform": lambda x: x.uniform_(),
}


@pytest.mark.parametrize("operator", IN_CALLS)
def test_a_copy_inside_a_library_call(options, operator):
    graph, _ = graph_of(lambda x: (IN_CALLS[operator](x), x.sin()), options, ramp(10))
    copies = [copy for copy in graph["copies"] if copy["kind"] == "library"]
    assert copies and all(graph["steps"][copy["step"]]["kind"] == "call" for copy in copies)
    assert ("x", 40) in [(copy["tensor"], copy["bytes"]) for copy in copies]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.history = nn.Linear(16, 16, bias=False), nn.Buffer(torch.zeros(40))

    def forward(self, x):
        x = self.up(x).softmax(0)
        self.history.copy_(x.detach().sum(1))
        return x


def test_repeated_layers_are_folded(options, tmp_path):
    reports = [explain(nn.Sequential(*(Layer() for _ in range(n))), **options)(mixed(40, 16)) for n in (3, 6)]
    few, many = map(str, reports)
    assert len(few.splitlines()) == len(many.splitlines())
    assert re.search(r"6x +0, \d, \.\.\. +call +mm", many) and re.search(r"6x .*0\.history, \.\.\.", many)
    assert len(reports[1].to_dict()["halves"][0]["in_place"]) == 6
    reports[1].write_html(tmp_path / "page.html")
    assert re.search(r"show the \d+ steps that repeat", (tmp_path / "page.html").read_text("utf-8"))


def test_a_frame_that_dynamo_gives_up_has_its_reason_and_line(options):
    def noisy(x, generator):
        for _ in range(2):
            x = x + torch.rand(3, generator=generator)
        return x

    report = explain(noisy, **options)(ramp(3), torch.Generator())
    skipped = only(report.to_dict()["uncompiled"])
    assert (skipped["kind"], skipped["source"]) == ("frame", place_of(noisy, "torch.rand"))
    assert re.match(r"Dynamo skipped noisy: .*Generator.*loop", skipped["reason"]), skipped
    assert "0 compiled graphs" in str(report) and skipped["reason"] in str(report)


def test_a_call_that_dynamo_does_not_trace_says_so(options, caplog):
    def plain(x):
        return x.sin()

    with torch._dynamo.config.patch(disable=True):
        assert re.search("Dynamo skipped plain: .*disable", str(report := explain(plain, **options)(ramp(3))))
    assert str(report.profile()).startswith("plain: ") and not caplog.text
    assert re.search("No ops traced|no tensor operation|No tensor", str(explain(lambda n: n + 1, **options)(3)))


def test_recompilations_and_their_limit_are_reported_with_the_guard(options):
    def scaled(x, alpha):
        return x.add(x, alpha=alpha)

    def f(x):
        for step in range(5):
            torch._dynamo.graph_break()
            x = scaled(x, step + 0.5)
        return x

    with torch._dynamo.config.patch(recompile_limit=3):
        data = explain(f, **options)(ramp(4)).to_dict()
    assert re.fullmatch(
        r"scaled \(.*\) was compiled 3 times, last because this guard failed: .*alpha.*", *data["notes"]
    )
    assert re.match("scaled reached Dynamo's limit of recompilations, .*alpha", data["uncompiled"][-1]["reason"])


def test_a_bare_module_of_torchs_is_placed_at_its_forward(options):
    model = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Tanh())
    for graph in explain(model, **options)(mixed(40, 40)).to_dict()["halves"]:
        lines = {source.partition(": ")[2] for step in graph["steps"] for source in step["sources"]}
        assert lines == {"Linear.forward", "Tanh.forward"}


def test_an_effect_is_named_and_hides_no_input(options):
    def f(table, rows, matrix):
        return table.index_put((rows,), table[:2], accumulate=True), torch.linalg.inv(matrix)

    (graph,) = explain(f, **options)(mixed(8, 8), torch.arange(2), torch.eye(3)).to_dict()["halves"]
    assert only(graph["copies"])["tensor"] == "table"
    assert "with_effects" not in str(graph["steps"]) and "program's own" not in str(graph["steps"])


def test_a_factor_that_blas_cannot_read_is_listed_as_copied(options):
    def f(x, w):
        return (x[:, ::2] @ w.T).sin()

    report = explain(f, **options)(mixed(40, 80), mixed(40, 40))
    copy = only(only(report.to_dict()["halves"])["copies"])
    assert (copy["kind"], copy["tensor"], copy["bytes"]) == ("library", "x", 4 * 40 * 40)


def test_copies_around_a_convolution_name_the_layout_that_avoids_them():
    def copies(layout):
        x, weight = (each.contiguous(memory_format=layout) for each in (mixed(2, 4, 32, 32), mixed(8, 4, 3, 3)))
        report = explain(lambda x, weight: torch.conv2d(x, weight), target="c")(x, weight)
        return [copy["reason"] for copy in only(report.to_dict()["halves"])["copies"]]

    assert ["channels-last" in reason for reason in copies(torch.contiguous_format)] == [True] * 3
    assert copies(torch.channels_last) == []


def test_the_graphs_of_a_differentiable_gradient_are_not_taken_for_overlapping_inputs(options):
    @torch.compiler.disable
    def slope(y, x):
        return torch.autograd.grad(y, x, create_graph=True)[0]

    def f(x):
        return slope(x.sin().sum(), x)

    data = explain(f, **options)(ramp(4).requires_grad_()).to_dict()
    assert [half["kind"] for half in data["halves"]].count("forward") == 2 and data["notes"] == []
