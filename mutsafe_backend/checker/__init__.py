"""Stage 9: an independent check that a plan's use of memory keeps its program's meaning.

This package imports only the IR. It shares no analysis with the planner, and rejects what it cannot prove.
"""

from ..ir.plan import Plan
from .fidelity import check_fidelity
from .lifetimes import check_lifetimes
from .order import check_order
from .rejection import Rejection
from .replay import replay

__all__ = ["check_plan"]


def check_plan(plan: Plan) -> str | None:
    """The first reason why the plan may be unsound, or None if it is proved sound."""
    try:
        replay(plan)
        check_order(plan)
        check_lifetimes(plan)
        check_fidelity(plan)
    except Rejection as rejection:
        return str(rejection)
    return None
