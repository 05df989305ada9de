"""Draws whole programs."""

import contextlib
import warnings
from dataclasses import replace

from hypothesis import strategies

from .builder import EAGER_REFUSALS, Builder, Draw, Unrepeatable, Unsuitable
from .inputs import draw_call, draw_inputs, draw_sizes
from .prelude import observe
from .program import Program
from .pure import pure_statement
from .simulations import simulation_statement
from .undefined import RefuseUndefined, overlap
from .views import view_statement
from .writes import bad_index_statements, write_statement

_STATEMENTS = {write_statement: 9, pure_statement: 6, view_statement: 5, simulation_statement: 6}
_MOST_ATTEMPTS = 30


def programs():
    """The Hypothesis strategy."""
    return strategies.randoms(use_true_random=False).map(generate).filter(lambda program: program is not None)


def generate(random, order=1):
    """A program that eager runs to a defined result, or None if these choices lead to none."""
    with warnings.catch_warnings(), contextlib.suppress(Unrepeatable):
        warnings.simplefilter("error", UserWarning)  # What torch has deprecated counts as refused.
        return _generate(random, order)
    return None


def _generate(random, order):
    draw = Draw(random)
    training, dynamic = draw.chance(25) or order > 1, draw.chance(15)
    inputs, sizes = draw_inputs(draw, training), draw_sizes(draw)
    first_call = draw_call(draw, inputs, sizes, sharing=25)
    builder = Builder(random, first_call, [each.name for each in inputs])
    _draw_statements(builder, draw.between(2, 8))
    computed = builder.names[len(inputs) :]
    results = [name for name in builder.names if draw.chance(45 if name in computed else 10) or name in computed[-1:]]
    program = Program(
        statements=tuple(builder.statements),
        results=tuple(results),
        calls=(first_call,),
        dynamic=dynamic,
        training=training,
        tolerance=1e-4 + 1e-5 * builder.largest_value,
        order=order,
    )
    if not program.statements or not is_defined(program):
        return None

    # Each variation is kept if eager allows it.
    variations = []
    if training and draw.chance(35):
        variations.append(lambda p: replace(p, calls=(replace(first_call, overwritten=(draw.one_of(*inputs).name,)),)))
    if draw.chance(40):
        variations.append(lambda p: replace(p, calls=(*p.calls, draw_call(draw, inputs, sizes, sharing=60))))
    if dynamic:
        larger = {letter: size + 2 for letter, size in sizes.items()}
        variations.append(lambda p: replace(p, calls=(*p.calls, draw_call(draw, inputs, larger, sharing=10))))
    if draw.chance(4):
        variations.append(lambda p: _with_bad_index(p, builder))
    for vary in variations:
        with contextlib.suppress(Unsuitable):
            varied = vary(program)
            program = varied if is_defined(varied) else program
    return program


def on_device(program, device):
    """The program for another device, without the call that passes a bad index, which a GPU would not survive."""
    if device == "cpu":
        return program
    calls = program.calls[1:] if "bad" in dict(program.calls[0].arguments) else program.calls
    return replace(program, calls=calls, device=device)


def is_defined(program):
    """Whether eager runs it to a defined result. It runs on the CPU, where a bad index does no harm."""
    f, calls = program.load()

    def checked(**arguments):
        with RefuseUndefined():
            return f(**arguments)

    try:
        for call in calls:
            observe(checked, call)
            if program.training:
                # Under a dispatch mode autograd misses the writes of foreach operators.
                observe(f, call, program.order)
    except (*EAGER_REFUSALS, NameError):  # Shrinking leaves names undefined.
        return False
    return True


def has_overlapping_inputs(program):
    for call in program.load()[1]:
        arguments = list(call()[0].values())
        if any(overlap(first, second) for n, first in enumerate(arguments) for second in arguments[:n]):
            return True
    return False


def _draw_statements(builder, count):
    for _ in range(_MOST_ATTEMPTS):
        if len(builder.statements) == count:
            return
        # Drawing evaluates views to learn their shapes, which eager may refuse.
        with contextlib.suppress(Unsuitable, *EAGER_REFUSALS):
            builder.attempt(builder.weighted(_STATEMENTS)(builder))


def _with_bad_index(program, builder):
    """Add a first call with an index out of range. The calls after it must work as usual."""

    def passing(call, index):
        return replace(call, arguments=(*call.arguments, ("bad", f"torch.tensor([0, {index}])")))

    refused = passing(program.calls[0], builder.one_of(10**6, -(10**6), 2**40))
    return replace(
        program,
        statements=(*program.statements, *bad_index_statements(builder)),
        results=(*program.results, "last"),
        calls=(refused, *(passing(call, 1) for call in program.calls)),
    )
