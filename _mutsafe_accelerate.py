"""Gets the backend's name past Accelerate, and so past `transformers.Trainer`.

Accelerate looks a backend up in a closed enumeration before torch sees its name, and nothing has imported our
package by then. So a `.pth` file, which setup.py writes, calls `register` as Python starts. Every program pays for
that, so this module stands outside the package and imports nothing until Accelerate is imported.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_MODULE, _NAME = "accelerate.utils.dataclasses", "MUTSAFE"


def register() -> None:
    if _MODULE in sys.modules:
        _add_name(sys.modules[_MODULE])
    elif not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        if name != _MODULE:
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        class Loader(SourceFileLoader):
            def exec_module(self, module: "ModuleType") -> None:
                super().exec_module(module)
                _add_name(module)

        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = Loader(name, spec.loader.path)
        return spec


def _add_name(module: "ModuleType") -> None:
    backends: Any = getattr(module, "DynamoBackend", None)
    if hasattr(backends, "_value2member_map_") and issubclass(backends, str):
        member = str.__new__(backends, _NAME)
        member._name_ = member._value_ = _NAME
        backends._value2member_map_.setdefault(_NAME, member)
        backends._member_map_.setdefault(_NAME, member)  # Some versions of Python copy a member by its name.
