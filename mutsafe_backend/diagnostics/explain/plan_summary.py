"""Summarizes the plan of one AOT graph for `explain`: its steps, writes, copies and buffers."""

import itertools
import math
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...compat.min_cut import is_tangent
from ...compat.tensor_state import hint_of, storage_key
from ...frontend.source import source_line
from ...ir import plan as ir
from ...ir.index import hint
from ...ir.printer import format_dtype
from ...ir.program import Output, flatten, updates_of
from ...ir.statements import Define
from ...ir.values import Origin, Value, View
from ..formatting import short_operator, short_source
from ..record import Compilation
from .findings import AOTGraphFindings, Copied, CudaGraph, Lifetime, Role, Saved, Step, Unfused, Write
from .hidden_copies import copied_by, moved_by

_COPY_BACK = "autograd tracks the write, so AOTAutograd copies the whole tensor back after the graph"
_SAVED_COPY = "backward reads it, and it may be overwritten before then"
_CHANNELS_LAST = "; convolutions run channels-last, so tensors in that layout need no such copy"

# Each tensor that forward saves, with its position among the outputs and its first reader in backward.
_SavedNodes = Mapping[Node, tuple[int, Node]]


def summarize_plan(
    compilation: Compilation, graph: int, names: Mapping[str, str], backward: Compilation | None
) -> AOTGraphFindings:
    """The findings for one AOT graph.

    `names` gives the user's names for placeholders. `backward` is the graph that goes with a forward graph.
    """
    summary = _PlanSummary(compilation, names, _saved_for(backward, compilation) if backward else {})
    return AOTGraphFindings(
        graph=graph,
        kind=compilation.aot_graph.kind,
        steps=[summary.step(step) for step in summary.work],
        in_place=list(dict.fromkeys(summary.writes_in_place())),
        copies=[*summary.copies(), *summary.saved_copies(), *summary.copies_back()],
        saved=list(summary.saved()),
        unfused=list(dict.fromkeys(summary.unfused())),
        buffers=summary.lifetimes(),
        cuda_graph=summary.cuda_graph(),
    )


