"""The check that buffers and hosts are used only while they exist, and that none is left behind.

Each comes into being once: on entry, by an allocation, or as a call's result. So no step can name a freed
buffer again, and a result that borrows one, and holds its own reference to it, finds it as it was left.
"""

from collections.abc import Iterable

from ..ir.plan import OUT_FORMS, Allocate, Buffer, Free, Invoke, Plan, buffers_of, hosts_of, returned_by, work_in
from ..ir.values import Host, Value
from .rejection import Rejection, cite

_Item = Buffer | Host


def check_lifetimes(plan: Plan) -> None:
    program = plan.program
    constants = {plan.entry[item] if isinstance(item, Value) else item for item in program.constants}
    results = [plan.exit[item] if isinstance(item, Value) else item for item in program.results]
    state = _State([*plan.entry.values(), *program.given_hosts])
    for step in plan.steps:
        match step:
            case Allocate(buffer):
                state.begin([buffer])
            case Free(items):
                if constant := next((item for item in items if item in constants), None):
                    raise Rejection(f"{constant} is freed, but it is a constant, which the next call needs too")
                state.end(items)
            case Invoke(call, _, out=True):
                if call.function not in OUT_FORMS or len(call.returns) != 1:
                    raise Rejection(f"{cite(call.origin)} cannot write its result to a buffer that it is given")
            case Invoke(call):
                state.begin([*returned_by(step), *(each.item for each in call.returns if isinstance(each.item, Host))])
        for work in work_in(step):
            if fault := state.absence((*buffers_of(work), *hosts_of(work))):
                raise Rejection(f"{cite(work.origin)} uses {fault}")
    if fault := state.absence(results):
        raise Rejection(f"the caller gets {fault}")
    kept = constants.union(results)
    if leaked := next((item for item, is_live in state.is_live.items() if is_live and item not in kept), None):
        raise Rejection(f"{leaked} is never freed")


class _State:
    """The buffers and hosts that have existed so far, and whether each still does."""

    def __init__(self, given: Iterable[_Item]) -> None:
        self.is_live = dict.fromkeys(given, True)

    def begin(self, items: Iterable[_Item]) -> None:
        for item in items:
            if item in self.is_live:
                raise Rejection(f"{item} is allocated twice")
            self.is_live[item] = True

    def end(self, items: Iterable[_Item]) -> None:
        for item in items:
            if not self.is_live.get(item):
                raise Rejection(f"{item} is freed {'twice' if item in self.is_live else 'before its allocation'}")
            self.is_live[item] = False

    def absence(self, items: Iterable[_Item]) -> str | None:
        """A phrase that names the first of these that does not exist now, if any."""
        missing = next((item for item in items if not self.is_live.get(item)), None)
        if missing is None:
            return None
        return f"{missing} {'after its free' if missing in self.is_live else 'before its allocation'}"
