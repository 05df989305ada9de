"""The entries of one traced graph: its record, and a variant of its backward pass for each pattern that has run."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule

from ..compat.aot import fake_mode_for
from ..compat.shape_guards import Condition, Knowledge
from ..errors import ToolchainError
from ..frontend.capture.lazy_backward import BackwardVariant
from ..frontend.capture.record import Record, Traced
from ..frontend.capture.replay import Retrace, replay
from ..frontend.capture.trace import Stages, Tracing, trace
from ..frontend.capture.unused_results import Tangents
from ..frontend.refusals import Refusals
from . import pickling
from .environment import global_settings
from .key import Uncacheable, digest
from .shelves import Shelf


class Entry(NamedTuple):
    """A stored graph. Its parts are pickled apart, so that each is read only if it is needed."""

    conditions: Sequence[Condition]  # What compiling has assumed of the dynamic sizes.
    sizes: Sequence[Condition]  # Those of the first call, if the trace has looked at them. They get no guards.
    examples: bytes  # The inputs as traced, from which a graph with a backward pass can be traced again.
    record: bytes

    @staticmethod
    def of(contents: bytes) -> "Entry":
        return Entry(*pickle.loads(contents))


class StoredGraph:
    """Writes and reads the entries of one graph under `key`. `note` gets what the log should say of them."""

    def __init__(
        self,
        key: str,
        module: GraphModule,
        shelf: Shelf,
        stages: Stages,
        runners: pickling.Runners,
        note: Callable[[str], None],
    ) -> None:
        self._key, self._module, self._shelf, self._stages = key, module, shelf, stages
        self._runners, self._note, self._lines = runners, note, pickling.lines_of(module)[0]
        self.name: str | None = None  # Of the record's entry, once there is one.
        self._cut, self._waiting = "", dict[Tangents | None, BackwardVariant]()
        self._at_storing: Knowledge | None = None

    def compile(self, inputs: Sequence[Any], examples: Sequence[Any], refusals: Refusals, *, ahead: bool) -> Traced:
        """Trace, compile and store the graph. With `ahead`, its backward pass is compiled too."""
        shape_env = fake_mode_for(*examples).shape_env
        before, tracing = Knowledge(shape_env), Tracing(self._stages, refusals, self)
        may_train = any(isinstance(each, Tensor) and each.requires_grad for each in examples)
        try:
            as_traced = pickling.dumps_examples(examples) if may_train or ahead else b""
        except Uncacheable as reason:
            self._note(f"it is not cached, because {reason}")
            return trace(Tracing(self._stages, refusals), self._module, inputs, examples)
        traced = trace(tracing, self._module, inputs, examples)
        if ahead and tracing.backward:
            tracing.backward.compile_ahead()
        record, conditions = tracing.record(traced.effects), before.learnt_since()
        sizes = before.present_sizes() if tracing.analysis.has_read_hints else []
        name = name_for(self._key, [*conditions, *sizes])
        if self._write(name, "it", lambda: pickle.dumps((conditions, sizes, as_traced, self._dumps(record)))):
            self._open(name, record)
            self._at_storing = Knowledge(shape_env)
            while self._waiting:
                self.put(*self._waiting.popitem())
        return traced

    def load(self, entry: Entry, examples: Sequence[Any], refusals: Refusals, discard: Callable[[], None]) -> Traced:
        record = pickling.loads(entry.record, self._lines)
        self._open(name_for(self._key, [*entry.conditions, *entry.sizes]), record)
        retrace = Retrace(record, self._module, entry.examples, self._stages, refusals, self, discard)
        return Traced(replay(record, self._module, retrace), examples, record.effects)

    def get(self, absent: Tangents | None) -> BackwardVariant | None:
        if contents := self._shelf.read(self._variant_name(absent)):
            try:
                variant: BackwardVariant = pickling.loads(contents, self._lines)
            except Exception as error:  # Whatever is wrong with it, compiling mends that.
                self._note(f"the stored backward pass cannot be read ({error!r})")
            else:
                self._note("its backward pass is loaded from the cache")
                return variant
        return None

    def put(self, absent: Tangents | None, variant: BackwardVariant) -> None:
        if self.name is None:
            self._waiting[absent] = variant
        elif self._at_storing and self._at_storing.learnt_since():
            self._note("its backward pass is not cached, because it may rely on guards that came after the graph")
        else:
            self._write(self._variant_name(absent), "its backward pass", lambda: self._dumps(variant))

    def _open(self, name: str, record: Record) -> None:
        self.name, self._cut = name, record.backward.cut if record.backward else ""

    def _variant_name(self, absent: Tangents | None) -> str:
        return name_for(digest(self.name, self._cut, absent, global_settings()), ())

    def _dumps(self, item: Any) -> bytes:
        return pickling.dumps(item, self._lines, self._runners)

    def _write(self, name: str, subject: str, contents: Callable[[], bytes]) -> bool:
        try:
            self._shelf.write(name, contents())
        except (Uncacheable, ToolchainError) as reason:
            self._note(f"{subject} is not cached, because {reason.args[0]}")
            return False
        return True


def name_for(key: str, conditions: Sequence[Condition]) -> str:
    return f"{key}-{digest(*map(str, conditions))[:16]}"
