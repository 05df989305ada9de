"""Keeps the tensors between convolutions channels-last, the layout that the libraries compute in.

Each affected node gets a twin in that layout, and itself becomes a copy of the twin with the traced strides.
So whatever can observe a layout still sees eager's, and the copies that nothing needs are dead code. This runs
before the cut, since backward is compiled for the strides of what forward saves.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols, statically_known_true

from ...compat.fakes import equal_unless_empty, is_strided, values_of
from ...compat.operators import Operator, onednn_convolves
from ...compat.schemas import is_pointwise
from ..derivatives.numbering import ORIGIN
from ..new_nodes import add_call

aten = torch.ops.aten

# With the positions of their activations.
_CONVOLUTIONS = {aten.convolution.default: (0,), aten.convolution_backward.default: (0, 1)}
_NODES_PER_CONVOLUTION = 300  # A graph with more is mostly something else, which the copies would slow down.
_ALIASES = (aten.alias.default, aten.detach.default)
_INDIFFERENT = frozenset(
    getattr(aten, name)
    for name in """
        _to_copy cat constant_pad_nd elu_backward hardsigmoid_backward hardswish hardswish_backward hardtanh
        hardtanh_backward leaky_relu leaky_relu_backward _prelu_kernel
        _native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_batch_norm_backward
        avg_pool2d avg_pool2d_backward max_pool2d_with_indices max_pool2d_with_indices_backward
        upsample_nearest2d upsample_nearest2d_backward upsample_bilinear2d upsample_bilinear2d_backward
    """.split()  # noqa: SIM905
)


def prefer_channels_last(graph: Graph) -> None:
    found = [node for target in _CONVOLUTIONS for node in graph.find_nodes(op="call_function", target=target)]
    planar = [node for node in found if is_strided(_image(node)) and _image(node).dim() == 4]
    gaining = {
        *_gains_on_cpu([node for node in planar if _image(node).is_cpu]),
        *_gains_on_gpu([node for node in planar if _image(node).is_cuda]),
    }
    if gaining:
        _Relayout(graph, gaining).run()


class _Relayout:
    def __init__(self, graph: Graph, convolutions: set[Node]) -> None:
        self._graph, self._convolutions = graph, convolutions
        self._twins: dict[Node, Node] = {}
        self._converted: dict[Node, Node] = {}

    def run(self) -> None:
        for node in list(self._graph.nodes):
            if node in self._convolutions:
                activations = [node.args[place] for place in _CONVOLUTIONS[node.target]]
            else:
                activations = self._activations(node)
            if activations and _is_relayable(node):
                with self._graph.inserting_before(node):
                    self._add_twin(node, activations)
        for node, twin in self._twins.items():
            if node.target not in _ALIASES and is_strided(node.meta["val"]):
                node.target, node.args = aten.clone.default, (twin,)
                node.kwargs = {"memory_format": torch.contiguous_format}
        self._graph.eliminate_dead_code()

    def _activations(self, node: Node) -> list[Any]:
        """The operands to have channels-last, if the node is to follow one that is already."""
        leader = next((operand for operand in node.all_input_nodes if operand in self._twins), None)
        if leader is None or not _is_indifferent(node):
            return []
        if node.target is operator.getitem:
            return [leader]
        return [each for each in node.all_input_nodes if each in self._twins or _has_channels(each.meta.get("val"))]

    def _add_twin(self, node: Node, activations: list[Any]) -> None:
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda each: self._channels_last(each, node) if each in activations else each
        )
        twin = self._add(node, node.target, *args, **kwargs)
        value = twin.meta["val"]
        if is_strided(value) and _is_contiguous(value) and node.target not in _ALIASES:
            twin.meta["val"] = node.meta["val"]  # Its views were traced on that storage.
            node.replace_all_uses_with(twin)
        else:
            self._twins[node] = twin

    def _channels_last(self, operand: Node, user: Node) -> Node:
        if operand not in self._twins and operand not in self._converted:
            self._converted[operand] = self._add(user, aten.clone.default, operand, memory_format=torch.channels_last)
            self._converted[operand].meta[ORIGIN] = operand.meta.get(ORIGIN)
        return self._twins.get(operand) or self._converted[operand]

    def _add(self, model: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        """A node that belongs to the same pass, checkpoint and source line as `model`."""
        node = add_call(self._graph, target, *args, **kwargs)
        node.meta = model.meta | {"val": node.meta["val"]}
        node.meta.pop("tensor_meta", None)
        return node


def _image(convolution: Node) -> Any:
    return convolution.all_input_nodes[0].meta.get("val")


def _gains_on_gpu(convolutions: list[Node]) -> list[Node]:
    """The convolutions to run channels-last: all in half precision, all or none in float32, as a switch is a copy."""
    halves = [node for node in convolutions if _image(node).dtype in (torch.float16, torch.bfloat16)]
    singles = [node for node in convolutions if _image(node).dtype == torch.float32]
    return halves + singles if singles and _gain_together(singles) else halves


def _gain_together(convolutions: list[Node]) -> bool:
    """Whether cuDNN runs these float32 convolutions sooner channels-last, by the criteria that Inductor uses."""
    forward = [node for node in convolutions if node.target is aten.convolution.default]
    if len(convolutions[0].graph.nodes) >= _NODES_PER_CONVOLUTION * len(convolutions):
        return False
    if not forward or any(free_symbols(values_of(node.args[:2])) for node in forward):
        return False
    filters = [_Filters(values_of(node.args[-1]), *values_of(node.args[1]).shape) for node in forward]
    if len(forward) < len(convolutions):  # In training, one bad kind outweighs the rest.
        return not (any(each.is_grouped or each.narrows for each in filters) or all(each.is_small for each in filters))
    return sum(_products(node) * each.saving for node, each in zip(forward, filters)) >= 0


class _Filters(NamedTuple):
    """A convolution's groups, and the sizes of its weight."""

    groups: int
    outputs: int
    channels: int
    height: int
    width: int

    @property
    def is_grouped(self) -> bool:
        return self.groups > 1 and self.channels > 1

    @property
    def is_small(self) -> bool:
        return max(self.outputs, self.channels) <= 64

    @property
    def narrows(self) -> bool:
        return 2 * self.outputs <= self.channels and self.height > 1

    @property
    def saving(self) -> float:
        """The share of a forward convolution's time that channels-last saves, as Inductor's authors measured it."""
        return -0.358 if self.is_grouped else 0.217 if self.is_small else 0.275 if self.narrows else 0.177


