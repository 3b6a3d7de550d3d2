import sys

import numpy as np
import pytest

from cubesim import CubeSimError, compare
from cubesim.report.plots import plot_errors

pytest.importorskip("matplotlib")


@pytest.mark.parametrize(
    ("shape", "place", "image_rank", "cell"),
    [
        ((40, 50), (33, 17), 0, (33, 17)),
        ((1100, 700), (1099, 403), 0, (274, 201)),
        ((600_000,), (300_000,), 0, (0, 146)),
        ((2, 20, 6, 7), (1, 3, 5, 2), 2, (23, 37)),
    ],
)
def test_one_bad_element_shows_in_its_place(shape, place, image_rank, cell):
    golden = np.ones(shape)
    actual = golden.astype(np.float16)
    actual[place] = 3
    heat, histogram = plot_errors(actual, golden, image_rank=image_rank).axes[:2]
    cells = heat.images[0].get_array()
    assert np.argwhere(cells == 2).tolist() == [list(cell)]
    bars = {bar.get_x(): bar.get_height() for bar in histogram.patches if bar.get_height()}
    assert bars == {2**-5: actual.size - 1, 1024: 1}  # 2048 ULPs is the top of its bin


def test_the_grid_follows_the_tiles_and_a_region_is_outlined():
    x = np.ones((40, 50))
    heat = plot_errors(x, x, region=(slice(32, 40), slice(16, 32))).axes[0]
    assert heat.get_xticks(minor=True).tolist() == [15.5, 31.5, 47.5]
    assert heat.patches[0].get_bbox().bounds == (15.5, 31.5, 16, 8)


def test_files_and_notebooks(tmp_path):
    verdict = compare(np.float16([[np.nan, 1]]), [[1.0, 1.0]])
    assert verdict.plot(tmp_path / "error.png")._repr_png_() == (tmp_path / "error.png").read_bytes()
    plot_errors(1.0, 2.0, tmp_path / "error.svg", title=r"$\frac$")
    assert "<svg" in (tmp_path / "error.svg").read_text()
    with pytest.raises(CubeSimError, match=r"must end in \.png"):
        verdict.plot(tmp_path / "error.npy")


def test_a_missing_matplotlib_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(CubeSimError, match="pip install matplotlib"):
        plot_errors([1.0], [1.0])
