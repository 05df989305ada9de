"""Systematic ways to break a plan.

Each yields mutants, paired with the plan whose meaning they should have. That is the original, unless
the mutation changes the program too. A mutation of the work places allocations and frees anew, so that
those do not give it away.
"""

from dataclasses import replace
from itertools import combinations, pairwise, permutations

from mutsafe_backend.bufferize import place_lifetimes
from mutsafe_backend.ir.expr import Load
from mutsafe_backend.ir.plan import Allocate, Batch, Copy, Free, Invoke, Launch, buffers_of, work_in, written_by
from mutsafe_backend.ir.statements import Store
from mutsafe_backend.ir.traversal import Rewriter


def swapped_steps(plan):
    for first, second in combinations(range(len(plan.work)), 2):
        steps = list(plan.work)
        steps[first], steps[second] = steps[second], steps[first]
        yield _doing(plan, steps), plan


def dropped_or_repeated_steps(plan):
    for number, step in enumerate(plan.work):
        yield _spliced(plan, number, 1), plan
        yield _spliced(plan, number, 1, step, step), plan


def dropped_copies(plan):
    """Whoever used the copy uses the original."""
    for number, step in enumerate(plan.work):
        if isinstance(step, Copy):
            yield _merged(_spliced(plan, number, 1), step.target, step.source), plan


def forced_in_place(plan):
    for lost, kept in permutations(_buffers(plan), 2):
        if lost not in plan.entry.values():
            yield _merged(plan, lost, kept), plan


def retargeted_accesses(plan):
    for buffer in _buffers(plan):
        for number, step in enumerate(plan.work):
            if isinstance(step, Copy):
                changed = [replace(step, **{end: buffer}) for end in ("source", "target")]
            else:
                changed = [replace(step, memory={**step.memory, value: buffer}) for value in step.memory]
            yield from ((_spliced(plan, number, 1, new), plan) for new in changed if vars(new) != vars(step))


def aliased_results(plan):
    for buffer in _buffers(plan):
        for value in plan.exit:
            if buffer is not plan.exit[value]:
                yield _doing(replace(plan, exit={**plan.exit, value: buffer}), plan.work), plan


def fused_kernels(plan):
    for number, (first, second) in enumerate(pairwise(plan.work)):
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
        work = (step for step in mutant.work if not isinstance(step, Copy))
        parts = (step.kernel.statements if isinstance(step, Launch) else [step.call] for step in work)
        nodes = tuple(node for part in parts for node in part)
        consistent = replace(mutant, program=replace(plan.program, nodes=nodes))
        yield consistent, consistent


def shortened_lags(plan):
    """A kernel that delays its stores makes them a row sooner."""
    for number, step in enumerate(plan.work):
        if isinstance(step, Launch) and step.kernel.lag:
            yield _spliced(plan, number, 1, replace(step, kernel=replace(step.kernel, lag=step.kernel.lag - 1))), plan


def moved_launches(plan):
    """A launch joins another batch, earlier or later."""
    steps = [step for step in plan.steps if work_in(step)]
    for source, target in permutations((step for step in steps if isinstance(step, Batch)), 2):
        for launch in source.launches:
            changed = {source: tuple(each for each in source.launches if each is not launch)}
            changed[target] = (*target.launches, launch)
            regrouped = (Batch(changed[step]) if step in changed else step for step in steps)
            yield _doing(plan, filter(work_in, regrouped)), plan


def merged_batches(plan):
    steps = [step for step in plan.steps if work_in(step)]
    for number, (first, second) in enumerate(pairwise(steps)):
        if isinstance(first, Batch) and isinstance(second, Batch):
            yield _doing(plan, [*steps[:number], Batch(first.launches + second.launches), *steps[number + 2 :]]), plan


def moved_allocations_and_frees(plan):
    """An allocation passes the next piece of work, or a free the previous one; or either goes the harmless way."""
    for number, step in enumerate(plan.steps):
        if isinstance(step, Allocate | Free):
            others = plan.steps[:number] + plan.steps[number + 1 :]
            busy = [place for place, other in enumerate(others) if work_in(other)]
            for place in [n for n in busy if n < number][-1:] + [n + 1 for n in busy if n >= number][:1]:
                yield replace(plan, steps=(*others[:place], step, *others[place:])), plan


def dropped_or_repeated_allocations_and_frees(plan):
    for number, step in enumerate(plan.steps):
        if isinstance(step, Allocate | Free):
            yield replace(plan, steps=plan.steps[:number] + plan.steps[number + 1 :]), plan
            yield replace(plan, steps=(*plan.steps, step)), plan


def freed_results_and_constants(plan):
    for buffer in dict.fromkeys([*plan.exit.values(), *plan.entry.values()]):
        yield replace(plan, steps=(*plan.steps, Free((buffer,)))), plan


def wrong_owners(plan):
    """A call is wrong about who allocates its result, or a donated input is written without being taken over."""
    for old in plan.steps:
        if isinstance(old, Invoke):
            steps = (replace(old, out=not old.out) if step is old else step for step in plan.steps)
            yield replace(plan, steps=tuple(steps)), plan
    for buffer in plan.taken:
        yield replace(plan, taken=plan.taken - {buffer}), plan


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
    shortened_lags,
    moved_launches,
    merged_batches,
    moved_allocations_and_frees,
    dropped_or_repeated_allocations_and_frees,
    freed_results_and_constants,
    wrong_owners,
)


def _shifted(plan):
    for number, step in enumerate(plan.work):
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


def _doing(plan, work):
    """The plan with other work, in which a launch outside a batch runs alone."""
    steps = tuple(Batch((step,)) if isinstance(step, Launch) else step for step in work)
    written = {buffer for step in steps for each in work_in(step) for buffer in written_by(each)}
    taken = frozenset(plan.entry[value] for value in plan.program.donated) & written
    return place_lifetimes(replace(plan, steps=steps, taken=taken))


def _spliced(plan, start, count, *steps):
    return _doing(plan, (*plan.work[:start], *steps, *plan.work[start + count :]))


def _buffers(plan):
    return list(dict.fromkeys([*plan.entry.values(), *(buffer for work in plan.work for buffer in buffers_of(work))]))


def _merged(plan, lost, kept):
    def renamed(buffer):
        return kept if buffer is lost else buffer

    def moved(placement):
        return {value: renamed(buffer) for value, buffer in placement.items()}

    steps = (
        replace(step, source=renamed(step.source), target=renamed(step.target))
        if isinstance(step, Copy)
        else replace(step, memory=moved(step.memory))
        for step in plan.work
    )
    return _doing(replace(plan, exit=moved(plan.exit)), steps)
