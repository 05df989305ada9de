"""Where mutsafe may differ from eager although aot_eager does not, and why."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Excepted:
    cases: str  # A pattern for the start of "operator dtype variant".
    aspect: str
    reason: str


EXCEPTIONS = ()


def reason_for(case, fault):
    matches = (each for each in EXCEPTIONS if each.aspect == fault.aspect and re.match(each.cases, case.name))
    return next((each.reason for each in matches), None)
