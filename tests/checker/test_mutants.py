"""The checker rejects every broken plan that would change what the caller sees.

Real plans are broken in every way that `mutants` knows, and the simulator says which of those matter.
"""

import functools
import itertools
import random
from collections import Counter

import pytest

from mutsafe_backend.bufferize import assign_storage, place_lifetimes
from mutsafe_backend.checker import check_plan
from mutsafe_backend.ir.plan import Batch
from mutsafe_backend.ir.printer import format_plan

from .corpus import CORPUS
from .memories import Fault, IdealMemory, PlannedMemory
from .mutants import MUTATIONS
from .simulator import ORDERS, outcome
from .verdicts import assert_accepted

# Every accepted mutant is simulated. Rejected ones only need counting, so a few of each kind will do.
_REJECTED_SAMPLE = 4


@pytest.fixture(scope="module")
def plans(compiled_corpus):
    """For each graph the plan that runs, and the plan that copies everything if that has more work."""
    found = []
    for compilation in compiled_corpus:
        plan, copying = compilation.plan, place_lifetimes(assign_storage(compilation.fused, in_place=False))
        found += [plan, copying] if len(copying.work) > len(plan.work) else [plan]
    return found


@functools.lru_cache(maxsize=8)
def meaning_of(plan):
    """The outcomes with nothing overwritten, in each order. None if the program itself is invalid."""
    try:
        return [outcome(plan, IdealMemory, order) for order in ORDERS]
    except Fault:
        return None


def departs_from(meaning, plan):
    try:
        return any(outcome(plan, PlannedMemory, order) != expected for order, expected in zip(ORDERS, meaning))
    except Fault:
        return True


def changes_a_result(mutant, reference):
    meaning = meaning_of(reference)
    return meaning is not None and departs_from(meaning, mutant)


def test_real_plans_are_accepted_and_keep_their_meaning(plans):
    assert len(plans) > len(CORPUS)
    assert sum(isinstance(step, Batch) and len(step.launches) > 1 for plan in plans for step in plan.steps) >= 10
    for plan in plans:
        assert_accepted(plan)
        assert meaning_of(plan) is not None and not changes_a_result(plan, plan), format_plan(plan)


def test_every_mutant_that_changes_a_result_is_rejected(plans):
    rng, caught, harmless = random.Random(0), Counter(), Counter()
    for plan, mutation in itertools.product(plans, MUTATIONS):
        rejected = []
        for mutant, reference in mutation(plan):
            if check_plan(mutant):
                rejected.append((mutant, reference))
            else:
                assert not changes_a_result(mutant, reference), f"{mutation.__name__}:\n{format_plan(mutant)}"
                harmless[mutation.__name__] += 1
        sample = rng.sample(rejected, min(len(rejected), _REJECTED_SAMPLE))
        caught[mutation.__name__] += sum(changes_a_result(*pair) for pair in sample)
    print(f"harmful and rejected: {dict(caught)}\nharmless and accepted: {dict(harmless)}")
    assert caught.total() >= 1000 and all(caught.values())
    assert harmless.total() >= 100, "a checker that rejects any change at all proves nothing"
