"""What Dynamo could not compile: its graph breaks, and the frames that it gave up, passed over or compiled again."""

import collections
import contextlib
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch._dynamo import convert_frame, utils

_FUNCTION = re.compile(r"'(?P<name>.*?)' \((?P<file>.*):(?P<line>\d+)\)")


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
    recompiled: list[Incident]  # One for each compilation but a frame's first, with the guard that failed.
    over_limit: list[Incident]  # Frames that run uncompiled, since they were compiled too often.


@contextlib.contextmanager
def watching_frames() -> Iterator[Incidents]:
    """Yields lists that are complete when the block ends. Dynamo must have been reset before it."""
    seen, log = Incidents([], [], [], [], []), convert_frame.log
    is_enabled_for, metrics = log.isEnabledFor, utils._compilation_metrics

    def note(record: logging.LogRecord) -> bool:
        message, parts = str(record.msg), tuple(record.args or ())
        if message.startswith("skipping: "):
            function, reason, file = map(str, parts)
            seen.passed_over.append(Incident(reason, function, file, None))
        elif message.startswith("torch._dynamo hit config.") and (place := _FUNCTION.fullmatch(str(parts[2]))):
            seen.over_limit.append(Incident(str(parts[3]), place["name"], place["file"], int(place["line"])))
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
    for tried in frames:
        name, file, line = tried.co_name, tried.co_filename or "", tried.co_firstlineno
        if name and tried.fail_reason:
            file, line = tried.fail_user_frame_filename or file, tried.fail_user_frame_lineno or line
            seen.abandoned.append(Incident(tried.fail_reason, name, file, line))
        elif name and tried.recompile_reason:
            seen.recompiled.append(Incident(tried.recompile_reason, name, file, line))


def frames_traced() -> int:
    """A count that grows whenever Dynamo starts to trace a frame."""
    return sum(convert_frame.FRAME_COMPILE_COUNTER.values())
