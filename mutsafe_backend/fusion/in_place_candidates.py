"""Which values could be written over which, before any order is considered."""

from ..ir.program import Program, updates_of
from ..ir.values import Value, View
from .accesses import borrows_in


class InPlaceCandidates:
    def __init__(self, program: Program) -> None:
        self.borrows = borrows_in(program)
        self._obligations = program.obligations
        self._read_only = {*program.given, *self.borrows} - program.obligations.keys() - program.donated
        returns = program.returned_by_calls
        self._read_only.update(r.item.value for r in returns if r.is_inset and isinstance(r.item, View))
        # The values that must be whole when the program ends.
        ends = program.left_to_caller
        ends += [value for item in ends for value in self.borrows.get(item, ())]
        self.final = {value for value in ends if isinstance(value, Value)}

        # A value computed from scratch that becomes an input's new contents, perhaps after some updates.
        self.replaces: dict[Value, Value] = {}
        earlier = {new: old for node in program.nodes for new, old in updates_of(node).items()}
        computed = program.computed
        for target, value in program.obligations.items():
            while value in earlier:
                value = earlier[value]
            if value in computed:
                self.replaces.setdefault(value, target)

    def objection(self, value: Value, owner: Value) -> str | None:
        """Why `value` cannot be put in the memory that was made for `owner`, whatever the order."""
        if owner in self._read_only:
            return (
                f"{owner} may share memory with another tensor" if owner in self.borrows else f"{owner} must not change"
            )
        if owner in self._obligations and value in self.final and self._obligations[owner] is not value:
            return f"the result must not share memory with the input {owner}"
        return None
