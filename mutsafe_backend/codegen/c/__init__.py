"""The C emitter: vectorised loops, built by the system's compiler and run on torch's threads."""

import ctypes
import os
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...ir.expr import Scalar, work_of
from ...ir.index import Index, Symbol
from ...ir.kernel import Kernel
from ...ir.layout import iterations
from ...ir.loops import Schedule
from ...ir.values import Value
from ...runtime.modules import execute
from ...runtime.parallel import parallel_map
from ...runtime.toolchain import Compiler, toolchain
from ...schedule.cpu import schedule_for_cpu
from ...schedule.offsets import Shared, share_offsets
from ...schedule.rewriting import Trace
from ..emitter import PYTHON, Batch, Built
from .printer import Function, header, print_function
from .structure import structure_of

_SMALLEST_UNIT = 2000  # Characters of kernels that are worth a compiler process of their own.

_Printed = dict[Hashable, tuple[Kernel, Schedule, Function]]


class _Job(NamedTuple):
    """A kernel as the driver runs it."""

    kernel: Kernel
    function: Function
    tasks: Index
    integers: Mapping[Symbol, Index]  # The function's parameters that the launcher does not pass.


def emit(batches: Sequence[Batch], *, trace: Trace | None = None) -> list[Built]:
    tools = toolchain()
    shared = share_offsets(kernel for batch in batches for kernel in batch)
    printed: _Printed = {}
    jobs = {kernel: _job(kernel, each, {} if trace else printed, trace) for kernel, each in shared.items()}
    names: dict[str, str] = {}  # Of each distinct body.
    for job in jobs.values():
        names.setdefault(job.function.body, f"{job.kernel.name}_{len(names)}")
    addresses = _compile(tools.compiler, {names[job.function.body]: job.function for job in jobs.values()})

    launchers = [_launcher(number, [jobs[kernel] for kernel in batch], names) for number, batch in enumerate(batches)]
    packers = {f"words{number}": struct.Struct(layout).pack for number, (_, layout) in enumerate(launchers)}
    scope = {"run_batches": tools.runtime.run_batches, **addresses, **packers}
    namespace = execute("\n\n".join(text for text, _ in launchers), scope)
    sources = ([jobs[kernel].function.text(kernel.name) for kernel in batch] for batch in batches)
    return [Built(texts, namespace[f"launch{n}"], namespace[f"pack{n}"]) for n, texts in enumerate(sources)]


def _job(kernel: Kernel, shared: Shared, printed: _Printed, trace: Trace | None) -> _Job:
    """The job for a kernel, with the function of an earlier one that has the same structure."""
    own, key = shared.kernel, structure_of(shared.kernel)
    if key not in printed:
        schedule = schedule_for_cpu(own, trace)
        printed[key] = own, schedule, print_function(schedule)
    earlier, schedule, function = printed[key]
    renamed: dict[Any, Any] = dict(zip((*earlier.values, *earlier.scalars), (*own.values, *own.scalars), strict=True))
    function = replace(function, parameters=tuple(renamed.get(each, each) for each in function.parameters))
    return _Job(kernel, function, schedule.tasks, {**shared.offsets, **schedule.integers})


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
    return "\n".join(
        [header("prelude.h"), *declarations, "", *(function.text(name) for name, function in functions.items())]
    )


def _launcher(number: int, jobs: Sequence[_Job], names: Mapping[str, str]) -> tuple[str, str]:
    """The Python functions that pack and launch a batch, and the format of the words that the driver reads."""
    parameters: list[str] = []
    arguments: list[str] = []
    words, layout = [str(len(jobs))], "=q"
    for kernel, function, tasks, integers in jobs:
        own = (*kernel.values, *kernel.symbols, *kernel.scalars)
        given: dict[Any, str] = {item: f"a{place}" for place, item in enumerate(own, len(parameters))}
        parameters += given.values()
        arguments += [f"{name}.data_ptr()" if isinstance(item, Value) else name for item, name in given.items()]
        given |= {symbol: PYTHON.format(index, given) for symbol, index in integers.items()}
        work = iterations(kernel.axes) * (1 + (work_of(kernel.nodes) + len(kernel.values)) // 8)
        words += [names[function.body], *(PYTHON.format(n, given) for n in (tasks, work, len(function.parameters)))]
        words += [given[parameter] for parameter in function.parameters]
        is_float = (isinstance(each, Scalar) and each.dtype.is_floating_point for each in function.parameters)
        layout += "qqqq" + "".join("d" if each else "q" for each in is_float)
    signature = f"{number}({', '.join(parameters)}):\n    return"
    pack = f"def pack{signature} words{number}({', '.join(words)})\n"
    return f"{pack}\n\ndef launch{signature} run_batches(pack{number}({', '.join(arguments)}))\n", layout
