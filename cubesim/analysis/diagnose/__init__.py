"""Is a mismatch rounding or a bug, where, and why?

`verdict` takes each result to the `judge`. `judge_order` holds a sum of products to what another order may cost
(`grading`, `orders`), and `judge_closeness` any other float result to the error of the legal routes (`noise`,
`closeness`). For a bug, `causes` solves for what the device did.
"""

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.report import Diagnosis
from cubesim.analysis.diagnose.verdict import diagnose

__all__ = ["Cause", "Diagnosis", "diagnose"]
