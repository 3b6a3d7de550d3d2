"""Put each output of the study before the judges."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cubesim
from benchmarks.fault_study.trials import FAULTS, Fault, Setting, correct_outputs, parts, planted, settings


@dataclass(frozen=True)
class Result:
    setting: Setting
    source: str
    fault: Fault | None
    verdict: str
    cause: str | None = None
    standard_passes: bool = False

    @property
    def right(self) -> bool:
        if self.fault:
            return self.verdict == "bug" and self.cause in self.fault.causes
        return self.verdict in ("exact", "rounding")


def judge(setting: Setting, source: str, output: Any, fault: Fault | None = None) -> Result:
    pairs = zip(parts(output), parts(setting.reference), strict=True)
    standard_passes = all(cubesim.compare(part, golden).passed for part, golden in pairs)
    try:
        diagnosis = setting.diagnose(output)
    except Exception as error:  # a refusal or a crash is a wrong answer, and the study goes on
        return Result(setting, source, fault, repr(error), None, standard_passes)
    cause = getattr(diagnosis.cause, "value", diagnosis.cause)
    return Result(setting, source, fault, diagnosis.verdict, cause, standard_passes)


def study(name: str, seed: int) -> list[Result]:
    choices, results = settings(name, seed), []
    for turn, setting in enumerate(choices):
        results += [judge(setting, source, output) for source, output in correct_outputs(setting, turn)]
    for fault in FAULTS:
        if fault.job == name:
            results += [judge(setting, fault.name, output, fault) for setting, output in planted(fault, choices)]
    # A fresh setting leaves its cached arrays and kernel behind, so that it can be sent between processes.
    return [replace(result, setting=replace(result.setting)) for result in results]


def study_all(names: list[str], seed: int) -> list[Result]:
    """The jobs are too small for threads, so each core takes whole jobs."""
    os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "CUBESIM_NUM_THREADS"], "1"))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        return [result for results in pool.map(partial(study, seed=seed), names) for result in results]
