"""The kernel cache, damaged, shared, full and out of reach."""

import errno
import io
import os
import shutil
import stat
import tempfile
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from types import SimpleNamespace

import pytest

from mutsafe_backend import MutsafeWarning, ToolchainError
from mutsafe_backend.caching.shelves import DiskShelf
from mutsafe_backend.runtime import cache, toolchain

from .processes import fresh_processes, in_fresh_process
from .workload import run_checked


def test_warm_cache_runs_no_compiler(cc):
    assert run_checked()
    cold = cc.runs
    assert in_fresh_process(run_checked)
    assert cc.runs == cold > 0


def test_processes_fill_one_cache_together(cc, kernel_cache):
    with fresh_processes(3) as pool:
        assert all(pool.map(run_checked, ["c"] * 3))
    assert {path.suffix for path in kernel_cache.iterdir()} == {".graph", ".py", ".so"}
    runs = cc.runs
    assert run_checked()
    assert cc.runs == runs


def _die_before_an_entry_is_whole():
    def die(draft, path):
        os.truncate(draft, os.path.getsize(draft) // 2)
        os._exit(1)

    os.replace = die
    run_checked()


def _die_while_the_compiler_runs(cc):
    toolchain.toolchain()
    cc.set_prologue(f"kill -9 {os.getpid()}; exit 1")
    run_checked()


def test_killed_processes_leave_nothing_in_the_way(cc, kernel_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with pytest.raises(BrokenProcessPool):
        in_fresh_process(_die_before_an_entry_is_whole)
    assert [path.suffix for path in kernel_cache.iterdir()] == [".draft"]
    with pytest.raises(BrokenProcessPool):
        in_fresh_process(_die_while_the_compiler_runs, cc)
    cc.set_prologue("")
    assert run_checked()


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:40] + bytes(len(data) - 40)],
    ids=["truncated", "empty", "zeroed"],
)
def test_damaged_entries_are_built_again(cc, kernel_cache, tmp_path, monkeypatch, damage):
    assert run_checked()
    # In a copy, since the originals are mapped into this process.
    copy = shutil.copytree(kernel_cache, tmp_path / "copy" / kernel_cache.name)
    damaged = {path: damage(path.read_bytes()) for path in copy.iterdir() if path.suffix != ".graph"}
    for path, data in damaged.items():
        path.write_bytes(data)
    monkeypatch.setenv("MUTSAFE_CACHE_DIR", str(copy.parent))
    assert in_fresh_process(run_checked)
    assert all(path.read_bytes() != data for path, data in damaged.items())


def test_cache_removed_while_in_use(cc, kernel_cache):
    assert run_checked()
    shutil.rmtree(kernel_cache.parent)
    assert run_checked(width=9)
    assert any(kernel_cache.iterdir())


def _run_on_processor(flags):
    toolchain.open = lambda path: io.StringIO(f"model name\t: some processor\nflags\t\t: {flags}\n\n")
    return run_checked()


def test_processors_share_no_machine_code(cc, kernel_cache):
    assert in_fresh_process(_run_on_processor, "sse2 avx2 avx512f")
    libraries = len(list(kernel_cache.glob("*.so")))
    assert in_fresh_process(_run_on_processor, "sse2")
    assert len(list(kernel_cache.glob("*.so"))) == 2 * libraries > 0


