"""How a rule says no."""

from ..ir.values import Origin


class Rejection(Exception):
    """The plan is not proven sound. It never leaves this package."""


def cite(origin: Origin) -> str:
    return f"{origin.operator} ({origin.source})" if origin.source else origin.operator
