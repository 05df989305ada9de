"""Python source that gives a name to an object of this process: an import, a literal, or a function's own text."""

import ast
import inspect
import sys
import types
from typing import Any

import torch

from ...compat.operators import Operator, OperatorPacket
from ..sandbox.reachable import is_installed


class Definitions:
    """The imports and statements with which a reproducer defines the objects that its graph names."""

    def __init__(self) -> None:
        self.imports: list[str] = []
        self.statements: list[str] = []
        self._defined: set[str] = set()

    def define(self, name: str, item: Any) -> None:
        if name in self._defined:
            return
        self._defined.add(name)
        if isinstance(item, types.ModuleType):
            self.imports.append(f"import {item.__name__}" + f" as {name}" * (name != item.__name__))
        elif text := literal(item):
            self.statements.append(f"{name} = {text}")
        elif _is_importable(item):
            self.imports.append(f"from {item.__module__} import {item.__name__} as {name}")
        elif syntax := _syntax_of(item):
            self._function(name, item, syntax)
        else:
            self.statements.append(f"{name} = None  # Define this {type(item).__name__!a}: it has no source to copy.")

    def _function(self, name: str, function: types.FunctionType, syntax: ast.FunctionDef | ast.Lambda) -> None:
        used = inspect.getclosurevars(function)
        for variable, item in {**used.globals, **used.nonlocals}.items():
            self.define(variable, item)
        if isinstance(syntax, ast.Lambda):
            self.statements.append(f"{name} = {ast.unparse(syntax)}")
        else:
            syntax.name, syntax.decorator_list = name, []
            self.statements.append(ast.unparse(syntax))


def literal(item: Any) -> str | None:
    """An expression for `item` that needs only torch, or None if there is none."""
    if isinstance(item, Operator | OperatorPacket):
        return f"torch.ops.{item}"
    if isinstance(item, float):
        return f"float({str(item)!r})" if item - item != 0 else repr(item)
    if type(item) in (list, tuple) and all(parts := [literal(part) for part in item]):
        return f"{type(item).__name__}([{', '.join(map(str, parts))}])"
    return ascii(item) if type(item) in (bool, int, str, type(None), torch.dtype) else None


def _is_importable(item: Any) -> bool:
    module = sys.modules.get(getattr(item, "__module__", None) or "")
    is_found = getattr(module, getattr(item, "__name__", ""), None) is item
    return is_found and (not isinstance(item, types.FunctionType) or is_installed(item))


def _syntax_of(item: Any) -> ast.FunctionDef | ast.Lambda | None:
    if not isinstance(item, types.FunctionType):
        return None
    try:
        tree = ast.parse("".join(inspect.findsource(item)[0]))
    except (OSError, SyntaxError):
        return None
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == item.__code__.co_name
        and min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) == item.__code__.co_firstlineno
    ]
    return found[0] if len(found) == 1 else None
