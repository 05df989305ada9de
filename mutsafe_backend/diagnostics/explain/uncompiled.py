"""Words what Dynamo left uncompiled, or compiled again, for `explain`."""

import linecache
import re
from collections.abc import Iterator

from ...compat.dynamo_frames import Incident, Incidents
from ...frontend.source import is_in_torch
from ..formatting import short_source
from .findings import Uncompiled
from .folding import groups_of

_FOLLOW_UP = re.compile(r"\*\*\* While handling this graph break.*")  # Dynamo joins a break and its consequence so.
_PREAMBLE = "Dynamo decided to skip the frame while tracing: "
_NO_PROXY = "Missing `as_proxy()` implementation for some arg/kwarg."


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
    for each in incidents.over_limit:
        reason = f"{each.function} reached Dynamo's limit of recompilations, {_failed_guard(each)}"
        yield Uncompiled("frame", reason, _source(each))


def recompilations(incidents: Incidents) -> Iterator[str]:
    """A note on each function that the one call compiled several times."""
    for again in groups_of(incidents.recompiled, lambda each: (each.function, each.file, each.line)):
        last, count = again[-1], len(again) + 1
        yield f"{last.function} ({short_source(_source(last))}) was compiled {count} times, {_failed_guard(last)}"


def _failed_guard(incident: Incident) -> str:
    guard = re.sub(r"^\d+/\d+: |\s+# .*", "", incident.reason.partition("\n")[0])
    return f"last because this guard failed: {guard}"


def _gist(reason: str) -> str:
    """Dynamo's titles and explanations, without its hints and its debugging aids."""
    if kinds := dict.fromkeys(re.findall(r"UserDefinedObjectVariable\((\w+)\)", reason)):  # Only the aids name them.
        reason = reason.replace(_NO_PROXY, f"A graph cannot take a {' or a '.join(kinds)} as an argument.")
    parts = (part.strip() for part in _FOLLOW_UP.split(reason))
    gists = (re.split(r"\n\s*(?:Hint:|Developer debug context:|Frame info:|\n)", part)[0] for part in parts)
    return " Then: ".join(" ".join(re.sub(r"\n\s*Explanation:", ":", gist).split()) for gist in gists)


def _source(incident: Incident) -> str:
    file, line = incident.file, incident.line
    return f"{file}:{line}: {linecache.getline(file, line).strip()}" if line else ""
