"""The wrappers that AOTAutograd puts around compiled graphs, recorded so that they can be built again with no trace.

Torch's own cache stores the same records. It is not used because its key names no backend, and its entries go to
Inductor's directory.
"""

import contextlib
import copy
import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd import graph_compile, runtime_wrappers
from torch.fx import GraphModule

_BUILDERS = ("_aot_stage2c_make_inference_function", "_aot_stage2c_make_autograd_function")
_DETACHED = "_indices_of_inps_to_detach"
_DATA = ("maybe_subclass_meta", _DETACHED, "num_symints_saved_for_bw")
_LIVE_SETTINGS = ("fw_compiler", "bw_compiler", "inference_compiler", "partition_fn", "aot_autograd_arg_pos_to_source")


class Wrappers:
    """The plain data among the arguments of one of AOTAutograd's last steps."""

    def __init__(self, builder: str, arguments: dict[str, Any]) -> None:
        self._builder, self._data = builder, {name: arguments[name] for name in _DATA if name in arguments}
        self._config = dataclasses.replace(arguments["aot_config"], **dict.fromkeys(_LIVE_SETTINGS))
        self._metadata = copy.copy(arguments["fw_metadata"])
        self._metadata.tokens = dict.fromkeys(self._metadata.tokens)  # Only their number matters by now.
        self._data["wrappers"] = [each for each in arguments["wrappers"] if each.needs_post_compile]

    def around(self, forward: Any, backward: Any, backward_graph: Callable[[], GraphModule]) -> Callable[..., Any]:
        """AOTAutograd's function for these boxed ones. Only compiled autograd asks for `backward_graph`."""
        config = dataclasses.replace(self._config, aot_id=next(aot_autograd.AOT_COUNTER))
        forward._boxed_call = True
        forward = runtime_wrappers.EffectTokensWrapper().post_compile(forward, config, runtime_metadata=self._metadata)
        forward._boxed_call = True
        if backward:
            backward = torch._dynamo.disable(backward)
            backward._boxed_call = True
        given = {
            **self._data,
            **{"aot_config": config, "fw_metadata": self._metadata, "flat_args": []},
            **{"compiled_fw": forward, "compiled_fw_func": forward, "compiled_bw_func": backward},
            "lazy_backward_info": runtime_wrappers.CachedAutogradLazyBackwardCompileInfo(backward_graph),
        }
        build = getattr(graph_compile, self._builder)
        boxed, _ = build(**{name: given.get(name) for name in inspect.signature(build).parameters})
        return lambda *arguments: boxed(list(arguments))


@contextlib.contextmanager
def recording_wrappers(is_reached: Callable[[int], bool]) -> Iterator[list[Wrappers]]:
    """Collect the wrappers of what this thread compiles meanwhile, and keep attached the inputs that eager reaches.

    AOTAutograd detaches any computed input whose gradient is None. If that is every input, backward never runs.
    """
    recorded: list[Wrappers] = []
    thread = threading.get_ident()

    def recorder(name: str) -> Callable[..., Any]:
        build = getattr(graph_compile, name)

        def record(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                arguments = inspect.signature(build).bind(*args, **kwargs).arguments
                detached = arguments.get(_DETACHED, [])
                detached[:] = [position for position in detached if not is_reached(position)]
                recorded.append(Wrappers(name, arguments))
            return build(*args, **kwargs)

        record.__signature__ = inspect.signature(build)  # type: ignore[attr-defined]
        return record

    recorders: dict[str, Any] = {name: recorder(name) for name in _BUILDERS}
    with mock.patch.multiple(graph_compile, **recorders):
        yield recorded
