"""The words that the native driver reads, as a launcher spells them. `runtime/driver.c` gives their meaning."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

from ..ir.expr import Scalar
from ..ir.kernel import Kernel
from ..ir.values import Host, Value
from ..runtime.native import Runtime

Kind = Literal["tensor", "integer", "float"]


class Word(NamedTuple):
    """A constant, plus the value of a Python expression if there is one. A tensor's value is its address."""

    constant: int = 0
    expression: str = ""
    kind: Kind = "integer"


def arguments_of(kernel: Kernel, tensor: Callable[[Value], Word], host: Callable[[Host], str]) -> list[Word]:
    """What a kernel is launched with. `tensor` and `host` spell its operands, and a symbol goes by its name."""

    def number(scalar: Scalar) -> Word:
        return Word(0, host(scalar.host), "float" if scalar.dtype.is_floating_point else "integer")

    symbols = (Word(0, str(symbol)) for symbol in kernel.symbols)
    return [*map(tensor, kernel.values), *symbols, *map(number, kernel.scalars)]


def driver_call(words: Sequence[Word], runtime: Runtime) -> tuple[Callable[..., int], str]:
    """A function that hands `words` to the driver, and the text of its arguments, each of which it takes once."""
    groups = [
        dict.fromkeys((word.expression, kind) for word in words if word.expression and word.kind == kind)
        for kind in get_args(Kind)
    ]
    numbers = {key: number for number, key in enumerate((key for group in groups for key in group), 1)}
    template = [(numbers.get((word.expression, word.kind), 0), word.constant) for word in words]
    return runtime.runner(template, len(groups[0]), len(groups[1])), ", ".join(text for text, _ in numbers)
