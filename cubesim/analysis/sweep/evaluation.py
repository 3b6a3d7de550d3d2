"""One case's result, judged as `predict` judges it."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cubesim.analysis.predict.prediction import predict
from cubesim.analysis.sweep.cases import Case
from cubesim.analysis.sweep.results import Result, Sweep
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import as_array, bits_of, format_of
from cubesim.formats.mx import MXArray


@dataclass(frozen=True)
class KeyedCase:
    """A case with all that is asked of it. It travels to a worker."""

    key: str
    case: Case
    standard: str | None
    baseline: str | None

    def evaluate(self) -> Result:
        blank = Result(self.key, self.case.name, self.case.seed, standard=self.standard, baseline=self.baseline)
        try:
            return self._measured(blank)
        except CubeSimError as refusal:
            if isinstance(refusal.__context__, MemoryError):  # no fact about the case, so it must not be stored
                raise
            return replace(blank, reason=str(refusal))

    def _measured(self, blank: Result) -> Result:
        args, kwargs = self.case.arguments()
        whole = predict(self.case.op, *args, baseline=self.baseline or "hopper", **kwargs)
        reports = getattr(whole, "parts", {"": whole}).values()
        digest, results = hashlib.sha256(), []
        for report in reports:
            arrays = _arrays(report.output)
            for array in arrays:
                digest.update(np.ascontiguousarray(bits_of(array)).data)
            dtype = format_of(arrays[0], "the output").name
            result = replace(blank, shape=arrays[0].shape, dtype=dtype, metrics=report.metrics)
            if self.standard is not None:
                # Most standards use no baseline, and simulating one costs as much as the case.
                verdict = report.judge(self.standard, **{} if self.baseline else {"baseline": None})
                result = replace(result, passed=verdict.passed, reason=verdict.reason)
            results.append(result)
        return replace(Sweep(tuple(results)).worst(1)[0], digest=digest.hexdigest()[:16])


def _arrays(output: Any) -> list[np.ndarray]:
    return [output.elements, output.scales] if isinstance(output, MXArray) else [as_array(output, "the output")]
