"""The table of torch's quirks.

To add one, write an entry here and a probe of the same name in tests/quirks/probes.py. The probe shows stock torch
misbehaving, so it fails once the entry can go. `Remedy` says which stage acts on an entry, and what its `fix` is.
"""

import operator
from typing import Any

import torch

from ..compat.schemas import is_foreach, is_pointwise, writes_a_list, written_parameters
from . import dtypes, dynamo_graph, meta_fixups, python_kernels, refusals, strides, symbolic_floats
from .quirk import Quirk, Remedy

aten, prims = torch.ops.aten, torch.ops.prims


def _aten(names: str) -> list[Any]:
    return [operator.attrgetter(name)(aten) for name in names.split()]


_SAFE_VIEWS = {
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten.unsafe_chunk.default: aten.chunk.default,
    aten._unsafe_view.default: aten.view.default,
}
_UPSAMPLING = _aten("""
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
""")
_UPSAMPLING_BACKWARD = [getattr(aten, f"{packet.__name__}_backward").default for packet in _UPSAMPLING]
_NORMS = _aten("""
    native_layer_norm.default native_layer_norm_backward.default native_group_norm.default
    native_group_norm_backward.default native_batch_norm.default native_batch_norm_backward.default
    _native_batch_norm_legit.default _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional.default
    _native_batch_norm_legit_no_training.default _batch_norm_no_update.default
""")

