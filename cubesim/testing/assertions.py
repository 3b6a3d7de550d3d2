"""The assertion for users' own tests."""

from typing import Any

from cubesim.analysis.diagnose import Diagnosis, diagnose


class Mismatch(AssertionError):
    """A device's output is wrong, or could not be judged. The message is the report of `diagnosis`."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis


def assert_matches(device_output: Any, op: Any = None, /, *args: Any, exact: bool = False, **kwargs: Any) -> Diagnosis:
    """Raise `Mismatch` unless the output is `op(*args, **kwargs)` up to rounding, or with `exact` bit for bit."""
    __tracebackhide__ = True
    diagnosis = diagnose(device_output, op, *args, **kwargs)
    if not diagnosis.passed or (exact and diagnosis.verdict != "exact"):
        raise Mismatch(diagnosis)
    return diagnosis
