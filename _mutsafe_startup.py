"""Adds mutsafe's name to two tables of other libraries, which consult them before anything has imported our package.

Accelerate, and so `transformers.Trainer`, looks a backend up in a closed enumeration. `load_cache_artifacts` gives up
on a type of artifact that it does not know. So a `.pth` file, which setup.py writes, calls `register` as Python starts.
Every program pays for that, so this module stands outside the package and imports nothing until those are imported.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def register() -> None:
    for name, amend in _AMENDMENTS.items():
        if name in sys.modules:
            amend(sys.modules[name])
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        if name not in _AMENDMENTS:
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        class Loader(SourceFileLoader):
            def exec_module(self, module: "ModuleType") -> None:
                super().exec_module(module)
                _AMENDMENTS[name](module)

        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = Loader(name, spec.loader.path)
        return spec


def _add_backend(module: "Any") -> None:
    backends, name = getattr(module, "DynamoBackend", None), "MUTSAFE"
    if backends and hasattr(backends, "_value2member_map_") and issubclass(backends, str):
        member = str.__new__(backends, name)
        member._name_ = member._value_ = name
        backends._value2member_map_.setdefault(name, member)
        backends._member_map_.setdefault(name, member)  # Some versions of Python copy a member by its name.


def _add_artifact_type(module: "Any") -> None:
    factory: Any = getattr(module, "CacheArtifactFactory", None)
    if factory is None or "mutsafe" in factory._artifact_types:
        return

    class CachedGraph(module.CacheArtifact):
        @staticmethod
        def type() -> str:
            return "mutsafe"

        def populate_cache(self) -> None:
            from mutsafe_backend.caching.shelves import DiskShelf

            DiskShelf().write(self.key, self.content)

    factory.register(CachedGraph)


_AMENDMENTS = {"accelerate.utils.dataclasses": _add_backend, "torch.compiler._cache": _add_artifact_type}
