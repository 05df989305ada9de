"""What the launcher needs of an emitter, and what the emitters have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..ir.arithmetic import nonnegative
from ..ir.index import Atom, Binary, FloorDiv, Index, Min, Mod, terms_of
from ..ir.kernel import Kernel
from .words import Word

# Kernels for one device, none of which touches memory that another writes: they may run in any order, or
# as one launch. A kernel that `runs_alone` has a batch of its own.
Batch = Sequence[Kernel]


@dataclass(frozen=True)
class Built:
    """A compiled batch, which can be pickled.

    For each kernel in turn, `launch` takes a tensor for each of its `values`, whose first element is
    address 0, then its `symbols` and its `scalars`. It returns 0, or a mask with bit i set if check
    number i failed, or -1 if memory ran out.

    A batch that the native driver runs has `words` too, which makes the driver's words of those arguments.
    """

    sources: Sequence[str]  # One for each kernel.
    launch: Callable[..., int]
    words: Callable[[Sequence[Word]], list[Word]] | None = None


# Compiles the batches of one plan.
Emitter = Callable[[Sequence[Batch]], list[Built]]


@dataclass(frozen=True)
class IndexSyntax:
    """How a language spells indices. Each form is a format string over the two operands."""

    floordiv: str
    mod: str
    minimum: str
    # Cheaper forms, for a left operand that is never negative.
    unsigned_div: str
    unsigned_mod: str

    def format(self, index: Index, spelled: Callable[[Atom], str]) -> str:
        """The source text of an index. `spelled` names the symbols, loop variables and lookups."""
        products = []
        for monomial, coefficient in terms_of(index).items():
            factors = [self._atom(atom, spelled) for atom in monomial]
            products.append("*".join(factors if coefficient == 1 and factors else [str(coefficient), *factors]))
        return " + ".join(products).replace("+ -1*", "- ").replace("+ -", "- ") or "0"

    def _atom(self, atom: Atom, spelled: Callable[[Atom], str]) -> str:
        if not isinstance(atom, Binary):
            return spelled(atom)
        forms: dict[type, str] = {FloorDiv: self.floordiv, Mod: self.mod, Min: self.minimum}
        if nonnegative(atom.left):
            forms |= {FloorDiv: self.unsigned_div, Mod: self.unsigned_mod}
        operands = (self.format(part, spelled) for part in (atom.left, atom.right))
        return forms[type(atom)].format(*(text if text.isalnum() else f"({text})" for text in operands))


_PYTHON = IndexSyntax("({} // {})", "({} % {})", "min({}, {})", "({} // {})", "({} % {})")


def in_python(index: Index) -> str:
    """An index of symbols as Python's source."""
    return _PYTHON.format(index, str)
