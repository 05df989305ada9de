"""Executes generated Python source."""

from collections.abc import Mapping
from typing import Any

from . import cache


def execute(text: str, names: Mapping[str, Any]) -> dict[str, Any]:
    """Run `text` with `names` as its globals, from a real file, so that tracebacks and `inspect` can show it."""
    path = cache.source(text)
    namespace = {"__name__": path.stem, "__file__": str(path), **names}
    exec(compile(text, path, "exec"), namespace)
    return namespace
