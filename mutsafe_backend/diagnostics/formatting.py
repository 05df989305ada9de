"""Formats counts, times, sizes, source lines, operators and errors for reports and messages."""

import os
import re
from collections.abc import Sequence

_SOURCE = re.compile(r"(?P<file>.+?):(?P<line>\d+)(?:: (?P<code>.*))?", re.DOTALL)


def plural(noun: str) -> str:
    return f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun if number == 1 else plural(noun)}"


def duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def tensor_type(dtype: str, shape: Sequence[int | None]) -> str:
    return f"{dtype}{list(shape)}"


def byte_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} GiB"


def parse_source(source: str) -> tuple[str, int, str] | None:
    """Splits `file:line: code` into its three parts. Returns None for an unknown line."""
    found = _SOURCE.fullmatch(source)
    return (found["file"], int(found["line"]), found["code"] or "") if found else None


def short_source(source: str) -> str:
    place = parse_source(source)
    return f"{os.path.basename(place[0])}:{place[1]}" if place else ""


def short_operator(name: str) -> str:
    """Shortens `aten.add.Tensor` to `add`. Operators of other libraries keep their namespace."""
    return ".".join(name.split(".")[:2]).removeprefix("aten.")


def error_summary(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)  # Dynamo's wrapper says nothing in its first line.
    return f"{type(error).__name__} ({next(iter(format(error).strip().splitlines()), '')})"
