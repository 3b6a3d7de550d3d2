import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from cubesim import cast
from cubesim.report.display import Heading, Printable, Table, percent
from cubesim.report.metrics import Measurement, measure
from tests.oracles import compare as oracle_compare

pytestmark = pytest.mark.bits


@pytest.mark.parametrize("kind", oracle_compare.DTYPES)
@pytest.mark.parametrize("size", [1, 7, 8, 300_001])
def test_figures_match_numpy(kind, size):
    random = np.random.default_rng(size)
    g = random.normal(size=size) * 2.0 ** random.integers(-20, 5, size)
    actual = (g * 0.999).astype(oracle_compare.DTYPES[kind])
    error = actual.astype(float) - g
    ulps = abs(error) / oracle_compare.ulp(g, kind)
    expected = {
        "count": size,
        "relative_l2": np.linalg.norm(error) / np.linalg.norm(g),
        "effective_bits": -np.log2(np.linalg.norm(error) / np.linalg.norm(g)),
        "max_error": abs(error).max(),
        "max_ulps": ulps.max(),
        "mean_ulps": ulps.mean(),
        "typical_ulps": abs(error).sum() / oracle_compare.ulp(g, kind).sum(),
        "rmse": np.sqrt(np.mean(error**2)),
        "mean_error": error.mean(),
        "bias": error @ g / (g @ g),
        "reference_rms": np.sqrt(np.mean(g**2)),
        "differing": np.count_nonzero(error),
    }
    measured = measure(actual, g).to_dict()
    assert {name: measured[name] for name in expected} == pytest.approx(expected, rel=1e-9, abs=0)


def test_sums_have_the_same_bits_for_any_strides_threads_and_cpu(monkeypatch):
    g = (np.arange(900 * 701).reshape(900, 701) * 7919 % 10007 - 5003) / 1001
    actual = cast(g, "bf16")
    first = measure(actual, g)
    assert first.relative_l2.hex() == "0x1.cb74e5d0cc251p-10"
    monkeypatch.setenv("CUBESIM_NUM_THREADS", "3")
    assert measure(np.asfortranarray(actual), g.astype(">f8")) == first


def test_range_events_are_counted():
    pairs = [(math.inf, 7e4), (math.nan, 1), (1, math.inf), (math.nan, math.nan), (65504, 1e5), (0, 1e-9), (1e-6, 1e-6)]
    actual, g = np.array(pairs).T
    metrics = measure(cast(actual, "fp16"), g)
    assert (metrics.non_finite, metrics.overflows, metrics.clipped) == (3, 2, 1)
    assert (metrics.underflows, metrics.subnormals, metrics.differing) == (1, 1, 6)
    assert (metrics.relative_l2, metrics.max_error, metrics.max_ulps) == (math.inf,) * 3
    assert metrics.effective_bits == 0
    assert metrics.finite_relative_l2 == pytest.approx(1 - 0.65504)


@pytest.mark.parametrize("scale", [2.0**-1000, 1, 2.0**1000])
def test_float64_extremes_do_not_overflow_the_squares(scale):
    metrics = measure(np.array([3, 4.5]) * scale, np.array([3.0, 4]) * scale)
    assert (metrics.relative_l2, metrics.reference_rms / scale) == pytest.approx((0.1, 5 / math.sqrt(2)))


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2", "hifloat8", "e2m1"])
def test_a_correct_rounding_is_within_half_an_ulp(dtype):
    g = np.geomspace(2.0**-20, {"e2m1": 6, "e4m3": 448}.get(dtype, 32768), 20_000)
    assert 0.49 < measure(cast(g, dtype), g).max_ulps <= 0.5


def test_exact_and_zero_references():
    zeros = np.zeros(3, ml_dtypes.bfloat16)
    assert (measure(zeros, zeros).relative_l2, measure(zeros, zeros).effective_bits) == (0, math.inf)
    assert measure(np.ones(3), zeros).relative_l2 == math.inf


@dataclass(repr=False)
class Named(Printable):
    name: str

    def sections(self):
        return [Heading(self.name), self.name, f"- {self.name}", Table([self.name, "n"], [[self.name, 1234]])]

    def to_dict(self):
        return {}


def test_a_users_text_stays_text():
    report = Named("<b>[red]:smile:\x1b[2J")
    assert str(report).count(r"<b>[red]:smile:\x1b[2J") == 5
    assert report._repr_html_().count("&lt;b&gt;[red]") == 5
    assert "1,234" in repr(report)


def test_long_text_is_folded_not_cut():
    text = str(Named("x" * 200))
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("x") == 1000


def test_a_share_is_never_rounded_to_all_or_nothing():
    assert [percent(n, 10**6) for n in (0, 1, 10**6 - 1, 10**6)] == ["0%", "<0.1%", "99.9%", "100%"]


@pytest.mark.parametrize("sizes", [(1, 1), (1e200, 1), (1e-200, 1e-190), (0, 1e-200)])
def test_a_measurement_by_chunks_is_that_of_the_whole(sizes):
    reference = np.random.default_rng(0).standard_normal((2, 50)) * np.array(sizes)[:, None]
    actual, measurement = reference * np.linspace(0.9, 1.2, 50), Measurement()
    for pair in zip(actual, reference, strict=True):
        measurement.add(*pair)
    assert measurement.metrics().to_dict() == pytest.approx(measure(actual, reference).to_dict(), rel=1e-12, abs=0)
