"""Other compilers, processors and systems."""

import os
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F

from mutsafe_backend import MutsafeWarning, ToolchainError
from mutsafe_backend.runtime.libraries import has_vector_form
from mutsafe_backend.runtime.toolchain import toolchain

from ..support import assert_matches_eager, mixed, outcome
from .emulation import emulated
from .processes import in_fresh_process
from .workload import run_checked


def _every_kind_of_loop(x, small, counts, index, total):
    total.index_add_(0, index, x[:5] * 2)
    small[1:] = small[:-1].clone() * 3
    elementwise = F.gelu(x).tanh() + x.exp() * x.sin(), (small.half() * 1.1).bfloat16() + 1, small.double().atan()
    integers = counts // 7 + counts % -3, counts.to(torch.int8) >> 1, (small * 9).to(torch.int16), counts[index] > 0
    reductions = x.softmax(1), F.layer_norm(x, [300]), x.sum(0), x.double().mean(), x.argmax(1), counts.amin(0)
    return elementwise, integers, reductions, x.t().contiguous(), small.cumsum(1)


def _case(compile):
    def call(index):
        arguments = mixed(130, 300), mixed(9, 37), torch.arange(-600, 600).view(40, 30), index, torch.zeros(4, 300)
        return fn(*arguments), arguments

    fn = compile(_every_kind_of_loop)
    return call(torch.tensor([3, 0, 3, 1, 0])), outcome(lambda: call(torch.tensor([3, 0, 4, 1, 0])))


def _use(monkeypatch, command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"needs {command.split()[0]}")
    monkeypatch.setenv("CC", command)


def test_clang(monkeypatch):
    _use(monkeypatch, "clang")
    assert_matches_eager(_case, target="c")


@pytest.mark.parametrize("processor", ["cortex-a72", "neoverse-v1"], ids=["neon", "sve"])
def test_aarch64(cc, tmp_path, processor):
    with emulated(tmp_path, processor) as guest:
        assert_matches_eager(_case, target="c")
    assert guest.batches_run


@pytest.mark.parametrize("command", ["g++", "clang++", "gcc -fvisibility=hidden", "gcc -std=c99 -Wall -Werror"])
def test_cc_with_other_defaults(monkeypatch, command):
    _use(monkeypatch, command)
    assert run_checked()


def test_fast_math_in_cc_is_turned_off(monkeypatch):
    _use(monkeypatch, "gcc -ffast-math")
    assert_matches_eager(lambda compile: compile(lambda x: (x + 1e9 - 1e9, (x / 0).isinf()))(mixed(9)), target="c")


def test_a_linker_that_hides_every_function(cc, tmp_path, monkeypatch):
    (tmp_path / "script").write_text("{ local: *; };")
    cc.set_prologue(f'set -- "$@" -Wl,--version-script={tmp_path / "script"}')
    with pytest.raises(ToolchainError, match="exports no functions"):
        toolchain()


def _call_vector_functions():
    assert_matches_eager(lambda compile: compile(lambda x: x.sin() + x.log1p())(mixed(999).abs()), target="c")


@pytest.mark.skipif(not has_vector_form("sinf", 1), reason="needs glibc's libmvec")
def test_a_compiler_that_links_against_no_libmvec(cc, tmp_path):
    """As do those of conda, which bring an old C library."""
    (tmp_path / "libm.so").write_text("GROUP ( libm.so.6 )")
    cc.set_prologue(f'set -- -L{tmp_path} "$@"')
    in_fresh_process(_call_vector_functions)


def _run_as_on_windows():
    run_checked("aten")  # Torch imports some modules late, and would believe the disguise.
    del os.getuid, os.statvfs
    sys.platform = "win32"
    with pytest.warns(MutsafeWarning, match="running on ATen.*Windows"):
        return run_checked("auto", strict=False, width=9), run_checked("aten", width=10)


def test_windows_runs_on_aten(kernel_cache):
    assert in_fresh_process(_run_as_on_windows) == (0, 0)
    assert list(kernel_cache.with_name("kernels").glob("*.py"))


def test_kernels_bring_no_openmp_runtime_of_their_own(cc, kernel_cache):
    assert run_checked()
    libraries = [path.read_bytes() for path in kernel_cache.glob("*.so")]
    assert libraries and not any(name in data for data in libraries for name in (b"libgomp", b"libomp"))
