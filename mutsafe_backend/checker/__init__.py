"""Stage 9: an independent check that a plan's use of memory keeps its program's meaning.

This package imports only the IR. It shares no analysis with the planner, and rejects what it cannot prove.
"""

from ..ir.plan import Plan
from .fidelity import check_fidelity
from .order import check_order
from .rejection import Rejection
from .replay import replay

__all__ = ["check_plan"]


def check_plan(plan: Plan) -> str | None:
    """None if the plan is sound, and otherwise the first reason why it may not be."""
    try:
        replay(plan)
        check_order(plan)
        check_fidelity(plan)
    except Rejection as rejection:
        return str(rejection)
    return None
