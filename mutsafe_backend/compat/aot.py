"""AOTAutograd's entry point and records, the fake tensors that it traces with, and copies of Dynamo's graphs."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._functorch._aot_autograd.schemas import OutputType, SubclassCreationMeta
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols

from .calls import example_of
from .tensor_state import copy_lazy_bits, hint_of

_SETTINGS = {
    "backward_pass_autocast": "off",  # Eager's backward runs outside autocast, in the dtypes that forward chose.
    "guess_tangent_strides_as_outputs": False,  # An output whose elements overlap cannot hold a gradient.
    "functionalize_rng_ops": False,  # It draws other numbers than eager.
    "unlift_effect_tokens": False,  # It leaves operators that only Inductor can run.
    "bundled_autograd_cache": False,
    "force_autograd_cache": False,  # A cached graph may be another backend's, and the observer would not see it.
    # We put off compiling backward ourselves. Torch would do it without Dynamo's lock, in state that all threads share.
    "force_non_lazy_backward_lowering": True,
}
_OWN_RESULTS = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)

# What a gradient belongs to: an input after its update, a result, or the base of a result, each by position.
GradientSource = tuple[Literal["input", "result", "base"], int]


def run_aot_autograd(
    module: GraphModule, inputs: Sequence[Any], *, partition: Callable[..., Any], compile_module: Callable[..., Any]
) -> Callable[..., Any]:
    """Run AOTAutograd with no decompositions. `compile_module(kind, module, donated)` returns a boxed function."""
    donated: list[int] = []

    def compiler(kind: str) -> Callable[..., Any]:
        def compile_boxed(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            if kind == "forward":
                donated.extend(_take_donated_positions())
            function = compile_module(kind, module, frozenset(donated if kind == "backward" else ()))
            function._boxed_call = True
            return function

        return compile_boxed

    backend = aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with config.patch(_SETTINGS):
        return backend(module, inputs)


def stock_error(module: GraphModule, inputs: Sequence[Any]) -> Exception | None:
    """The error that AOTAutograd raises for Dynamo's graph when mutsafe takes no part, if any."""
    backend = aot_autograd(fw_compiler=lambda module, _: make_boxed_func(module), keep_inference_input_mutations=True)
    try:
        backend(editable_copy(module), inputs)
    except Exception as error:
        return error
    finally:
        forget_failed_trace()
    return None


def forget_failed_trace() -> None:
    """Take back AOTAutograd's count of a trace, by which DDP's graph splitter would think that it had succeeded."""
    counters["aot_autograd"]["total"] -= 1


def guard_inputs_as_they_arrive(module: GraphModule, inputs: Sequence[Any]) -> None:
    """Have Dynamo derive its guards from the inputs' first layouts, which the trace may have changed in place."""
    shape_env = fake_mode_for(*inputs).shape_env
    placeholders = module.graph.find_nodes(op="placeholder")
    arrivals = {id(example_of(node)): value for node, value in zip(placeholders, inputs)}
    for tracked in (shape_env and shape_env.tracked_fakes) or ():
        if type(tracked.fake) is FakeTensor and id(tracked.fake) in arrivals:
            tracked.fake = fake_of(arrivals[id(tracked.fake)])


def _take_donated_positions() -> list[int]:
    """Take AOTAutograd's list of backward's donated inputs. While it lists any, `retain_graph=True` raises."""
    context = TracingContext.try_get()
    listed = (context and context.fw_metadata and context.fw_metadata.bw_donated_idxs) or []
    positions = list(listed)
    listed.clear()  # In place: with tensor subclasses, two records share the list.
    return positions


def latest_autograd_function() -> type:
    """The autograd function of the last graph with a backward pass, for a caller that holds Dynamo's lock."""
    functions = reversed(torch.autograd.Function.__subclasses__())
    return next(each for each in functions if each.__name__ == "CompiledFunction" and hasattr(each, "_aot_id"))


