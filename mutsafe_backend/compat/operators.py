"""The classes of torch's operators."""

from torch._ops import HigherOrderOperator
from torch._ops import OpOverload as Operator
from torch._ops import OpOverloadPacket as OperatorPacket

__all__ = ["HigherOrderOperator", "Operator", "OperatorPacket"]
