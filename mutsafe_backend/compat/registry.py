"""Dynamo's table of backends by name."""

from typing import Any

from torch._dynamo.backends import registry


def allow_repeated_registration(name: str) -> None:
    """Let several threads look the backend up for the first time together.

    Dynamo takes no lock: each thread that misses the name waits for our import, then registers the name, and all but
    the first fail on finding it taken. Once the table never reports this one name as taken, each look-up loads the
    entry point and registers the same function again.
    """

    class Table(dict[str, Any]):
        def __contains__(self, key: object) -> bool:
            return key != name and super().__contains__(key)

    registry._COMPILER_FNS = Table(registry._COMPILER_FNS)
