"""Options, modes, environment variables, and how torch finds the backend."""

import math
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import list_mode_options

from mutsafe_backend import MutsafeWarning, OptionError, ToolchainError, inductor_options
from mutsafe_backend import options as options_module
from mutsafe_backend.codegen import targets
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.options import Options, parse_options

from .support import ramp


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in Options.__dataclass_fields__:
        monkeypatch.delenv(f"MUTSAFE_{name.upper()}", raising=False)


def kernels_for(**keywords):
    """Compile and run a small function, and count its kernels."""
    with recording() as compilations:
        result = torch.compile(lambda x: x * 2 + 1, backend="mutsafe", **keywords)(ramp(4))
    assert result.tolist() == [3, 5, 7, 9]
    (compilation,) = compilations
    return len(compilation.launcher.kernel_sources)


def test_an_unknown_option_is_named_with_the_known_ones():
    with pytest.raises(BackendCompilerFailed, match=r"OptionError: unknown option 'trget'.*target, strict") as caught:
        kernels_for(options={"trget": "c"})
    assert isinstance(caught.value.inner_exception, OptionError)


def test_an_unknown_mode_is_named_with_the_known_ones():
    with pytest.raises(BackendCompilerFailed, match=r"unknown mode 'fastest'.*max-autotune"):
        kernels_for(mode="fastest")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("target", value) for value in ("cuda", "", None, ["c"])),
        *(("strict", value) for value in ("yes", 1, None)),
        ("autotune", "False"),
        *(("verify", value) for value in (-1, 1.5, "3", "always", None)),
        *(("dump_dir", value) for value in ("", 3, True)),
        *(("decompositions", value) for value in ([], {"aten.silu": abs}, {torch.ops.aten.silu.default: 3})),
    ],
)
def test_a_wrong_value_names_its_option(name, value):
    with pytest.raises(OptionError, match=f"option '{name}' .*; it must"):
        parse_options(None, {name: value})


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("target", "aten", "aten"),
        ("strict", "1", True),
        ("strict", "Off", False),
        ("strict", "", False),
        ("autotune", "TRUE", True),
        ("verify", "0", 0),
        ("verify", "yes", 1),
        ("verify", "25", 25),
        ("verify", "all", math.inf),
        ("dump_dir", "1", Path("1").absolute()),
    ],
)
def test_the_environment_gives_defaults(monkeypatch, name, text, value):
    monkeypatch.setenv(f"MUTSAFE_{name.upper()}", text)
    assert parse_options(None, None) == Options(**{name: value})


@pytest.mark.parametrize("name", ["TARGET", "STRICT", "AUTOTUNE", "VERIFY", "DECOMPOSITIONS"])
def test_a_wrong_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(f"MUTSAFE_{name}", "-2")
    with pytest.raises(OptionError, match=f"MUTSAFE_{name} is '-2'"):
        parse_options(None, None)


def test_an_option_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("MUTSAFE_TARGET", "aten")
    assert kernels_for() == 0
    assert kernels_for(options={"target": "c", "strict": True}) == 1


def test_an_operator_stands_for_its_overloads_unless_one_is_named():
    aten = torch.ops.aten
    table = parse_options(None, {"decompositions": {aten.add.Scalar: min, aten.add: max}}).decompositions
    assert (table[aten.add.Scalar], table[aten.add.Tensor]) == (min, max)


@pytest.mark.parametrize("mode", list_mode_options())
def test_every_mode_of_torch_compiles_and_an_idle_one_warns_once(monkeypatch, mode):
    monkeypatch.setenv("MUTSAFE_STRICT", "1")
    options_module._warn_of_idle_mode.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.compiler.reset()
            assert kernels_for(mode=mode) == 1
    expected = ["mutsafe: mode='lite' changes nothing in this backend"] if mode == "lite" else []
    assert [str(each.message) for each in caught if each.category is MutsafeWarning] == expected
    settings = parse_options(mode, None)
    assert settings.autotune == mode.startswith("max-autotune")
    assert settings.cudagraphs == (mode in ("reduce-overhead", "max-autotune"))


