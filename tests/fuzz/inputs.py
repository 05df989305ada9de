"""Draws a program's inputs, and the places in memory that they take on each call."""

import math
from dataclasses import dataclass, replace

from .program import Call

# Valid along any dimension of three or more elements.
INDICES = (("distinct", "torch.tensor([2, 0])"), ("repeated", "torch.tensor([1, 2, 1])"))


@dataclass(frozen=True)
class Input:
    name: str
    dimensions: str  # One letter for each, so that a later call can give them other sizes.
    layout: str
    dtype: str
    role: str  # To autograd: a constant, a leaf or an activation.


def draw_sizes(draw):
    n, m = draw.weighted(
        {(4, 4): 25, (4, 6): 25, (5, 3): 12, (3, 37): 12, (67, 5): 12, (70, 3): 8, (37, 37): 14, (331, 331): 4}
    )
    return {"n": n, "m": m, "k": 3}


def draw_inputs(draw, training):
    inputs = []
    for name in "xyz"[: draw.weighted({1: 2, 2: 5, 3: 3})]:
        dtype = draw.weighted({"float32": 16, "float64": 1, "int64": 1, "int32": 1, "complex64": 2})
        role = draw.weighted({"constant": 3, "leaf": 3, "activation": 4}) if training else "constant"
        if training and name == "x":
            dtype, role = "float32", draw.one_of("leaf", "activation")
        new = Input(
            name,
            dimensions=draw.weighted({"nm": 12, "m": 3, "mn": 2, "knm": 2}),
            layout=draw.weighted({"dense": 10, "transposed": 3, "gapped": 2, "padded": 2}),
            dtype=dtype,
            role="constant" if dtype.startswith("int") else role,
        )
        # Inputs that are alike can be combined, swapped and laid over each other.
        inputs.append(replace(inputs[-1], name=name) if inputs and draw.chance(35) else new)
    return inputs


def draw_call(draw, inputs, sizes, *, sharing):
    """`sharing` is the chance, in percent, that an input goes into the buffer of an earlier one."""
    groups = []
    for new in inputs:
        alike = [group for group in groups if (group[0].dtype, group[0].role) == (new.dtype, new.role)]
        if alike and draw.chance(sharing):
            draw.one_of(*alike).append(new)
        else:
            groups.append([new])
    buffers, arguments = [], {}
    for group in groups:
        buffer = f"{group[0].name}_buffer"
        shape, views = _place(draw, group, sizes, buffer)
        buffers += _definitions(buffer, group[0], shape, seed=draw.between(0, 99))
        arguments |= views
    return Call(tuple(buffers), (*sorted(arguments.items()), *INDICES))


def _place(draw, group, sizes, buffer):
    """The shape of a buffer, and the expression of each input in it."""
    first = group[0]
    if len(group) == 1 and first.layout == "dense" and draw.chance(65):
        return [sizes[letter] for letter in first.dimensions], {first.name: buffer}
    views, start, end, previous = {}, draw.one_of(0, 1, 4), 0, None
    for member in group:
        relation = draw.weighted({"disjoint": 4, "shifted": 4, "same": 2}) if previous else None
        if relation == "same" and replace(member, name=previous.name) == previous:
            views[member.name] = previous.name
            continue
        if relation == "disjoint":
            start = end + draw.one_of(0, 3)
        elif relation == "shifted":
            start = max(0, start + draw.one_of(1, -1, 2, sizes["m"]))
        views[member.name], length = _view(buffer, start, [sizes[d] for d in member.dimensions], member.layout)
        end, previous = max(end, start + length), member
    return [end + draw.one_of(0, 2)], views


def _view(buffer, start, shape, layout):
    """An expression for a view of a flat buffer, and the number of elements that it spans."""
    stored = {"transposed": shape[::-1], "padded": [*shape[:-1], shape[-1] + 2]}.get(layout, shape)
    step = 2 if layout == "gapped" else 1
    length = math.prod(stored) * step
    expression = f"{buffer}[{start}:{start + length}{':2' if step == 2 else ''}]"
    if len(shape) > 1:
        expression += f".view({', '.join(map(str, stored))})"
        expression += ".transpose(0, -1)" if layout == "transposed" else ""
    return expression + ("[..., 1:-1]" if layout == "padded" else ""), length


def _definitions(buffer, like, shape, seed):
    dtype = "" if like.dtype == "float32" else f", dtype=torch.{like.dtype}"
    values = f"data({', '.join(map(str, shape))}, seed={seed}{dtype})"
    if like.role == "activation":
        return [(f"{like.name}_leaf", f"{values}.requires_grad_()"), (buffer, f"{like.name}_leaf * 1")]
    return [(buffer, f"{values}.requires_grad_()" if like.role == "leaf" else values)]
