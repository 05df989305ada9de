"""The launcher: a plan's steps, printed in order as one straight-line Python function."""

import functools
import keyword
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compat.operators import direct_callable
from ..compat.profiler import IS_PROFILING, profiler
from ..compat.tensors import alias, empty_on_cpu, is_zero_placeholder
from ..ir.index import Index, Symbol, Symbolic
from ..ir.kernel import Kernel
from ..ir.plan import OUT_FORMS, Allocate, Batch, Buffer, Copy, Free, Invoke, Placement, Plan, buffers_of, returned_by
from ..ir.program import External, Named, Output, Path
from ..ir.values import Host, Origin, Value, View
from ..runtime import tensors
from ..runtime.donation import take
from ..runtime.memory import Use, memory_check
from ..runtime.modules import execute
from ..runtime.names import resolve
from ..runtime.native import MemoryCheck, Runtime
from ..runtime.pages import LARGE, empty_on_huge_pages
from ..runtime.profiling import in_named_range
from ..runtime.toolchain import native_runtime
from .emitter import Built, Emitter, in_python
from .memory_checks import buffers_in_kernels, is_all_of, place_memory_checks
from .runs import Run, with_runs
from .words import Word, arguments_of, driver_call

_HELPERS = {
    **{"torch": torch, "profiler": profiler, "alias": alias, "is_zero_placeholder": is_zero_placeholder},
    **{"empty_on_cpu": empty_on_cpu, "empty_on_huge_pages": empty_on_huge_pages, "take": take},
    **{name: getattr(tensors, name) for name in tensors.__all__},
}


@dataclass(frozen=True)
class Launcher:
    """A compiled plan. `run` takes the inputs as a list and empties it, so that each is freed after its last use.

    `run` begins with `check_inputs`, which whoever runs the kernels by other means must call on that list too.
    """

    run: Callable[[list[Any]], Sequence[Any]]
    check_inputs: MemoryCheck
    source: str
    kernel_sources: Mapping[Kernel, str]
    externals: Sequence[Any]
    linked_from: tuple[Any, ...]  # The arguments of `_link`. The source holds addresses, so it is printed anew.

    def __reduce__(self) -> tuple[Any, ...]:
        return _link, self.linked_from


def build_launcher(
    plan: Plan, externals: Sequence[Any], emitter_for: Callable[[torch.device], Emitter], *, trusts_inputs: bool
) -> Launcher:
    """Compile a plan, given the table of its `External`s. `trusts_inputs` says that guards check strides."""
    built = _emit([step for step in plan.steps if isinstance(step, Batch)], emitter_for)
    return _link(plan, externals, built, native_runtime(may_compile=bool(built)), trusts_inputs)


def _link(
    plan: Plan, externals: Sequence[Any], built: Mapping[Batch, Built], runtime: Runtime | None, trusts_inputs: bool
) -> Launcher:
    def load(batches: Mapping[Batch, Built], **names: Any) -> tuple[str, dict[str, Any]]:
        writer = _Writer(plan, externals, batches, runtime)
        source = writer.function(trusts_inputs)
        checks = {name: memory_check(uses, runtime) for name, uses in writer.memory_checks.items()}
        return source, execute(source, _HELPERS | writer.objects | checks | names)

    @functools.cache
    def for_profiler() -> Callable[[list[Any]], Sequence[Any]]:
        """A launcher without native runs, in which each batch is a range of its own."""
        return load({batch: _named(batch, each) for batch, each in built.items()}, for_profiler=None)[1]["run"]

    source, scope = load(built, for_profiler=for_profiler)
    pairs = (pair for batch, each in built.items() for pair in zip(_kernels(batch), each.sources, strict=True))
    parts = plan, externals, built, runtime, trusts_inputs
    return Launcher(scope["run"], scope["check_inputs"], source, dict(pairs), externals, parts)


def _kernels(batch: Batch) -> list[Kernel]:
    return [launch.kernel for launch in batch.launches]


def _emit(batches: Sequence[Batch], emitter_for: Callable[[torch.device], Emitter]) -> dict[Batch, Built]:
    built: dict[Batch, Built] = {}
    for device in dict.fromkeys(batch.launches[0].kernel.device for batch in batches):
        local = [batch for batch in batches if batch.launches[0].kernel.device == device]
        built.update(zip(local, emitter_for(device)(list(map(_kernels, local))), strict=True))
    return built


