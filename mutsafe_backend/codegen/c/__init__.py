"""The C emitter: vectorised loops, built by the system's compiler and run on torch's threads."""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...ir.expr import work_of
from ...ir.index import Index, Symbol
from ...ir.kernel import Kernel
from ...ir.layout import iterations
from ...ir.loops import Schedule
from ...runtime.modules import execute
from ...runtime.native import Runtime
from ...runtime.parallel import parallel_map
from ...runtime.toolchain import Compiler, toolchain
from ...schedule.cpu import schedule_for_cpu
from ...schedule.offsets import Shared, share_offsets
from ...schedule.rewriting import Trace
from ..emitter import Batch, Built, in_python
from ..words import Word, arguments_of, driver_call
from .printer import Function, MicroKernel, header, print_function
from .structure import structure_of

_SMALLEST_UNIT = 2000  # Characters of kernels that are worth a compiler process of their own.

_Printed = dict[Hashable, tuple[Kernel, Schedule, Function]]
_Addresses = Mapping[str | MicroKernel, int]  # A kernel's function goes by its body.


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

    built = []
    for batch in batches:
        words = functools.partial(_words, [jobs[kernel] for kernel in batch], addresses)
        sources = [jobs[kernel].function.text(kernel.name) for kernel in batch]
        built.append(Built(sources, _launch(batch, words, tools.runtime), words))
    return built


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


def _compile(compiler: Compiler, functions: Mapping[str, Function]) -> _Addresses:
    """Builds the functions, in a library for each core. Each micro-kernel has its own, which all graphs share."""
    size = sum(len(function.body) for function in functions.values())
    units: list[dict[str, Function]] = [
        {} for _ in range(min(os.cpu_count() or 1, len(functions), 1 + size // _SMALLEST_UNIT))
    ]
    for place, name in enumerate(sorted(functions, key=lambda name: -len(functions[name].body))):
        units[place % len(units)][name] = functions[name]
    micro_kernels = {each for f in functions.values() for each in f.parameters if isinstance(each, MicroKernel)}
    sources = [*map(_translation_unit, units), *(each.source() for each in micro_kernels)]
    exports: list[dict[str, str | MicroKernel]] = [{name: unit[name].body for name in unit} for unit in units]
    exports += [{each.name: each} for each in micro_kernels]
    return {
        key: ctypes.cast(library[name], ctypes.c_void_p).value or 0
        for names, library in zip(exports, parallel_map(compiler.load, sources))
        for name, key in names.items()
    }


def _translation_unit(functions: Mapping[str, Function]) -> str:
    declarations = dict.fromkeys(text for function in functions.values() for text in function.declarations)
    return "\n".join(
        [header("prelude.h"), *declarations, "", *(function.text(name) for name, function in functions.items())]
    )


def _words(jobs: Sequence[_Job], addresses: _Addresses, arguments: Sequence[Word]) -> list[Word]:
    def integer(index: Index) -> Word:
        return Word(index) if isinstance(index, int) else Word(0, in_python(index))

    words, remaining = [Word(len(jobs))], iter(arguments)
    for kernel, function, tasks, integers in jobs:
        given: dict[Any, Word] = dict(zip((*kernel.values, *kernel.symbols, *kernel.scalars), remaining))
        given |= {symbol: integer(index) for symbol, index in integers.items()}
        work = iterations(kernel.axes) * (1 + (work_of(kernel.nodes) + len(kernel.values)) // 8)
        words += map(integer, (addresses[function.body], tasks, work, len(function.parameters)))
        words += (Word(addresses[p]) if isinstance(p, MicroKernel) else given[p] for p in function.parameters)
    return words


def _launch(batch: Batch, words: Callable[[Sequence[Word]], list[Word]], runtime: Runtime) -> Callable[..., int]:
    """`Built.launch`. It is made when first called, since only the profiler and `verify` launch batch by batch."""

    @functools.cache
    def function() -> Callable[..., int]:
        names = (f"a{number}" for number in itertools.count())
        tensor, host = lambda _: Word(0, next(names), "tensor"), lambda _: next(names)
        arguments = [word for kernel in batch for word in arguments_of(kernel, tensor, host)]
        run, text = driver_call(words(arguments), runtime)
        unpacking = f"[{', '.join(word.expression for word in arguments)}] = arguments"
        return execute(f"def launch(arguments):\n    {unpacking}\n    return run({text})\n", {"run": run})["launch"]

    return lambda *arguments: function()(arguments)
