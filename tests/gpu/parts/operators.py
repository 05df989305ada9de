"""One of PyTorch's samples in each variant and three dtypes, for operators of each family that mutsafe lowers."""

import collections
import logging

from tests.operators.judge import Settings, judge_operator
from tests.support.haste import hasten_dynamo

from ..results import Outcome
from .torch_worker import TorchWorker

_OPERATORS = """
    add mul div.no_rounding_mode div.floor_rounding div.trunc_rounding remainder fmod pow lerp addcdiv clamp where
    maximum bitwise_left_shift exp log1p rsqrt tanh sigmoid erf round sin to _foreach_addcmul _foreach_div _foreach_norm
    nn.functional.gelu nn.functional.silu nn.functional.softplus nn.functional.dropout
    full_like arange cat constant_pad_nd roll flip tril masked_fill
    gather __getitem__ index_select index_put index_add index_copy scatter scatter_add scatter_reduce.amax slice_scatter
    sum mean prod amax argmax any max.reduction_with_dim var_mean logsumexp linalg.vector_norm cumsum softmax
    log_softmax nn.functional.embedding nn.functional.cross_entropy nn.functional.smooth_l1_loss
    nn.functional.rms_norm nn.functional.group_norm nn.functional.batch_norm nn.functional.linear nn.functional.conv2d
    nn.functional.layer_norm nn.functional.avg_pool2d nn.functional.adaptive_avg_pool2d
    nn.functional.interpolate.bilinear nn.functional.interpolate.nearest nn.functional.scaled_dot_product_attention
"""


def serve(connection):
    worker = TorchWorker(connection)
    logging.disable(logging.ERROR)  # Torch logs every error that it raises.
    hasten_dynamo()
    device, values = worker.settings.device, worker.settings.values
    settings = Settings(device=device, values=values, dtypes=("float32", "bfloat16", "int64"), limit=1)
    worker.serve(_OPERATORS.split(), lambda operator: _run(operator, settings))


def _run(operator, settings):
    report = judge_operator(operator, settings)
    counts = collections.Counter(verdict.outcome for verdict in report.verdicts)
    data = {"samples": dict(counts), "kernels": report.kernels}
    data["not_the_same"] = [f"{v.outcome}: {v.case} {v.detail}" for v in report.verdicts if v.outcome != "same"]
    if failed := [verdict for verdict in report.verdicts if verdict.outcome == "failed"]:
        summary = f"{len(failed)} of {counts.total()} samples, first {failed[0].case} {failed[0].detail}"
        return Outcome("failed", summary, "\n".join(f"{v.case} {v.detail}\n{v.traceback}" for v in failed), data)
    if not counts["same"]:
        return Outcome("skipped", "no sample could be compared", data=data)
    return Outcome("passed", data=data)
