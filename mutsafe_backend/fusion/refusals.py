"""Why two statements stay in separate kernels, and what a user could change about it."""

from enum import Enum
from typing import NamedTuple

from ..ir.kernel import Kernel
from ..ir.program import Call, Node
from ..ir.values import Origin, Value

_RECOMPUTE = "give the consumer the producer's shape, or slice, index or broadcast the producer's inputs instead"
_SAME_DIMENSION = "reduce and scan along the same dimension in both, if the program allows it"
_VALID_INDICES = "compute the indices from `arange` or use slices, which need no bounds check"
_CALL_BETWEEN = "no kernel spans a library call, so mend the reason for that call, or do without its result"
_ONE_OPERATOR = "these are passes of one operator, which only another dimension, layout or size could avoid"


class Obstacle(Enum):
    """A reason, in which `{}` stands for its subject, and the advice that goes with it."""

    DEVICES = "they are on different devices", "create both tensors on one device"
    STEP_BETWEEN = "{} has to run between them", "mend what keeps that kernel apart, or do without its result"
    ATTENTION = "attention has loops of its own", "move work on the scores into the score function"
    SCATTER = "a scatter has a loop order of its own", "write through a slice or a mask, if the indices are regular"
    INCOMPLETE = "{} must be complete before it is updated", "build the tensor in one expression, with `where` or `cat`"
    LOOPS = "their loops do not match", _RECOMPUTE
    SIZES = "they have different sizes", _RECOMPUTE
    OTHER_ITERATION = (
        "{} is read in other iterations than it is written in",
        "reduce, shift or transpose the producer's inputs instead of its result, if the program allows it",
    )
    DIMENSIONS = "they reduce along different dimensions", _SAME_DIMENSION
    PARTIALS = "their partial results cover different rows", _SAME_DIMENSION
    SCAN_DIRECTIONS = "their scans run in opposite directions", "get one scan from the other and the row's total"
    SCAN_SPLIT = "a scanned dimension would be split", "reshape after the last operation on the scan's result"
    REPEATED_REDUCTION = (
        "a reduction would be repeated",
        "broadcast its result only along the dimensions that it reduces, if the program allows it",
    )
    PRODUCT_RESULT = (
        "a matrix product takes only pointwise work on its result",
        "apply the reduction to the weight first, if it is linear",
    )
    PRODUCT_OPERAND = (
        "a matrix product needs its operands complete",
        "multiply the two weights first, if only linear work lies between the products",
    )
    EMPTY_CHECK = "a check would be skipped if a size were 0", "rule that size out with `torch._check(size > 0)`"
    FAILED_CHECK = "{} must stay unchanged if a check fails", _VALID_INDICES
    TRANSPOSED = "{} would be stored across the rows that are reduced", "keep the layout in which it is reduced"
    TOO_LARGE = (
        "the kernel would be too large",
        "stack the tensors that get the same work into one",
    )
    ONE_TENSOR = "both write to one tensor", "merge the writes into one assignment"
    OVERWRITTEN = "{} would be overwritten while it is read", "write to a second tensor, and swap the two between calls"

    def __init__(self, reason: str, advice: str) -> None:
        self.reason, self.advice = reason, advice


class Refusal(Exception):
    """Raised when two nests stay apart."""

    def __init__(self, obstacle: Obstacle, subject: Value | Node | None = None) -> None:
        self.obstacle, self.subject = obstacle, subject


class Refused(NamedTuple):
    """A producer and its consumer that stay apart. The subject is a value, or the step that runs between them."""

    producer: Origin
    consumer: Origin
    obstacle: Obstacle
    subject: Value | Kernel | Call | None

    @property
    def reason(self) -> str:
        name = self.subject.origin if isinstance(self.subject, Call) else getattr(self.subject, "name", None)
        return self.obstacle.reason.format(name)

    @property
    def advice(self) -> str:
        if isinstance(self.subject, Call):
            return _CALL_BETWEEN
        is_one_operator = self.producer is self.consumer and self.obstacle is not Obstacle.OVERWRITTEN
        return _ONE_OPERATOR if is_one_operator else self.obstacle.advice
