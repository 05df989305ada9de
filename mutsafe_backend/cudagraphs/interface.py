"""What a call of a plan passes and returns, sorted by how a CUDA graph must treat it."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..codegen.memory_checks import place_memory_checks
from ..compat import cuda_graphs
from ..compat.calls import call_name
from ..compat.higher_order import triton_kernel_mutation
from ..compat.tensor_state import storage_key
from ..frontend.aot_graph import AOTGraph
from ..ir.plan import Invoke, Plan, work_in
from ..ir.program import Call, Output, Path
from ..ir.values import Value, View
from ..lowering.use_analysis import COPYING_STORAGE
from ..runtime.picker import picker
from .obstacles import callee, calls_of, gpu_of, is_random

_WIDEST_VECTOR = 32  # In bytes, of ATen's CUDA kernels.


class Interface:
    """The operands and results of a plan's call.

    Positions count a call's operands: its inputs, then the tensors that the plan holds as constants.
    """

    def __init__(self, aot_graph: AOTGraph, plan: Plan, externals: Sequence[Any]) -> None:
        """Classifies the plan's operands, or raises Uncapturable."""
        program = plan.program
        self.device = gpu_of(aot_graph, plan, externals)
        self.constants = [externals[constant.index] for constant in program.constants.values()]
        self.launches = sum(1 for step in plan.steps if work_in(step))
        self.draws = any(map(is_random, calls_of(plan)))
        self.lends = aot_graph.results is not None
        self.results = len(program.outputs[: aot_graph.results])  # The other outputs are saved for backward.

        items = [item.value if isinstance(item, View) else item for item in (*program.inputs, *program.constants)]
        values = {position: item for position, item in enumerate(items) if isinstance(item, Value)}
        self.on_gpu = [position for position, value in values.items() if value.device == self.device]
        self.reached = sorted(set(self.on_gpu) - _shape_only_inputs(plan, values))
        self.written = {position for position, value in values.items() if value in program.obligations}
        addressed = _addressed_inputs(aot_graph, plan, values)
        # A copy of these would not do: the plan holds them itself, or looks at the storage around them.
        self.immovable = addressed | set(range(len(program.inputs), len(items)))
        positions = {plan.entry[value]: position for position, value in values.items()}
        # Dropout deals its random numbers out by the width of its vectors, which follows from its operand's alignment.
        draws = (step for step in plan.steps if isinstance(step, Invoke) and is_random(step.call))
        self._drawn_for = sorted({positions[b] for step in draws for b in step.memory.values() if b in positions})
        self.viewed_inputs = {
            place: positions[plan.exit[output.view.value]]
            for place, output in enumerate(program.outputs)
            if isinstance(output, Output) and plan.exit[output.view.value] in positions
        }

        self._symbols = list(program.symbols.values())
        self._numbers = picker(sorted(set(range(len(items))) - set(values)))
        self._scalars = picker(sorted(set(values) - set(self.on_gpu)))
        self._unguarded = picker([] if aot_graph.is_entry else self.on_gpu)
        self._addressed = picker(sorted(addressed))

    def signature(self, operands: Sequence[Any]) -> Hashable:
        """Everything but addresses that a graph fixes. Numbers go by their text, which tells -0.0 from 0.0."""
        return (
            cuda_graphs.current_stream(self.device),
            cuda_graphs.library_settings(),
            *[functools.reduce(_step, path, operands) for path in self._symbols],
            *map(repr, self._numbers(operands)),
            *[repr(tensor.tolist()) for tensor in self._scalars(operands)],
            *[(each.shape, each.stride(), each.is_neg(), each.is_conj()) for each in self._unguarded(operands)],
            *[(each.storage_offset(), each.untyped_storage().nbytes()) for each in self._addressed(operands)],
            *[self.needs_its_alignment(position, operands[position]) for position in self._drawn_for],
        )

    def needs_its_alignment(self, position: int, tensor: Tensor) -> bool:
        """Whether an aligned copy of this operand might get other random numbers."""
        return position in self._drawn_for and tensor.data_ptr() % _WIDEST_VECTOR != 0


def _step(item: Any, step: Path | int | str) -> Any:
    return getattr(item, str(step[0]))(*step[1:]) if isinstance(step, tuple) else item[step]


def _shape_only_inputs(plan: Plan, values: dict[int, Value]) -> set[int]:
    """The inputs whose elements nothing reaches. They may have no memory, so their addresses are ignored."""
    unchecked = set(range(len(plan.program.inputs))).intersection(values) - set(place_memory_checks(plan).on_entry)
    # An operand of any other function, such as a user's Triton kernel, is not checked on entry even if it is read.
    calls = (step for step in plan.steps if isinstance(step, Invoke) and not _is_atens(step.call))
    given = {buffer for step in calls for buffer in step.memory.values()}
    return {position for position in unchecked if plan.entry[values[position]] not in given}


def _is_atens(call: Call) -> bool:
    return str(call.function).startswith("aten.")


def _addressed_inputs(aot_graph: AOTGraph, plan: Plan, values: dict[int, Value]) -> set[int]:
    """The tensors whose storage may be used beyond their own elements."""
    graph = aot_graph.module.graph
    operands = (node.all_input_nodes for node in graph.nodes if "as_strided" in call_name(node))
    storages = {storage_key(node.meta.get("val")) for nodes in operands for node in nodes} - {None}
    examples = aot_graph.examples
    calls = (step for step in plan.steps if isinstance(step, Invoke))
    whole = (*COPYING_STORAGE, triton_kernel_mutation, torch.ops.aten.as_strided_copy.default)
    buffers = {buffer for step in calls if callee(step.call) in whole for buffer in step.memory.values()}
    viewed = {n for n, each in enumerate(examples) if isinstance(each, Tensor) and storage_key(each) in storages}
    return {position for position, value in values.items() if position in viewed or plan.entry[value] in buffers}