def _named(batch: Batch, built: Built) -> Built:
    label = ", ".join(dict.fromkeys(kernel.name for kernel in _kernels(batch)))
    return Built(built.sources, in_named_range(label, built.launch))


class _Writer:
    """The printer of a launcher's source, which also collects the objects and checks that it names."""

    def __init__(
        self, plan: Plan, externals: Sequence[Any], built: Mapping[Batch, Built], runtime: Runtime | None
    ) -> None:
        self._plan, self._externals, self._built, self._runtime = plan, externals, built, runtime
        self._lines: list[str] = []
        self._names: dict[Buffer | Host, str] = {}
        self._numbers = {batch: number for number, batch in enumerate(built)}
        self.objects: dict[str, Any] = {}  # What the function finds in its globals.
        self.memory_checks: dict[str, Mapping[int, Use]] = {}
        self._in_kernels = buffers_in_kernels(plan)
        self._uses = Counter([*(each for work in plan.work for each in buffers_of(work)), *plan.exit.values()])

    def function(self, trusts_inputs: bool) -> str:
        checks = place_memory_checks(self._plan)
        self._lines.append(f"if {IS_PROFILING} and for_profiler: return for_profiler()(inputs)")
        self.memory_checks["check_inputs"] = checks.on_entry
        if checks.on_entry:
            self._lines.append("check_inputs(inputs)")
        self._enter(trusts_inputs)
        native = {batch for batch, built in self._built.items() if built.words}
        for step in with_runs(self._plan.steps, native, stops=checks.before):
            if (first := step.first if isinstance(step, Run) else step) in checks.before:
                self._check_memory(checks.before[first])
            match step:
                case Allocate(buffer):
                    self._allocate(buffer)
                case Free(items):
                    self._free(items)
                case Batch():
                    self._launch(step)
                case Run():
                    self._run(step)
                case Invoke():
                    self._invoke(step)
                case Copy():
                    self._copy(step)
        self._leave()
        return "def run(inputs):\n" + "".join(f"    {line}\n" for line in self._lines)

    def _enter(self, trusts_inputs: bool) -> None:
        program, entry = self._plan.program, self._plan.entry
        for key, constant in program.constants.items():
            if isinstance(key, Value):
                self._lines.append(f"{self._declare(entry[key])} = {self._argument(constant, {})}")
            else:
                self._names[key] = self._argument(constant, {})
        self._lines += [f"{symbol} = inputs{self._path(path)}" for symbol, path in program.symbols.items()]
        for place, item in enumerate(program.inputs):
            if isinstance(item, View) and entry[item.value] in self._plan.taken:
                self._lines.append(f"take(inputs, {place})")
        names = [self._declare(entry[item.value] if isinstance(item, View) else item) for item in program.inputs]
        self._lines += [f"[{', '.join(names)}] = inputs", "inputs.clear()"]
        for place, item in enumerate(program.inputs):
            if isinstance(item, View):
                is_checked = trusts_inputs or item.value in program.obligations
                self._receive(entry[item.value], item, None if is_checked else f"input {place}")

    def _check_memory(self, uses: Mapping[Buffer, Use]) -> None:
        check, names = f"check_memory{len(self.memory_checks)}", ", ".join(self._names[buffer] for buffer in uses)
        self.memory_checks[check] = dict(enumerate(uses.values()))
        self._lines += [f"{check}(checked := [{names}])", f"[{names}] = checked", "del checked"]

    def _receive(self, buffer: Buffer, view: View, source: str | None, may_be_zeros: bool = False) -> None:
        """Make the variable hold plain memory in the traced layout. `source` is None if that layout is certain."""
        name = self._names[buffer]
        if view.conjugated or view.negated:
            self._lines.append(f"{name} = with_bits_toggled({name}, {view.conjugated}, {view.negated})")
        if source is None:
            return
        sizes, strides = self._tuple(view.sizes), self._tuple(view.layout.strides)
        device = self._object(view.value.device) if buffer in self._in_kernels else None
        call = f"{name} = conform({name}, {sizes}, {strides}, {view.dtype}, {device}, {self._object(source)})"
        differs = f"{name}.stride() != {strides} or {name}.shape != {sizes} or {name}.dtype is not {view.dtype}"
        differs += f" or {name}.is_neg()" + f" or is_zero_placeholder({name})" * may_be_zeros
        if device:
            differs += f" or not {name}.is_cpu" if view.value.device.type == "cpu" else f" or {name}.device != {device}"
        self._lines.append(call if view.dtype.is_complex else f"if {differs}: {call}")

    def _free(self, items: Sequence[Buffer | Host]) -> None:
        if items:
            self._lines.append(f"del {', '.join(self._names[item] for item in items)}")

    def _launch(self, batch: Batch) -> None:
        arguments = ", ".join(word.expression for word in self._arguments(batch, {}))
        self._call(self._built[batch].launch, arguments, [batch])

    def _run(self, run: Run) -> None:
        for buffer in run.allocated:
            self._allocate(buffer)
        if run.offsets:
            self._lines.append(f"workspace = empty_on_cpu(({run.workspace},), (1,), torch.uint8)")
        words = []
        for batch in run.batches:
            words_of = self._built[batch].words
            assert words_of
            words += words_of(self._arguments(batch, run.offsets))
        assert self._runtime
        self._call(*driver_call(words, self._runtime), run.batches)
        self._lines += ["del workspace"] if run.offsets else []
        self._free(run.freed)

    def _arguments(self, batch: Batch, offsets: Mapping[Buffer, int]) -> list[Word]:
        """The arguments of a batch, given what lies in the workspace. The comments on it are printed at once."""

        def tensor(memory: Placement, value: Value) -> Word:
            buffer = memory[value]
            return Word(offsets.get(buffer, 0), "workspace" if buffer in offsets else self._names[buffer], "tensor")

        arguments = []
        for launch in batch.launches:
            self._comment(launch.kernel.name, launch.origin)
            arguments += arguments_of(launch.kernel, functools.partial(tensor, launch.memory), self._names.__getitem__)
        return arguments

    def _call(self, function: Callable[..., int], arguments: str, batches: Sequence[Batch]) -> None:
        self.objects[name := f"kernels{self._numbers[batches[0]]}"] = function
        self._lines.append(f"if failed := {name}({arguments}): {self._raise(batches)}")

    def _raise(self, batches: Sequence[Batch]) -> str:
        checks = [
            [(resolve(check.error), f"{check.message} in {check.origin}") for check in batch.launches[0].kernel.checks]
            for batch in batches
        ]
        return f"raise_failed({self._object(checks) if any(checks) else '()'}, failed)"

    def _invoke(self, step: Invoke) -> None:
        call = step.call
        if step.only_allocates:
            return
        self._comment(call.origin.operator, call.origin)
        arguments = [self._argument(arg, step.memory) for arg in call.args]
        for key, arg in call.kwargs.items():
            text = self._argument(arg, step.memory)
            arguments.append(f"{key}={text}" if _is_name(key) else f"**{{{self._object(key)}: {text}}}")
        if step.out:
            out = self._names[returned_by(step)[0]]
            self._lines.append(f"{OUT_FORMS[call.function]}({', '.join(arguments)}, out={out})")
            return
        function = resolve(call.function) if isinstance(call.function, str) else self._externals[call.function.index]
        text = f"{self._object(direct_callable(function))}({', '.join(arguments)})"
        names = {
            returned: str(item)
            if isinstance(item := returned.item, Symbol)
            else self._declare(step.memory[item.value] if isinstance(item, View) else item)
            for returned in call.returns
        }
        if [returned.path for returned in names] == [()]:
            self._lines.append(f"{names[call.returns[0]]} = {text}")
        elif names:
            parts = (f"{name} = result{self._path(returned.path)}" for returned, name in names.items())
            self._lines += [f"result = {text}", *parts, "del result"]
        else:
            self._lines.append(text)
        source = f"the result of {call.origin}"
        for returned in names:
            # Fake kernels are careless about side results, such as `embedding_bag`'s, that nothing reads.
            if isinstance(returned.item, View) and self._uses[step.memory[returned.item.value]] > 1:
                self._receive(step.memory[returned.item.value], returned.item, source, may_be_zeros=True)

    def _copy(self, step: Copy) -> None:
        self._comment(f"copy, because {step.reason}", step.origin)
        target, source = (self._view(step.value.whole(), buffer) for buffer in (step.target, step.source))
        self._lines.append(f"copy_elements({target}, {source})")

    def _leave(self) -> None:
        texts: dict[Output, str] = {}
        unclaimed = set(self._plan.exit.values())
        for output in self._plan.program.outputs:
            if not isinstance(output, Output) or output in texts:
                continue
            view, buffer = output.view, self._plan.exit[output.view.value]
            if not output.is_view and buffer in unclaimed and is_all_of(view, buffer):
                unclaimed.remove(buffer)
                texts[output] = self._names[buffer]
            else:
                texts[output] = f"out{len(texts)}"
                text = self._view(view, buffer, shares_version=True)
                self._lines.append(f"{texts[output]} = {text}{'' if output.is_view else '.detach()'}")
        outputs = (texts[o] if isinstance(o, Output) else self._argument(o, {}) for o in self._plan.program.outputs)
        self._lines.append(f"return [{', '.join(outputs)}]")

    def _view(self, view: View, buffer: Buffer, shares_version: bool = False) -> str:
        name, layout = self._names[buffer], view.layout
        if is_all_of(view, buffer) and not shares_version:
            return name
        geometry = f"{name}, {self._tuple(layout.sizes)}, {self._tuple(layout.strides)}, {in_python(layout.offset)}"
        is_simple = view.dtype == buffer.first.dtype and not shares_version
        text = f"alias({geometry})" if is_simple else f"view({geometry}, {view.dtype})"
        return (
            f"with_bits_toggled({text}, {view.conjugated}, {view.negated})" if view.conjugated or view.negated else text
        )

    def _allocate(self, buffer: Buffer) -> None:
        value = buffer.first
        geometry = f"{self._tuple(value.layout.sizes)}, {self._tuple(value.layout.strides)}"
        if value.device.type == "cpu":
            may_be_large = not isinstance(value.layout.numel, int) or value.bytes_hint >= LARGE
            text = f"{'empty_on_huge_pages' if may_be_large else 'empty_on_cpu'}({geometry}, {value.dtype})"
        else:
            text = f"torch.empty_strided({geometry}, dtype={value.dtype}, device={self._object(value.device)})"
        self._lines.append(f"{self._declare(buffer)} = {text}")

    def _argument(self, item: Any, memory: Placement) -> str:
        match item:
            case View():
                return self._view(item, memory[item.value])
            case Host():
                return self._names[item]
            case Symbolic():
                return in_python(item)
            case External(index):
                return self._object(self._externals[index])
            case Named(name):
                return self._object(resolve(name))
            case list():
                return f"[{', '.join(self._argument(each, memory) for each in item)}]"
            case tuple():
                return f"({''.join(self._argument(each, memory) + ', ' for each in item)})"
            case dict():
                pairs = (f"{self._argument(key, {})}: {self._argument(each, memory)}" for key, each in item.items())
                return f"{{{', '.join(pairs)}}}"
        is_literal = type(item) in (bool, int, type(None), torch.dtype) or (type(item) is float and math.isfinite(item))
        return repr(item) if is_literal else self._object(item)

    def _object(self, item: Any) -> str:
        """The name of a new global that holds `item`. The user's text goes this way, so none is read as code."""
        name = f"g{len(self.objects)}"
        self.objects[name] = item
        return name

    def _declare(self, holder: Buffer | Host) -> str:
        return self._names.setdefault(holder, holder.name if isinstance(holder, Buffer) else f"h{len(self._names)}")

    def _comment(self, what: str, origin: Origin) -> None:
        self._lines.append(f"# {ascii(f'{what}: {origin.source}')[1:-1]}")

    def _path(self, path: Path) -> str:
        steps = (
            f".{step[0]}({', '.join(map(str, step[1:]))})"
            if isinstance(step, tuple)
            else f"[{self._argument(step, {})}]"
            for step in path
        )
        return "".join(steps)

    def _tuple(self, indices: Sequence[Index]) -> str:
        return f"({', '.join(map(in_python, indices))}{',' if len(indices) == 1 else ''})"


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)
