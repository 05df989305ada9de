"""Keeping costly elements from one pass over a row for the next."""

from collections.abc import Container, Iterable, Sequence

from ...ir.expr import Expr, work_of
from ...ir.index import Var, hint
from ...ir.layout import Layout, iterations
from ...ir.traversal import postorder
from .body import Body
from .operations import REGISTER_TYPE

_LONGEST_KEPT_ROW = 1 << 18  # A longer one would not stay in the cache.
_KEPT_WORK = 10


class KeptRow:
    """Scratch memory for the costly elements that more than one pass over a row needs."""

    def __init__(self, body: Body, passes: Sequence[Sequence[Expr]]) -> None:
        self._body = body
        columns = body.kernel.reduction_axes
        self._place = Layout.contiguous([var.extent for var in columns]).address(columns)
        self._arrays: dict[Expr, str] = {}
        self.available: dict[Expr, str] = {}
        self._saved: dict[Expr, str] = {}
        if hint(iterations(columns)) <= _LONGEST_KEPT_ROW:
            for node in _worth_keeping(passes, columns[-1]):
                kind, name = REGISTER_TYPE[node.dtype], body.name("kept")
                self._arrays[node] = name
                body.line(
                    f"{kind} *{name} = __builtin_malloc(sizeof({kind}) * ({body.index(iterations(columns) + 1)}));"
                )
                body.line(f"if (!{name}) return -1;")

    def save_new(self) -> None:
        body = self._body
        for node, name in self._arrays.items():
            if node in body.known and node not in self.available:
                self._saved[node] = f"{name}[{body.index(self._place)}]"
                body.line(f"{self._saved[node]} = {body.known[node]};")

    def finish_pass(self) -> None:
        self.available.update(self._saved)

    def release(self) -> None:
        for name in self._arrays.values():
            self._body.line(f"__builtin_free({name});")


def _worth_keeping(passes: Sequence[Sequence[Expr]], inner: Var) -> list[Expr]:
    kept: dict[Expr, None] = {}
    earlier: set[Expr] = set()

    def varying(roots: Iterable[Expr]) -> list[Expr]:
        return list(postorder(roots, _Outside(inner, kept)))

    for roots in passes:
        pending, seen = list(roots), set()
        while pending:
            node = pending.pop()
            if inner in node.loops and node not in seen and node not in kept:
                seen.add(node)
                if node in earlier and work_of(varying([node])) >= _KEPT_WORK:
                    kept[node] = None
                else:
                    pending += node.children
        earlier.update(varying(roots))
    return list(kept)


class _Outside:
    """The nodes that a loop does not compute."""

    def __init__(self, var: Var, kept: Container[Expr]) -> None:
        self._var, self._kept = var, kept

    def __contains__(self, node: object) -> bool:
        return node in self._kept or (isinstance(node, Expr) and self._var not in node.loops)
