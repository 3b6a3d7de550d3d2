"""From a record's readings to a verdict."""

import math
from contextlib import suppress

import numpy as np

from cubesim.errors import CubeSimError
from cubesim.torch.settings import Settings
from cubesim.torch.triage.outputs import Answer, Outputs, same_bits
from cubesim.torch.triage.readings import Reading
from cubesim.torch.triage.records import Question
from cubesim.torch.triage.running import Loader, Run, Unanswerable, paired

VERDICTS = ("exact", "rounding", "unjudged", "bug")
ONLY_RESHAPED = "The record holds only the reshape that ends the call."

_GUESSES_JUDGED = 2


def answer(question: Question, settings: Settings) -> Answer:
    """That of the first reading that passes. A bug is reported under the reading that leaves least wrong."""
    load, answers = Loader(), []
    try:
        if _is_only_reshaped(question, load):
            return Answer("exact", ONLY_RESHAPED)
        for reading in _likeliest(question, load, settings):
            answers.append(found := _under(reading, question, load, settings))
            if found.verdict in ("exact", "rounding"):
                return found
        load.check_sums()
    except Unanswerable as error:
        return Answer("unjudged", str(error))
    bugs = [each for each in answers if each.verdict == "bug"]
    if not bugs:
        return answers[0]
    if (doubt := question.doubt) is None:
        return bugs[0]
    bug = min(bugs, key=_wrong_share)
    return Answer("unjudged", doubt.reason) if _wrong_share(bug) > doubt.share else bug


def _is_only_reshaped(question: Question, load: Loader) -> bool:
    """The last autograd node of a linear layer on three axes, or of an in-place call on a view, computes nothing."""
    term = question.readings[0][0]
    match term.output_gradients, question.recorded:
        case [given], [passed] if term.inputs is None and given and passed:
            reshaped = given.shape != passed.shape or term.forward.in_place
            if reshaped and math.prod(given.shape) == math.prod(passed.shape):
                return same_bits(load(given).flatten(), load(passed).flatten())
    return False


def _likeliest(question: Question, load: Loader, settings: Settings) -> list[Reading]:
    """Of many guesses, those whose results are nearest. A replay costs far less than the search for a bug's cause."""
    if not question.doubt or len(question.readings) <= _GUESSES_JUDGED:
        return question.readings

    def distance(reading: Reading) -> float:
        with suppress(CubeSimError):  # it is judged last, and tells its reason then
            results = Run(load, settings).results(reading)
            pairs = [(load(x), results[at]) for x, at in paired(question.recorded, results)]
            return sum(float((x.float() - y.detach()).abs().nan_to_num(0, 0).sum()) for x, y in pairs if y is not None)
        return math.inf

    return sorted(question.readings, key=distance)[:_GUESSES_JUDGED]


def _under(reading: Reading, question: Question, load: Loader, settings: Settings) -> Answer:
    run = Run(load, settings)
    try:
        results = run.results(reading)
        outputs = Outputs(reading, run, results, load, settings)
        answers = [
            outputs.judge(load(x), at)._replace(tensor=x.file_name) for x, at in paired(question.recorded, results)
        ]
    except Unanswerable:
        raise
    except CubeSimError as error:
        return Answer("unjudged", str(error))
    return max(answers, key=lambda each: VERDICTS.index(each.verdict), default=Answer("unjudged", "it has no elements"))


def _wrong_share(bug: Answer) -> float:
    if bug.diagnosis is None:
        return 1
    found = bug.diagnosis
    return found.wrong_count / max(1, int(np.count_nonzero((found.device_output != 0) | (found.expected != 0))))
