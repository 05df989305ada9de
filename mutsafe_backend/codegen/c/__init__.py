"""The C emitter: vectorised loops, built by the system's compiler and run on torch's threads."""

import ctypes
import functools
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...ir.index import Atom
from ...ir.kernel import Kernel
from ...runtime.modules import execute
from ...runtime.parallel import parallel_map
from ...runtime.toolchain import Compiler, toolchain
from ..emitter import PYTHON, Batch, Built
from .function import Function, function_for

_SMALLEST_UNIT = 2000  # Characters of kernels that are worth a compiler process of their own.


def emit(batches: Sequence[Batch]) -> list[Built]:
    tools = toolchain()
    functions = {kernel: function_for(kernel) for batch in batches for kernel in batch}
    distinct: dict[str, tuple[str, Function]] = {}
    for kernel, function in functions.items():
        distinct.setdefault(function.body, (f"{kernel.name}_{len(distinct)}", function))
    addresses = _compile(tools.compiler, dict(distinct.values()))

    names: dict[str, object] = {"run_batch": tools.runtime.run_batch, **addresses}
    launchers = []
    for number, batch in enumerate(batches):
        jobs = [(kernel, functions[kernel], distinct[functions[kernel].body][0]) for kernel in batch]
        text, layout = _launcher(number, jobs)
        launchers.append(text)
        names[f"pack{number}"] = struct.Struct(layout).pack
    namespace = execute("\n\n".join(launchers), names)
    return [
        Built([functions[kernel].text(kernel.name) for kernel in batch], namespace[f"launch{number}"])
        for number, batch in enumerate(batches)
    ]


def _compile(compiler: Compiler, functions: Mapping[str, Function]) -> dict[str, int | None]:
    """Build the functions, in a library for each core, and return their addresses."""
    size = sum(len(function.body) for function in functions.values())
    units: list[dict[str, Function]] = [
        {} for _ in range(min(os.cpu_count() or 1, len(functions), 1 + size // _SMALLEST_UNIT))
    ]
    for place, name in enumerate(sorted(functions, key=lambda name: -len(functions[name].body))):
        units[place % len(units)][name] = functions[name]
    libraries = parallel_map(compiler.load, [_translation_unit(unit) for unit in units])
    return {
        name: ctypes.cast(library[name], ctypes.c_void_p).value
        for unit, library in zip(units, libraries)
        for name in unit
    }


def _translation_unit(functions: Mapping[str, Function]) -> str:
    declarations = dict.fromkeys(text for function in functions.values() for text in function.declarations)
    return "\n".join([_prelude(), *declarations, "", *(function.text(name) for name, function in functions.items())])


@functools.cache
def _prelude() -> str:
    return Path(__file__).with_name("prelude.h").read_text("utf-8")


def _launcher(number: int, jobs: Sequence[tuple[Kernel, Function, str]]) -> tuple[str, str]:
    """A Python function that packs a batch as the driver reads it, and the format that it packs with."""
    parameters: list[str] = []
    words = [str(len(jobs))]
    layout = "=q"

    def parameter() -> str:
        parameters.append(f"a{len(parameters)}")
        return parameters[-1]

    for kernel, function, name in jobs:
        arguments = [f"{parameter()}.data_ptr()" for _ in kernel.values]
        symbols: dict[Atom, str] = {symbol: parameter() for symbol in kernel.symbols}
        arguments += [*symbols.values(), *(parameter() for _ in kernel.scalars)]
        arguments += [PYTHON.format(length, symbols) for length in function.lengths]
        words += [
            name,
            *(PYTHON.format(n, symbols) for n in (function.tasks, function.work, len(arguments))),
            *arguments,
        ]
        layout += "q" * (4 + len(kernel.values) + len(symbols))
        layout += "".join("d" if s.dtype.is_floating_point else "q" for s in kernel.scalars) + "q" * len(
            function.lengths
        )
    return (
        f"def launch{number}({', '.join(parameters)}):\n    return run_batch(pack{number}({', '.join(words)}))\n",
        layout,
    )
