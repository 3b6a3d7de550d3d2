from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubesim import CubeSimError
from cubesim.schedules import Dynamic, Plain, Shuffled, Slices, SplitK, StreamK, get_schedule
from tests.oracles import schedules as spec


def orders_by_element(schedule, m, n, k, cores):
    """Each output's partials as lists of k, checking that the regions cover it once."""
    found = {}
    for rows, columns, partials in schedule.regions(m, n, k, cores):
        order = [[index for run in partial for index in run] for partial in partials]
        for at in np.ndindex(rows.stop - rows.start, columns.stop - columns.start):
            at = (rows.start + at[0], columns.start + at[1])
            assert at not in found
            found[at] = order
    return found


@given(spec.schedules(), st.integers(1, 17), st.integers(1, 17), st.integers(1, 300), st.integers(1, 9))
def test_regions_follow_a_core_by_core_simulation(schedule, m, n, k, cores):
    expected = spec.orders(schedule, m, n, k, cores)
    assert orders_by_element(schedule, m, n, k, cores) == expected
    for order in expected.values():
        assert sorted(index for partial in order for index in partial) == list(range(k))


@pytest.mark.parametrize(
    ("order", "down", "across", "tiles"),
    [("z", 4, 2, "00 10 20 01 11 21 31 30"), ("n", 2, 2, "00 01 10 11"), ("row", 2, 3, "00 01 02 10 11 12")],
)
def test_task_orders(order, down, across, tiles):
    found = orders_by_element(Shuffled(tile=(1, 1, 16), order=order), down, across, 16 * 8, 8)
    assert [found[int(i), int(j)][0][0] for i, j in tiles.split()] == [16 * task for task in range(down * across)]


@pytest.mark.parametrize(
    ("shape", "cores", "factor"),
    [
        ((256, 512, 1024), 24, 2),
        ((640, 768, 4096), 24, 3),
        ((640, 768, 4096), 20, 4),
        ((4096, 4096, 8192), 24, 1),
        ((4096, 4096, 8193), 24, 2),
        ((4096, 4096, 32769), 24, 4),
        ((16, 16, 256), 24, 1),
    ],
)
def test_split_factor(shape, cores, factor):
    (region,) = SplitK().regions(*shape, cores)
    assert len(region.partials) == factor


def test_stream_k_gives_the_listed_case_four_partials_a_tile():
    (region,) = StreamK().regions(256, 512, 1024, 24)
    assert region.partials == tuple((range(start, start + 256),) for start in range(0, 1024, 256))


@pytest.mark.parametrize(
    ("layouts", "shape", "cores", "expected"),
    [
        ("RR", (256, 512, 1024), 24, Shuffled(tile=(32, 256, 256), order="n")),
        ("CC", (256, 512, 1024), 24, Shuffled(tile=(256, 32, 256), order="n")),
        ("CR", (256, 512, 1024), 24, Shuffled(tile=(64, 128, 512), order="n")),
        ("RC", (256, 512, 1024), 24, Shuffled(tile=(96, 64, 512), order="n")),
        ("RC", (256, 512, 1024), 20, Shuffled(tile=(128, 64, 512), order="n")),
        ("RR", (128, 256, 1025), 24, SplitK(4, True, order="n")),
        ("RR", (128, 256, 12288), 20, SplitK(20, True, order="n")),
        ("CR", (512, 256, 5121), 24, SplitK(6, True, tile=(256, 128, 256))),
        ("CC", (1, 256, 2049), 24, SplitK(8, True, order="n")),
        ("RR", (1280, 768, 3073), 24, StreamK()),
        ("RR", (8192, 8200, 1024), 24, Shuffled(tile=(128, 3072, 256), order="n")),
        ("RR", (4096, 4100, 1024), 24, Shuffled(order="n")),
        ("RR", (64, 6400, 128), 24, Shuffled(tile=(64, 512, 128), order="n")),
    ],
)
def test_dynamic_choice(layouts, shape, cores, expected):
    dynamic = Dynamic(a_column_major=layouts[0] == "C", b_column_major=layouts[1] == "C")
    assert dynamic.choose(*shape, cores) == expected


@given(st.booleans(), st.booleans(), *[st.integers(1, 5000)] * 3, st.sampled_from((1, 20, 24)))
def test_dynamic_covers_any_shape(a, b, m, n, k, cores):
    regions = Dynamic(a_column_major=a, b_column_major=b).regions(m, n, k, cores)
    assert sum((r.stop - r.start) * (c.stop - c.start) for r, c, _ in regions) == m * n
    assert {sum(len(run) for partial in partials for run in partial) for _, _, partials in regions} == {k}


def test_schedules_are_values():
    assert len({SplitK(2, tile=[16, 16, 16], order="Z"), SplitK(np.int64(2), tile=(16, 16, 16))}) == 1
    assert Shuffled() != StreamK()
    assert Shuffled().after(129, 513) == replace(Shuffled(), first_task=6)
    assert Slices().after(129, 513) == Slices()
    assert (get_schedule(None), get_schedule("Split-K")) == (Plain(), SplitK())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Slices(0), "length must be at least 1"),
        (lambda: SplitK(1.5), "factor must be an integer"),
        (lambda: Shuffled(tile=256), "three integers"),
        (lambda: Shuffled(tile=(16, 0, 16)), "tile N must be at least 1"),
        (lambda: StreamK(tile=(16, 16, 24)), "multiple of 16"),
        (lambda: Shuffled(order="spiral"), "row, z, n"),
        (lambda: Shuffled(first_task=-1), "first_task"),
        (lambda: get_schedule(SplitK), "such as"),
        (lambda: get_schedule("fastest"), "stream_k"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(CubeSimError, match=message):
        make()
