"""Statements as simulations have them: stencils, short axes, tiny products, histograms and complex numbers."""

from .views import subscript


def _neighbours(b, x):
    """A sum of shifted copies of `x`, with its shape."""
    dimension, other = b.dimension(x), b.dimension(x)
    rolled = f"{x}.roll({b.one_of(1, -1, 2, -3)}, {dimension}) - {x}.roll((1, -1), ({dimension}, {other}))"
    mode = b.one_of("constant", "circular", "reflect", "replicate")
    padded = f"torch.nn.functional.pad({x}[None], (1, 1), {mode!r})[0]"
    return b.one_of(rolled, rolled, f"{x}.roll(5)", f"{padded}[..., 2:] - {padded}[..., :-2]")


def stencil(b, x):
    return b.one_of(f"{x}.add_({_neighbours(b, b.like(x))})", f"{x}.copy_({_neighbours(b, x)})")


def interior(b, x):
    y, dimension = b.like(x), b.dimension(x, 3)
    middle, before, after = (subscript(dimension, part) for part in ("1:-1", ":-2", "2:"))
    step = f"{x}{middle} {b.one_of('=', '+=')} {x}{before} - {x}{after} + {y}{middle}"
    return b.one_of(step, f"new = {x}{before} + {x}{after} - {y}{middle}\n{y}.copy_({x})\n{x}{middle} = new")


def assembled(b, x):
    """A chain of slice updates to one tensor, which is new or given."""
    y, dimension, other = b.like(x), b.dimension(x, 3), b.dimension(x, 3)
    target = b.one_of("part", "part", x)
    lines = [f"part = {b.one_of(f'torch.zeros_like({y})', f'{y} * 2', f'{y}.clone()')}"]
    for _ in range(b.between(1, 4)):
        along = b.one_of(dimension, other)
        to, origin = b.one_of(("1:", ":-1"), (":-1", "1:"), ("1:-1", "1:-1"), (0, 1), (1, 2), (2, 0), (":", ":"))
        lines.append(
            f"{target}{subscript(along, to)} {b.one_of('=', '+=')} {b.one_of(y, target)}{subscript(along, origin)} * 2"
        )
    return "\n".join([*lines, b.define("part + 1")])


def vectors(b, x):
    parts = (b.one_of(b.like(x), f"-{x}", f"{x}.roll(1, {b.dimension(x)})") for _ in range(b.one_of(2, 3, 3, 5, 9)))
    return b.define(f"torch.stack([{', '.join(parts)}], {b.one_of(-1, -1, 0)})")


def tiny_product(b, x):
    y, rows = b.like(x), b.one_of(2, 3, 5)
    return b.define(
        b.one_of(
            f"{x}[..., :3] @ {y}.flatten()[: 3 * {rows}].view(3, {rows})",
            f"{x}[..., :3, None] @ {y}[..., None, :2] @ {x}[..., 1:3, None]",
            f"torch.einsum('...i,...i->...', {x}[..., :4], {y}[..., :4])",
            f"torch.linalg.cross({x}[..., :3], {y}[..., -3:])",
            f"torch.dot({x}.flatten()[:3], {y}.flatten()[-3:])",
            f"({x}[:, None, :3] - {y}[None, :40, :3]).square().sum(-1)",
        )
    )


def by_component(b, x):
    return b.one_of(
        f"{x}[..., :3] = {x}[..., :3] @ {b.like(x)}.flatten()[:9].view(3, 3)",
        f"{x}[..., 0] += {x}[..., 1]\n{x}[..., 1] -= {x}[..., 2]\n{x}[..., 2] = {x}[..., 0] * 2",
        f"{x}.sub_({x}[..., :3].sum(-1, keepdim=True))",
    )


def histogram(b, x):
    cells, terms = b.jumps(f"({b.like(x)}.flatten().long() % 3)"), f"{x}.flatten()"
    return b.define(f"{x}.new_ones(3).index_add_(0, {cells}, {terms}).index_add_(0, 2 - {cells}, {terms} * 2)")


def complex_number(b, x):
    z, w = (name if b[name].is_complex() else f"({name} * (1 - 2j))" for name in (x, b.operand(x)))
    exact = (f"{z} * {w}.conj()", f"{z} - 2j * {w}", f"({z} * {w}).{b.one_of('real', 'imag')}", f"{z}.conj()", z)
    if b.chance(75):
        return b.define(b.one_of(*exact, f"torch.view_as_real({z})", f"torch.complex({x}, {b.like(x)})"))
    return b.define(b.rounds(b.one_of(f"{z} / (2 + 1j)", f"({z} + 0.1j).abs()", f"({z} / 64).exp()")))


_STATEMENTS = {stencil: 5, interior: 3, assembled: 4, vectors: 3, tiny_product: 4, by_component: 2}
_STATEMENTS |= {histogram: 1, complex_number: 4}


def simulation_statement(b):
    return b.weighted(_STATEMENTS)(b, b.tensor())