class _PlanSummary:
    def __init__(self, compilation: Compilation, names: Mapping[str, str], saved: _SavedNodes) -> None:
        self._compilation, self._plan, self._names, self._saved = compilation, compilation.plan, names, saved
        self._inputs = {self._plan.entry[value] for value in self._plan.program.obligations}  # Those that are updated.
        self.work = list(numbered_work(compilation))
        self._convolves = any("convolution" in step.origin.operator for step in self.work)
        sources = {origin.source for step in self.work for origin in _origins(step)}
        self._rewording = {source: short_source(source) for source in sources} | dict(names)
        copies = (step for step in self.work if isinstance(step, ir.Copy))
        self._copy_of = {step.target: step.source for step in copies if step.target not in self._plan.entry.values()}
        self._saved_copies = {
            self._plan.exit[output.view.value]: (original, node, reader)
            for node, (position, reader) in saved.items()
            if (original := _original_of(node)) and isinstance(output := self._plan.program.outputs[position], Output)
        }

    def step(self, step: ir.Work) -> Step:
        operators = list(dict.fromkeys(origin.operator for origin in _origins(step)))
        sources = list(dict.fromkeys(origin.source for origin in _origins(step)))
        if isinstance(step, ir.Launch):
            code = self._compilation.launcher.kernel_sources[step.kernel]
            return Step("kernel", step.kernel.name, operators, sources, code, "")
        if isinstance(step, ir.Invoke):
            return Step("call", step.call.origin.operator, operators, sources, "", step.call.reason)
        return Step("copy", f"{self._label(step.source)} to {self._label(step.target)}", [], sources, "", "")

    def writes_in_place(self) -> Iterator[Write]:
        copies = set()
        for number, step in enumerate(self.work):
            if isinstance(step, ir.Copy):
                copies.add((step.value, step.target))
                continue
            for node in step.kernel.stores if isinstance(step, ir.Launch) else [step.call]:
                updates = ((old, step.memory[new]) for new, old in updates_of(node).items())
                targets = [buffer for old, buffer in updates if (old, buffer) not in copies]
                if isinstance(node, Define) and step.memory[node.result] in self._inputs:
                    targets.append(step.memory[node.result])
                yield from (Write(self._label(target), number, node.origin.source) for target in targets)

    def copies(self) -> Iterator[Copied]:
        for number, step in enumerate(self.work):
            if isinstance(step, ir.Copy):
                tensor, reason = self._label(self._copy_of.get(step.target, step.target)), self._reworded(step.reason)
                yield Copied("copy", tensor, step.value.bytes_hint, number, reason, step.origin.source)
            elif isinstance(step, ir.Launch):
                yield from self._staged(step, number)
                yield from self._clones(step, number)
            else:
                for view, reason in copied_by(step.call):
                    size = hint(view.layout.numel) * view.dtype.itemsize
                    tensor = self._label(step.memory[view.value])
                    yield Copied("library", tensor, size, number, reason, step.origin.source)

    def copies_back(self) -> Iterator[Copied]:
        placeholders = self._compilation.aot_graph.module.graph.find_nodes(op="placeholder")
        for position, source in self._compilation.aot_graph.copied_back:
            node = placeholders[position]
            yield Copied("copy-back", self._name(node.name), _bytes(node.meta.get("val")), None, _COPY_BACK, source)

    def saved(self) -> Iterator[Saved]:
        graph = self._compilation.aot_graph.module.graph
        inputs = {storage_key(_example(node)) for node in graph.find_nodes(op="placeholder")}
        for node, (_, reader) in self._saved.items():
            example = _example(node)
            dtype, shape = format_dtype(example.dtype), list(map(hint_of, example.shape))
            source = source_line(node if node.meta.get("stack_trace") else reader)
            yield Saved(self._node_name(node), dtype, shape, _bytes(example), storage_key(example) in inputs, source)

    def saved_copies(self) -> Iterator[Copied]:
        steps = {buffer: number for number, step in enumerate(self.work) for buffer in _accesses(step)[1]}
        for buffer, (original, node, reader) in self._saved_copies.items():
            name, step = self._node_name(original), steps.get(buffer)
            yield Copied("saved", name, _bytes(_example(node)), step, _SAVED_COPY, source_line(reader))

    def unfused(self) -> Iterator[Unfused]:
        numbers: dict[object, int] = {
            step.kernel if isinstance(step, ir.Launch) else step.call: number
            for number, step in enumerate(self.work)
            if not isinstance(step, ir.Copy)
        }
        for refused in self._compilation.fused.refusals:
            producer, consumer, obstacle, subject = refused
            reason = self._reworded(refused.reason)
            if (between := numbers.get(subject)) is not None:
                reason = obstacle.reason.format(self._step_name(between))
            yield Unfused(producer.operator, consumer.operator, reason, refused.advice, between, consumer.source)

    def lifetimes(self) -> list[Lifetime]:
        inputs, outputs = set(self._plan.entry.values()), set(self._plan.exit.values())
        found: dict[ir.Buffer, Lifetime] = {}
        for number, step in enumerate(self.work):
            read, written = _accesses(step)
            for buffer in dict.fromkeys((*read, *written)):
                if buffer not in found:
                    role: Role = "input" if buffer in inputs else "output" if buffer in outputs else "temporary"
                    found[buffer] = Lifetime(self._label(buffer), role, buffer.first.bytes_hint, [], [])
                found[buffer].reads.extend([number] * (buffer in read))
                found[buffer].writes.extend([number] * (buffer in written))
        return list(found.values())

    def cuda_graph(self) -> CudaGraph | None:
        if (replayer := self._compilation.replayer) is None:
            return None
        return CudaGraph(replayer.obstacle is None, self._reworded(replayer.obstacle or ""))

    def _staged(self, step: ir.Launch, number: int) -> Iterator[Copied]:
        for store in step.kernel.stores:
            if isinstance(store, Define) and store.reason:
                read = ", ".join(dict.fromkeys(self._label(step.memory[load.value]) for load in store.loads))
                reason = self._reworded(store.reason)
                yield Copied("staged", read, store.result.bytes_hint, number, reason, store.origin.source)

    def _clones(self, step: ir.Launch, number: int) -> Iterator[Copied]:
        """The stores that only copy, but for those listed as another kind or as writes to an input."""
        for store in step.kernel.stores:
            target = step.memory[store.result]
            is_listed = target in self._saved_copies or target in self._inputs
            if isinstance(store, Define) and not store.reason and not is_listed and (source := moved_by(store)):
                tensor, origin = self._label(step.memory[source]), store.origin
                reason = f"{short_operator(origin.operator)} makes a new tensor, {self._use_of(target, number)}"
                if self._convolves and _is_channels_last(source) != _is_channels_last(store.result):
                    reason += _CHANNELS_LAST
                yield Copied("clone", tensor, store.result.bytes_hint, number, reason, origin.source)

    def _use_of(self, buffer: ir.Buffer, after: int) -> str:
        """Why a copy is stored, and not read through."""
        for number, step in enumerate(self.work[after + 1 :], after + 1):
            if buffer in ir.buffers_of(step):
                return f"which {self._step_name(number)} needs in memory"
        return "which the graph returns or saves"

    def _step_name(self, number: int) -> str:
        origin = self.work[number].origin
        return f"step {number} ({short_operator(origin.operator)} at {short_source(origin.source) or origin.source})"

    def _label(self, buffer: ir.Buffer) -> str:
        original = buffer
        while original in self._copy_of:
            original = self._copy_of[original]
        return "copy of " * (original is not buffer) + self._name(original.first.name)

    def _name(self, name: str) -> str:
        return self._names.get(name, name)

    def _node_name(self, node: Node) -> str:
        if original := _original_of(node):
            return f"copy of {self._node_name(original)}"
        if node.target is operator.getitem:
            return f"{node.all_input_nodes[0].name}[{node.args[1]}]"
        return self._name(node.name)

    def _reworded(self, reason: str) -> str:
        """`reason`, with the user's names for inputs, and with source lines cut to `file:line`."""
        known = sorted((text for text in self._rewording if text in reason), key=len, reverse=True)
        pattern = "|".join(rf"{re.escape(text)}(?!\w)" for text in known)
        return re.sub(pattern, lambda found: self._rewording[found[0]], reason) if known else reason


