"""Programs, kernels and plans as text for people."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .expr import (
    TRUE,
    Attend,
    Const,
    Dot,
    Expr,
    Load,
    Moment,
    Negative,
    Op,
    Position,
    Product,
    Reduce,
    Scalar,
    Scan,
    Switch,
)
from .index import Index, Var
from .kernel import Kernel
from .loops import Active, Assert, Read
from .plan import Allocate, Batch, Copy, Free, Invoke, Launch, Placement, Plan
from .program import Call, External, Named, Node, Output, Program
from .statements import Check, Define, Partial, Statement, Store, Update, roots_of
from .traversal import lookups_in, postorder
from .values import Value, View

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LINE = 60  # A longer subexpression gets a name and a line of its own.


def format_program(program: Program) -> str:
    return _framed(program, [line for node in program.nodes for line in _node(node)])


def format_kernel(kernel: Kernel) -> str:
    columns = f", reduction {_loops(kernel.reduction_axes)}" if kernel.reduction_axes else ""
    header = f"kernel {kernel.name}: parallel {_loops(kernel.parallel_axes)}{columns}"
    if kernel.delayed:
        header += f", storing {', '.join(sorted(map(str, kernel.delayed)))} with a lag of {kernel.lag}"
    return "\n".join([header, *(f"    {line}" for line in _statements(kernel.statements))])


def format_plan(plan: Plan) -> str:
    taken = ", ".join(buffer.name for buffer in plan.entry.values() if buffer in plan.taken)
    lines = [f"enter with {_placement(plan.entry)}{taken and f', taking over {taken}'}"]
    for step in plan.steps:
        match step:
            case Allocate(buffer):
                lines.append(f"allocate {buffer} for {_declared(buffer.first)}")
            case Free(items):
                lines.append(f"free {', '.join(item.name for item in items)}")
            case Batch((launch,)):
                lines += _launch(launch)
            case Batch(launches):
                lines += [f"batch of {len(launches)}:", *(f"    {line}" for each in launches for line in _launch(each))]
            case Invoke(call, memory, out):
                lines += [*_node(call), f"    with {_placement(memory)}{', as out=' * out}"]
            case Copy():
                lines.append(f"copy {step.value} from {step.source} to {step.target}  # {step.reason}")
    return _framed(plan.program, [*lines, f"leave with {_placement(plan.exit)}"])


def _launch(launch: Launch) -> list[str]:
    return [*format_kernel(launch.kernel).splitlines(), f"    with {_placement(launch.memory)}"]


def _framed(program: Program, body: Sequence[str]) -> str:
    lines = [f"given {_declared(value)}" for value in program.given]
    lines += body
    lines += [f"{target} must hold {value}" for target, value in program.obligations.items()]
    return "\n".join([*lines, f"return {_argument(list(program.outputs))}", ""])


def _node(node: Node) -> Iterator[str]:
    if isinstance(node, Call):
        arguments = [*map(_argument, node.args), *(f"{key}={_argument(arg)}" for key, arg in node.kwargs.items())]
        results = ", ".join(_argument(returned.item) for returned in node.returns)
        writes = "".join(f", making {new} of {old}" for new, old in node.updates.items())
        yield f"{results and f'{results} = '}call {node.origin.operator}({', '.join(arguments)}){writes}"
    else:
        declared = f"{_declared(node.result)}, " if isinstance(node, Store) else ""
        yield f"{declared}for {_loops(node.loops)}:"
        yield from (f"    {line}" for line in _statements([node]))


def _statements(statements: Sequence[Statement]) -> Iterator[str]:
    text: dict[Expr, str] = {}
    yield from spell(roots_of(statements), text, itertools.count())
    yield from (format_statement(statement, text) for statement in statements)


def spell(roots: Sequence[Expr], text: dict[Expr, str], numbers: Iterator[int]) -> Iterator[str]:
    """Enters these expressions in `text`, and yields a line for each part that is long or shared."""
    nodes = list(postorder(roots, text))
    uses = Counter([*roots, *(child for node in nodes for child in node.children)])
    for node in nodes:
        text[node] = _expr(node, text)
        if len(text[node]) > _LINE or (uses[node] > 1 and not isinstance(node, Const | Read)):
            spelled, text[node] = text[node], f"t{next(numbers)}"
            yield f"{text[node]} = {spelled}"


def format_statement(statement: Statement, text: dict[Expr, str]) -> str:
    body = text[statement.body]
    if isinstance(statement, Check | Assert):
        return f"check {body}  # {statement.message}"
    assert isinstance(statement, Store)
    target = f"{statement.result}[{_index(statement.address, text)}]"
    if isinstance(statement, Partial):
        return f"{target} = partial {statement.combiner} over runs of {statement.run} rows of {body}"
    if isinstance(statement, Update):
        mask = "" if statement.mask is TRUE else f" if {text[statement.mask]}"
        return f"{target} {_INFIX.get(statement.combiner or '', statement.combiner or '')}= {body}{mask}, " + (
            f"elsewhere {statement.destination}"
        )
    assert isinstance(statement, Define)
    return f"{target} = {body}" + (f"  # {statement.reason}" if statement.reason else "")


def _expr(node: Expr, text: dict[Expr, str]) -> str:
    match node:
        case Const(number):
            return repr(number)
        case Scalar(host):
            return host.name
        case Position(index):
            return f"index({_index(index, text)})"
        case Negative(index):
            return f"({_index(index, text)} < 0)"
        case Load(value, address, mask, dtype):
            source = value.name if dtype == value.dtype else f"{value}.as_{format_dtype(dtype)}"
            return f"{source}[{_index(address, text)}{'' if mask is TRUE else f' if {text[mask]}'}]"
        case Product(_, over, body):
            return f"product({text[body]} for {_loops(over)})"
        case Dot(over, body, key):
            return f"dot({text[body]}, {text[key]} for {_loops(over)})"
        case Attend(form, over, body, value, is_needed):
            weighted = "" if value is None else f", {text[value]}"
            skipping = "" if is_needed is TRUE else f", in tiles where {text[is_needed]}"
            return f"attend_{form}({text[body]}{weighted} for {_loops(over[:1])}{skipping})"
        case Reduce(combiner, over, body):
            return f"reduce_{combiner}({text[body]} for {_loops(over)})"
        case Moment(kind, over, body):
            return f"moment_{kind}({text[body]} for {_loops(over)})"
        case Scan(combiner, step, body):
            return f"scan_{combiner}({text[body]} along {step})"
        case Switch(index, cases):
            return f"[{', '.join(text[case] for case in cases)}][{index}]"
        case Read(local, place):
            return local.name if local.size is None else f"{local}[{_index(place, text)}]"
        case Active(var):
            return f"active({var})"
        case Op(name, (left, right)) if name in _INFIX:
            return f"({text[left]} {_INFIX[name]} {text[right]})"
    assert isinstance(node, Op)
    name = {"cast": format_dtype(node.dtype), "bitcast": f"bits_as_{format_dtype(node.dtype)}"}.get(
        node.name, node.name
    )
    return f"{name}({', '.join(text[arg] for arg in node.args)})"


def _index(index: Index, text: dict[Expr, str]) -> str:
    sources = ", ".join(text[lookup.source] for lookup in lookups_in(index))
    return f"{index} from {sources}" if sources else str(index)


def _argument(item: Any) -> str:
    match item:
        case Output(view):
            return _argument(view)
        case View(value, layout, dtype):
            return value.name if item == value.whole() else f"{value}.view({format_dtype(dtype)} {layout})"
        case External(index):
            return f"external{index}"
        case Named(name):
            return name
        case list() | tuple():
            return f"[{', '.join(map(_argument, item))}]"
    return repr(item)


def _declared(value: Value) -> str:
    return f"{value}: {format_dtype(value.dtype)} {value.layout}"


def _loops(loops: Sequence[Var]) -> str:
    return f"({', '.join(f'{var} < {var.extent}' for var in loops)})"


def _placement(memory: Placement) -> str:
    return ", ".join(f"{value} in {buffer}" for value, buffer in memory.items()) or "nothing"


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
