"""A walk over everything that a call can reach: containers, attributes, closures, and the globals that it names."""

import collections
import contextlib
import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from ...compat.tensor_state import FakeTensor

_LEAVES = (torch.Tensor, torch.Generator, numpy.ndarray, bool, int, float, complex, str, type(None))
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Loggers, queues, data loaders and compilers are no part of a model's state, and must not be rolled back.
_MACHINERY = ("torch._", "torch.fx", "torch.utils", "torch.distributed", "mutsafe_backend")
_ABSENT = object()


def leaves_in(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors, arrays, generators and plain values that `roots` reach, under every name that leads to them."""
    found: dict[str, Any] = {}

    def note(name: str, leaf: Any) -> Any:
        if is_lazy(leaf):  # It has no shape and no elements yet.
            return leaf
        while name in found:  # Two functions may each have a variable of this name.
            name += "'"
        return found.setdefault(name, leaf)

    _Walk(note, contextlib.ExitStack()).roots(roots)
    return found


def modules_in(roots: Mapping[str, Any]) -> list[torch.nn.Module]:
    walk = _Walk(lambda _, leaf: leaf, contextlib.ExitStack())
    walk.roots(roots)
    return [item for item in walk.entered.values() if isinstance(item, torch.nn.Module)]


@contextlib.contextmanager
def substituted(roots: Mapping[str, Any], replace: Callable[[Any], Any]) -> Iterator[dict[str, Any]]:
    """Yields `roots` with every leaf replaced. Objects are edited in place, and restored on exit."""
    with contextlib.ExitStack() as undo:
        yield _Walk(lambda _, leaf: replace(leaf), undo).roots(roots)


class _Walk:
    def __init__(self, visit: Callable[[str, Any], Any], undo: contextlib.ExitStack) -> None:
        self._visit, self._undo = visit, undo
        self.entered: dict[Any, Any] = {}  # Holding the objects keeps their ids from being reused.

    def roots(self, roots: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._item(name, item) for name, item in roots.items()}

    def _item(self, name: str, item: Any) -> Any:
        if isinstance(item, _LEAVES):
            return item if isinstance(item, FakeTensor) else self._visit(name, item)
        if isinstance(item, tuple):
            parts = [self._item(f"{name}[{place}]", part) for place, part in enumerate(item)]
            return item if _same(item, parts) else getattr(item, "_make", type(item))(parts)
        if type(item) is functools.partial:
            function, args = self._item(name, item.func), self._item(f"{name}.args", item.args)
            return functools.partial(function, *args, **self._item(f"{name}.keywords", dict(item.keywords)))
        if self._is_new(id(item), item):
            self._enter(name, item)
        return item

    def _is_new(self, key: Any, item: Any) -> bool:
        is_new = key not in self.entered
        self.entered[key] = item
        return is_new

    def _enter(self, name: str, item: Any) -> None:
        if isinstance(item, types.MethodType):
            self._item("self", item.__self__)
            self._item(name, item.__func__)
        elif isinstance(item, types.FunctionType):
            self._function(name, item)
        elif isinstance(item, list | set | collections.deque):
            self._undo.callback(_fill, item, list(item))
            _fill(item, [self._item(f"{name}[{place}]", part) for place, part in enumerate(list(item))])
        elif isinstance(item, dict):
            self._dict(item, lambda key, place: f"{name}[{key if isinstance(key, str | int) else place!r}]")
        if _holds_state(item):
            self._object(name, item)

    def _dict(self, table: dict[Any, Any], name_of: Callable[[Any, int], str]) -> None:
        before = list(table.items())
        self._undo.callback(_refill, table, before)
        after = []
        for place, (key, value) in enumerate(before):
            name = name_of(key, place)
            # An optimizer keeps its state under the parameters themselves.
            key = self._item(f"the parameter behind {name}", key) if isinstance(key, torch.Tensor) else key
            after.append((key, self._item(name, value)))
        _refill(table, after)

    def _object(self, name: str, item: Any) -> None:
        if isinstance(item, LazyModuleMixin):  # Its first call changes its class.
            self._undo.callback(setattr, item, "__class__", type(item))
        attributes = getattr(item, "__dict__", {})
        inner = [attributes[each] for each in _MODULE_TABLES] if isinstance(item, torch.nn.Module) else []
        for table in (*inner, attributes):
            if isinstance(table, dict) and self._is_new(id(table), table):
                self._dict(table, lambda key, _: f"{name}.{key}")
        for owner in type(item).__mro__:
            for key, member in list(vars(owner).items()) if not _is_machinery(owner.__module__) else ():
                if isinstance(member, types.MemberDescriptorType):
                    self._slot(f"{name}.{key}", item, member)
                elif isinstance(member, types.FunctionType) and not is_installed(member):
                    self._item(key, member)

    def _function(self, name: str, function: types.FunctionType) -> None:
        if _is_machinery(function.__globals__.get("__name__", "")):
            self._item(name, getattr(function, "__wrapped__", _ABSENT))
            return
        self._slot(f"{name}.__defaults__", function, vars(types.FunctionType)["__defaults__"])
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if self._is_new(id(cell), cell):
                self._slot(variable, cell, vars(types.CellType)["cell_contents"])
        variables = function.__globals__
        for variable in _names_in(function.__code__) if not is_installed(function) else ():
            if variable in variables and self._is_new((id(variables), variable), variables):
                self._undo.callback(variables.__setitem__, variable, variables[variable])
                variables[variable] = self._item(variable, variables[variable])

    def _slot(self, name: str, owner: Any, slot: Any) -> None:
        try:
            before = slot.__get__(owner)
        except (AttributeError, ValueError):  # It is empty.
            return
        self._undo.callback(_assign, owner, slot, before)
        _assign(owner, slot, self._item(name, before))


def _holds_state(item: Any) -> bool:
    if isinstance(item, torch.nn.Module | types.SimpleNamespace):
        return True
    return not isinstance(item, type | types.ModuleType) and not _is_machinery(type(item).__module__)


def _is_machinery(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or module.startswith(_MACHINERY)


def is_installed(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_INSTALLED)


def _names_in(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _same(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(a is b for a, b in zip(one, other))


def _assign(owner: Any, slot: Any, value: Any) -> None:
    if slot.__get__(owner) is not value:
        slot.__set__(owner, value)


def _fill(container: Any, parts: list[Any]) -> None:
    if not _same(container, parts):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(parts)


def _refill(table: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    # A subclass's own methods may refuse changes.
    base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    if not _same(table, [key for key, _ in items]):
        base.clear(table)
    for key, value in items:
        if base.get(table, key, _ABSENT) is not value:
            base.__setitem__(table, key, value)
