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
from cubesim.ops.results import MX_FIELDS, parts_of


@dataclass(frozen=True)
class KeyedCase:
    """A case with all that is asked of it. It travels to a worker."""

    key: str
    case: Case
    standard: str | None
    baseline: str | None

    @property
    def name(self) -> str:
        return self.case.name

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
        prediction = predict(self.case.op, *args, baseline=self.baseline or "hopper", **kwargs)
        results = []
        for report in prediction.parts.values():
            output = as_array(report.output, "the output")
            dtype = format_of(output, "the output").name
            result = replace(blank, shape=output.shape, dtype=dtype, metrics=report.metrics)
            if self.standard is not None:
                verdict = report.judge(self.standard)
                result = replace(result, passed=verdict.passed, reason=verdict.reason)
            results.append(result)
        return replace(Sweep(tuple(results)).worst(1)[0], digest=_digest(prediction.output))


def _digest(output: Any) -> str:
    digest = hashlib.sha256()
    for part in parts_of(output, (), MX_FIELDS):
        digest.update(np.ascontiguousarray(bits_of(part.of(output))).data)
    return digest.hexdigest()[:16]
