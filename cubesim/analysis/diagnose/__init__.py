"""Is a mismatch rounding or a bug, where, and why?

`verdict` has `grading` hold the output to the limits of `tolerance`. For a bug, `search` tries the hypotheses of
`arguments`, `outputs`, `depth` and `sparse` on a sample of the wrong elements, and simulates the best in full.
"""

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.report import Diagnosis
from cubesim.analysis.diagnose.verdict import diagnose

__all__ = ["Cause", "Diagnosis", "diagnose"]
