"""The key of a graph. It fails closed: whatever is not known to be fully described makes the graph uncacheable."""

import enum
import functools
import hashlib
import os
import types
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch.fx import GraphModule, Node

from ..compat.aot import editable_copy
from ..compat.caches import fake_state, is_static
from ..compat.dynamo import is_python_float
from ..compat.inspection import held_tensors
from ..compat.operators import HigherOrderOperator, Operator, OperatorPacket
from ..compat.tensor_state import FakeTensor, storage_key
from ..frontend.source import source_line
from .graph_data import Reference, with_references

_LITERALS = (type(None), type(...), bool, int, float, complex, str, bytes, range, enum.Enum, numpy.dtype, numpy.generic)
_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_BUILT_IN = (type, types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)

# The code that the versions in the key stand for.
_PACKAGES = ("torch", "builtins", "_operator", "math", "numpy", "mutsafe_backend")
_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
_NAMESPACES = ("aten", "prims", "mutsafe", "inductor", "_c10d_functional")
# These take all their code as subgraphs. Others, such as a user's Triton kernel, find it in a table of the process.
SELF_CONTAINED = (
    *("cond", "while_loop", "scan", "associative_scan", "map_impl", "invoke_subgraph", "flex_attention", "print"),
    *("autograd_function_apply", "tag_activation_checkpoint", "wrap", "wrap_with_autocast", "out_dtype"),
    "wrap_with_set_grad_enabled",
)
_WITH_TABLES = ("torch._dynamo.graph_bytecode_inputs", "torch.distributed")
# Notes that follow from the rest of the key, or that only say where a node came from.
_IDLE_NOTES = {
    *("example_value", "grapharg", "tensor_dict", "stack_trace", "nn_module_stack", "source_fn_stack", "seq_nr"),
    *("creation_timestamp", "dynamo_compile_id", "backend_id", "dynamo_flat_name_to_original_fqn", "from_node"),
}


class Uncacheable(Exception):
    """Raised for what cannot be keyed or stored. The message completes "it is not cached, because ..."."""


def digest(*parts: Any) -> str:
    """A digest of the parts' descriptions. Raises Uncacheable if one has none."""
    return hashlib.sha256(repr(describe(parts)).encode()).hexdigest()[:32]


def describe_inputs(inputs: Sequence[Any], examples: Sequence[Any]) -> list[Any]:
    """The inputs as they are traced, with symbols for dynamic sizes, and which of them share a storage."""
    firsts: dict[Any, int] = {}
    sharing = [firsts.setdefault(storage_key(each), n) for n, each in enumerate(inputs)]
    return [sharing, *(_describe_input(*each) for each in enumerate(zip(inputs, examples, strict=True)))]


def without_held_tensors(module: GraphModule, inputs: Sequence[Any]) -> tuple[GraphModule, list[str]]:
    """A graph that only numbers the tensors which it holds, as an optimizer's does, and their descriptions.

    AOTAutograd makes them inputs, so their elements are no part of what is compiled.
    """
    if not held_tensors(module):
        return module, []
    held = held_tensors(bare := editable_copy(module))
    numbers = {name: number for number, name in enumerate(held)}
    for node in bare.graph.find_nodes(op="get_attr"):
        if node.target in numbers:
            with bare.graph.inserting_before(node):
                node.replace_all_uses_with(bare.graph.call_method("held tensor", (numbers[node.target],)))
            bare.graph.erase_node(node)
    sharing = Counter(map(storage_key, [*held.values(), *inputs]))
    for name, tensor in held.items():
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_nested or tensor.is_quantized)
        if not is_plain or storage_key(tensor) is None or sharing[storage_key(tensor)] > 1:
            raise Uncacheable(f"it holds {name}, which is no plain tensor with a storage of its own")
    return bare, [repr((_form(each), _kind(each))) for each in held.values()]


