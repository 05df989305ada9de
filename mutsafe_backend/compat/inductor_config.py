"""The names in Inductor's configuration, which torch loads without Inductor's compiler."""

import functools

from torch._inductor import list_options


@functools.cache
def inductor_option_names() -> frozenset[str]:
    return frozenset(list_options())
