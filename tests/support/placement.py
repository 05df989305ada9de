"""The tests that some runs cannot serve, by the start of their names, each with the reason."""

_FATAL = "it passes a bad index or a zero divisor; on a GPU the first ends the process and the second does not raise"
_SWEEP = "`python -m {} --device cuda` does that, in processes that a device assert may end"

# Tests of whole programs that keep CPU tensors whatever `--device` says.
ON_CPU = {
    "tests/conformance/test_bad_indices.py": _FATAL,
    "tests/conformance/test_numerics.py::test_integer_division": _FATAL,
    "tests/conformance/test_distributed.py": "its ranks talk through gloo",
    "tests/conformance/test_higher_order.py::test_flex_attention": "it builds its mask on the CPU",
    "tests/fuzz/": _SWEEP.format("tests.fuzz"),
    "tests/operators/": _SWEEP.format("tests.operators"),
    "tests/runtime/": "it is about the host's memory and threads, and a default device holds for one thread only",
}

# Tests that `--no-values` skips.
NEEDS_VALUES = {
    "tests/triton/test_gpu.py::test_a_call_uses_the_current_stream": "a kernel must keep the stream busy",
    "tests/triton/test_gpu.py::test_a_tensor_of_more_elements": "it reads single elements",
    "tests/triton/test_gpu.py::test_a_bad_index": "a kernel must read the index",
}


def reason_in(table, test_name):
    return next((reason for start, reason in table.items() if test_name.startswith(start)), None)