# fmt: off
QUIRKS = (
    # Views and aliases
    # Their schemas deny that the result aliases the input, so functionalization loses a write through it.
    Quirk("unsafe_views", _SAFE_VIEWS, Remedy.SAFE_VIEW, _SAFE_VIEWS.get),
    # These schemas deny it too, and no safe form exists.
    Quirk("undeclared_aliases", _aten("set lift"), Remedy.UNDECLARED_ALIAS),
    # Functionalization loses, misplaces or refuses a write through one of these views.
    Quirk("views_without_inverse", _aten("as_strided as_strided_ expand unfold _reshape_alias"),
          Remedy.SCATTER_BY_ADDRESS),
    # Eager scatters into a dense copy of a broadcast tensor, and the fake kernels keep the overlap.
    Quirk("scatter_into_broadcast", _aten("slice_scatter select_scatter diagonal_scatter as_strided_scatter"),
          Remedy.META_FIXUP, meta_fixups.scatter_into_broadcast, before="2.14"),

    # In grad mode, the backward of a scattered product reads a flag back, only to refuse a second derivative later.
    Quirk("zeros_in_scattered_products", [aten._local_scalar_dense.default], Remedy.META_FIXUP,
          meta_fixups.zeros_in_scattered_products),

    # Writes
    # The source may be a number, which the trace keeps although the schema says a tensor.
    Quirk("copy_of_a_number", [aten.copy_.default], Remedy.META_FIXUP, meta_fixups.copy_of_a_number),
    # Functionalization has no rule for these two.
    Quirk("polygamma_in_place", [aten.polygamma_.default], Remedy.META_FIXUP, meta_fixups.polygamma_in_place),
    Quirk("copy_to", [prims.copy_to.default], Remedy.SUBSTITUTE, aten.copy_.default),
    # Its rules for the fused optimizers and AMP's unscaling copy every list, and fail on an empty one.
    Quirk("fused_optimizers", lambda op: len(written_parameters(op)) > 1 and writes_a_list(op, as_out=False),
          Remedy.RUN_ON_COPIES),
    # The real kernels write by calling in-place operators, which bump version counters. The fake ones bump none.
    Quirk("versions_of_lists", lambda op: is_foreach(op) or writes_a_list(op, as_out=True), Remedy.BUMP_VERSIONS),
    # The trace never fills `out`.
    Quirk("matrix_rank_with_out", ["linalg_matrix_rank"], Remedy.REFUSE_CALL, refusals.given_out),

    # Norms
    # In training they update their running statistics, although their schemas deny it.
    Quirk("batch_norm_writes", _aten("native_batch_norm.default cudnn_batch_norm.default miopen_batch_norm.default"),
          Remedy.UNDECLARED_WRITES, lambda named: ["running_mean", "running_var"] if named["training"] else []),
    # Given `out`, the trace hides that write.
    Quirk("batch_norm_with_out", ["native_batch_norm"], Remedy.REFUSE_CALL, refusals.given_out),
    # Functionalization takes it for a write even in evaluation.
    Quirk("batch_norm_in_evaluation", [aten._native_batch_norm_legit.default],
          Remedy.SUBSTITUTE, meta_fixups.batch_norm_by_mode),
    # The fake statistics do not always have the real ones' type.
    Quirk("batch_norm_with_update", [aten._batch_norm_with_update.default],
          Remedy.META_FIXUP, meta_fixups.batch_norm_with_update, device="cpu"),
    # Given half precision and float32 parameters, the real statistics are float32, and the fake ones are not.
    Quirk("norms_of_mixed_types", _NORMS, Remedy.META_FIXUP, meta_fixups.norm_of_mixed_types, device="cpu"),
    # The kernel normalises half precision with the mean and the inverse deviation as it has stored them.
    Quirk("group_norm_rounding", [aten.native_group_norm], Remedy.ROUND_STATISTICS, device="cuda", before="2.13"),

    # Random numbers
    # The pure form draws for a contiguous tensor, which puts the numbers in other places.
    Quirk("bernoulli_in_place", [aten.bernoulli_.float], Remedy.META_FIXUP, meta_fixups.bernoulli_in_place),
    # Eager draws other numbers for a tensor with gaps than for the copy that the pure form fills.
    Quirk("normal_with_gaps", [aten.normal_.default], Remedy.REFUSE_OPERATOR, refusals.normal_with_gaps),
    # A sample has the type of its mean, and the fake kernel promotes that with the deviation's.
    Quirk("normal_of_mixed_types", [aten.normal.Tensor_Tensor], Remedy.META_FIXUP, meta_fixups.normal_of_mixed_types),
    # The trace draws numbers for a dropout of everything, and eager draws none.
    Quirk("dropout_of_everything", ["dropout"], Remedy.REWRITE_GRAPH, dynamo_graph.replace_total_dropout),
    # Eager takes `train=None` for training. The fake kernel returns its input, and later readers get the result.
    Quirk("dropout_without_a_mode", [aten.native_dropout.default], Remedy.META_FIXUP, meta_fixups.native_dropout),
    # A dropout that returns its input is traced as a copy.
    Quirk("dropout_of_nothing", ["dropout"], Remedy.REWRITE_GRAPH, dynamo_graph.remove_idle_dropout, before="2.14"),

    # Upsampling and the shrink activations
    # The Python dispatcher decomposes upsampling above autograd, which makes backward a slow scatter for each corner.
    Quirk("upsampling_decomposed", [overload for packet in _UPSAMPLING for overload in (packet.vec, packet.default)],
          Remedy.PYTHON_KERNELS, python_kernels.upsampling),
    # Some of the fake kernels of its backward refuse symbolic sizes.
    Quirk("upsampling_backward", _UPSAMPLING_BACKWARD, Remedy.PYTHON_KERNELS, python_kernels.upsampling_backward),
    # The Python dispatcher decomposes these too, and a NaN then gets another gradient.
    Quirk("shrinks_decomposed", _aten("hardshrink.default softshrink.default"),
          Remedy.PYTHON_KERNELS, python_kernels.below_autograd),
    # The fake kernels refuse symbolic sizes.
    Quirk("shrinks_backward", _aten("hardshrink_backward.default softshrink_backward.default"),
          Remedy.META_FIXUP, meta_fixups.shrink_backward),

    # Shapes
    # The fake results have the wrong strides, and the wrong shapes if `dim` is negative or they are not asked for.
    Quirk("unique_along_a_dimension", _aten("unique_consecutive.default unique_dim.default"),
          Remedy.META_FIXUP, meta_fixups.unique),
    # The fast sum returns no `offset2bag`, which the fake kernel overlooks for bfloat16.
    Quirk("embedding_bag", [aten._embedding_bag.default], Remedy.META_FIXUP, meta_fixups.embedding_bag, device="cpu"),

    # Types
    # A bool to the power of a bool stays a bool, and is traced as an integer.
    Quirk("power_of_bools", _aten("pow.Tensor_Scalar _foreach_pow.Scalar _foreach_pow.ScalarList"),
          Remedy.META_FIXUP, meta_fixups.power_of_bools),
    # Fake kernels promote floats of several types, where some real ones return the first operand's type.
    Quirk("promoted_floats", dtypes.can_probe, Remedy.EAGER_DTYPE, dtypes.result_type),
    # Fake kernels take types that the real ones refuse, such as integers for `gelu`.
    Quirk("lenient_fake_kernels", dtypes.can_probe, Remedy.LEAVE_TO_ATEN, dtypes.kernel_refuses),
    # A quantized result is traced as a float tensor.
    Quirk("quantized_results", _aten("""
          quantize_per_tensor quantize_per_tensor_dynamic quantize_per_channel _make_per_tensor_quantized_tensor
          _make_per_channel_quantized_tensor _empty_affine_quantized _empty_per_channel_affine_quantized
          """), Remedy.REFUSE_OPERATOR, refusals.quantizes),

    # Strides
    # Many fake kernels are chains of other operators, and order the dimensions as the last of those does. The real
    # kernel is asked on the CPU, so an operator belongs in the third entry unless a GPU gives the same strides.
    Quirk("pointwise_strides", is_pointwise, Remedy.EAGER_STRIDES, strides.as_probed),
    Quirk("strides", _aten("""
          binary_cross_entropy floor_divide index isin nll_loss2d_forward normal poisson _standard_gamma
          upsample_bilinear2d upsample_trilinear3d
          """), Remedy.EAGER_STRIDES, strides.as_probed),
    Quirk("strides_on_cpu", _aten("""
          native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update
          channel_shuffle native_channel_shuffle index_fill log_sigmoid_forward max_pool3d_with_indices
          native_group_norm rrelu_with_noise reflection_pad3d replication_pad3d
          """), Remedy.EAGER_STRIDES, strides.as_probed, device="cpu"),
    Quirk("padded_channels_last", _aten("reflection_pad2d replication_pad2d"),
          Remedy.EAGER_STRIDES, strides.as_probed, device="cpu", before="2.14"),
    # The real kernel joins two slices, which keeps channels last. The fake result is contiguous.
    Quirk("roll_of_channels_last", [aten.roll.default], Remedy.META_FIXUP, meta_fixups.roll, device="cpu"),
    # The real result is contiguous, and the fake kernel keeps channels last, as the CPU does.
    Quirk("contiguous_unshuffle", [aten.pixel_unshuffle.default],
          Remedy.EAGER_STRIDES, strides.contiguous, device="cuda"),
    # The kernel permutes and calls `contiguous`, which returns the input's memory if no channel moves.
    Quirk("idle_channel_shuffle", [aten.channel_shuffle.default],
          Remedy.REFUSE_OPERATOR, refusals.idle_channel_shuffle, device="cuda"),

    # Python's operators, autograd and control flow
    # Torch's algebra takes a power of two beyond 64 bits for infinite, which spoils `n << 64` and `n >> 64`.
    Quirk("long_shifts", ["lshift", "ilshift", "rshift", "irshift"],
          Remedy.REWRITE_GRAPH, dynamo_graph.replace_long_shifts),
    # It also divides floats by the rules for integers: `t % 1` is 0, and `t // 0.1` is the floor of a rounded quotient.
    Quirk("float_remainders", ["mod", "imod", "floordiv", "ifloordiv"],
          Remedy.REWRITE_GRAPH, dynamo_graph.specialize_float_remainders),
    # A float that is computed from a symbolic integer gets that integer in float32, and a remainder raises.
    Quirk("floats_of_integers", symbolic_floats.overloads("add sub mul div", "Tensor", "out"),
          Remedy.META_FIXUP, symbolic_floats.arithmetic),
    # So it does here, and a scalar or integer tensor is compared with any symbolic float in float64.
    Quirk("comparisons_with_floats", symbolic_floats.overloads("lt le gt ge eq ne", "Scalar", "Scalar_out"),
          Remedy.META_FIXUP, symbolic_floats.comparison),
    # Under the graph's own `inference_mode`, functionalization fails on any view of an input.
    Quirk("inference_mode", ["_enter_inference_mode"], Remedy.REWRITE_GRAPH, dynamo_graph.replace_inference_mode),
    # It fails in a nested body too, which that rewrite does not reach.
    Quirk("nested_inference_mode", ["_enter_inference_mode"],
          Remedy.REFUSE_CALL, lambda node: "a nested body enters inference mode"),
    # Dynamo inlines an autograd function's forward, and so ignores its `jvp`.
    Quirk("ignored_jvp", ["_make_dual"], Remedy.RUN_IN_PYTHON, refusals.ignored_jvp),
    # Torch requires that the results of a body share no memory, yet its backward saves a carry uncopied.
    Quirk("scan_saves_carries", ["scan"], Remedy.REWRITE_BODY, dynamo_graph.with_distinct_results),
    # Eager raises these only if backward runs, and AOTAutograd at once. Neither has a class of its own.
    Quirk("overwritten_saved_tensor", ["modified by an inplace operation"],
          Remedy.REFUSE_ERROR, "it overwrites a tensor that its backward pass needs"),
    Quirk("missing_derivative", ["is not implemented"], Remedy.REFUSE_ERROR, "one of its operators has no derivative"),
)
# fmt: on
