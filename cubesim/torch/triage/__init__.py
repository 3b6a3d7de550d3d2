"""Find the first real bug in an msprobe dump.

`records` turns each record into `readings`, which `running` computes on the chip and `judging` weighs.
`outputs` takes each difference to `diagnose`.
"""

from cubesim.torch.triage.report import JudgedCall, Overflow, Triage
from cubesim.torch.triage.runner import triage

__all__ = ["JudgedCall", "Overflow", "Triage", "triage"]
