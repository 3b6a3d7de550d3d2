"""How well a claim about the hardware is supported."""

from dataclasses import dataclass
from enum import StrEnum


class Evidence(StrEnum):
    """From strongest to weakest."""

    RECORDED = "recorded"
    DOCUMENTED = "documented"
    SOURCE = "source"
    GOLDEN = "golden"
    FITTED = "fitted"
    ASSUMED = "assumed"

    @property
    def meaning(self) -> str:
        return {
            "recorded": "measured on a device",
            "documented": "stated in the vendor's manuals",
            "source": "read from the vendor's kernel or host code",
            "golden": "what a reference script or simulator computes",
            "fitted": "reproduces a statistic from a device, but was never checked element by element",
            "assumed": "the natural choice; nothing confirms it",
        }[self.value]


@dataclass(frozen=True)
class Claim:
    """One thing that a result rests on."""

    subject: str
    value: str
    evidence: Evidence
    note: str = ""

    def __str__(self) -> str:
        return f"{self.subject}: {self.value} ({self.evidence}{'; ' if self.note else ''}{self.note})"

    def to_dict(self) -> dict[str, str]:
        return {"subject": self.subject, "value": self.value, "evidence": self.evidence.value, "note": self.note}


@dataclass(frozen=True)
class Support:
    """The evidence for a record's field named `parameter`."""

    parameter: str
    evidence: Evidence
    note: str = ""

    def claim(self, record: object) -> Claim:
        """The field's value in `record`, with this evidence."""
        return Claim(self.parameter, str(getattr(record, self.parameter)), self.evidence, self.note)