def _describe_input(position: int, pair: tuple[Any, Any]) -> Any:
    given, fake = pair
    if fake is None or isinstance(fake, (int, float, *_SYMBOLIC)):
        return fake
    is_plain = type(given) in (torch.Tensor, torch.nn.Parameter, FakeTensor) and type(fake) is FakeTensor
    if not is_plain or fake.is_nested or fake.is_quantized:
        raise Uncacheable(f"its input {position} is a {type(given).__name__}, and no plain tensor or number")
    return repr((_form(fake), _kind(given), fake_state(fake)))


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    layout = (*tensor.shape,), tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()
    flags = tensor.requires_grad, tensor.is_leaf, tensor.is_conj(), tensor.is_neg(), tensor.is_inference()
    return tensor.dtype, tensor.device, layout, flags


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What a fake tensor does not show of the real one."""
    return type(tensor), tensor.is_inference(), tensor.grad_dtype if tensor.is_leaf else None


def describe(item: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """Nested lists of text that are equal only for things that behave alike. `enclosing` is what is being described."""
    if isinstance(item, (*_LITERALS, *_OF_TORCH, *_SYMBOLIC)):
        return f"{type(item).__name__} {item!r}"
    if isinstance(item, Reference):
        return f"%{item.number}"
    if any(item is each for each in enclosing):
        return f"^{next(n for n, each in enumerate(enclosing) if item is each)}"
    inner = functools.partial(describe, enclosing=(*enclosing, item))
    match item:
        case list() | tuple():
            return [type(item).__name__, *map(inner, item)]
        case set() | frozenset():
            return ["set", *sorted(repr(inner(each)) for each in item)]
        case Mapping():
            return ["dict", *((inner(key), inner(value)) for key, value in item.items())]
        case slice():
            return ["slice", inner(item.start), inner(item.stop), inner(item.step)]
        case GraphModule():
            nodes = (_describe_node(item, *each) for each in with_references(item.graph))
            return [inner(_notes(item.meta)), *nodes]
        case Operator() | OperatorPacket():
            return _require(str(item).partition(".")[0] in _NAMESPACES, f"the custom operator {item}")
        case HigherOrderOperator():
            return _require(item.name() in SELF_CONTAINED, f"the higher-order operator {item.name()}")
        case types.FunctionType():
            code, cells = item.__code__, [cell.cell_contents for cell in item.__closure__ or ()]
            is_known = _is_in_known_file(item) and not str(item.__module__).startswith(_WITH_TABLES)
            return [_require(is_known, f"the function {_name(item)}"), code.co_name, code.co_firstlineno, inner(cells)]
        case types.MethodType():
            return [inner(item.__func__), inner(item.__self__)]
        case functools.partial():
            return ["partial", inner(item.func), inner(item.args), inner(item.keywords)]
        case torch.Tensor():
            raise Uncacheable("it holds a tensor that is no input")
        case _ if isinstance(item, _BUILT_IN):
            return _require(_is_known(_name(item)), _name(item))
    kind = f"an object of type {_name(type(item))}"
    if _is_known(_name(type(item))) and hasattr(item, "__members__"):  # An enumeration from C++.
        return repr(item)
    return [_require(_is_known(_name(type(item))) and hasattr(item, "__dict__"), kind), inner(vars(item))]


def _describe_node(module: GraphModule, node: Node, arguments: Any) -> Any:
    subject: Any = node.target
    if node.op == "placeholder":
        subject = is_static(node), is_python_float(node)
    elif node.op in ("get_attr", "call_module"):
        subject = functools.reduce(getattr, subject.split("."), module)
    else:
        subject = subject, *_replaced_methods(subject)
    try:
        return node.op, describe((subject, arguments, _notes(node.meta)))
    except Uncacheable as reason:
        raise Uncacheable(f"{reason}, at {source_line(node)}" if ", at " not in str(reason) else reason) from None


def _replaced_methods(target: Any) -> list[Any]:
    """The methods of tensors that a call by name or an operator may reach, if they are no longer torch's."""
    names = [target] if isinstance(target, str) else []
    if getattr(target, "__module__", None) == "_operator":
        names = [f"__{side}{target.__name__.strip('_')}__" for side in ("", "r")]
    methods = (getattr(torch.Tensor, name, None) for name in names)
    return [each for each in methods if isinstance(each, types.FunctionType) and not _is_in_known_file(each)]


def _is_in_known_file(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_FOLDERS)


def _notes(meta: Mapping[str, Any]) -> dict[str, Any]:
    notes = {key: meta[key] for key in sorted(meta.keys() - _IDLE_NOTES)}
    return notes | {key: repr(notes[key]) for key in notes.keys() & {"unbacked_bindings"}}


def _require(is_known: bool, what: str) -> str:
    if not is_known:
        raise Uncacheable(f"it depends on {what}, whose code no key can see")
    return what


def _is_known(name: str) -> bool:
    return name.partition(".")[0] in _PACKAGES and not name.startswith(_WITH_TABLES)


def _name(item: Any) -> str:
    return f"{getattr(item, '__objclass__', item).__module__}.{item.__qualname__}"
