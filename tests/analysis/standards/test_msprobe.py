import numpy as np
import pytest

from cubesim import compare


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_the_precheck_counts_a_shared_nan_or_inf_as_one_offender(special):
    golden = np.linspace(1, 2, 1000)
    golden[:5] = special
    assert compare(np.float16(golden), golden, standard="msprobe_precheck").passed
    assert not compare(np.float16(golden * 1.02), golden, standard="msprobe_precheck").passed
    golden[:20] = special  # over the 1% that msprobe allows
    assert not compare(np.float16(golden), golden, standard="msprobe_precheck").passed


def test_the_precheck_takes_no_cosine_of_one_element():
    assert compare(np.float16([-1e-4]), [1e-4], standard="msprobe_precheck").passed
