"""The abstract run of a plan over facts about memory, which ends by checking what the caller is left with."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ..ir.plan import Batch, Buffer, Copy, Invoke, Launch, Placement, Plan
from ..ir.program import Call
from ..ir.statements import Update
from ..ir.values import Host, Origin, Value, View
from . import races
from .accesses import Access, buffer_of, load_accesses, store_access, view_access, whole_access
from .memory import Memory
from .rejection import Rejection, cite

_CALLER = Origin("the caller", "")


def replay(plan: Plan) -> None:
    memory = Memory()
    for value in dict.fromkeys(plan.program.given):
        buffer = buffer_of(value, plan.entry, _CALLER)
        if buffer in plan.taken:
            if value not in plan.program.donated:
                raise Rejection(f"{buffer} is taken over, but the caller does not donate {value}")
            memory.receive(value, buffer, lenders={})
        else:
            memory.receive_given(value, buffer, writable=value in plan.program.obligations)
    for step in plan.steps:
        match step:
            case Batch():
                _batch(step, memory)
            case Invoke():
                _invoke(step, memory)
            case Copy():
                _copy(step, memory)
    _leave(plan, memory)


def _batch(batch: Batch, memory: Memory) -> None:
    """Run the launches in the listed order. Any other order does the same, once they are proved not to conflict."""
    kernels = [launch.kernel for launch in batch.launches]
    if len(devices := {str(kernel.device) for kernel in kernels}) != 1:
        raise Rejection(f"a batch needs exactly one device, but has {sorted(devices)}")
    if len(kernels) > 1 and (checking := next((kernel for kernel in kernels if kernel.checks), None)):
        raise Rejection(f"{checking.name} makes a check for {cite(checking.checks[0].origin)}, but shares its batch")
    if len(kernels) > 1 and (delaying := next((kernel for kernel in kernels if kernel.delayed), None)):
        raise Rejection(f"{delaying.name} delays stores, but shares its batch")
    races.check_batch([_launch(launch, memory) for launch in batch.launches])


def _launch(step: Launch, memory: Memory) -> races.Accesses:
    reads = dict(load_accesses(step.kernel, step.memory))
    writes = {store: store_access(store, step.memory) for store in step.kernel.stores}
    borrowed = _borrowed(reads.values(), memory)
    memory.read([*reads.values(), *borrowed])
    races.check_kernel(step.kernel, reads, writes)
    races.check_apart(borrowed, writes.values())
    for store, write in writes.items():
        if isinstance(store, Update):
            memory.update(whole_access(store.destination, write.buffer, store.origin), store.result, [write])
        else:
            memory.define(write)
    return races.Accesses([*reads.values(), *borrowed], list(writes.values()))


def _invoke(step: Invoke, memory: Memory) -> None:
    call, origin = step.call, step.call.origin
    views = [view_access(operand, step.memory, origin) for operand in call.operands if isinstance(operand, View)]
    writes = [access for access in views if access.value in call.updates]
    reads = [access for access in views if access.value not in call.updates]
    reads += _borrowed(reads, memory)
    reads += [read for host in call.operands if isinstance(host, Host) for read in memory.borrowed_reads(host, origin)]
    # A call may read what it writes, and there it expects the value that the update starts from.
    memory.read([*reads, *(replace(write, value=call.updates[write.value]) for write in writes)])
    races.check_updates(writes)
    races.check_apart(reads, writes)

    written: defaultdict[Value, list[Access]] = defaultdict(list)
    for write in writes:
        written[write.value].append(write)
    for result, destination in call.updates.items():
        buffer = buffer_of(result, step.memory, origin)
        memory.update(whole_access(destination, buffer, origin), result, written[result])
    # A result can borrow whatever the call can reach, be it through what its arguments borrow.
    _receive_results(call, {**{read.value: read.buffer for read in reads}, **step.memory}, memory)


def _receive_results(call: Call, reachable: Placement, memory: Memory) -> None:
    for returned in call.returns:
        item, lenders = returned.item, {value: buffer_of(value, reachable, call.origin) for value in returned.borrows}
        if isinstance(item, View):
            memory.receive(item.value, buffer_of(item.value, reachable, call.origin), lenders)
        elif isinstance(item, Host):
            memory.receive_host(item, lenders)


def _copy(step: Copy, memory: Memory) -> None:
    read, write = (whole_access(step.value, buffer, step.origin) for buffer in (step.source, step.target))
    reads = [read, *_borrowed([read], memory)]
    memory.read(reads)
    races.check_apart(reads, [write])
    memory.define(write)


def _leave(plan: Plan, memory: Memory) -> None:
    program = plan.program
    results = {item: buffer_of(item, plan.exit, _CALLER) for item in program.results if isinstance(item, Value)}
    _check_sharing(plan, results, memory)
    reads = [whole_access(final, plan.entry[given], _CALLER) for given, final in program.obligations.items()]
    reads += [whole_access(value, buffer, _CALLER) for value, buffer in results.items()]
    reads += _borrowed(reads, memory)
    hosts = (item for item in program.results if isinstance(item, Host))
    memory.read([*reads, *(read for host in hosts for read in memory.borrowed_reads(host, _CALLER))])


def _check_sharing(plan: Plan, results: Placement, memory: Memory) -> None:
    """Checks that results share memory, with each other and with inputs, exactly as they do in eager."""
    inputs = (item.value for item in plan.program.inputs if isinstance(item, View))
    finals = {plan.program.obligations.get(value, value): plan.entry[value] for value in inputs}
    holders: dict[Buffer, Value] = {}
    for value, buffer in results.items():
        if value in finals and buffer is not finals[value]:
            raise Rejection(f"{value} is returned in {buffer}, but in eager it is the input in {finals[value]}")
        if value not in finals and memory.belongs_to_caller(buffer):
            raise Rejection(f"{value} is returned in the memory of {buffer.first}, but in eager it has its own")
        if (other := holders.setdefault(buffer, value)) is not value:
            raise Rejection(f"{value} and {other} are both returned in {buffer}, but in eager they share nothing")


def _borrowed(reads: Iterable[Access], memory: Memory) -> list[Access]:
    return [borrowed for read in reads for borrowed in memory.borrowed_reads(read.buffer, read.origin)]
