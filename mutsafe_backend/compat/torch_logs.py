"""Torch's own logs: the artifact `output_code` of `TORCH_LOGS`, and the structured trace of `TORCH_TRACE`."""

from collections.abc import Callable

from torch._guards import CompileContext, compile_context
from torch._logging import _internal, getArtifactLogger, trace_structured

output_code_log = getArtifactLogger("torch.mutsafe", "output_code")  # Only loggers under `torch` reach its handlers.


def prints_output_code() -> bool:
    return _internal.log_state.is_artifact_enabled("output_code")


def is_traced() -> bool:
    """Whether torch writes a trace. Its handler is there without `TORCH_TRACE` too, but has no folder."""
    return any(isinstance(each, _internal.LazyTraceHandler) and each.root_dir for each in _internal.trace_log.handlers)


def artifact_writer() -> Callable[[str, str], None]:
    """A function that adds a named text to the trace, under the frame that Dynamo is compiling now.

    A backward graph is compiled later, outside that frame.
    """
    context = CompileContext.try_get()

    def write(name: str, text: str) -> None:
        with compile_context(context):
            trace_structured("artifact", lambda: {"name": name, "encoding": "string"}, payload_fn=lambda: text)

    return write
