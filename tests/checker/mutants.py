"""Systematic ways to break a plan.

Each yields mutants, paired with the plan whose meaning they should have. That is the original, unless
the mutation changes the program too.
"""

from dataclasses import replace
from itertools import combinations, pairwise, permutations

from mutsafe_backend.ir.expr import Load
from mutsafe_backend.ir.plan import Copy, Launch
from mutsafe_backend.ir.statements import Store
from mutsafe_backend.ir.traversal import Rewriter


def swapped_steps(plan):
    for first, second in combinations(range(len(plan.steps)), 2):
        steps = list(plan.steps)
        steps[first], steps[second] = steps[second], steps[first]
        yield replace(plan, steps=tuple(steps)), plan


def dropped_or_repeated_steps(plan):
    for number, step in enumerate(plan.steps):
        yield _spliced(plan, number, 1), plan
        yield _spliced(plan, number, 1, step, step), plan


def dropped_copies(plan):
    """Whoever used the copy uses the original."""
    for number, step in enumerate(plan.steps):
        if isinstance(step, Copy):
            yield _merged(_spliced(plan, number, 1), step.target, step.source), plan


def forced_in_place(plan):
    for lost, kept in permutations(_buffers(plan), 2):
        if lost not in plan.entry.values():
            yield _merged(plan, lost, kept), plan


def retargeted_accesses(plan):
    for buffer in _buffers(plan):
        for number, step in enumerate(plan.steps):
            if isinstance(step, Copy):
                changed = [replace(step, **{end: buffer}) for end in ("source", "target")]
            else:
                changed = [replace(step, memory={**step.memory, value: buffer}) for value in step.memory]
            yield from ((_spliced(plan, number, 1, new), plan) for new in changed if vars(new) != vars(step))


def aliased_results(plan):
    for buffer in _buffers(plan):
        for value in plan.exit:
            if buffer is not plan.exit[value]:
                yield replace(plan, exit={**plan.exit, value: buffer}), plan


def fused_kernels(plan):
    for number, (first, second) in enumerate(pairwise(plan.steps)):
        if isinstance(first, Launch) and isinstance(second, Launch):
            a, b = first.kernel, second.kernel
            if (a.parallel_axes, a.reduction_axes) == (b.parallel_axes, b.reduction_axes):
                fused = Launch(replace(a, statements=a.statements + b.statements), {**first.memory, **second.memory})
                yield _spliced(plan, number, 2, fused), plan


def shifted_kernels(plan):
    """The kernel no longer does what the program says."""
    for mutant in _shifted(plan):
        yield mutant, plan


def shifted_programs(plan):
    """The program changes along with the kernel, so that only the use of memory can be at fault."""
    for mutant in _shifted(plan):
        parts = (step.kernel.statements if isinstance(step, Launch) else [step.call] for step in _work(mutant))
        nodes = tuple(node for part in parts for node in part)
        consistent = replace(mutant, program=replace(plan.program, nodes=nodes))
        yield consistent, consistent


MUTATIONS = (
    swapped_steps,
    dropped_or_repeated_steps,
    dropped_copies,
    forced_in_place,
    retargeted_accesses,
    aliased_results,
    fused_kernels,
    shifted_kernels,
    shifted_programs,
)


def _shifted(plan):
    for number, step in enumerate(plan.steps):
        statements = step.kernel.statements if isinstance(step, Launch) else ()
        for old in statements:
            for new in _shifted_statements(old):
                kernel = replace(step.kernel, statements=tuple(new if each is old else each for each in statements))
                yield _spliced(plan, number, 1, replace(step, kernel=kernel))


def _shifted_statements(statement):
    for load in statement.loads:
        for address in _moved(load.address, load.value):
            yield statement.rewritten(Rewriter(replace={load: Load(load.value, address, load.mask, load.dtype)}))
    if isinstance(statement, Store):
        yield from (replace(statement, address=address) for address in _moved(statement.address, statement.result))


def _moved(address, value):
    """Mirroring keeps an access to a whole value in bounds, which no shift does."""
    return address - 1, address + 1, address + 4, value.layout.end - 1 - address


def _work(plan):
    return [step for step in plan.steps if not isinstance(step, Copy)]


def _spliced(plan, start, count, *steps):
    return replace(plan, steps=(*plan.steps[:start], *steps, *plan.steps[start + count :]))


def _buffers(plan):
    used = ((step.source, step.target) if isinstance(step, Copy) else step.memory.values() for step in plan.steps)
    return list(dict.fromkeys([*plan.entry.values(), *(buffer for buffers in used for buffer in buffers)]))


def _merged(plan, lost, kept):
    def renamed(buffer):
        return kept if buffer is lost else buffer

    def moved(placement):
        return {value: renamed(buffer) for value, buffer in placement.items()}

    steps = (
        replace(step, source=renamed(step.source), target=renamed(step.target))
        if isinstance(step, Copy)
        else replace(step, memory=moved(step.memory))
        for step in plan.steps
    )
    return replace(plan, steps=tuple(steps), exit=moved(plan.exit))
