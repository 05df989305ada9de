"""Where entries are kept, by name: on disk, or inside an artifact."""

import os
from typing import Protocol

from ..compat.caches import offer_for_saving
from ..runtime import cache


class Shelf(Protocol):
    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, contents: bytes) -> None: ...


class Bundle(dict[str, bytes]):
    """The entries that an artifact carries."""

    read, write = dict.get, dict.__setitem__


class DiskShelf:
    """The user's cache. What passes through it is also offered to `torch.compiler.save_cache_artifacts`.

    A name is a key, a hyphen, and what tells that key's entries apart.
    """

    def read(self, name: str) -> bytes | None:
        if contents := cache.read(_file(name)):
            offer_for_saving(name, contents)
        return contents

    def write(self, name: str, contents: bytes) -> None:
        offer_for_saving(name, contents)
        cache.write(_file(name), contents)

    def remove(self, name: str) -> None:
        cache.remove(_file(name))

    def names_under(self, key: str) -> list[str]:
        return [
            f"{key}-{file.partition('-')[2].removesuffix('.graph')}" for file in cache.names_like(_file(f"{key}-*"))
        ]


def _file(name: str) -> str:
    """`CC` counts for the file and not for the name, so that an entry from elsewhere serves whatever `CC` is here."""
    key, _, rest = name.partition("-")
    return f"{cache.entry_name(key, os.environ.get('CC', ''))}-{os.path.basename(rest)}.graph"
