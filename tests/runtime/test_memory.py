"""Calls leave nothing behind."""

import gc
import os
import sys
import weakref
from pathlib import Path

import pytest
import torch

from mutsafe_backend.diagnostics.record import recording

from ..support import Compiler, mixed, outcome
from .processes import in_fresh_process
from .workload import kernels_in


def _model(x, weight, index, calls):
    calls += 1
    hidden = torch.nn.functional.layer_norm(x[index] @ weight, [64], weight[0])
    return hidden.softmax(-1), hidden.t()


def _usage():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, sys.getallocatedblocks(), len(os.listdir("/proc/self/fd"))


def _growth(repeats):
    compiled, calls = Compiler(target="c", strict=True)(_model), torch.zeros(())
    weight, good, bad = mixed(64, 64).requires_grad_(), torch.arange(16), torch.arange(16) + 1

    def train(count):
        for n in range(count):
            sum(each.sum() for each in compiled(mixed(16, 64), weight, good, calls)).backward()
            if n % 10 == 0:
                assert outcome(lambda: compiled(mixed(16, 64), weight, bad, calls.clone())) == "raised"

    with recording() as compilations:
        train(500)
    assert kernels_in(compilations)
    before = _usage()
    train(repeats)
    assert calls == 500 + repeats
    return [now - then for now, then in zip(_usage(), before)]


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs the process's resident size")
def test_ten_thousand_calls_leak_nothing(cc):
    resident_bytes, python_objects, files = in_fresh_process(_growth, 10_000)
    assert resident_bytes < 500_000 and python_objects < 1000 and files == 0


def test_tensors_are_freed_without_the_collector(compile, target):
    compiled = compile(_model)
    with recording() as compilations:
        compiled(mixed(16, 64), mixed(64, 64), torch.arange(16), torch.zeros(()))
    assert compilations and (kernels_in(compilations) or target == "aten")
    gc.disable()
    try:
        tensors = [mixed(16, 64), mixed(64, 64), torch.arange(16), torch.zeros(())]
        tensors += compiled(*tensors)
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        assert all(storage() is not None for storage in storages)
        del tensors
        assert all(storage() is None for storage in storages)
    finally:
        gc.enable()
