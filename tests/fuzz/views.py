"""Expressions that alias a tensor. Each function takes the builder and the tensor's name."""

import torch


def subscript(dimension, text):
    return f"[{':, ' * dimension}{text}]"


def sliced(b, x):
    return x + subscript(b.dimension(x), b.one_of("1:", ":-1", "::2", "1::2", "1:3", ":2", "-2:", ":1"))


def selected(b, x):
    return x + subscript(b.dimension(x), b.one_of(0, 1, -1))


def diagonal(b, x):
    return f"{x}.diagonal({b.one_of('', 1, -1)})"


def permuted(b, x):
    return x + b.one_of(".t()", ".transpose(0, -1)", ".movedim(0, -1)", ".mT")


def reshaped(b, x):
    return x + b.one_of(
        ".view(-1)", ".reshape(-1)", ".reshape(2, -1)", ".flatten()", "[None]", "[..., None]", ".squeeze()"
    )


def piece(b, x):
    dimension = b.dimension(x)
    split = b.weighted({"chunk": 3, "split": 3, "unsafe_chunk": 1, "unsafe_split": 1})
    if b[x].size(dimension) > 8:
        split = split.replace("split", "chunk")  # Hundreds of pieces only slow tracing down.
    elif b.chance(20):
        return f"{x}.unbind({dimension})[1]"
    return f"{x}.{split}(2, {dimension})[{b.one_of(0, 1)}]"


def maybe_itself(b, x):
    return x + b.one_of(".contiguous()", ".detach()", f".to({b[x].dtype})", f".view_as({x})")


def expanded(b, x):
    return f"{x}.expand(2, *{x}.shape)"


def windows(b, x):
    return f"{x}.unfold({b.dimension(x)}, 2, {b.one_of(2, 3, 1)})"


def restrided(b, x):
    return f"{x}.as_strided({b.one_of('(2,), (2,)', '(2, 2), (1, 2)', '(3,), (1,)')}{b.one_of('', ', 1')})"


def bits(b, x):
    other = {torch.float32: torch.int32, torch.float64: torch.int64}.get(b[x].dtype, b[x].dtype)
    return b.shows_bits(f"{x}.view({other})")


_VIEWS = {
    sliced: 24,
    selected: 12,
    permuted: 12,
    reshaped: 12,
    diagonal: 6,
    piece: 8,
    maybe_itself: 6,
    expanded: 3,
    windows: 2,
    restrided: 2,
    bits: 2,
}


def view_of(b, x):
    return b.weighted(_VIEWS)(b, x)


def view_statement(b):
    return b.define(view_of(b, b.tensor()))
