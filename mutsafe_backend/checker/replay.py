"""Runs a plan's steps over facts about memory, and checks what the caller is left with."""

from collections import defaultdict

from ..ir.plan import Buffer, Copy, Invoke, Launch, Plan
from ..ir.statements import Update
from ..ir.values import Origin, Value, View
from . import races
from .accesses import Access, buffer_of, load_accesses, store_access, view_access, whole_access
from .memory import Memory
from .rejection import Rejection

_CALLER = Origin("the caller", "")


def replay(plan: Plan) -> None:
    memory = Memory()
    for value in dict.fromkeys(plan.program.given):
        buffer = buffer_of(value, plan.entry, _CALLER)
        memory.receive_given(value, buffer, writable=value in plan.program.obligations)
    for step in plan.steps:
        match step:
            case Launch():
                _launch(step, memory)
            case Invoke():
                _invoke(step, memory)
            case Copy():
                memory.read(whole_access(step.value, step.source, step.origin))
                memory.define(whole_access(step.value, step.target, step.origin))
    _leave(plan, memory)


def _launch(step: Launch, memory: Memory) -> None:
    reads = dict(load_accesses(step.kernel, step.memory))
    writes = {store: store_access(store, step.memory) for store in step.kernel.stores}
    for read in reads.values():
        memory.read(read)
    races.check_kernel(step.kernel, reads, writes)
    for store, write in writes.items():
        if isinstance(store, Update):
            memory.update(whole_access(store.destination, write.buffer, store.origin), store.result, [write])
        else:
            memory.define(write)


def _invoke(step: Invoke, memory: Memory) -> None:
    call, origin = step.call, step.call.origin

    def whole(value: Value) -> Access:
        return whole_access(value, buffer_of(value, step.memory, origin), origin)

    reads = []
    writes: defaultdict[Value, list[Access]] = defaultdict(list)
    for view in (operand for operand in call.operands if isinstance(operand, View)):
        access = view_access(view, step.memory, origin)
        if view.value in call.updates:
            # The call may read what it writes, and there it expects the value that the update starts from.
            memory.read(Access(call.updates[view.value], access.buffer, access.elements, access.width, origin))
            writes[view.value].append(access)
        else:
            memory.read(access)
            reads.append(access)
    races.check_call(reads, (write for views in writes.values() for write in views))
    for result, destination in call.updates.items():
        memory.update(whole_access(destination, whole(result).buffer, origin), result, writes[result])
    for returned in call.returns:
        if isinstance(returned.item, View):
            value = returned.item.value
            memory.receive_result(value, whole(value).buffer, [whole(lender) for lender in returned.borrows])


def _leave(plan: Plan, memory: Memory) -> None:
    program = plan.program
    for given, final in program.obligations.items():
        memory.read(whole_access(final, plan.entry[given], _CALLER))

    inputs = (item.value for item in program.inputs if isinstance(item, View))
    homes = {program.obligations.get(value, value): plan.entry[value] for value in inputs}
    returned: dict[Buffer, Value] = {}
    for value in (result for result in program.results if isinstance(result, Value)):
        buffer = buffer_of(value, plan.exit, _CALLER)
        if value in homes and buffer is not homes[value]:
            raise Rejection(f"{value} is returned in {buffer}, but in eager it is the input in {homes[value]}")
        if value not in homes and memory.belongs_to_caller(buffer):
            raise Rejection(f"{value} is returned in the memory of {buffer.first}, but in eager it has its own")
        if returned.setdefault(buffer, value) is not value:
            raise Rejection(f"{value} and {returned[buffer]} are both returned in {buffer}, but in eager share nothing")
        memory.read(whole_access(value, buffer, _CALLER))
