"""The pass that allocates each buffer just before its first use, and frees buffers and hosts after their last."""

from collections import defaultdict
from dataclasses import replace

from ..ir.plan import Allocate, Buffer, Free, Invoke, Plan, Step, buffers_of, hosts_of, returned_by, work_in
from ..ir.values import Host, Value, View

_ENTRY = -1


def place_lifetimes(plan: Plan) -> Plan:
    """Add the allocations and frees to a plan that has none."""
    frees = _frees(plan)
    steps: list[Step] = [frees[_ENTRY]] if _ENTRY in frees else []
    existing = set(plan.entry.values())
    for time, step in enumerate(plan.steps):
        if isinstance(step, Invoke) and not step.out:
            existing.update(returned_by(step))
        new = dict.fromkeys(buffer for work in work_in(step) for buffer in buffers_of(work) if buffer not in existing)
        existing.update(new)
        steps += [*map(Allocate, new), step]
        if time in frees:
            steps.append(frees[time])
    return replace(plan, steps=tuple(steps))


def _frees(plan: Plan) -> dict[int, Free]:
    """What to free after each step, by its number. Results and constants are never freed."""
    program = plan.program
    inputs = (plan.entry[item.value] if isinstance(item, View) else item for item in program.inputs)
    last_use: dict[Buffer | Host, int] = dict.fromkeys(inputs, _ENTRY)
    for time, step in enumerate(plan.steps):
        for work in work_in(step):
            last_use.update(dict.fromkeys((*buffers_of(work), *hosts_of(work)), time))
    for items, memory in ((program.results, plan.exit), (list(program.constants), plan.entry)):
        for kept in items:
            last_use.pop(memory[kept] if isinstance(kept, Value) else kept, None)
    dying: defaultdict[int, list[Buffer | Host]] = defaultdict(list)
    for item, time in last_use.items():
        dying[time].append(item)
    return {time: Free(tuple(items)) for time, items in dying.items()}
