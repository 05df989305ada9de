"""The exception by which a check rejects a plan."""

from ..ir.values import Origin


class Rejection(Exception):
    """Raised when the plan is not proven sound. It never leaves this package."""


def cite(origin: Origin) -> str:
    return f"{origin.operator} ({origin.source})" if origin.source else origin.operator
