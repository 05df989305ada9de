"""Assertions on what the checker says."""

from mutsafe_backend.checker import check_plan
from mutsafe_backend.ir.printer import format_plan


def assert_accepted(plan):
    assert check_plan(plan) is None, f"{check_plan(plan)}\n{format_plan(plan)}"


def assert_rejected(plan, *phrases):
    reason = check_plan(plan)
    assert reason is not None, format_plan(plan)
    assert all(phrase in reason for phrase in phrases), reason
