"""Expressions that compute a new tensor. Each function takes the builder and the name of its main operand."""

from .views import subscript


def arithmetic(b, x):
    other = b.operand(x) if b.chance(65) else b.one_of(1, 2, -3, 0.5)
    return f"{x} {b.one_of('+', '*', '-')} {other}"


def outer(b, x):
    return f"{x}[..., None] {b.one_of('+', '*')} {b.tensor(lambda tensor: tensor.dim() == 1)}"


def copied(b, x):
    return b.one_of(f"{x}.clone()", f"-{x}", f"{x} * 1", f"{x} + 0", f"torch.zeros_like({x})", f"torch.ones_like({x})")


def smooth(b, x):
    return b.rounds(x + b.one_of(".sin()", ".tanh()", ".sigmoid()", " / 3"))


def piecewise(b, x):
    y = b.operand(x)
    choices = f"{x}.relu()", f"{x}.abs()", f"{x}.clamp(-2, 3)", f"torch.maximum({x}, {y})"
    return b.jumps(b.one_of(*choices, f"torch.where({y} > 0, {x}, {b.operand(x)})", f"{x} > {y}"))


def cast(b, x):
    if b.chance(50):
        return x + b.one_of(".double()", ".float()")
    half = f".detach().{b.one_of('bfloat16', 'half')}().mul(3).float()"
    return b.jumps(x + b.one_of(".long()", ".int()", half))


def reduced(b, x):
    where = f"{b.dimension(x)}{b.one_of('', ', keepdim=True')}"
    kind = b.weighted({"sum": 4, "total": 1, "amax": 2, "argmax": 1, "mean": 2})
    expression = f"{x}.sum()" if kind == "total" else f"{x}.{kind}({where})"
    if kind == "mean":
        return b.rounds(expression)
    return b.jumps(expression) if kind.endswith("max") else expression


def normalised(b, x):
    return b.rounds(f"{x}.{b.one_of('softmax', 'log_softmax')}({b.dimension(x)})")


def joined(b, x):
    return f"torch.{b.one_of('cat', 'cat', 'stack')}([{x}, {b.like(x)}], {b.dimension(x, 1)})"


def padded(b, x):
    return f"torch.nn.functional.pad({x}, {b.one_of((1, 1), (0, 2), (1, -1), (1, 0, 0, 1))}, value={b.one_of(0, 2)})"


def reordered(b, x):
    dimension = b.dimension(x)
    return x + b.one_of(f".flip({dimension})", f".flip({dimension})", f".roll(1, {dimension})", f".cumsum({dimension})")


def gathered(b, x):
    dimension, index = b.dimension(x, 3), b.one_of("distinct", "repeated")
    if b.chance(35):
        return f"{x}.gather({dimension}, {spread(b, x, dimension, index)})"
    return b.one_of(x + subscript(dimension, index), f"{x}.index_select({dimension}, {index})")


def product(b, x):
    return f"{x} @ {b.like(x)}.transpose(0, -1)"


def scattered(b, x):
    dimension, y = b.dimension(x, 3), b.like(x)
    return b.one_of(
        f"{x}.slice_scatter({y}{subscript(dimension, ':-1')}, {dimension}, 1)",
        f"{x}.select_scatter({y}{subscript(dimension, 0)}, {dimension}, 1)",
        f"{x}.diagonal_scatter(-{y}.diagonal())",
        f"{x}.index_add({dimension}, repeated, {y}{subscript(dimension, ':3')})",
        f"{x}.index_put((distinct,), {y}[:2])",
    )


def spread(b, x, dimension, index):
    """A one-dimensional index, laid along `dimension` and repeated over the other dimensions of `x`."""
    trailing = ", None" * (b[x].dim() - 1 - dimension)
    along = f"{index}[:{trailing}]" if trailing else index
    return f"{along}.expand_as({x}{subscript(dimension, f':{len(b[index])}')})"


_EXPRESSIONS = {
    arithmetic: 14,
    copied: 6,
    smooth: 3,
    piecewise: 4,
    cast: 3,
    outer: 1,
    reduced: 5,
    normalised: 2,
    joined: 2,
    padded: 2,
    reordered: 3,
    gathered: 3,
    product: 2,
    scattered: 3,
}


def pure_statement(b):
    return b.define(b.weighted(_EXPRESSIONS)(b, b.tensor()))
