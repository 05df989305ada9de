"""`audit`, which tells whether a backend gives eager's results on one call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..compat.inspection import captured_graphs
from ..errors import OptionError
from .formatting import counted, error_summary
from .sandbox.comparison import Comparison, compare
from .sandbox.lazy_modules import initialized
from .sandbox.user_call import Compiler, UserCall, eagerly, fresh_dynamo, require_callable


@dataclass(frozen=True, repr=False)
class Verdict:
    """The outcome of an audit, which prints its details. `ok` is true if a graph was compiled and matched eager."""

    ok: bool
    _text: str

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._text


def audit(
    fn: Callable[..., Any],
    backend: str | Callable[..., Any] = "mutsafe",
    *,
    order: int = 1,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    **options: Any,
) -> Callable[..., Verdict]:
    """`audit(fn)(*args)` runs `fn` eagerly and compiled, forward and backward, and compares all that a caller can see.

    Both runs work on copies: tensors, module state and random state are left as they were. With `order=2` the
    gradients are differentiated again, and so on. `dynamic` and `fullgraph` go to `torch.compile`, and `options` to
    the backend.

    Like `torch.compiler.reset()`, an audit makes compiled functions compile again on their next call.
    """
    require_callable(fn, "audit")
    if type(order) is not int or order < 1:
        raise OptionError(f"`order` takes a whole number from 1 up, not {order!r}")
    compiled = Compiler(backend, dynamic, fullgraph, options)
    compiled(lambda: None)  # An unknown backend is the caller's mistake, and no finding.

    def run(*args: Any, **kwargs: Any) -> Verdict:
        call = UserCall(fn, args, kwargs)
        graphs = 0

        def counting(*inputs: Any) -> Any:
            nonlocal graphs
            before = captured_graphs()
            result = call.through(compiled)(*inputs)
            graphs = captured_graphs() - before
            return result

        with initialized(call) as inputs, fresh_dynamo():
            comparison = compare(call.through(eagerly), counting, inputs, order)
        if comparison.expected.error and not comparison.difference:
            raise comparison.expected.error
        name = backend if isinstance(backend, str) else getattr(backend, "__name__", repr(backend))
        return _verdict(f"{call.name} under {name}", comparison, graphs)

    return run


def _verdict(subject: str, comparison: Comparison, graphs: int) -> Verdict:
    if not comparison.is_repeatable:
        return Verdict(False, f"{subject} cannot be judged, as eager does not repeat itself: {comparison.difference}")
    if comparison.difference:
        return Verdict(False, f"{subject} DIFFERS from eager: {comparison.difference}")
    if not graphs:
        return Verdict(False, f"{subject} cannot be judged, as torch.compile captured no graph")
    seen = comparison.expected
    text = f"{subject} matches eager: {counted(len(seen.tensors), 'tensor')} and"
    text += f" {counted(len(seen.gradients), 'gradient')} compared, {counted(graphs, 'graph')} captured"
    if noisy := comparison.all_noise:
        text += f"\nRounding alone changes these so much that it could hide an error: {', '.join(noisy[:3])}"
        text += f" and {len(noisy) - 3} more" * (len(noisy) > 3)
    if seen.backward_error:
        beyond = f" beyond order {comparison.order}" if comparison.order else ""
        text += f"\nBackward was not run{beyond}, as eager's raises {error_summary(seen.backward_error)}"
    return Verdict(True, text)
