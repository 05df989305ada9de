"""Torch's interfaces for storing what a backend has compiled, and its private settings that a cache's key needs."""

import copy
import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config as aot_config
from torch._higher_order_ops.schema import HopSchema
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.meta_utils import MetaTensorDesc
from torch.compiler._cache import CacheArtifactManager
from torch.fx import GraphModule, Interpreter, Node
from torch.fx._graph_pickler import GraphPickler
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import attention

from .autograd import saved_tensor_hooks

__all__ = ["HopSchema", "SerializableCallable"]

_STATIC = "_dynamo_static_input_type"
# Dynamo's other settings act before it calls a backend, and so show in the graph.
_READ_WHILE_TRACING = (
    *("capture_scalar_outputs", "capture_dynamic_output_shape_ops", "specialize_float", "trace_autograd_ops"),
    *("prefer_deferred_runtime_asserts_over_guards", "use_numpy_random_stream", "activation_memory_budget"),
    *("numpy_default_float", "numpy_default_complex", "numpy_default_int"),
)


def are_caches_disabled() -> bool:
    return torch.compiler.config.force_disable_caches


def is_compiling_ahead_of_time() -> bool:
    """Whether `aot_compile` has called the backend. It alone sets both of these."""
    return aot_config.bypass_autograd_cache_key and aot_config.force_autograd_cache


def offer_for_saving(name: str, contents: bytes) -> None:
    """Add an entry to what `torch.compiler.save_cache_artifacts` returns."""
    CacheArtifactManager.record_artifact("mutsafe", name, contents)


def tracing_settings() -> list[Any]:
    """The settings that may change what AOTAutograd traces or where the partitioner cuts."""
    of_aot = aot_config.get_config_copy()
    overrides = (each for each in torch.library._impls if each.startswith("aten/") and not each.endswith("/Meta"))
    return [
        {name: value for name, value in of_aot.items() if "cache" not in name},
        shape_config.get_config_copy(),  # type: ignore[attr-defined]
        [getattr(dynamo_config, name, None) for name in _READ_WHILE_TRACING],
        sorted(TensorifyState.force_specializations),
        sorted(overrides),
        list(map(int, attention._cur_sdpa_kernel_backends(with_priority=True))),
        torch._C._get_math_sdp_allow_fp16_bf16_reduction(),
        torch._C._is_view_replay_enabled(),
        torch._C._is_torch_function_enabled(),
        torch.autograd.forward_ad._current_level,
        _traceable_hooks(),
        torch.overrides._get_current_function_mode_stack(),
    ]


def _traceable_hooks() -> Any:
    """The present hooks for saved tensors, if AOTAutograd puts them into its graphs. Others run around them."""
    hooks = saved_tensor_hooks()
    return hooks if hooks and all(isinstance(each, GraphModule) for each in hooks) else None


def fake_state(fake: FakeTensor) -> list[Any]:
    """What a fake input carries beside its layout and type."""
    constant = None if fake.constant is None else fake.constant.tolist()
    return [constant, str(fake.item_memo), fake._is_zerotensor(), fake._is_view()]


def is_static(placeholder: Node) -> bool:
    """Whether Dynamo takes an input for a parameter or a buffer, which the partitioner saves for free."""
    return bool(placeholder.meta.get("tensor_dict", {}).get(_STATIC))


def declare_inputs(module: GraphModule, kinds: Sequence[tuple[bool, bool]]) -> None:
    """Give a rebuilt graph Dynamo's notes of which inputs are static, and which hold a Python float."""
    module.meta["dynamo_compile_id"], module._param_name_to_source = None, {}  # type: ignore[assignment]
    for node, (is_fixed, is_float) in zip(module.graph.find_nodes(op="placeholder"), kinds, strict=True):
        node._dynamo_source = None
        node.meta["tensor_dict"] = {_STATIC: is_fixed}
        node.meta["grapharg"] = SimpleNamespace(pass_arg_as_tensor=is_float, is_tensor=not is_float)


class _ExamplePickler(GraphPickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, MetaTensorDesc) and item.grad is not None:  # Torch would pickle its fake mode too.
            return copy.copy, (dataclasses.replace(item, grad=None),)
        return super().reducer_override(item)


def dump_examples(examples: Sequence[Any], shape_env: Any) -> bytes:
    """Fake inputs with their shape environment, as they are now, and without their gradients."""
    memos = (getattr(each, "item_memo", None) for each in examples)
    floats = {n: (memo.node.expr, memo.node.hint) for n, memo in enumerate(memos) if isinstance(memo, torch.SymFloat)}
    return _ExamplePickler.dumps((shape_env if shape_env.var_to_range else None, list(examples), floats))


def new_fake_mode(*, is_static: bool = False) -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=is_static)


def load_examples(data: bytes, mode: FakeTensorMode) -> list[Any]:
    """The inputs that `dump_examples` was given. `mode` must be new, and gets their shape environment."""
    loaded: Any = GraphPickler.loads(data, mode)
    shape_env, examples, floats = loaded
    for position, (symbol, value) in floats.items():
        examples[position].item_memo = shape_env.create_symfloatnode(symbol, hint=value)
    return examples


def note_example_values(module: GraphModule, examples: Sequence[Any], mode: FakeTensorMode) -> None:
    """Give each node of a rebuilt graph the fake value that Dynamo noted on it. This may change the examples."""

    class Noting(Interpreter):
        def run_node(self, node: Node) -> Any:
            value = node.meta["example_value"] = super().run_node(node)
            return value

    mode.allow_non_fake_inputs = True
    with mode, enable_python_dispatcher(), torch.set_grad_enabled(torch.is_grad_enabled()):
        Noting(module).run(*examples)
