"""What `explain` reports, as data, as text and as a page."""

import importlib.util
import inspect
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

from mutsafe_backend import OptionError, UnsupportedError, explain

from ..support import mixed, ramp


def place_of(function, word):
    (lines, first), file = inspect.getsourcelines(function), inspect.getsourcefile(function)
    return next(f"{file}:{first + n}: {line.strip()}" for n, line in enumerate(lines) if word in line)


def only(items):
    (item,) = items
    return item


def layer(x, weight, total):
    hidden = (x @ weight).tanh()
    total.add_(hidden.detach().sum())
    return hidden.softmax(0).sum(1)


@pytest.fixture
def report(options):
    return explain(layer, **options)(mixed(40, 36), mixed(36, 38).requires_grad_(), torch.zeros(()))


def test_kernels_and_calls_of_forward_and_backward(report):
    forward, backward = json.loads(json.dumps(report.to_dict()))["halves"]
    assert [(graph["graph"], graph["kind"]) for graph in (forward, backward)] == [(0, "forward"), (0, "backward")]
    call, *kernels = forward["steps"]
    assert (call["kind"], call["name"], call["sources"]) == ("call", "aten.mm.default", [place_of(layer, "@")])
    assert {"aten.tanh.default", "aten._softmax.default"} <= {name for each in kernels for name in each["operators"]}
    assert all(each["kind"] == "kernel" and each["name"] in each["code"] for each in kernels)
    assert any("aten.tanh_backward.default" in step["operators"] for step in backward["steps"])


def test_writes_saved_tensors_and_buffers(report):
    forward = report.to_dict()["halves"][0]
    write = only(forward["in_place"])
    assert (write["target"], write["source"], forward["copies"]) == ("total", place_of(layer, "add_"), [])
    saved = [(each["shape"], each["bytes"], each["is_input"]) for each in forward["saved"]]
    assert ([40, 38], 6080, False) in saved and any(size == 5760 and is_input for _, size, is_input in saved)
    total = only(each for each in forward["buffers"] if each["name"] == "total")
    assert total == {"name": "total", "role": "input", "bytes": 4, "reads": [write["step"]], "writes": [write["step"]]}


def test_a_refused_fusion_has_its_reason(report):
    refused = only(each for each in report.to_dict()["halves"][0]["unfused"] if "softmax" in each["producer"])
    assert refused["consumer"].startswith("aten.sum") and refused["source"] == place_of(layer, "softmax")
    assert refused["reason"] and refused["reason"] in str(report)


def test_the_text(report):
    text = str(report)
    assert re.match(r"layer: 1 compiled graph, \d+ kernels, 2 calls, 0 copies\n\ngraph 0, forward: ", text)
    assert re.search(r"written in place\n +where +step +tensor\n +test_explain.py:\d+ +\d +total\n", text)
    assert "saved for backward: " in text and "graph 0, backward: " in text


def mirror(x):
    x[1:] = x[:-1].flip(0)


def edit(x, index):
    return x.index_put((index,), torch.ones(()))


def tracked(x):
    return x.mul_(2).sum()


def overwritten(x, weight):
    product = (x + 1) * weight
    x.zero_()
    return product