USE = """
import torch
def use():
    from torch._dynamo.utils import counters
    torch.compiler.reset()
    torch.compiler.config.force_disable_caches = True
    before = counters["aot_autograd"]["total"]
    compiled = torch.compile(lambda x: x.add_(1), backend="mutsafe", options={"strict": True, "target": "aten"})
    assert compiled(torch.zeros(2)).tolist() == [1, 1] and counters["aot_autograd"]["total"] == before + 1
"""
ORDERS = {
    "no import, and then one": f"{USE}use()\nfrom mutsafe_backend import audit, explain\nuse()",
    "an import first, which loads no torch": (
        f"import sys, mutsafe_backend\nassert 'torch' not in sys.modules\nfrom mutsafe_backend import explain{USE}use()"
    ),
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_name_works_with(order, tmp_path):
    done = subprocess.run([sys.executable, "-c", ORDERS[order]], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_a_device_without_kernels_warns_once_and_a_named_target_under_strict_raises(device):
    def choice(**options):
        return targets.Targets(parse_options(None, options)).choose(torch.device(device))

    targets._warn_once.cache_clear()
    with pytest.warns(MutsafeWarning, match=f"running on ATen.*none for {device} devices") as caught:
        assert [choice(), choice(strict=True), choice(target="triton")] == [None] * 3
    assert len(caught) == 1 and choice(target="aten", strict=True) is None
    with pytest.raises(ToolchainError, match=f"target='triton' cannot be used.*{device}"):
        choice(target="triton", strict=True)


@pytest.mark.parametrize(("name", "nearest"), [("trget", "target"), ("max_autotun", "max_autotune")])
def test_an_unknown_option_suggests_the_nearest_and_names_its_error_once(name, nearest):
    with pytest.raises(
        BackendCompilerFailed, match=rf"unknown option '{name}' \(did you mean '{nearest}'\?\)"
    ) as caught:
        kernels_for(options={name: True})
    assert str(caught.value).count("OptionError") == 1


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"triton.cudagraphs": True}, {"cudagraphs": True}),
        ({"max-autotune": True, "max_autotune_pointwise": False}, {"autotune": True}),
        ({"max_autotune": False, "coordinate_descent_tuning": True}, {"autotune": True}),
        ({"max_autotune": True, "autotune": False}, {}),
        ({"trace.enabled": True}, {"dump_dir": Path("torch_compile_debug").absolute()}),
        ({"trace.enabled": True, "trace.debug_dir": "here"}, {"dump_dir": Path("here").absolute()}),
        ({"trace.enabled": False, "fallback_random": True, "freezing": False}, {}),
    ],
)
def test_inductors_options_set_their_counterparts_without_a_warning(given, expected):
    assert parse_options(None, given) == Options(**expected)


def test_inductors_option_wins_over_a_variable_and_a_wrong_value_has_inductors_name(monkeypatch):
    monkeypatch.setenv("MUTSAFE_CUDAGRAPHS", "1")
    assert not parse_options(None, {"triton.cudagraphs": False}).cudagraphs
    with pytest.raises(OptionError, match="option 'max_autotune' is 'yes'"):
        parse_options(None, {"max_autotune": "yes", "max_autotune_pointwise": True})


def test_inductors_other_options_get_one_warning():
    inductor_options._warn_of_idle_options.cache_clear()
    given = {"shape_padding": True, "epilogue_fusion": True, "freezing": True, "max_autotune": True, "strict": True}
    with pytest.warns(MutsafeWarning, match="in this backend: epilogue_fusion, freezing, shape_padding$") as caught:
        for _ in range(2):
            torch.compiler.reset()
            assert kernels_for(options=given) == 1
    assert [each.category for each in caught].count(MutsafeWarning) == 1


@pytest.mark.filterwarnings("ignore:mutsafe. these options")
@pytest.mark.parametrize("mode", list_mode_options())
def test_the_options_of_each_of_inductors_modes_are_taken(mode):
    assert parse_options(None, list_mode_options(mode)) == Options(**options_module.MODES[mode])
