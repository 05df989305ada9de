"""Small things that reports and messages spell alike."""

import os
import re

_PLACE = re.compile(r"(?P<file>.+?):(?P<line>\d+)(?:: (?P<code>.*))?", re.DOTALL)


def counted(number: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{number} {noun if number == 1 else plural}"


def size_of(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} GiB"


def place_of(source: str) -> tuple[str, int, str] | None:
    """The file, line number and code of an origin's source. None for an unknown line."""
    found = _PLACE.fullmatch(source)
    return (found["file"], int(found["line"]), found["code"] or "") if found else None


def short_place(source: str) -> str:
    place = place_of(source)
    return f"{os.path.basename(place[0])}:{place[1]}" if place else ""


def short_operator(name: str) -> str:
    """`aten.add.Tensor` is `add`. Other libraries keep their namespace."""
    return ".".join(name.split(".")[:2]).removeprefix("aten.")
