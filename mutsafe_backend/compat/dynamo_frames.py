"""What Dynamo could not compile: its graph breaks, the frames that it gave up, and those that it passed over."""

import collections
import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

from torch._dynamo import convert_frame, utils


class Incident(NamedTuple):
    """A reason in Dynamo's words, the function that it concerns, and the place in the user's code."""

    reason: str
    function: str
    file: str
    line: int | None


class Incidents(NamedTuple):
    breaks: list[Incident]
    abandoned: list[Incident]  # Frames that run uncompiled, since Dynamo could not resume after a graph break.
    passed_over: list[Incident]  # Frames that it did not trace, or in which it found nothing to compile.


@contextlib.contextmanager
def watching_frames() -> Iterator[Incidents]:
    """Yields lists that are complete when the block ends. Dynamo must have been reset before it."""
    seen, log = Incidents([], [], []), convert_frame.log
    is_enabled_for, metrics = log.isEnabledFor, utils._compilation_metrics

    def note(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("skipping: ") and isinstance(record.args, tuple):
            function, reason, file = map(str, record.args)
            seen.passed_over.append(Incident(reason, function, file, None))
        return is_enabled_for(record.levelno)

    frames: collections.deque[utils.CompilationMetrics] = collections.deque()
    utils._compilation_metrics = frames  # Dynamo's own keeps only the last few.
    log.addFilter(note)
    vars(log)["isEnabledFor"] = lambda level: True  # A lower level would also have its children print bytecode.
    try:
        yield seen
    finally:
        vars(log).pop("isEnabledFor", None)
        log.removeFilter(note)
        utils._compilation_metrics = metrics
        metrics.extend(frames)
    for each in utils.graph_break_reasons:
        frame = each.user_stack[-1] if each.user_stack else None
        place = (frame.name, frame.filename, frame.lineno) if frame else ("", "", None)
        seen.breaks.append(Incident(each.reason, *place))
    for failed in frames:
        if failed.fail_reason and failed.co_name:
            file = failed.fail_user_frame_filename or failed.co_filename or ""
            line = failed.fail_user_frame_lineno or failed.co_firstlineno
            seen.abandoned.append(Incident(failed.fail_reason, failed.co_name, file, line))
