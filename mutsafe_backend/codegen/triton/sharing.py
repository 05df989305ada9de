"""One launch for many kernels of one text, such as an optimizer's update of each of its tensors.

Every kernel's arguments travel as parameters of the launch. A table in device memory would need a
copy from the host, which a CUDA graph cannot capture.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ...runtime.triton_devices import Variant

_PARAMETER_BYTES = 4000  # Of the 4096 that every GPU takes; Triton adds a few of its own.
_MOST_KERNELS = 48  # Each program looks through all of them for its own.
_MOST_PROGRAMS = (1 << 31) - 1

# A number of programs, and the arguments that they take.
Work = tuple[int, list[Any]]


def shared_launches(variant: Variant, work: Sequence[Work]) -> Iterator[tuple[Variant, int, list[Any]]]:
    """Few launches, all of one variant, that do all of `work`."""
    room = min(_MOST_KERNELS, _PARAMETER_BYTES // (8 * (len(variant.types) + 1)))
    if len(work) == 1 or room < 2 or sum(programs for programs, _ in work) > _MOST_PROGRAMS:
        yield from ((variant, programs, args) for programs, args in work)
        return
    slots = -(-len(work) // -(-len(work) // room))
    for start in range(0, len(work), slots):
        part = list(work[start : start + slots])
        total, joined = 0, []
        for programs, args in part + [(0, part[-1][1])] * (slots - len(part)):
            joined += [*args, total]
            total += programs
        yield _with_slots(variant, slots), total, joined


@functools.lru_cache(maxsize=256)
def _with_slots(variant: Variant, slots: int) -> Variant:
    """A variant that takes the arguments and the first program of each of `slots` kernels, in order."""
    name = f"{variant.name}_x{slots}"
    chosen = [*(f"a{n}" for n in range(len(variant.types))), "first"]
    given = [", ".join(f"{parameter}_{slot}" for parameter in chosen) for slot in range(slots)]
    constants = [f"C{n}" for n in range(len(variant.constants) - 1)]
    lines = ["", "", "@triton.jit", f"def {name}(", *(f"    {parameters}," for parameters in given)]
    lines += [*(f"    {constant}: tl.constexpr," for constant in constants), "):"]
    lines += [f"    {', '.join(chosen)} = {given[0]}"]
    for slot in range(1, slots):
        lines += [f"    if tl.program_id(0) >= first_{slot}:", f"        {', '.join(chosen)} = {given[slot]}"]
    lines += [f"    {variant.name}({', '.join([*chosen, *constants])})", ""]
    return variant._replace(
        text=variant.text + "\n".join(lines),
        name=name,
        types=(*variant.types, "i32") * slots,
        divisors=(*variant.divisors, 1) * slots,
        constants=variant.constants[1:],
    )
