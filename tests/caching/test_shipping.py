"""`aot_compile` and `save_cache_artifacts`: what is saved runs elsewhere, and without a compiler."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mutsafe_backend import MutsafeError, UnsupportedError
from mutsafe_backend.backend import Artifact
from mutsafe_backend.caching import environment
from tests.support import assert_same, mixed, ramp

from . import programs
from .programs import is_served

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"


@torch._dynamo.config.patch(enable_aot_compile=True)  # It is off by default in torch 2.11.
def saved(compile, function, *arguments, **keywords):
    compiled = compile(function, fullgraph=True, **keywords).aot_compile((arguments, {}))
    return type(compiled).serialize(compiled).serialized_data


def loaded(data, function=programs.shift):
    return torch.compiler.load_compiled_function(io.BytesIO(data), f_globals=function.__globals__)


def through_an_artifact(compile, before_loading=lambda: None):
    """Stands in for `compile`: the first call saves and loads an artifact, which then serves all calls."""

    def shipping(function):
        found = []

        def call(*arguments):
            if not found:
                found.append(loaded(saved(compile, function, *arguments), function))
                before_loading()
            return found[0](*arguments)

        return call

    return shipping


@pytest.mark.parametrize(
    "name",
    [
        "writes_and_views",
        "overlapping_inputs",
        "training",
        "unused_result",
        "effect",
        "control_flow",
    ],
)
@pytest.mark.parametrize("is_same_platform", [True, False], ids=["here", "elsewhere"])
def test_an_artifact_gives_eagers_results(name, is_same_platform, compile, anew, caplog, monkeypatch):
    if name == "control_flow" and torch.__version__ < "2.14":
        pytest.skip("torch cannot load its own guards for `cond`")

    def move():
        caplog.clear()
        if not is_same_platform:
            monkeypatch.setattr(environment, "processor", lambda: ["another"])

    case = getattr(programs, name)
    actual, log = anew(case, through_an_artifact(compile, move))
    assert ("loaded from an artifact" if is_same_platform else "compiled again") in log
    assert is_served(log) == (is_same_platform and name != "overlapping_inputs")
    assert_same(anew(case, lambda function: function)[0], actual)


@pytest.mark.parametrize("name", ["second_derivative", "autograd_function_twice", "checkpoint_twice"])
@pytest.mark.parametrize("processor", [environment.processor, lambda: ["another"]], ids=["here", "elsewhere"])
def test_an_artifact_can_be_differentiated_twice(name, processor, compile, anew, monkeypatch):
    case = getattr(programs, name)
    actual, _ = anew(
        case, through_an_artifact(compile, lambda: monkeypatch.setattr(environment, "processor", processor))
    )
    assert_same(anew(case, lambda function: function)[0], actual)


@torch.library.custom_op("shipping::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def scale(x):
    double_(x[1:])
    return x.sin() + 1


@pytest.mark.parametrize("is_same_release", [True, False])
def test_dynamic_shapes_and_a_custom_operator(is_same_release, compile, anew, monkeypatch):
    data = saved(compile, scale, ramp(5, 3), dynamic=True)
    if not is_same_release:
        monkeypatch.setattr(environment, "source_digest", lambda: "a later one")
    function = loaded(data, scale)
    results, log = anew(lambda: [function(ramp(rows, 7)) for rows in (9, 30)])
    assert log.count("inference: compiled") == (0 if is_same_release else 1)
    assert_same([scale(ramp(rows, 7)) for rows in (9, 30)], results)


def decay(x, rate):
    x.mul_(rate)
    return x.view(-1, 2)[1:], x.sum()


@pytest.mark.parametrize("is_same_release", [True, False])
def test_a_float_that_changes_and_a_returned_view(is_same_release, compile, anew, monkeypatch):
    data = saved(compile, decay, ramp(6, 4), 0.5, dynamic=True)
    if not is_same_release:
        monkeypatch.setattr(environment, "source_digest", lambda: "a later one")

    def case(function):
        return [(x := ramp(rows, 10), function(x, rate)) for rows, rate in ((8, 0.25), (30, 0.75))]

    assert_same(case(decay), anew(case, loaded(data, decay))[0])


def test_what_cannot_be_saved_says_why(compile):
    with pytest.raises(UnsupportedError, match="cannot be saved, because a part of it cannot be pickled"):
        saved(compile, scale, ramp(5, 3), options={"decompositions": {torch.ops.aten.tan: lambda x: x}})


def test_a_later_format_is_refused():
    with pytest.raises(MutsafeError, match="format 2"):
        Artifact.deserialize_compile_artifacts(pickle.dumps({"version": 2}))


@pytest.mark.skipif(
    sys.version_info[:2] != (3, 11) or not torch.__version__.startswith("2.14.1"),
    reason="torch loads an artifact only under the versions of itself and of Python that saved it",
)
def test_an_artifact_of_format_1(anew):
    def step(history, weight):  # As it was saved.
        history[1:] = history[:-1].clone()
        return (history @ weight).tanh().mean(), history[0]

    def case(function):
        history, weight = ramp(8, 4), mixed(4, 2).requires_grad_()
        results = function(history, weight)
        return results, history, torch.autograd.grad(results[0], weight)

    function = loaded((RELEASED / "artifact.bin").read_bytes())
    function.disable_guard_check()  # Torch guards the number of threads.
    actual, log = anew(case, function)
    assert "compiled again" in log and "kernel" in log
    assert_same(case(step), actual)


WITHOUT_A_COMPILER = """
import pickle, sys, torch, warnings
warnings.filterwarnings("error", "mutsafe")
info = torch.compiler.load_cache_artifacts(open(sys.argv[1], "rb").read())
assert len(info.mutsafe_artifacts) == 2 and "mutsafe_backend.backend" not in sys.modules
from tests.caching import programs
from tests.support.devices import turn_off_tf32
turn_off_tf32()
torch.manual_seed(0)
cached = programs.training(lambda f: torch.compile(f, backend="mutsafe", options={"strict": True}))
function = torch.compiler.load_compiled_function(open(sys.argv[2], "rb"), f_globals=vars(programs))
torch.manual_seed(0)
torch.save((cached, programs.unused_result(lambda _: function)), sys.argv[3])
"""


def test_both_kinds_run_in_a_new_process_without_a_compiler(anew, tmp_path):
    def compile(function, **keywords):
        return torch.compile(function, backend="mutsafe", options={"strict": True}, **keywords)

    expected = [anew(case, lambda function: function)[0] for case in (programs.training, programs.unused_result)]
    anew(programs.training, compile)
    files = [tmp_path / name for name in ("caches", "artifact", "results")]
    files[0].write_bytes(torch.compiler.save_cache_artifacts()[0])
    files[1].write_bytes(saved(compile, programs.layer, *programs.operands()))
    variables = {"CC": "no-such-compiler", "MUTSAFE_CACHE_DIR": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", WITHOUT_A_COMPILER, *files], cwd=ROOT, env=os.environ | variables, check=True)
    assert_same(expected, list(torch.load(files[2])))
