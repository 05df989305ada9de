"""Statements that write. Each function takes the builder and the name of the tensor that is written."""

from .pure import spread
from .views import subscript, view_of


def _source(b, expression):
    """The expression itself, or a new tensor computed from it."""
    return b.one_of(expression, f"{expression}.clone()", f"{expression} * 2", f"{expression} + 1")


def _destination(b, x):
    return view_of(b, x) if b.chance(35) else x


def with_scalar(b, x):
    call = b.one_of("add_(1)", "mul_(2)", "neg_()", "sub_(3)", "mul_(0.5)", "fill_(7)", "zero_()")
    return f"{_destination(b, x)}.{call}"


def with_tensor(b, x):
    destination = _destination(b, x)
    return f"{destination}.{b.one_of('add_', 'mul_', 'sub_', 'copy_')}({_source(b, b.operand(destination))})"


def activated(b, x):
    if b.chance(40):
        return b.rounds(f"{_destination(b, x)}.{b.one_of('sigmoid_', 'tanh_', 'sin_')}()")
    return b.jumps(f"{_destination(b, x)}.{b.one_of('relu_()', 'clamp_(-2, 3)', 'abs_()')}")


def assigned(b, x):
    dimension = b.dimension(x)
    to, origin = b.one_of(("1:", ":-1"), (":-1", "1:"), (0, 1), (-1, 0), ("::2", "::2"), (":1", "-1:"), (":2", "-2:"))
    value = _source(b, b.like(x) + subscript(dimension, origin)) if b.chance(80) else 9
    return f"{x}{subscript(dimension, to)} {b.one_of('=', '=', '+=', '*=')} {value}"


def shifted(b, x):
    dimension = b.dimension(x)
    to, origin = b.one_of(("1:", ":-1"), (":-1", "1:"), ("2:", ":-2"))
    return f"{x}{subscript(dimension, to)} = {x}{subscript(dimension, origin)}{b.one_of('.clone()', ' * 2')}"


def rearranged(b, x):
    dimension = b.dimension(x)
    source = b.one_of(f"flip({dimension})", "mT.clone()", "mT * 2", f"roll(1, {dimension})", "sum(0)")
    return f"{x}.{b.one_of('copy_', 'add_', 'sub_')}({x}.{source})"


def diagonal_assigned(b, x):
    y, offset = b.like(x), b.one_of("", 1, -1)
    source = b.one_of(f"{y}.diagonal({offset})", f"{y}.diagonal({offset}).flip(-1)", f"{y}[0]")
    return f"{x}.diagonal({offset}).{b.one_of('copy_', 'add_')}({_source(b, source)})"


def indexed(b, x):
    """Only accumulation and filling get repeated indices: elsewhere the winner is undefined."""
    dimension, y = b.dimension(x, 3), b.like(x)
    two, three = (_source(b, y + subscript(dimension, part)) for part in ("1:3", ":3"))
    every = f"torch.arange({x}.size({dimension}))"
    return b.one_of(
        f"{x}{subscript(dimension, 'distinct')} = {two}",
        f"{x}{subscript(dimension, 'distinct')} += {two}",
        f"{x}{subscript(dimension, 'repeated')} = 9",
        f"{x}.index_put_((repeated,), {_source(b, f'{y}[:3]')}, accumulate=True)",
        f"{x}.index_copy_({dimension}, distinct, {two})",
        f"{x}.index_copy_({dimension}, {every}.flip(0), {_source(b, y)})",
        f"{x}.index_add_({dimension}, repeated, {three})",
        f"{x}.index_add_({dimension}, {every} % 3, {_source(b, y)})",
        f"{x}.index_fill_({dimension}, repeated, 9)",
        f"{x}.scatter_({dimension}, {spread(b, x, dimension, 'distinct')}, {b.one_of(two, 9)})",
        f"{x}.scatter_add_({dimension}, {spread(b, x, dimension, 'repeated')}, {three})",
    )


def scatter_reduced(b, x):
    dimension = b.dimension(x, 3)
    index, source = spread(b, x, dimension, "repeated"), _source(b, b.like(x) + subscript(dimension, ":3"))
    how = f"{b.one_of('sum', 'amax', 'amin')!r}, include_self={b.one_of(True, False)}"
    return b.jumps(f"{x}.scatter_reduce_({dimension}, {index}, {source}, {how})")


def masked(b, x):
    return b.jumps(b.one_of(f"{x}.masked_fill_({b.operand(x)} > 0, -1)", f"{x}[{b.like(x)} < 0] = 4"))


def foreach(b, x):
    targets = [x, *([other] if (other := b.tensor()) != x else [])]
    listed, others = (f"[{', '.join(names)}]" for names in (targets, map(b.like, targets)))
    return "torch._foreach_" + b.one_of(
        f"add_({listed}, 1)",
        f"mul_({listed}, {others})",
        f"add_({listed}, {others}, alpha=2)",
        f"copy_({listed}, {others})",
        f"sub_({listed}, torch._foreach_mul({others}, 2))",
        f"addcmul_({listed}, {others}, {others})",
        f"zero_({listed})",
    )


def out_argument(b, x):
    y = b.like(x)
    call = b.one_of(f"add({y}, {b.operand(x)}", f"mul({y}, {b.operand(x)}", f"neg({y}", f"cumsum({y}, 0")
    return f"torch.{call}, out={x})"


def custom(b, x):
    target, other = _destination(b, x), _destination(b, b.one_of(x, b.tensor()))
    return b.one_of(
        f"bump_({target})",
        f"subtract_from_({b.operand(target)}, {target})",
        f"push_apart_({target}, {other})",
        f"push_apart_({target}, None)",
        f"number_off_([{target}, {other}])",
        b.define(f"exchange_({target}, 6)"),
    )


def reshaped_in_place(b, x):
    return x + b.one_of(".transpose_(0, -1)", ".unsqueeze_(0)")


_WRITES = {
    with_scalar: 16,
    with_tensor: 14,
    activated: 6,
    assigned: 12,
    shifted: 5,
    rearranged: 6,
    diagonal_assigned: 4,
    indexed: 14,
    scatter_reduced: 1,
    masked: 4,
    foreach: 5,
    out_argument: 4,
    custom: 8,
    reshaped_in_place: 1,
}


def write_statement(b):
    x, write = b.tensor(), b.weighted(_WRITES)
    statement = write(b, x)
    # Autograd lets no other write reach a leaf, and has no formula for these two kinds.
    only_way = b[x].requires_grad and (b[x].is_leaf or write in (custom, out_argument))
    if only_way or (b[x].requires_grad and b.chance(10)):
        return f"with torch.no_grad():\n    {statement}"
    return statement


def bad_index_statements(b):
    """Statements that end in a result which needs the argument `bad`, so that no compiler may skip them."""
    x = b.tensor(lambda tensor: tensor.dim() > 0 and len(tensor) >= 3)
    read = b.one_of(f"{x}[bad] + 1", f"{x}.index_select(0, bad)", f"{x}.index_add(0, bad, {x}[:2])")
    return b.one_of([f"last = {read}"], [f"last = {x}.clone()", "last[bad] = 1"])
