"""The backend's options: their defaults, their environment variables and their validation."""

import difflib
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .compat.inductor_config import inductor_option_names
from .compat.operators import Operator, OperatorPacket, overloads_of
from .errors import OptionError, warn
from .inductor_options import counterparts, spelled

TARGETS = ("auto", "triton", "c", "aten")
MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {"cudagraphs": True},
    "max-autotune": {"autotune": True, "cudagraphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True, "cudagraphs": False},
}
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}

Decompositions = Mapping[Operator, Callable[..., Any]]


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    strict: bool = False
    decompositions: Decompositions = field(default_factory=dict)
    autotune: bool = False
    cudagraphs: bool = False
    verify: float = 0  # How many calls of each graph to compare with eager; infinite for all.
    dump_dir: Path | None = None


def parse_options(mode: str | None, given: Mapping[str, Any] | None) -> Options:
    """Combines `torch.compile`'s `mode` and `options` with the defaults from the `MUTSAFE_*` variables."""
    given = given or {}
    foreign = {name: value for name, value in given.items() if name not in _PARSERS}
    for name in foreign:
        if spelled(name) not in inductor_option_names():
            nearest = _suggestion(name, [*_PARSERS, *inductor_option_names()])
            raise OptionError(f"unknown option {name!r}{nearest}; the options are {', '.join(_PARSERS)}")
    if mode is not None and mode not in MODES:
        raise OptionError(f"unknown mode {mode!r}{_suggestion(mode, MODES)}; the modes are {', '.join(MODES)}")
    if mode == "lite":
        _warn_of_idle_mode(mode)
    translated = {name: _PARSERS[name](f"option {alias!r}", value) for name, alias, value in counterparts(foreign)}
    given = {**MODES[mode or "default"], **translated, **given}
    values = {}
    for name, parse in _PARSERS.items():
        variable = f"MUTSAFE_{name.upper()}"
        if name in given:
            values[name] = parse(f"option {name!r}", given[name])
        elif text := os.environ.get(variable):
            values[name] = parse(variable, _from_text(parse, text))
    return Options(**values)


def _suggestion(name: object, known: Iterable[str]) -> str:
    return "".join(f" (did you mean {each!r}?)" for each in difflib.get_close_matches(str(name), list(known), n=1))


def _from_text(parse: Callable[[str, Any], Any], text: str) -> Any:
    if parse is _calls and text.isdecimal():
        return int(text)
    return _SWITCHES.get(text.lower(), text) if parse in (_switch, _calls) else text


@functools.cache  # One warning for each mode, however many graphs are compiled.
def _warn_of_idle_mode(mode: str) -> None:
    warn(f"mode={mode!r} changes nothing in this backend")


def _target(source: str, value: Any) -> str:
    if not isinstance(value, str) or value not in TARGETS:
        raise OptionError(f"{source} is {value!r}; it must be one of {', '.join(TARGETS)}")
    return value


def _switch(source: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{source} is {value!r}; it must be True or False (1 or 0 in the environment)")
    return value


def _calls(source: str, value: Any) -> float:
    if isinstance(value, str) and value == "all":
        return math.inf
    if not isinstance(value, int) or value < 0:
        raise OptionError(f"{source} is {value!r}; it must be a number of calls, True for the first call, or 'all'")
    return int(value)


def _directory(source: str, value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise OptionError(f"{source} is {value!r}; it must be the path of a directory, or None")
    return Path(value).expanduser().absolute()


def _decompositions(source: str, value: Any) -> Decompositions:
    expected = "it must map operators, such as torch.ops.aten.silu.default, to functions"
    if not isinstance(value, Mapping):
        raise OptionError(f"{source} is {value!r}; {expected}")
    table: dict[Operator, Callable[..., Any]] = {}
    for key, function in value.items():
        if not isinstance(key, Operator | OperatorPacket) or not callable(function):
            raise OptionError(f"{source} maps {key!r} to {function!r}; {expected}")
        if isinstance(key, Operator):
            table[key] = function
        else:
            for overload in overloads_of(key):
                table.setdefault(overload, function)
    return table


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "target": _target,
    "strict": _switch,
    "decompositions": _decompositions,
    "autotune": _switch,
    "cudagraphs": _switch,
    "verify": _calls,
    "dump_dir": _directory,
}
