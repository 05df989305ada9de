"""Inductor's options, which libraries pass to whatever backend they are given."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from .errors import warn

# Inductor's switches, each with the one of ours that it sets.
_SWITCHES = {
    "triton.cudagraphs": "cudagraphs",
    "max_autotune": "autotune",
    "max_autotune_pointwise": "autotune",
    "coordinate_descent_tuning": "autotune",
}
# Settings that ask for what this backend always does.
_ALWAYS = {"fallback_random": True, "emulate_precision_casts": True, "freezing": False}
_TRACE, _TRACE_FOLDER = "trace.enabled", "trace.debug_dir"


def spelled(name: object) -> str:
    """An option's name as Inductor reads it, which takes a hyphen for an underscore."""
    return str(name).replace("-", "_")


def counterparts(given: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Our option, Inductor's name and the value, for each of Inductor's options that sets one. Warns of the others."""
    given = {spelled(name): value for name, value in given.items()}
    honoured = {*_SWITCHES, _TRACE, _TRACE_FOLDER, *(name for name in _ALWAYS if given.get(name) is _ALWAYS[name])}
    if idle := sorted(given.keys() - honoured):
        _warn_of_idle_options(", ".join(idle))
    # Several switches set `autotune`. One that is on comes last, and so wins.
    for name in sorted(given.keys() & _SWITCHES, key=lambda name: (given[name] is not False, name)):
        yield _SWITCHES[name], name, given[name]
    if given.get(_TRACE):
        yield "dump_dir", _TRACE_FOLDER, given.get(_TRACE_FOLDER) or "torch_compile_debug"


@functools.cache  # One warning for each set of names, however many graphs are compiled.
def _warn_of_idle_options(names: str) -> None:
    warn(f"these options of Inductor's change nothing in this backend: {names}")
