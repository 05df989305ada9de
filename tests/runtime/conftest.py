"""An empty cache for each test, and C compilers that can be watched or broken."""

import os
import shlex
import shutil

import pytest


@pytest.fixture(autouse=True)
def kernel_cache(tmp_path, monkeypatch):
    """The directory that will hold this user's entries."""
    monkeypatch.setenv("MUTSAFE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / f"kernels-{os.getuid()}"


class WrappedCompiler:
    """The system's compiler behind a script, which counts its runs and first runs `prologue`."""

    def __init__(self, folder, real):
        folder.mkdir()
        self.path, self._log, self._prologue = folder / "cc", folder / "log", folder / "prologue"
        self._log.touch()
        self._prologue.touch()
        log, prologue, real = (shlex.quote(str(each)) for each in (self._log, self._prologue, real))
        self.path.write_text(f'#!/bin/sh\necho >> {log}\n. {prologue}\nexec {real} "$@"\n')
        self.path.chmod(0o700)

    @property
    def runs(self):
        return len(self._log.read_text())

    def set_prologue(self, commands):
        self._prologue.write_text(commands)


@pytest.fixture
def cc(tmp_path, monkeypatch):
    real = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None) or pytest.skip("needs a C compiler")
    wrapped = WrappedCompiler(tmp_path / "the compiler", real)
    monkeypatch.setenv("CC", str(wrapped.path))
    return wrapped
