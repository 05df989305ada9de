"""A C compiler that is missing or fails."""

import pytest
from torch._dynamo.exc import BackendCompilerFailed

from mutsafe_backend import MutsafeWarning, ToolchainError

from .workload import run_checked


def _assert_warns_once_and_runs_on_aten(reason):
    with pytest.warns(MutsafeWarning, match=f"running on ATen.*{reason}") as warned:
        assert [run_checked("auto", strict=False, width=width) for width in (8, 9)] == [0, 0]
    assert sum(each.category is MutsafeWarning for each in warned) == 1


def _assert_clear_error(reason, **options):
    with pytest.raises(BackendCompilerFailed, match=f"ToolchainError.*{reason}") as raised:
        run_checked(**options)
    assert isinstance(raised.value.inner_exception, ToolchainError)


def test_no_compiler_on_the_path(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    _assert_warns_once_and_runs_on_aten("on the PATH")
    _assert_clear_error("on the PATH", target="c", strict=True)


def test_chosen_compiler_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    _assert_warns_once_and_runs_on_aten("absent.*not found")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("echo 'licence expired' >&2; exit 3", "exited with 3: licence expired"),
        ("kill -9 $$", "exited with -9"),
        ("exit 0", "cannot run"),
        ('while [ "$1" != -o ]; do shift; done; echo rubbish > "$2"; exit 0', "cannot load"),
    ],
    ids=["refuses", "crashes", "writes nothing", "writes rubbish"],
)
def test_compiler_that_never_works(cc, fault, reason):
    cc.set_prologue(fault)
    _assert_warns_once_and_runs_on_aten(reason)


def test_compiler_that_fails_on_a_kernel_and_then_recovers(cc):
    assert run_checked()
    cc.set_prologue("echo 'out of memory' >&2; exit 1")
    _assert_clear_error("out of memory", target="auto", strict=False, width=9)
    cc.set_prologue("")
    assert run_checked(width=9)