def numbered_work(compilation: Compilation) -> Iterator[ir.Work]:
    """The plan's work as a report numbers it: each run of launches in the order of fusion, which follows the code."""
    place = {step: number for number, step in enumerate(compilation.fused.steps)}
    for _, run in itertools.groupby(compilation.plan.work, type):
        yield from sorted(run, key=lambda work: place[work.kernel] if isinstance(work, ir.Launch) else 0)


def _saved_for(backward: Compilation, forward: Compilation) -> _SavedNodes:
    """The tensors that forward saves. It returns them after its results, in the order in which backward takes them."""
    placeholders = backward.aot_graph.module.graph.find_nodes(op="placeholder")
    taken = [node for node in placeholders if not is_tangent(node) and isinstance(_example(node), Tensor)]
    outputs = enumerate(flatten(forward.aot_graph.module.graph.output_node().args))
    given = [(position, node) for position, node in outputs if isinstance(_example(node), Tensor)]
    pairs = zip(given[len(given) - len(taken) :], taken)
    return {node: (position, next(iter(placeholder.users), node)) for (position, node), placeholder in pairs}


def _original_of(node: Node) -> Node | None:
    """The node that `node` copies, if the partitioner added that clone. A traced clone has a sequence number."""
    clone = node.all_input_nodes[0] if node.target is torch.ops.aten.as_strided.default else node
    if clone.target is not torch.ops.aten.clone.default or clone.kwargs or "seq_nr" in clone.meta:
        return None
    (copied,) = clone.all_input_nodes
    return copied.all_input_nodes[0] if copied.target is torch.ops.aten.as_strided.default else copied


def _is_channels_last(value: Value) -> bool:
    return len(value.layout.sizes) >= 4 and value.layout.is_channels_last


def _origins(step: ir.Work) -> list[Origin]:
    if isinstance(step, ir.Launch):
        return step.kernel.origins
    return [step.origin]


def _accesses(step: ir.Work) -> tuple[list[ir.Buffer], list[ir.Buffer]]:
    """The buffers that a step reads, and those that it writes."""
    if isinstance(step, ir.Copy):
        return [step.source], [step.target]
    if isinstance(step, ir.Launch):
        return [step.memory[load.value] for load in step.kernel.loads], ir.written_by(step)
    read = [step.memory[item.value] for item in step.call.operands if isinstance(item, View)]
    return read, [*ir.written_by(step), *ir.returned_by(step)]


def _example(node: object) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else None


def _bytes(example: object) -> int:
    """The size of a traced tensor in bytes, or 0 if that depends on data."""
    if not isinstance(example, Tensor):
        return 0
    return math.prod(hint_of(size) or 0 for size in example.shape) * example.itemsize
