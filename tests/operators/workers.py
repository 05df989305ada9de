"""Judges operators in child processes, so that a crash or a hang costs one operator and not the run."""

import logging
import multiprocessing
import signal
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait

import torch

from tests.support.devices import start_method, turn_off_tf32
from tests.support.haste import hasten_dynamo

from .judge import Report, Verdict, judge_operator


def judge_all(operators, settings, *, jobs, patience):
    """Yield each operator with its Report, in the order in which they finish."""
    waiting, idle, busy = list(reversed(operators)), [], {}
    while waiting or busy:
        while waiting and len(busy) < jobs:
            worker, operator = idle.pop() if idle else _new_worker(settings), waiting.pop()
            busy[worker.submit(_judge_in_time, operator, settings, patience)] = worker, operator
        for future in wait(busy, return_when=FIRST_COMPLETED).done:
            worker, operator = busy.pop(future)
            if error := future.exception():
                worker.shutdown()
                yield operator, Report([Verdict(operator, "failed", f"crashed or hung: {error!r}")])
            else:
                idle.append(worker)
                yield operator, future.result()
    for worker in idle:
        worker.shutdown()


def _new_worker(settings):
    return ProcessPoolExecutor(1, multiprocessing.get_context(start_method(settings.device)), _prepare)


def _prepare():
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)  # Torch logs every error that it raises.
    hasten_dynamo()
    turn_off_tf32()


def _judge_in_time(operator, settings, patience):
    signal.alarm(patience)
    report = judge_operator(operator, settings)
    signal.alarm(0)
    return report
