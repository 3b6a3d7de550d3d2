"""Where a statistic's source is not found, the way in which it errs says what kind of fault it is."""

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.mismatch import finite, rms
from cubesim.analysis.diagnose.causes.solvers.samples import mapped
from cubesim.analysis.diagnose.causes.solvers.statistics import Used
from cubesim.formats.catalog import BFLOAT16
from cubesim.ops.vector.call import rounded_to
from cubesim.ops.vector.expressions import Term
from cubesim.report.display import percent

_FEWEST_ROWS = 6
_FEW_TERMS = 8  # what the padding's sum is worth at most, if its signs vary
_ALIGNMENT = 64  # a row of any other length may have been padded


def unknown_terms(used: Used) -> tuple[Cause, str] | None:
    """The cause, and what to say of the statistic."""
    own, gaps, terms = used.own[used.wrong], (used.solved - used.own)[used.wrong], used.terms[used.wrong]
    if len(gaps) < _FEWEST_ROWS or terms.shape[1] == 1:
        return None
    if (ufunc := used.term.statistic.ufunc) is np.add:
        return _of_sum(used, own, gaps, terms)
    outward = ufunc(gaps, 0) == gaps
    if outward.all():
        return _more(terms.shape[1])
    among_its_terms = abs(terms - (own + gaps)[:, None]).min(1) <= used.doubt[used.wrong]
    if not outward.any() and among_its_terms.all():
        return Cause.DROPPED_K_RANGE, "is that of only some of its values"
    return None


def _more(length: int) -> tuple[Cause, str]:
    if length % _ALIGNMENT:
        return Cause.UNMASKED_TAIL, f"has more in it than its {length} terms, as from padding that is not masked"
    return Cause.UNCLEARED_ACCUMULATOR, "has more in it than its terms, as from a start that is not cleared"


def _of_sum(used: Used, own: np.ndarray, gaps: np.ndarray, terms: np.ndarray) -> tuple[Cause, str] | None:
    if misread := _misread_factor(used, gaps):
        return Cause.WRONG_STRIDE, f"has other values in place of {misread}, as when that is read with wrong strides"
    if _has_cancelled(used, own, gaps):
        return Cause.WRONG_FORMULA, "errs like the square of the mean in float32, as in E[x^2] - E[x]^2"
    signed = (terms < 0).any()
    if not signed and np.corrcoef(finite(np.log([own, 1 + gaps / own])))[0, 1] > 0.98:
        return Cause.WRONG_DIVISOR, "grows faster than the right one, as when it divides twice"

    sizes = np.maximum(abs(own), np.linalg.norm(terms, axis=1) / used.term.statistic.divisor)
    size, doubt = float(np.median(abs(gaps) / sizes)), 3 * rms(gaps / sizes) / len(gaps) ** 0.5
    lean = np.mean(gaps / sizes * own / sizes)
    if signed:  # what is added to all alike says nothing of their own terms
        centred = (gaps - gaps.mean()) / sizes
        lean, doubt = np.mean(centred * own / sizes), 3 * rms(centred) / len(gaps) ** 0.5
    # Terms of both signs show only on average whether they are all there.
    more, fewer = (
        (abs(lean) < min(doubt, 0.2) and (doubt < 0.4 or size > 2), lean < -doubt)
        if signed
        else ((gaps > 0).all(), (gaps < 0).all())
    )
    faint = f"is off by about {percent(size)}, as from steps in 16 bits"
    if used.term is used.sample.expression.result:
        format, totals = used.sample.patch.mismatch.format, own + gaps
        on_grid = format != BFLOAT16 and np.allclose(rounded_to(BFLOAT16, totals), totals, 2**-16, 0)
        if on_grid or size < 2.0 ** (1 - min(format.fraction_bits, 10)):
            return Cause.NARROW_ACCUMULATOR, faint
        if np.corrcoef(own, totals)[0, 1] < 0.3 and (signed or size > 0.9):
            return None  # it may be any old data
        # A few terms of old data may have either sign.
        more |= not signed and abs(lean) < doubt and rms(gaps) * used.term.statistic.divisor < _FEW_TERMS * rms(terms)
    elif not (more and used.sample.is_attention) and size < (2**-8 if (more and not signed) or fewer else 2**-6):
        return Cause.NARROW_ACCUMULATOR, faint
    if fewer:
        return Cause.DROPPED_K_RANGE, f"falls short by about {percent(size)}, as when terms are left out"
    return _more(terms.shape[1]) if more and (size < 4 or used.term is used.sample.expression.result) else None


def _has_cancelled(used: Used, own: np.ndarray, gaps: np.ndarray) -> bool:
    """Whether it is a variance whose errors are those of rounding a much larger squared mean."""
    means = (each for each in used.sample.statistics if each.statistic.divisor > 1 and each in used.term.terms()[:-1])
    squares = (used.values[each][used.wrong, 0] ** 2 for each in means)
    return any(np.median(each / own) > 16 and np.median(abs(gaps) / each) < 2**-20 for each in squares)


def _misread_factor(used: Used, gaps: np.ndarray) -> Term | None:
    """Of two operands whose products are summed, one whose own variation is missing from the sum."""
    product = used.term.arguments[0]
    for factor in product.arguments[::-1] if product.function is np.multiply else ():
        loss = (used.values.changed({factor: mapped(np.mean)}).own(used.term)[:, 0] - used.own)[used.wrong]
        if not factor.arguments and 0.6 < gaps @ loss / (loss @ loss) < 1.4 and gaps @ loss > 0.2 * (gaps @ gaps):
            return factor
    return None
