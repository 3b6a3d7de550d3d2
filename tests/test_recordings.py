import pytest

from benchmarks import device_statistics as recorded


@pytest.mark.parametrize(("depth", "percent"), recorded.FP32_PERCENT.items())
def test_910b_fp32_differs_from_a_sequential_sum_as_often_as_a_device_did(depth, percent):
    assert recorded.fp32_percent_differing(depth) == pytest.approx(percent, abs=recorded.FP32_TOLERANCE)


def test_950_mx_fp8_mismatches_a_host_as_often_as_a_device_did():
    (counts,) = recorded.mx_mismatch_counts(None)
    assert counts == pytest.approx(recorded.MX_COUNTS, abs=recorded.MX_TOLERANCE)