def _products(convolution: Node) -> int:
    image, weight, *_, is_transposed, _, _ = values_of(convolution.args)
    return int((image if is_transposed else convolution.meta["val"]).numel() * math.prod(weight.shape[1:]))


def _gains_on_cpu(convolutions: list[Node]) -> list[Node]:
    return [node for node in convolutions if _suits_onednn(node, _image(node))]


def _suits_onednn(convolution: Node, image: torch.Tensor) -> bool:
    if convolution.target is aten.convolution_backward.default and _skips_pixels(convolution):
        return False  # With few channels, oneDNN's channels-last kernel for this writes outside its buffers.
    if image.itemsize == 2 and not _has_paired_channels(convolution):
        return False  # oneDNN pairs an odd channel with the next pixel's or group's times 0, which spreads infinities.
    # ATen's own kernels gain nothing, and in bfloat16 they round differently for each layout.
    return onednn_convolves(image.dtype)


def _has_paired_channels(convolution: Node) -> bool:
    """Whether each group has an even number of input and output channels, or the convolution is depthwise."""
    operands = convolution.args[1:-1] if convolution.target is aten.convolution_backward.default else convolution.args
    sizes, groups = values_of(operands[1]).shape, values_of(operands[-1])
    counts = sizes[0] // groups, sizes[1]
    return all(statically_known_true(n % 2 == 0) for n in counts) or all(statically_known_true(n == 1) for n in counts)


def _skips_pixels(backward: Node) -> bool:
    weight, strides = values_of(backward.args[2]), values_of(backward.args[4])
    return not statically_known_true(weight.shape[2] * weight.shape[3] > 1) and any(stride != 1 for stride in strides)


def _is_indifferent(node: Node) -> bool:
    """Whether an operator gives the same values in any layout. One that fills memory with random numbers does not."""
    target = node.target
    if not isinstance(target, Operator):
        return target is operator.getitem
    is_builtin = target.namespace == "aten" and not target._schema.is_mutable
    return is_builtin and (is_pointwise(target) or target in _ALIASES or target.overloadpacket in _INDIFFERENT)


def _is_relayable(node: Node) -> bool:
    value = node.meta.get("val")
    results = [each for each in (value if isinstance(value, list | tuple) else [value]) if each is not None]
    return bool(results) and all(
        is_strided(each) and not each.is_complex() and not free_unbacked_symbols(each) and _is_contiguous(each)
        for each in results
    )


def _has_channels(value: Any) -> bool:
    return is_strided(value) and value.dim() == 4 and not statically_known_true(value.shape[1] == 1)


def _is_contiguous(tensor: torch.Tensor) -> bool:
    step = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride())):
        if not statically_known_true(size == 1) and not equal_unless_empty(stride, step):
            return False
        step *= size
    return statically_known_true(tensor.storage_offset() == 0)
