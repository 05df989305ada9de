"""The cache on disk, of kernels and of whole graphs.

It is disposable. Entries are named by a hash of everything that went into them, appear atomically,
and carry a checksum, so one that is stale, half-written or damaged is simply built again.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..errors import ToolchainError, warn

SIZE_LIMIT = 1 << 30
_TRIM_INTERVAL = 64  # Entries written between two looks at the cache's size.
_LARGE_ENTRY = 1 << 20  # Bytes for which a look is always worth its time.
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PREFIX = "mutsafe_"


def configured_directory() -> Path:
    if chosen := os.environ.get("MUTSAFE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mutsafe").absolute()


def entry_name(*ingredients: str) -> str:
    return _PREFIX + hashlib.sha256(repr(ingredients).encode()).hexdigest()[:32]


def binary(name: str, build: Callable[[], bytes]) -> Path:
    """The path of the entry `name`, which `build` makes if it is missing or damaged.

    A checksum is appended to the file, where the dynamic loader ignores it.
    """
    found = _find(name, _is_whole)
    return found[0] if found else write(name, build())


def write(name: str, contents: bytes) -> Path:
    return _store(name, _with_checksum(contents))


def read(name: str) -> bytes | None:
    """What `write` has stored under this name, unless it is missing or damaged."""
    found = _find(name, _is_whole)
    return found[1][:-_CHECKSUM_BYTES] if found else None


def contents_of(path: Path) -> bytes:
    return path.read_bytes()[:-_CHECKSUM_BYTES]


def names_like(pattern: str) -> list[str]:
    return sorted(path.name for path in _usable_directory().glob(pattern))


def remove(name: str) -> None:
    with contextlib.suppress(OSError):
        (_usable_directory() / name).unlink()


def source(text: str) -> Path:
    """The path of a Python file that holds `text`, for tools and tracebacks that need a real file."""
    name, content = f"{entry_name(text)}.py", text.encode()
    found = _find(name, lambda data: data == content)
    return found[0] if found else _store(name, content)


def _with_checksum(data: bytes) -> bytes:
    return data + hashlib.sha256(data).digest()


def _is_whole(data: bytes) -> bool:
    return _with_checksum(data[:-_CHECKSUM_BYTES]) == data


def _find(name: str, is_whole: Callable[[bytes], bool]) -> tuple[Path, bytes] | None:
    """An entry's path and its bytes, unless it is missing or damaged."""
    try:
        data = (path := _usable_directory() / name).read_bytes()
    except OSError:  # Another process may trim the cache at any moment.
        return None
    if not is_whole(data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Trimming removes what was used longest ago.
    return path, data


def _store(name: str, data: bytes) -> Path:
    directory = _usable_directory()
    try:
        path = _write(directory / name, data)
    except OSError as error:
        try:
            return _write(_fallback_directory(directory, error.strerror) / name, data)
        except OSError as again:
            raise _nowhere_to_write(directory, again) from again
    # The name is a hash, so this picks one write in so many, across all processes.
    if int(name.removeprefix(_PREFIX)[:4], 16) % _TRIM_INTERVAL == 0 or len(data) > _LARGE_ENTRY:
        trim(directory, SIZE_LIMIT)
    return path


def _write(path: Path, data: bytes) -> Path:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(prefix=_PREFIX, suffix=".draft", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    return path


def trim(directory: Path, limit: int) -> None:
    """Remove the entries used longest ago until the rest fit in `limit` bytes. Other files are left alone."""
    entries = []
    for path in directory.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            entries.append((path.stat(), path))
    size = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        size += status.st_size
        if size > limit:
            with contextlib.suppress(OSError):
                path.unlink()


def _usable_directory() -> Path:
    """This user's directory in the cache, or a temporary one if that is unwritable or others can write to it.

    Code is loaded from the cache. The check runs at every use, since the directory may be cleaned away and then made by
    somebody else.
    """
    # Windows has neither user numbers nor modes. Its Python makes a directory of mode 0o700 private all the same.
    chosen, has_owners = configured_directory(), hasattr(os, "getuid")
    directory = chosen / (f"kernels-{os.getuid()}" if has_owners else "kernels")
    try:
        chosen.mkdir(mode=0o755, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        problem = _security_problem(directory) if has_owners else None
    except OSError as error:
        return _fallback_directory(directory, error.strerror)
    return _fallback_directory(directory, problem) if problem else directory


def _security_problem(directory: Path) -> str | None:
    status, outer_mode = directory.lstat(), directory.parent.stat().st_mode
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "other users can write to it"
    if outer_mode & stat.S_IWOTH and not outer_mode & stat.S_ISVTX:
        return f"other users can replace it; `chmod +t {directory.parent}` prevents that"
    if hasattr(os, "statvfs") and os.statvfs(directory).f_flag & getattr(os, "ST_NOEXEC", 0):
        return "its file system is mounted noexec"
    return None


def _nowhere_to_write(directory: Path, error: OSError) -> ToolchainError:
    return ToolchainError(f"cannot write kernels to {directory} or to a temporary directory: {error}")


@functools.cache
def _fallback_directory(directory: Path, problem: str | None) -> Path:
    warn(f"cannot use the kernel cache {directory} ({problem}), so new kernels are kept for this process only")
    try:
        temporary, owner = Path(tempfile.mkdtemp(prefix=_PREFIX)), os.getpid()
    except OSError as error:
        raise _nowhere_to_write(directory, error) from error

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child leaves its parent's kernels alone.
            shutil.rmtree(temporary, ignore_errors=True)

    return temporary
