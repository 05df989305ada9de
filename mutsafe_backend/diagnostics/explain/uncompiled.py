"""Words what Dynamo left uncompiled for `explain`."""

import linecache
import re
from collections.abc import Iterator

from ...compat.dynamo_frames import Incident, Incidents
from ...frontend.source import is_in_torch
from .findings import Uncompiled

_FOLLOW_UP = re.compile(r"\*\*\* While handling this graph break.*")  # Dynamo joins a break and its consequence so.
_PREAMBLE = "Dynamo decided to skip the frame while tracing: "


def left_by_dynamo(incidents: Incidents, *, has_graphs: bool) -> Iterator[Uncompiled]:
    """Graph breaks and skipped frames. Most frames that Dynamo passes over are of no interest if it made a graph."""
    for each in incidents.breaks:
        yield Uncompiled("graph break", _gist(each.reason), _source(each))
    skipped = list(incidents.abandoned)
    if not has_graphs and not skipped and not incidents.breaks:
        skipped = [each for each in incidents.passed_over if not is_in_torch(each.file)]
    for each in skipped:
        reason = _gist(each.reason.removeprefix(_PREAMBLE))
        yield Uncompiled("frame", f"Dynamo skipped {each.function}: {reason}", _source(each))


def _gist(reason: str) -> str:
    """Dynamo's titles and explanations, without its hints and its debugging aids."""
    parts = (part.strip() for part in _FOLLOW_UP.split(reason))
    gists = (re.split(r"\n\s*(?:Hint:|Developer debug context:|Frame info:|\n)", part)[0] for part in parts)
    return " Then: ".join(" ".join(re.sub(r"\n\s*Explanation:", ":", gist).split()) for gist in gists)


def _source(incident: Incident) -> str:
    file, line = incident.file, incident.line
    return f"{file}:{line}: {linecache.getline(file, line).strip()}" if line else ""
