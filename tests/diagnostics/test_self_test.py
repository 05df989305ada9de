"""`python -m mutsafe_backend`."""

import os
import re
import runpy
import subprocess
import sys

import pytest
import torch

from mutsafe_backend import __version__


@pytest.fixture
def run(monkeypatch, capsys):
    def run():
        monkeypatch.setattr(sys, "argv", ["mutsafe_backend"])
        with pytest.raises(SystemExit) as caught:
            runpy.run_module("mutsafe_backend", run_name="__main__")
        return caught.value.code, capsys.readouterr().out

    return run


def test_a_sound_machine(run):
    code, printed = run()
    assert code == 0, printed
    assert all(text in printed for text in (__version__, torch.__version__, os.environ["MUTSAFE_CACHE_DIR"]))
    assert re.search(r"^c on cpu +ok \([1-9]\d* kernels", printed, re.M)


def test_a_wrong_kernel_fails_it(run, miscompile):
    miscompile("softmax")
    code, printed = run()
    assert code == 1 and re.search(r"aten on cpu +ok.*\nc on cpu +FAILED: .*DIFFERS", printed)


def test_a_missing_compiler_is_no_failure(run, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    code, printed = run()
    assert code == 0 and re.search(r"c on cpu +unavailable: .*no-such-compiler", printed)


def test_a_wrong_variable_fails_it(run, monkeypatch):
    monkeypatch.setenv("MUTSAFE_TARGET", "gpu")
    code, printed = run()
    assert code == 1 and "MUTSAFE_TARGET is 'gpu'" in printed


@pytest.mark.parametrize(("flag", "code", "text"), [("--version", 0, __version__), ("--fast", 2, "unrecognized")])
def test_flags(flag, code, text):
    done = subprocess.run([sys.executable, "-m", "mutsafe_backend", flag], capture_output=True, text=True)
    assert done.returncode == code and text in done.stdout + done.stderr
