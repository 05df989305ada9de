"""Questions about the plans that `recording()` has collected."""

from torch.profiler import ProfilerActivity, profile

from mutsafe_backend.ir.plan import Copy, Invoke, Launch
from mutsafe_backend.ir.statements import Define


def steps(compilations, kind=None):
    return [
        step
        for compilation in compilations
        if kind in (None, compilation.aot_graph.kind)
        for step in compilation.plan.work
    ]


def kernels(compilations, kind=None):
    return [step.kernel for step in steps(compilations, kind) if isinstance(step, Launch)]


def library_calls(compilations, kind=None):
    return [step.call.origin.operator for step in steps(compilations, kind) if isinstance(step, Invoke)]


def copies(compilations):
    """The bytes and the reason of each copy that eager does not make."""
    whole = [(step.value.bytes_hint, step.reason) for step in steps(compilations) if isinstance(step, Copy)]
    stores = (store for kernel in kernels(compilations) for store in kernel.stores if isinstance(store, Define))
    return whole + [(store.result.bytes_hint, store.reason) for store in stores if store.reason]


def allocations(call):
    """The size in bytes of each tensor that the call allocates."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = profiler.profiler.kineto_results.events()
    return [event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() > 0]
