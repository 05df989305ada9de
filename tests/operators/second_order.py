"""Runs `gradgradcheck` through compiled functions on PyTorch's operator samples, and exits with 1 if any fails."""

import argparse
import collections
import fnmatch
import logging
import random
import sys
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.options import TARGETS
from tests.support import Compiler
from tests.support.haste import hasten_dynamo

from .database import OPERATORS, samples_of

OUTCOMES = {
    "passed": "under `strict`, with the second order compiled",
    "untraceable": "Dynamo cannot make one graph of it",
    "uncompiled": "its forward pass runs uncompiled, and passes so",
    "excepted": "it raises, for a reason that is listed here",
    "failed": "wrong, or raised",
}
# By operator, words from the error and its cause.
EXCEPTIONS = {
    "masked_select": ("Runtime assertion", "Torch's bound is too low for a mask that is larger than its tensor."),
}


def checked_samples(operator, *, target, limit, seed=0):
    """The name, outcome and error of up to `limit` samples on which eager passes."""
    entry = OPERATORS[operator]
    if not (entry.supports_autograd and entry.supports_gradgrad and torch.float64 in entry.supported_dtypes("cpu")):
        return
    samples = samples_of(entry, torch.float64, seed, requires_grad=True)
    random.Random(f"{seed} {operator}").shuffle(samples)
    samples.sort(key=lambda sample: max(map(torch.numel, _inputs(sample)), default=0) < 2)  # Scalars say little.
    for sample in samples:
        if limit and not _error(entry, sample, lambda function, **_: function):
            limit -= 1
            yield sample.name, *_outcome(entry, sample, target)


def _outcome(entry, sample, target):
    with recording() as compilations:
        error = _error(entry, sample, Compiler(target=target, strict=True))
    if error is None:
        return "passed" if compilations else "untraceable", ""
    if isinstance(error, torch._dynamo.exc.TorchDynamoException) and not hasattr(error, "inner_exception"):
        return "untraceable", error
    if not compilations and "under `strict`" in str(error) and not _error(entry, sample, Compiler(target=target)):
        return "uncompiled", error
    is_listed = entry.full_name in EXCEPTIONS and EXCEPTIONS[entry.full_name][0] in repr(error)
    return "excepted" if is_listed else "failed", error


def _inputs(sample):
    return [each for each in tree_leaves((sample.args, sample.kwargs)) if getattr(each, "requires_grad", False)]


def _error(entry, sample, compile):
    torch._dynamo.reset_code_caches()
    operator = compile(lambda *args, **kwargs: entry.op(*args, **kwargs), fullgraph=True, dynamic=False)
    leaves, structure = tree_flatten((sample.args, sample.kwargs))

    def function(*inputs):
        torch.manual_seed(0)
        # Autograd can reach a leaf at no cost. Any other input is gone by the time of the second derivative.
        given = (each.clone() for each in inputs)
        args, kwargs = tree_unflatten(
            [next(given) if getattr(x, "requires_grad", False) else x for x in leaves], structure
        )
        results = tree_leaves(entry.gradcheck_wrapper(operator, *args, **kwargs))
        return tuple(each for each in results if getattr(each, "requires_grad", False))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.manual_seed(0)
            torch.autograd.gradgradcheck(function, _inputs(sample), nondet_tol=1e-12, fast_mode=True)
        except Exception as error:
            return error
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.operators.second_order", description=__doc__)
    parser.add_argument("--operator", nargs="+", default=["*"], help="names, or patterns such as 'nn.functional.*'")
    parser.add_argument("--target", choices=TARGETS, default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=int, default=sys.maxsize, help="samples for each operator")
    given = parser.parse_args()
    logging.disable(logging.ERROR)  # Torch logs every error that it raises.
    hasten_dynamo()
    totals = collections.Counter()
    for operator in dict.fromkeys(name for pattern in given.operator for name in fnmatch.filter(OPERATORS, pattern)):
        for name, outcome, error in checked_samples(operator, target=given.target, limit=given.limit, seed=given.seed):
            totals[outcome] += 1
            print(f"{outcome}: {operator} [{name}] {' '.join(repr(error).split())[:300] if error else ''}", flush=True)
    for outcome, meaning in OUTCOMES.items():
        print(f"{totals[outcome]:8} {outcome}: {meaning}")
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