COPIES = {
    "staged": (mirror, "x[1:]", lambda: [ramp(101)], 400, "reads elements of x that it also overwrites"),
    "copy": (edit, "index_put", lambda: [ramp(100), torch.tensor([3])], 400, "x must not change"),
    "copy-back": (tracked, "mul_", lambda: [ramp(100).requires_grad_() * 1], 400, "AOTAutograd copies the whole"),
    "saved": (overwritten, "+ 1", lambda: [ramp(100), ramp(100).requires_grad_()], 400, "may be overwritten"),
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_has_its_size_reason_and_line(options, kind):
    function, word, arguments, size, reason = COPIES[kind]
    report = explain(function, **options)(*arguments())
    graph = report.to_dict()["halves"][0]
    copy = only(graph["copies"])
    assert (copy["kind"], copy["tensor"], copy["bytes"], copy["source"]) == (kind, "x", size, place_of(function, word))
    assert reason in copy["reason"] and (copy["step"] is None) == (kind == "copy-back")
    assert re.search(rf"test_explain.py:\d+ +\w+ +{kind} +x +400 B .*{reason}", str(report))
    assert any(step["kind"] == "kernel" for step in graph["steps"])
    assert [write["target"] for write in graph["in_place"]] == ["x"] * (kind in ("staged", "saved"))


def reaching(x):
    x.as_strided((2,), (1,), 0).add_(1)
    torch._dynamo.graph_break()
    return x * 2


def test_what_ran_uncompiled(options):
    report = explain(reaching, **options | {"strict": False})(ramp(6)[3:])
    graph, graph_break = report.to_dict()["uncompiled"]
    assert (graph["kind"], graph["source"]) == ("graph", place_of(reaching, "as_strided"))
    assert (graph_break["kind"], graph_break["source"]) == ("graph break", place_of(reaching, "graph_break"))
    assert re.search(r"1 compiled graph, 1 kernel.*ran uncompiled.*as_strided reaches outside", str(report), re.S)
    with pytest.raises(Exception, match=UnsupportedError.__name__):
        explain(reaching, **options)(ramp(6)[3:])


def test_a_graph_that_is_compiled_again_for_overlapping_inputs(options):
    base = ramp(4)
    found = explain(lambda a, b: a.add_(1) + b, **options)(base[:3], base[1:]).to_dict()
    assert [graph["graph"] for graph in found["halves"]] == [0, 0] and "inputs that overlap" in only(found["notes"])


def test_it_changes_nothing_and_can_be_repeated(options):
    model, x = nn.BatchNorm1d(4), ramp(3, 4)
    first, second = (explain(model.forward, **options)(x).to_dict() for _ in range(2))
    assert first == second and "self.running_mean" in [write["target"] for write in first["halves"][0]["in_place"]]
    assert model.running_mean.tolist() == [0] * 4 and model.weight.grad is None


def test_mistakes_of_the_caller_raise():
    with pytest.raises(TypeError, match="explain takes a function or a module, not a str"):
        explain("model")
    with pytest.raises(OptionError, match="option 'target' is 'gpu'"):
        explain(mirror, target="gpu")


MARKUP = "<img src=x onerror='alert(1)'>&amp;"


@pytest.fixture
def page(options, tmp_path):
    """The page of a program that has markup in its file's name, in its code and in the name of an input."""
    source = tmp_path / f"{MARKUP}.py"
    source.write_text(f"def f(state):\n    x = state[{MARKUP!r}]\n    x[1:] = x[:-1] + 1  # </script></div><u>\n")
    spec = importlib.util.spec_from_file_location("marked_up", source)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    explain(module.f, **options)({MARKUP: ramp(9)}).write_html(tmp_path / "page.html")
    return tmp_path / "page.html"


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_needs_nothing_else_and_keeps_text_as_text(page):
    parsed = Parsed(page.read_text("utf-8"))
    names = [tag for tag, _ in parsed.tags]
    assert names.count("script") == 1 and "pre" in names and not {"img", "u", "link"} & set(names)
    assert not {"src", "href", "onerror"} & {name for _, attributes in parsed.tags for name in attributes}
    assert f"{MARKUP}.py" in parsed.text and "# </script></div><u>" in parsed.text
    assert any("<img src=x" in attributes.get("title", "") for _, attributes in parsed.tags)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_a_click_on_a_line_picks_its_steps(page, tmp_path):
    page.write_text(page.read_text("utf-8") + "<script>document.querySelector('aside div[id]').click()</script>")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    picked = [tag for tag, attributes in Parsed(done.stdout).tags if "picked" in attributes.get("class", "")]
    assert picked[0] == "div" and picked.count("tr") >= 3


def test_a_kernel_lists_the_operators_that_went_into_a_reduction():
    (graph,) = explain(lambda x: x.exp().sum() / x.exp().amax())(torch.randn(9)).to_dict()["halves"]
    assert "aten.exp.default" in graph["steps"][0]["operators"]
