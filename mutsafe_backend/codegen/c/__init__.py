"""The C emitter: vectorised loops, built by the system's compiler and run on torch's threads."""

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
from ...runtime.libraries import Library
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
_Exports = Mapping[str | MicroKernel, tuple[Library, str]]  # A kernel's function goes by its body.


class _Job(NamedTuple):
    """A kernel as the driver runs it."""

    kernel: Kernel
    function: Function
    tasks: Index
    work: Index
    integers: Mapping[Symbol, Index]  # The function's parameters that the launcher does not pass.


def emit(batches: Sequence[Batch], *, trace: Trace | None = None) -> list[Built]:
    tools = toolchain()
    shared = share_offsets(kernel for batch in batches for kernel in batch)
    printed: _Printed = {}
    jobs = {kernel: _job(kernel, each, {} if trace else printed, trace) for kernel, each in shared.items()}
    names: dict[str, str] = {}  # Of each distinct body.
    for job in jobs.values():
        names.setdefault(job.function.body, f"{job.kernel.name}_{len(names)}")
    exports = _compile(tools.compiler, {names[job.function.body]: job.function for job in jobs.values()})

    built = []
    for batch in batches:
        words = functools.partial(_words, [jobs[kernel] for kernel in batch], exports)
        sources = [jobs[kernel].function.text(kernel.name) for kernel in batch]
        built.append(Built(sources, _Launch(batch, words, tools.runtime), words))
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
    work = iterations(kernel.axes) * (1 + (work_of(kernel.nodes) + len(kernel.values)) // 8)
    return _Job(kernel, function, schedule.tasks, work, {**shared.offsets, **schedule.integers})


def _compile(compiler: Compiler, functions: Mapping[str, Function]) -> _Exports:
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
        key: (library, name)
        for names, library in zip(exports, parallel_map(compiler.load, sources))
        for name, key in names.items()
    }


def _translation_unit(functions: Mapping[str, Function]) -> str:
    declarations = dict.fromkeys(text for function in functions.values() for text in function.declarations)
    return "\n".join(
        [header("prelude.h"), *declarations, "", *(function.text(name) for name, function in functions.items())]
    )


def _words(jobs: Sequence[_Job], exports: _Exports, arguments: Sequence[Word]) -> list[Word]:
    def integer(index: Index) -> Word:
        return Word(index) if isinstance(index, int) else Word(0, in_python(index))

    def address(key: str | MicroKernel) -> int:
        return Library.address_of(*exports[key])

    words, remaining = [Word(len(jobs))], iter(arguments)
    for kernel, function, tasks, work, integers in jobs:
        given: dict[Any, Word] = dict(zip((*kernel.values, *kernel.symbols, *kernel.scalars), remaining))
        given |= {symbol: integer(index) for symbol, index in integers.items()}
        words += map(integer, (address(function.body), tasks, work, len(function.parameters)))
        words += (Word(address(p)) if isinstance(p, MicroKernel) else given[p] for p in function.parameters)
    return words


class _Launch:
    """`Built.launch`. It is made when first called, since only the profiler and `verify` launch batch by batch."""

    def __init__(self, batch: Batch, words: Callable[[Sequence[Word]], list[Word]], runtime: Runtime) -> None:
        self._batch, self._words, self._runtime = batch, words, runtime

    def __call__(self, *arguments: Any) -> int:
        return self._function(arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Launch, (self._batch, self._words, self._runtime)

    @functools.cached_property
    def _function(self) -> Callable[..., int]:
        names = (f"a{number}" for number in itertools.count())
        tensor, host = lambda _: Word(0, next(names), "tensor"), lambda _: next(names)
        arguments = [word for kernel in self._batch for word in arguments_of(kernel, tensor, host)]
        run, text = driver_call(self._words(arguments), self._runtime)
        unpacking = f"[{', '.join(word.expression for word in arguments)}] = arguments"
        return execute(f"def launch(arguments):\n    {unpacking}\n    return run({text})\n", {"run": run})["launch"]