def tangent_slots() -> dict[int, GradientSource]:
    """Which of the autograd node's gradients become tangents. It is empty with subclasses, and valid in forward."""
    context = TracingContext.try_get()
    meta: Any = context and context.fw_metadata
    if not meta or any(
        isinstance(each, SubclassCreationMeta) for each in (*meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta)
    ):
        return {}
    slots: list[tuple[GradientSource, bool]] = [
        (("input", n), meta.input_info[n].mutates_data and meta.input_info[n].requires_grad)
        for n in meta.mutated_inp_runtime_indices
    ]
    for n, each in enumerate(meta.output_info):
        has_gradient = getattr(each, "requires_grad_for_backward", each.requires_grad)
        slots.append((("result", n), each.output_type in _OWN_RESULTS and has_gradient))
    for n, each in enumerate(meta.output_info):
        if each.output_type is OutputType.alias_of_intermediate_save_as_output:
            slots.append((("base", n), True))
    return {slot: source for slot, (source, has_tangent) in enumerate(slots) if has_tangent}


def backward_node(results: Sequence[Any], arguments: Sequence[Any]) -> Any:
    """The autograd node that a call of AOTAutograd's function has made, if a result leads straight to it."""
    for result in results:
        node = result.grad_fn if isinstance(result, Tensor) else None
        if type(node).__name__ == "CompiledFunctionBackward" and not any(result is each for each in arguments):
            return node
    return None


def notes_of_running_node() -> dict[str, Any]:
    node: Any = torch._C._current_autograd_node()
    return {} if node is None else node.metadata


def editable_copy(module: GraphModule) -> GraphModule:
    """A copy of Dynamo's graph that still tells AOTAutograd which inputs are parameters."""
    graph, copies = Graph(), {}  # type: ignore[var-annotated]
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source
    copy = _LazyGraphModule(module, graph)
    copy.meta.update(module.meta)
    if hasattr(module, "_param_name_to_source"):
        copy._param_name_to_source = module._param_name_to_source
    return copy


def plain_function(module: GraphModule) -> Callable[..., Any]:
    """The graph's generated code, without the wrapper that prints it when it raises."""
    _LazyGraphModule.force_recompile(module)
    return module.forward


def forget_sources(module: GraphModule) -> None:
    """Stop AOTAutograd from looking up Dynamo's sources, for a graph whose placeholders have changed."""
    module.meta.pop("dynamo_compile_id", None)


def fake_of(tensor: Tensor) -> Tensor:
    """The fake tensor, with Dynamo's symbols for its sizes, that AOTAutograd would trace this input as."""
    if isinstance(tensor, FakeTensor):
        return tensor
    context = TracingContext.try_get()
    symbols = context.tensor_to_context.get(tensor) if context else None
    source = symbols.tensor_source if symbols else None
    return fake_mode_for(tensor).from_tensor(tensor, symbolic_context=symbols, source=source, trace=symbols is None)


def fake_mode_for(*values: Any) -> FakeTensorMode:
    mode = detect_fake_mode(values)
    assert mode is not None, "a backend is called inside a tracing context"
    return mode


def with_dynamos_symbols(fake: Tensor, placeholder: Node) -> Tensor:
    """`fake`, or Dynamo's own fake tensor if `fake` has new symbols, which no guard may mention."""
    own = example_of(placeholder)
    if type(own) is not FakeTensor or free_symbols(fake) <= free_symbols(own):
        return fake
    hints = [[hint_of(number) for number in (*each.shape, *each.stride())] for each in (fake, own)]
    return own if hints[0] == hints[1] else fake


def on_own_storage(fake: Tensor, *, keep_place: bool, layout: Tensor | None = None) -> Tensor:
    """A fake tensor like this one that is no view. Unless it keeps its place, it starts where its storage does."""
    layout = fake if layout is None else layout
    with fake_mode_for(fake), torch.no_grad():
        if keep_place:
            storage = fake.new_empty(layout.untyped_storage().nbytes() // fake.element_size())
            twin = storage.as_strided(layout.shape, layout.stride(), layout.storage_offset()).detach()
        else:
            twin = fake.new_empty_strided(layout.shape, layout.stride())
    copy_lazy_bits(twin, fake)
    torch._mirror_autograd_meta_to(fake, twin)  # type: ignore[attr-defined]
    return twin


def fake_like(fake: Any, number: Callable[[Any], Any]) -> Tensor:
    """A leaf on a storage of its own that has `number(n)` for each number in the layout of `fake`."""
    length = number(fake.untyped_storage().nbytes() // fake.element_size())
    layout = [*map(number, fake.shape)], [*map(number, fake.stride())], number(fake.storage_offset())
    with fake.fake_mode, fake.fake_mode.shape_env.suppress_guards():
        twin = torch.empty(length, dtype=fake.dtype, device=fake.device).as_strided(*layout).detach()
    copy_lazy_bits(twin, fake)
    return twin
