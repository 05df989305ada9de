"""The conformance cases under `cudagraphs`, with every call replayed that can be."""

import importlib
import itertools
import pkgutil
import warnings

import pytest
import torch

from mutsafe_backend import MutsafeWarning
from mutsafe_backend.compat import cuda_graphs
from mutsafe_backend.cudagraphs import Replayer
from mutsafe_backend.diagnostics.record import recording
from tests import conformance, derivatives
from tests.support import Compiler, assert_same

from .recording import undone

ROUNDS = 4
IN_EVERY_RUN = 17  # Every so-manyth case. The others are a sweep.


def _cases():
    packages = (pkgutil.iter_modules(each.__path__, f"{each.__name__}.") for each in (conformance, derivatives))
    for module in itertools.chain(*packages):
        for name, test in vars(importlib.import_module(module.name)).items():
            if name.startswith("test_") and hasattr(test, "case"):
                yield f"{module.name.rpartition('.test_')[2]}-{name[5:]}", test


def _parameters():
    for number, (name, test) in enumerate(_cases()):
        marks = [mark for mark in getattr(test, "pytestmark", ()) if mark.name == "skipif"]
        marks = [pytest.mark.skipif(*mark.args, **mark.kwargs) for mark in marks]
        is_sweep = number % IN_EVERY_RUN > 0 or name.startswith("models-")  # Those take minutes in the interpreter.
        yield pytest.param(test, id=name, marks=marks + [pytest.mark.sweep] * is_sweep)


@pytest.fixture
def warmed(monkeypatch):
    """Gives each first call a plain launch whose effects are undone, so that the call itself is a replay."""
    replayers, first_call = set(), Replayer._first_call

    def after_warm_up(self, key, inputs, operands):
        with undone(inputs):
            first_call(self, key, list(inputs), operands)
        if not (self._interface.lends and cuda_graphs.has_saved_tensor_hooks()):
            replayers.add(self)
        return self(inputs)

    monkeypatch.setattr(Replayer, "_first_call", after_warm_up)
    monkeypatch.setattr(cuda_graphs, "is_dispatch_mode_active", lambda: False)  # AOTAutograd's first call has one.
    return replayers


def _rounds(case, compile):
    """Each round's results are kept, so a later replay that changed one would show."""
    results = []
    for seed in range(ROUNDS):
        torch.manual_seed(seed)
        results.append(case(compile))
    return results


@pytest.mark.parametrize("test", list(_parameters()))
def test_case(recorder, warmed, test):
    expected = _rounds(test.case, lambda fn, **_: fn)
    compile = Compiler(target="triton", strict=test.uncompiled is None, cudagraphs=True)
    with warnings.catch_warnings(), recording() as compilations, torch._dynamo.config.patch(recompile_limit=64):
        warnings.simplefilter("error" if test.uncompiled is None else "ignore", MutsafeWarning)
        actual = _rounds(test.case, compile)
    assert_same(expected, actual)
    assert not any("capture failed" in (compilation.replayer.obstacle or "") for compilation in compilations)
    assert recorder.replays >= len([each for each in warmed if each.obstacle is None])