def test_paths_with_spaces_and_quotes(cc, tmp_path, monkeypatch):
    folder = tmp_path / 'it\'s a "f\N{LATIN SMALL LETTER O WITH DIAERESIS}lder" [of] $mine'
    folder.mkdir()
    monkeypatch.setenv("MUTSAFE_CACHE_DIR", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert run_checked()
    assert list(folder.glob("kernels-*/*.so"))


def _fill(handle):
    with open("/dev/full", "wb") as full:
        os.dup2(full.fileno(), handle)


def _break_writes(monkeypatch, fault, is_affected):
    """Permissions would not stop root, and mounting a small file system takes privileges."""
    create = tempfile.mkstemp

    def faulty(**keywords):
        if is_affected(keywords.get("dir")) and fault == "read-only":
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        handle, path = create(**keywords)
        if is_affected(keywords.get("dir")):
            _fill(handle)
        return handle, path

    monkeypatch.setattr(tempfile, "mkstemp", faulty)


@pytest.mark.parametrize(("fault", "reason"), [("full", "No space left"), ("read-only", "Read-only file system")])
def test_unwritable_cache_warns_once_and_still_compiles(cc, kernel_cache, monkeypatch, fault, reason):
    _break_writes(monkeypatch, fault, lambda folder: folder == kernel_cache)
    with pytest.warns(MutsafeWarning, match=reason) as warned:
        assert run_checked() and run_checked(width=9)
    assert sum(each.category is MutsafeWarning for each in warned) == 1
    assert not any(kernel_cache.iterdir())


def test_read_only_cache_serves_what_it_has(cc, kernel_cache, monkeypatch):
    monkeypatch.setattr(DiskShelf, "write", lambda *_: None)  # The workload compiles afresh, and would store again.
    assert run_checked()
    runs = cc.runs
    _break_writes(monkeypatch, "read-only", lambda folder: folder == kernel_cache)
    assert run_checked()
    assert cc.runs == runs


def test_every_disk_full_is_a_clear_error(monkeypatch):
    _break_writes(monkeypatch, "full", lambda folder: True)
    with pytest.warns(MutsafeWarning), pytest.raises(ToolchainError, match=r"cannot write kernels.*No space left"):
        cache.source("pass")


def test_no_directory_at_all_is_a_clear_error(kernel_cache, monkeypatch):
    kernel_cache.parent.write_text("a file")
    monkeypatch.setattr(tempfile, "tempdir", str(kernel_cache))
    with pytest.warns(MutsafeWarning), pytest.raises(ToolchainError, match="cannot write kernels"):
        cache.source("pass")


def test_cache_is_private_whatever_the_umask(cc, kernel_cache):
    before = os.umask(0)
    try:
        assert run_checked()
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (kernel_cache, *kernel_cache.iterdir())} == {0}


def _hand_to_another_user(folder, monkeypatch):
    other = os.getuid() + 1
    folder.rename(folder.with_name(f"kernels-{other}"))
    monkeypatch.setattr(os, "getuid", lambda: other)


def _replace_by_link(folder, monkeypatch):
    folder.symlink_to(folder.rename(folder.with_name("elsewhere")))


def _mount_noexec(folder, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda folder, _: folder.chmod(0o770), "other users can write"),
        (lambda folder, _: folder.parent.chmod(0o777), "other users can replace"),
        (_hand_to_another_user, "other users can write"),
        (_replace_by_link, "other users can write"),
        (_mount_noexec, "noexec"),
    ],
    ids=["writable", "replaceable", "foreign", "link", "noexec"],
)
def test_nothing_is_loaded_from_an_unfit_directory(kernel_cache, monkeypatch, change, reason):
    name = cache.entry_name("entry")
    assert cache.binary(name, lambda: b"old").parent == kernel_cache
    change(kernel_cache, monkeypatch)
    with pytest.warns(MutsafeWarning, match=reason):
        assert cache.binary(name, lambda: b"new").read_bytes().startswith(b"new")


def test_cache_in_a_directory_like_tmp(kernel_cache):
    kernel_cache.parent.mkdir()
    kernel_cache.parent.chmod(0o1777)
    assert cache.source("pass").parent == kernel_cache


def test_cache_stays_bounded_and_keeps_what_is_used(kernel_cache, monkeypatch):
    size, kept, written = 1000, 100, 2000
    monkeypatch.setattr(cache, "SIZE_LIMIT", size * kept)
    builds = []
    cache.source("pass")
    foreign = Path(kernel_cache, "notes.txt")
    foreign.write_text("not an entry")
    for n in range(written):
        cache.binary(cache.entry_name("favourite"), lambda: builds.append(None) or b"")
        cache.binary(cache.entry_name(str(n)), lambda: bytes(size))
    assert kept // 2 < len(list(kernel_cache.iterdir())) < 4 * kept
    assert len(builds) == 1 and foreign.exists()
