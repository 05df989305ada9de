"""One launch for many kernels of one text, such as an optimizer's update of each of its tensors.

Every kernel's arguments travel as parameters of the launch. A table in device memory would need a
copy from the host, which a CUDA graph cannot capture.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ...runtime.triton_devices import Variant

_PARAMETER_BYTES = 4000  # Of the 4096 that every GPU takes; Triton adds a few of its own.
# A program looks through all the parameters for its own. That takes as long as a block's work, so where
# there are many of both, it takes several blocks.
_FEW_KERNELS, _MOST_BLOCKS, _PLENTY_OF_PROGRAMS = 4, 8, 4096
_MOST_PROGRAMS = (1 << 31) - 1

# A number of programs, and the arguments that they take.
Work = tuple[int, list[Any]]


def shared_launches(variant: Variant, work: Sequence[Work]) -> Iterator[tuple[Variant, int, list[Any]]]:
    """Few launches, all of one variant, that do all of `work`."""
    # Each kernel's parameters, the two that say which programs are its own, and padding.
    room = _PARAMETER_BYTES // (sum(4 if name == "i32" else 8 for name in variant.types) + 12)
    if len(work) == 1 or room < 2 or sum(programs for programs, _ in work) > _MOST_PROGRAMS:
        yield from ((variant, programs, args) for programs, args in work)
        return
    slots = -(-len(work) // -(-len(work) // room))
    most_blocks = _MOST_BLOCKS if slots > _FEW_KERNELS else 1
    for start in range(0, len(work), slots):
        part = list(work[start : start + slots])
        blocks_each = min(max(sum(blocks for blocks, _ in part) // _PLENTY_OF_PROGRAMS, 1), most_blocks)
        programs, joined = 0, []
        for blocks, args in part + [(0, part[-1][1])] * (slots - len(part)):
            joined += [*args, programs, blocks]
            programs += -(-blocks // blocks_each)
        yield _with_slots(variant, slots), programs, [*joined, blocks_each]


@functools.lru_cache(maxsize=256)
def _with_slots(variant: Variant, slots: int) -> Variant:
    """A variant that takes the arguments, the first program and the number of blocks of each of `slots` kernels."""
    name = f"{variant.name}_x{slots}"
    arguments = [f"a{n}" for n in range(len(variant.types))]
    chosen = [*arguments, "first", "blocks"]
    given = [", ".join(f"{parameter}_{slot}" for parameter in chosen) for slot in range(slots)]
    constants = [f"C{n}" for n in range(len(variant.constants) - 1)]
    lines = ["", "", "@triton.jit", f"def {name}(", *(f"    {parameters}," for parameters in [*given, "blocks_each"])]
    lines += [*(f"    {constant}: tl.constexpr," for constant in constants), "):"]
    lines += [f"    {', '.join(chosen)} = {given[0]}"]
    for slot in range(1, slots):
        lines += [f"    if tl.program_id(0) >= first_{slot}:", f"        {', '.join(chosen)} = {given[slot]}"]
    lines += [
        "    begin = (tl.program_id(0) - first) * blocks_each",
        "    for block in range(begin, begin + tl.minimum(blocks_each, blocks - begin)):",
        f"        {variant.name}({', '.join([*arguments, 'block - tl.program_id(0)', *constants])})",
    ]
    return variant._replace(
        text=variant.text + "\n".join([*lines, ""]),
        name=name,
        types=(*(*variant.types, "i32", "i32") * slots, "i32"),
        divisors=(*(*variant.divisors, 1, 1) * slots, 1),
        constants=variant.constants[1:],
    )
