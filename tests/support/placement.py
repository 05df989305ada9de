"""The tests that some runs cannot serve, by the start of their names, each with the reason."""

_FATAL = "it passes a bad index or a zero divisor; on a GPU the first ends the process and the second does not raise"
_BRANCH = "it branches on a kernel's result"
_DEVIATION = "eager checks that a computed deviation is not negative"
_INDEX = "it takes a view at a position that a kernel computes"
_MASK = "a mask decides a size"
_NO_CUDA_KERNEL = "eager has no CUDA kernel for one of its operators"
_SOLVER = "torch acts on the status that cuSOLVER computes"
_SWEEP = "`python -m {} --device cuda` does that, in processes that a device assert may end"

# Tests of whole programs that keep CPU tensors whatever `--device` says.
ON_CPU = {
    "tests/conformance/test_bad_indices.py": _FATAL,
    "tests/conformance/test_numerics.py::test_integer_division": _FATAL,
    "tests/conformance/test_distributed.py": "its ranks talk through gloo",
    "tests/conformance/test_higher_order.py::test_flex_attention": "it builds its mask on the CPU",
    "tests/conformance/test_metadata_writes.py::test_out_arguments_are_resized": _NO_CUDA_KERNEL,
    "tests/conformance/test_operator_schemas.py::test_a_list_given_as_out": "on CUDA, eager forgets the versions",
    "tests/derivatives/test_safety.py::test_two_zeros": "on a GPU its assertion ends the process",
    "tests/fuzz/": _SWEEP.format("tests.fuzz"),
    "tests/operators/": _SWEEP.format("tests.operators"),
    "tests/triton/test_programs.py::test_scattered_extrema_keep_a_nan_of_either_sign[torch.bool": _NO_CUDA_KERNEL,
    "tests/runtime/": "it is about the host's memory and threads, and a default device holds for one thread only",
}

# Tests that `--no-values` skips.
NEEDS_VALUES = {
    "tests/conformance/test_dynamic_shapes.py::test_data_dependent_shapes": _MASK,
    "tests/conformance/test_dynamic_shapes.py::test_moe_index_add": _MASK,
    "tests/conformance/test_higher_order.py::test_cond": _BRANCH,
    "tests/conformance/test_higher_order.py::test_while_loop": _BRANCH,
    "tests/conformance/test_returned_views.py::test_graph_breaks": _BRANCH,
    "tests/conformance/test_returned_views.py::test_view_at_a_position_that": _INDEX,
    "tests/conformance/test_layouts.py::test_operators_whose_fake_results": "`isin` counts the distinct elements",
    "tests/conformance/test_metadata_writes.py::test_out_arguments_of_composite": _SOLVER,
    "tests/conformance/test_metadata_writes.py::test_an_out_argument_that_torch": _SOLVER,
    "tests/conformance/test_meta_fixups.py::test_a_normal_sample_has": _DEVIATION,
    "tests/conformance/test_meta_fixups.py::test_samples_for_transposed": _DEVIATION,
    "tests/conformance/test_numerics.py::test_half_precision_rounds_inside": "it reads a kernel's rounding",
    "tests/derivatives/test_orders.py::test_the_second_derivative_once_the_inputs_are_gone[linalg": _SOLVER,
    "tests/derivatives/test_safety.py::test_what_is_impossible": "it compares a gradient itself",
    "tests/derivatives/test_zero_gradients.py::test_an_infinite": "it looks for a NaN",
    "tests/cuda/test_replay.py::test_large_results_are_not_worth_copying[cuda]": "it reads a sum",
    "tests/cuda/test_replay.py::test_explain_says_why_a_graph_is_not_captured[cuda-<lambda>-aten.non": _MASK,
    "tests/triton/test_programs.py::test_adamw": "eager divides by a count of steps that a kernel advances",
    "tests/conformance/test_models.py::test_generate_static_cache": _BRANCH,
    "tests/conformance/test_numerics.py::test_complex": "the stub has no cuFFT",
    "tests/conformance/test_returned_views.py::test_views_at_a_local_counter": _INDEX,
    "tests/cuda/test_replay.py::test_captures_are_bounded_and_unused_ones_make_way[cuda]": "it reads single elements",
    "tests/quirks/test_table.py::test_torch_has_the_quirk[group_norm_rounding]": "it reads a kernel's rounding",
    "tests/schedule/test_flash_attention.py::test_half_precision": "it measures an error",
    "tests/triton/test_gpu.py::test_a_call_uses_the_current_stream": "a kernel must keep the stream busy",
    "tests/triton/test_gpu.py::test_a_tensor_of_more_elements": "it reads single elements",
    "tests/triton/test_gpu.py::test_a_bad_index": "a kernel must read the index",
    "tests/triton/test_programs.py::test_a_size_from_data": _MASK,
}


def reason_in(table, test_name):
    return next((reason for start, reason in table.items() if test_name.startswith(start)), None)
