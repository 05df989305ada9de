"""Schedules as text for people."""

import itertools
from collections.abc import Iterable, Iterator

from . import loops
from .expr import Expr
from .printer import format_dtype, format_statement, spell


def format_schedule(schedule: loops.Schedule) -> str:
    lines = [f"given {symbol} = {index}" for symbol, index in schedule.integers.items()]
    lines += [f"tasks: {schedule.tasks}"] if schedule.tasks != 1 else []
    lines += [f"each row loads {len(schedule.replicated)} shared elements itself"] if schedule.replicated else []
    return "\n".join([*lines, *_body(schedule.body, itertools.count()), ""])


def _body(body: Iterable[loops.Instruction], numbers: Iterator[int]) -> Iterator[str]:
    for node in body:
        text: dict[Expr, str] = {}
        targets = node.targets if isinstance(node, loops.Assign) else getattr(node, "state", ())
        yield from spell([*node.roots(), *targets], text, numbers)
        if isinstance(node, loops.Perform):
            yield from (format_statement(statement, text) for statement in node.statements)
        elif line := _line(node, *(", ".join(text[each] for each in side) for side in (targets, node.roots()))):
            yield line
        if isinstance(node, loops.Compound):
            yield from (f"    {line}" for line in _body(node.body, numbers))


def _line(node: loops.Instruction, targets: str, operands: str) -> str:
    match node:
        case loops.Loop(kind, axes):
            ranges = (f"{a.var} in {a.start} .. {a.stop}{f' by {a.step}' * (a.step != 1)}" for a in axes)
            return f"{kind.name.lower()} ({', '.join(ranges)}):"
        case loops.Block(var, start, stop, width):
            return f"block of {width} ({var} from {start}, active below {stop}):"
        case loops.If():
            return f"if {operands}:"
        case loops.Epilogue():
            return "once all threads are here:"
        case loops.Let(_, eviction):
            return operands and f"let {operands}{f'  # {eviction}' * bool(eviction)}"
        case loops.Bind(name, index):
            return f"{name} = {index}"
        case loops.Declare(local, initial):
            size = "" if local.size is None else f"[{local.size}]"
            return f"local {local}: {format_dtype(local.dtype)}{size}{f' = {initial.number}' if initial else ''}"
        case loops.Assign():
            return f"{targets} = {operands}"
        case loops.Accumulate(monoid, _, _, is_scan):
            return f"{'scan' if is_scan else 'accumulate'} {operands} into {targets} by {monoid}"
        case loops.Fold(result, combiner, array, count):
            return f"{result} = fold_{combiner}({array}[0 .. {count}])"
        case loops.Transpose(tile, _, corner, _, height, width, stores):
            sides = [str(tile), f"{corner.value}[{corner.address}]"][:: -1 if stores else 1]
            return f"{sides[0]} = transpose of {height} by {width} elements from {sides[1]}"
        case loops.Multiply(result, left, right, sizes, adds):
            return f"{_matrix(result)} {'+' * adds}= {_matrix(left)} times {_matrix(right)} transposed, of {sizes}"
        case loops.MultiplyBlocks(total, first, second):
            return f"{total} += {first} times {second}"
    assert isinstance(node, loops.Barrier), node
    return "barrier"


def _matrix(matrix: loops.Matrix) -> str:
    holder = matrix.corner.local if isinstance(matrix.corner, loops.Read) else matrix.corner.value
    return f"{holder}[{matrix.corner.indices()[0]} by {list(matrix.strides)}]"
