"""Vector loops over records, such as 3 by 3 matrices: each tile is turned so that a field's elements are adjacent.

Compilers shuffle records of up to four fields themselves. Longer ones they take element by element.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ...ir.arithmetic import less, substitute
from ...ir.expr import TRUE, Expr, Load
from ...ir.index import Index, Var, stride_along, terms_of
from ...ir.loops import (
    Assign,
    Declare,
    Instruction,
    Kind,
    Local,
    Loop,
    Perform,
    Read,
    Schedule,
    Transpose,
    loop,
    replaced,
    roots_in,
)
from ...ir.statements import Statement, Store, Update
from ...ir.traversal import lookups_in, postorder
from ...ir.values import Value
from ..hoisting import bound_in
from ..rewriting import each_loop, strip_mined

_WIDTH = 32
_FEWEST_FIELDS, _MOST_FIELDS = 5, 81


class _Record(NamedTuple):
    """The record that an iteration accesses, at `address`."""

    value: Value
    dtype: torch.dtype
    address: Index
    length: int


def deinterleave(schedule: Schedule) -> Schedule:
    return each_loop(schedule, _by_fields, Kind.VECTOR) if schedule.kernel.loads else schedule


def _by_fields(nest: Loop) -> list[Loop] | None:
    (axis,), last = nest.axes, nest.body[-1]
    is_short = less(axis.var.extent, _WIDTH // 2) or less(axis.stop - axis.start, _WIDTH // 2)
    if is_short or bound_in(nest.body):
        return None
    loads = [node for node in postorder(roots_in(nest.body)) if isinstance(node, Load) and node.mask is TRUE]
    stores = {_target(each): each for each in last.statements if _is_plain(each)} if isinstance(last, Perform) else {}
    read = {record: at for record, at in _records(loads, axis.var) if 2 * len(at) > max(at) - min(at)}
    written = {record: at for record, at in _records(stores, axis.var) if len(at) > max(at) - min(at)}
    if not read and not written:
        return None
    tiles, lanes = strip_mined(axis, "record", _WIDTH)
    first = tiles.var

    def turned(record: _Record, fields: dict[int, Load], stores: bool) -> tuple[Transpose, dict[Expr, Read]]:
        low, height = min(fields), max(fields) - min(fields) + 1
        tile = Local("fields", record.dtype, size=height * _WIDTH)
        corner = Load(record.value, substitute(record.address + low, {axis.var: first}), TRUE, record.dtype)
        slots: dict[Expr, Read] = {
            load: Read(tile, (n - low) * _WIDTH + axis.var - first) for n, load in fields.items()
        }
        return Transpose(tile, _WIDTH, corner, record.length, height, lanes.stop - first, stores), slots

    before = [turned(record, fields, False) for record, fields in read.items()]
    after = [turned(record, fields, True) for record, fields in written.items()]
    body: list[Instruction] = list(nest.body)
    if staged := {stores[target]: slot for _, slots in after for target, slot in slots.items()}:
        assert isinstance(last, Perform)
        rest = Perform(tuple(each for each in last.statements if each not in staged))
        body[-1:] = [Assign(tuple(staged.values()), tuple(store.body for store in staged)), rest]
    work = loop(
        Kind.VECTOR, lanes, *replaced(body, {load: slot for _, slots in before for load, slot in slots.items()})
    )
    steps = (
        *(each for each, _ in before),
        *(Declare(each.tile) for each, _ in after),
        work,
        *(each for each, _ in after),
    )
    return [loop(Kind.PARALLEL, tiles, *steps)]


def _is_plain(statement: Statement) -> bool:
    is_conditional = isinstance(statement, Update) and (statement.mask is not TRUE or statement.scatters)
    return isinstance(statement, Store) and not is_conditional


def _target(store: Statement) -> Expr:
    assert isinstance(store, Store)
    return store.element


def _records(accesses: Iterable[Expr], var: Var) -> Iterator[tuple[_Record, dict[int, Load]]]:
    """The records that have enough of these accesses, and the field of each access."""
    found: defaultdict[_Record, dict[int, Load]] = defaultdict(dict)
    for load in accesses:
        assert isinstance(load, Load)
        length = None if lookups_in(load.address) or load.dtype.itemsize < 4 else stride_along(load.address, var)
        if isinstance(length, int) and _FEWEST_FIELDS <= length <= _MOST_FIELDS:
            field = terms_of(load.address).get((), 0) % length
            found[_Record(load.value, load.dtype, load.address - field, length)][field] = load
    return ((record, fields) for record, fields in found.items() if len(fields) >= 4)
