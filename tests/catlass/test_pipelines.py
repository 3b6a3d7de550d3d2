"""Each example's data, device pipeline and golden against the exact oracle."""

import math
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubesim import Window, cast, catlass, get_chip, grouped_matmul, mmad
from cubesim.catlass import fills
from cubesim.catlass.families.mx import generator_quantize
from cubesim.catlass.families.sparse import draw_weights
from cubesim.catlass.host import nearest_code
from cubesim.formats.catalog import E2M1, E4M3, E5M2, FLOAT16, FLOAT32, get_format
from cubesim.schedules import Dynamic, Plain, Shuffled, Slices, SplitK, StreamK
from tests.catlass.cases import small
from tests.oracles import exact as oracle
from tests.oracles import schedules as oracle_schedules

HALF, BRAIN, SINGLE = "float16", "bfloat16", "float32"


def rand():
    words = [1]
    for i in range(1, 34):
        words.append(16807 * words[-1] % (2**31 - 1) if i < 31 else words[i - 31])
    while True:
        words.append((words[-31] + words[-3]) % 2**32)
        if len(words) > 344:
            yield words[-1] >> 1


def f(x):
    return oracle.rounded(x, SINGLE)


def h(x):
    return oracle.rounded(x, HALF)


def fill(stream, kind, dtype, *shape):
    r = np.array(list(islice(stream, math.prod(shape))), float).reshape(shape)
    if kind[0] == "I":
        return r % (2 * int(kind[1:]) + 1) - int(kind[1:])
    if kind == "H5":
        return np.where(r >= 65520, 5, h(-5 + h(10 * h(h(r) / 65536))))
    low, high = (0, 1) if kind == "D01" else (-int(kind[1]), int(kind[1]))
    value = low + r / (2**31 - 1) * (high - low) if kind[0] == "D" else f(low + f(f(r) / 2**31 * (high - low)))
    if dtype == "int8":
        return np.trunc(value) + 0
    return oracle.rounded(f(value) if dtype == BRAIN else value, dtype)


def matrix(stream, kind, dtype, layout, *shape):
    if layout == "R":
        return fill(stream, kind, dtype, *shape)
    return fill(stream, kind, dtype, *shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)


def host_sum(a, b, start=0.0):
    return oracle.matmul(a, b, start, group=1, step=oracle.two_step)


def group_parts(groups, extent, equal=False):
    ends = sorted(r % (extent + 1) for r in islice(rand(), groups))
    ends = [extent // groups * (i + 1) for i in range(groups)] if equal else ends
    return [slice(*part) for part in pairwise([0, *ends])]


def assert_result(result, output, golden):
    oracle.assert_same(result.output, output)
    np.testing.assert_array_equal(result.data["golden"], golden)


@pytest.mark.bits
def test_the_stream_is_glibcs():
    stream = fills.Rand()
    assert stream.draws(3).tolist() == [1804289383, 846930886, 1681692777]
    # glibc's own first draws, for seeds that are 0 modulo 2^31 - 1 or negative as an int.
    assert [fills.Rand(seed).draws(1)[0] for seed in (2**31 - 1, 2**31, 2**32 - 1)] == [
        1065668062,
        1336741213,
        254925627,
    ]
    # Far enough for several pieces, each of which jumps to its own start.
    expected = np.array(list(islice(rand(), 3, 400_003)))
    assert (stream.fill(fills.Integers(16), get_format("int8"), 4, 100_000).ravel() == expected % 33 - 16).all()
    assert fills.Rand().fill(fills.WITHIN_5, FLOAT16, 4).view(np.uint16).tolist() == [0x42CE, 0xBC3A, 0x41A9, 0x41F8]
    ends = fills.random_group_ends(1, 128, 512)
    assert (*ends[:5], ends[-1], (np.diff(ends) == 0).sum()) == (2, 16, 20, 22, 23, 507, 15)


@pytest.mark.bits
def test_the_overflowing_fill_keeps_its_rare_small_draws():
    draws = fills.Rand().draws(300_000)
    values = fills.Rand().fill(fills.half_precision, FLOAT16, draws.size)
    rare = draws < 65520
    assert rare.sum() > 3 and (values[~rare] == 5).all()
    oracle.assert_same(values[rare], fill(iter(draws[rare]), "H5", HALF, rare.sum()))


@pytest.mark.parametrize("example", [3, 27, 30, 53, "64_bias"])
def test_the_hosts_pieces_change_no_golden(example, monkeypatch):
    whole = catlass.run(example, small(example)).data["golden"]
    monkeypatch.setattr("cubesim.catlass.host.ELEMENTS_AT_ONCE", 150)
    oracle.assert_same(catlass.run(example, small(example)).data["golden"], whole)


def test_the_known_host_sums():
    assert catlass.run(0).data["golden"][0, :2].view(np.uint32).tolist() == [0x43721C7F, 0xC3714F4C]
    assert (catlass.run(1, "2 3 4 50").output == 25 * 50).all()


def test_the_fill_option_gives_real_data():
    for example in (1, 5, 8):
        a = catlass.run(example, "2 3 4 5 --uniform").data["a"]
        oracle.assert_same(a.ravel("K"), fill(rand(), "F5", HALF, a.size))


@pytest.mark.parametrize(
    ("example", "layouts", "schedule"),
    [
        *((number, "RR", Plain()) for number in (0, 13, 25)),
        (4, "RC", Plain()),
        *((number, "RC", Shuffled(order="n")) for number in (6, 14, 26)),
        *((number, "RC", SplitK()) for number in (9, 22)),
        (34, "RC", Slices(512)),
        (37, "RR", StreamK()),
        (102, "CR", Dynamic(a_column_major=True)),
    ],
)
def test_layouts_and_k_schedules(example, layouts, schedule):
    """An adder that keeps few bits makes the order of K show in every output."""
    m, n, k = 250, 500, 1000
    chip = get_chip("910b", cores=20, accumulation=Window(16, 10))
    result = catlass.run(example, [m, n, k, *((1, 0) if example == 102 else ())], chip=chip)
    stream = fills.Rand()
    a, b = (
        stream.fill(fills.WITHIN_5, FLOAT16, *shape)
        if layout == "R"
        else stream.fill(fills.WITHIN_5, FLOAT16, *shape[::-1]).T
        for layout, shape in zip(layouts, ((m, k), (k, n)), strict=True)
    )
    products = [mmad(a, b, chip=chip, schedule=each) for each in (schedule, Plain())]
    expected = cast(np.maximum(products[0], 0) if example == 26 else products[0], HALF)
    assert (result.output == expected).all()
    assert schedule == Plain() or (products[0] != products[1]).mean() > 0.2


@pytest.mark.parametrize(
    ("example", "arguments", "settings"),
    [
        (2, "5 700 300 900", {"schedule": Shuffled(tile=(256, 128, 256), order="z")}),
        (2, "5 700 900 600", {"schedule": Shuffled(order="n")}),
        (5, "16 260 200 2500 --uniform", {"axis": "k", "schedule": Shuffled(order="n")}),
        (8, "16 260 200 2500 --uniform", {"axis": "k", "schedule": Shuffled(order="n"), "count_empty_groups": True}),
        (60, "5 700 300 900", {}),
    ],
)
def test_grouped_k_schedules(example, arguments, settings):
    chip = get_chip(catlass.get_example(example).chip)
    result = catlass.run(example, arguments)
    operands = [result.data[name] for name in ("a", "b", "ends")]
    assert (result.output == grouped_matmul(*operands, **settings, chip=chip)).all()


def test_float32_tiles_and_fp8_slices():
    for example, arguments, shape, tile in (
        (15, "130 130 300", (130, 130), (128,) * 3),
        (18, "70 1100", (70, 1), (32, 1, 512)),
    ):
        result = catlass.run(example, arguments)
        a, b, x, alpha, beta = (result.data[name] for name in ("a", "b", "x", "alpha", "beta"))
        product = mmad(a.reshape(shape[0], -1), b.reshape(-1, shape[1]), schedule=Shuffled(tile=tile, order="row"))
        assert (result.output.ravel() == product.ravel() * alpha + x * beta).all()
    chip = get_chip("910b", accumulation=Window(16, 10))
    result = catlass.run(29, "8 8 2100 0 0", chip=chip)
    a, b = (cast(result.data[name], HALF) for name in "ab")
    assert (result.output == cast(mmad(a, b, chip=chip, schedule=Slices(1024)), HALF)).all()


def test_split_k_against_the_oracle():
    stream = rand()
    a, b = matrix(stream, "F5", HALF, "R", 2, 600), matrix(stream, "F5", HALF, "C", 600, 2)
    output = h(oracle_schedules.matmul(a, b, None, SplitK(2), 24, group=16))
    assert_result(catlass.run(9, "2 2 600"), output, host_sum(a, b))


def test_b_in_zn():
    stream = rand()
    a, stored = fill(stream, "F5", HALF, 2, 32), fill(stream, "F5", HALF, 32 * 32)
    b = np.array([[stored[j // 16 * 16 * 32 + 16 * i + j % 16] for j in range(32)] for i in range(32)])
    assert_result(catlass.run(21, "2 32 32"), h(oracle.matmul(a, b, group=16)), host_sum(a, b))


def exp(x):
    with np.errstate(over="ignore"):
        return f(np.exp(x))


def gelu(x):
    u = f(f(x * f(1 / 0.044715)) + f(f(x * x) * x))
    return f(x / f(exp(f(u * f(-1.595769121 * 0.044715))) + 1))


def tanh(x):
    e = exp(np.clip(x, -f(8.8), f(8.8)) * 2)
    return f(f(e - 1) / f(e + 1))


@pytest.mark.parametrize(
    ("example", "operand", "device", "golden"),
    [
        (3, (4, 5), lambda c, x: h(c) + x, lambda s, x: s + x),
        (26, (), lambda c, x: np.maximum(c, 0), lambda s, x: np.maximum(s, 0)),
        (27, (), lambda c, x: gelu(c), lambda s, x: s / 2 * (1 + np.tanh(0.7978845608 * (s + 0.044715 * s**3)))),
        (28, (), lambda c, x: f(c / f(exp(-c) + 1)), lambda s, x: s / (1 + np.exp(-s))),
        (43, (), lambda c, x: c, lambda s, x: s),
        ("64_add", (4, 5), lambda c, x: c + x, lambda s, x: s + x),
        ("64_add_ub", (4, 5), lambda c, x: c + x, lambda s, x: s + x),
        ("64_bias", (5,), lambda c, x: c + x, lambda s, x: s + x),
        ("64_leaky_relu", (), lambda c, x: np.where(c < 0, c * f(0.1), c), lambda s, x: np.maximum(s, s / 10)),
        ("64_sigmoid", (), lambda c, x: 1 / f(exp(-c) + 1), lambda s, x: 1 / (1 + np.exp(-s))),
        ("64_silu", (), lambda c, x: c / f(exp(-c) + 1), lambda s, x: s / (1 + np.exp(-s))),
        ("64_tanh", (), lambda c, x: tanh(c), lambda s, x: np.tanh(s)),
    ],
)
def test_epilogues(example, operand, device, golden):
    dtype, group = (HALF, 16) if catlass.get_example(example).chip == "910b" else (SINGLE, 1)
    stream = rand()
    a, b = fill(stream, "F5", dtype, 4, 3), matrix(stream, "F5", dtype, "C" if example == 26 else "R", 3, 5)
    x = fill(stream, "F5", dtype, *operand)
    result = catlass.run(example, "4 5 3")
    oracle.assert_same(result.output, oracle.rounded(device(oracle.matmul(a, b, group=group), x), dtype))
    np.testing.assert_allclose(result.data["golden"], golden(a @ b, x), 1e-5, 1e-5)


def test_biases_start_the_sums():
    for example, dtype in ((20, HALF), ("64_bias", SINGLE)):
        stream = rand()
        a, b, bias = (fill(stream, "F5", dtype, *shape) for shape in ((3, 40), (40, 4), (4,)))
        output = h(oracle.matmul(a, b, bias, group=16)) if example == 20 else f(oracle.matmul(a, b, group=1) + bias)
        assert_result(catlass.run(example, "3 4 40"), output, host_sum(a, b, bias))


def test_weights_are_dequantised_first():
    stream = rand()
    a, b = fill(stream, "F5", HALF, 3, 40), h(h(fill(stream, "I8", "int8", 40, 4) + h(0.1)) * 1.5)
    assert_result(catlass.run(30, "3 4 40"), h(oracle.matmul(a, b, group=16)), host_sum(a, b))


def test_strided_batches():
    stream = rand()
    flat_a, flat_b = fill(stream, "F5", HALF, 30 + 2 * 7 + 2), fill(stream, "F5", HALF, 40 + 2 * 6 + 4)
    output = np.zeros(25 + 5 + 4)
    for batch in range(2):
        a = np.array([[flat_a[30 * batch + 7 * k + i] for k in range(3)] for i in range(2)])
        b = np.array([[flat_b[40 * batch + 6 * k + j] for j in range(4)] for k in range(3)])
        for i, row in enumerate(h(oracle.matmul(a, b, group=16))):
            output[25 * batch + 5 * i :][:4] = row
    oracle.assert_same(catlass.run(45, "2 2 4 3 0 7 6 5 30 40 25 col row").output, output)


@pytest.mark.parametrize(
    ("example", "arguments"), [(15, "3 4 21"), (16, "2 3,2 4,5 21,7"), (17, "2 600"), (18, "3 21")]
)
def test_alpha_and_beta(example, arguments):
    shapes = {15: [(3, 4, 21)], 16: [(3, 4, 21), (2, 5, 7)], 17: [(2, 1, 600)], 18: [(3, 1, 21)]}[example]
    dtype, narrow = (HALF, h) if example == 16 else (SINGLE, f)
    stream, outputs, goldens = rand(), [], []
    alphas, betas = (fill(stream, "F1", SINGLE, len(shapes)) for _ in range(2))
    matrices = [[fill(stream, "F1", dtype, each[i], each[j]) for each in shapes] for i, j in ((0, 2), (2, 1), (0, 1))]
    for alpha, beta, a, b, x in zip(alphas, betas, *matrices, strict=True):
        goldens.append(f(f(beta * x) + host_sum(f(alpha * a), b)).ravel())
        if example != 17:
            product = narrow(oracle.matmul(a, b, group=16 if example == 16 else 4))
            outputs.append(narrow(narrow(product * narrow(alpha)) + narrow(x * narrow(beta))).ravel())
            continue
        total, products = f(x[:, 0] * beta), f(a * f(b.T * alpha))
        for run in np.pad(products, ((0, 0), (0, 1024 - 600))).reshape(2, 2, 8, 64).transpose(1, 2, 0, 3):
            lanes = run[0]
            for more in run[1:]:
                lanes = f(lanes + more)
            while lanes.shape[1] > 1:
                lanes = f(lanes[:, ::2] + lanes[:, 1::2])
            total = f(lanes[:, 0] + total)
        outputs.append(total)
    result = catlass.run(example, arguments)
    assert_result(result, *(np.concatenate(each).reshape(result.output.shape) for each in (outputs, goldens)))


@pytest.mark.parametrize(
    ("example", "kind", "layouts"), [(2, "D5", "RC"), (60, "D5", "RR"), (5, "H5", "CR"), (8, "H5", "CR")]
)
def test_float_groups(example, kind, layouts):
    groups, m, n, k = 4, 6, 3, 18
    stream, along_k = rand(), layouts == "CR"
    a = matrix(stream, kind, HALF, layouts[0], m, k)
    b = matrix(stream, kind, HALF, layouts[1], *(() if along_k else (groups,)), k, n)
    output, golden = np.zeros((2, groups, m, n) if along_k else (2, m, n))
    for group, part in enumerate(group_parts(groups, k if along_k else m)):
        place, operands = (group, (a[:, part], b[part])) if along_k else (part, (a[part], b[group]))
        output[place], golden[place] = h(oracle.matmul(*operands, group=16)), host_sum(*operands)
    assert_result(catlass.run(example, [groups, m, n, k]), output, golden)


@pytest.mark.parametrize(
    ("example", "kind", "layouts", "scales", "out"),
    [
        (7, "I16", "RR", SINGLE, HALF),
        (10, "I16", "RR", BRAIN, BRAIN),
        (11, "I16", "CR", BRAIN, BRAIN),
        (12, "I16", "RC", HALF, HALF),
        (42, "I5", "RC", SINGLE, BRAIN),
        (44, "I16", "RR", SINGLE, BRAIN),
        (47, "I16", "RR", SINGLE, HALF),
        (52, "I16", "RC", SINGLE, BRAIN),
        (103, "I16", "CC", SINGLE, HALF),
    ],
)
def test_per_token_dequantisation(example, kind, layouts, scales, out):
    groups, m, n, k = 4 if example in (7, 10, 11, 47) else 1, 9, 3, 5
    stream, along_k = rand(), example == 11
    a = matrix(stream, kind, "int8", layouts[0], m, k)
    b = matrix(stream, kind, "int8", layouts[1], *(() if along_k else (groups,)), k, n)
    channel, token = fill(stream, "D01", scales, groups, n), fill(stream, "D01", scales, groups if along_k else 1, m, 1)
    golden = np.zeros((groups, m, n) if along_k else (m, n))
    for group, part in enumerate(group_parts(groups, k if along_k else m, equal=example not in (7, 10, 11))):
        if along_k:
            golden[group] = f(f(a[:, part] @ b[part] * channel[group]) * token[group])
        else:
            golden[part] = f(f(a[part] @ b[group] * channel[group]) * token[0, part])
    arguments = [*([groups] if groups > 1 else []), m, n, k, *([1, 1] if example == 103 else [])]
    assert_result(catlass.run(example, arguments), oracle.rounded(golden, out), golden)


@pytest.mark.parametrize("per_channel", [0, 1])
def test_fixpipe_drops_the_scales_low_bits(per_channel):
    stream = rand()
    one, a, b = (
        fill(stream, "D01", SINGLE, 1),
        fill(stream, "I16", "int8", 2, 2, 7),
        fill(stream, "I16", "int8", 2, 7, 5),
    )
    scale = fill(stream, "D01", SINGLE, 5) if per_channel else one
    product, cut = (a @ b).reshape(4, 5), oracle.rounded(scale, SINGLE, "truncate", fraction_bits=10)
    assert_result(catlass.run(48, [2, 4, 5, 7, per_channel]), h(f(product * cut)), f(product * scale))


def test_block_scales():
    stream = rand()
    a, b = fill(stream, "F5", "int8", 1, 130), fill(stream, "F5", "int8", 130, 129)
    a_scale, b_scale = fill(stream, "D01", SINGLE, 1, 2), fill(stream, "D01", SINGLE, 2, 2).repeat(128, 1)[:, :129]
    parts = [f(a[:, i * 128 :][:, :128] @ b[i * 128 :][:128] * f(a_scale[0, i] * b_scale[i])) for i in range(2)]
    result, total = catlass.run(51, "1 129 130"), np.zeros(2)
    oracle.assert_same(result.output, h(f(parts[0] + parts[1])))
    for i in range(130):
        total = f(total + f(f(a[0, i] * b[i, -2:] * a_scale[0, i // 128]) * b_scale[i // 128, -2:]))
    oracle.assert_same(result.data["golden"][0, -2:], total)


@pytest.mark.parametrize(("example", "kind"), [(33, "F5"), (56, "F1")])
def test_conv_orders(example, kind):
    stream = rand()
    x, w = fill(stream, kind, HALF, 2, 3, 4, 16), fill(stream, kind, HALF, 2, 2, 2, 3, 16)
    x = np.pad(x, ((0, 0), (1, 1), (0, 1), (0, 0)))
    rows = np.array([x[:, 2 * i : 2 * i + 2, j : j + 3 : 2] for i in range(2) for j in range(3)])
    weights = w.transpose(3, 0, 1, 2, 4)
    output = h(oracle.matmul(rows.reshape(6, -1), weights.reshape(3, -1).T, group=16))
    golden = host_sum(np.moveaxis(rows, 1, 3).reshape(6, -1), np.moveaxis(weights, 1, 3).reshape(3, -1).T)
    stored = (np.pad(each, ((0, 0), (0, 13))).reshape(1, 1, 2, 3, 16) for each in (output, golden))
    assert_result(catlass.run(example, "1 3 4 17 3 2 2 0 1 1 1 2 1 1 2"), *stored)


def test_a_3d_kernel_that_covers_its_input_keeps_the_convolutions_order():
    chip = get_chip("910b", accumulation="fma")
    result = catlass.run(24, "8 20 2 1 2 16 2 1 2 1 1 1 1 1 1 0 0 0 float16", chip=chip)
    rows, weights = result.data["x"].reshape(8, -1), result.data["w"][:, 0].swapaxes(1, 2).reshape(-1, 16)
    oracle.assert_same(result.output.reshape(8, 16), h(oracle.matmul(rows, weights, result.data["bias"], group=1)))


def test_the_910b_widens_fp8_nan_to_480(tmp_path):
    catlass.gen(29, "256 1 1 0 0", dir=tmp_path)
    (tmp_path / "input/a_8.bin").write_bytes(bytes(range(256)))
    (tmp_path / "input/b_8.bin").write_bytes(b"\x38")
    expected = oracle.values(np.arange(256, dtype=np.uint8).view(E4M3.dtype))
    expected[[0x7F, 0x80, 0xFF]] = 480, 0, -480
    oracle.assert_same(catlass.run(29, "256 1 1 0 0", dir=tmp_path).output[:, 0], expected)


def test_quantised_output_and_its_recorded_statistics():
    result = catlass.run(62, "256 128 128 128")
    (elements, scales), data = result.output, result.data
    products = np.array([oracle.values(data["a"][0]) @ oracle.values(data["b"])])
    i, j = np.unravel_index(np.abs(products).argmax(), (128, 128))
    largest = abs(oracle.rounded(oracle.matmul(data["a"][0, i, None], data["b"][:, j, None], group=16), BRAIN).item())
    first = oracle.rounded(oracle.matmul(data["a"][0, :1], data["b"], group=16), BRAIN)
    assert scales[0] == f(largest / 448)
    oracle.assert_same(elements[0, :1], oracle.rounded(f(first * f(448 / largest)), "float8_e4m3fn"))
    # The example's README records RMSE 1.3765 for the elements, and a mean relative error of 0.0013 for the scales.
    rmse = np.sqrt(np.mean((oracle.values(elements) - oracle.values(data["truth"])) ** 2))
    assert rmse == pytest.approx(1.3765, rel=0.03)
    assert np.mean(abs(scales / data["truth_scales"] - 1)) == pytest.approx(0.0013, rel=0.15)


@pytest.mark.bits
@pytest.mark.parametrize("format", [E4M3, E5M2, E2M1])
def test_the_generators_round_ties_toward_zero(format):
    ladder = oracle.values(np.arange(2 ** (format.bits - 1), dtype=np.uint8).view(format.dtype))
    ladder = ladder[np.isfinite(ladder)]
    ties = ((ladder[1:] + ladder[:-1]) / 2).astype(np.float32)
    x = np.concatenate([ladder, ties, np.nextafter(ties, np.float32(1e9)), [1e9]]).astype(np.float32)
    expected = np.concatenate([ladder, ladder[:-1], ladder[1:], ladder[-1:]])
    oracle.assert_same(nearest_code(x, format), expected)
    oracle.assert_same(nearest_code(-x, format), 0 - expected)


def test_the_generators_scales_and_the_native_backend(monkeypatch):
    x = np.zeros((1, 65), np.float32)
    x[0, [0, 1, 2, 32, 64]] = 511, 19, -1e-9, 1e-13, 0.75
    quantised = generator_quantize(x, E4M3)
    assert quantised.scales.view(np.uint8).tolist() == [[[127, 127], [118, 127]]]
    oracle.assert_same(quantised.elements[0, [0, 1, 2, 32, 64]], [448.0, 18, 0, 0, 384])
    oracle.assert_same(generator_quantize(x, E4M3, native=True).elements[0, :3], [448, 20, -0.0])
    monkeypatch.setattr(catlass.host, "normal", lambda rng, format, *shape, **_: np.full(shape, 304, FLOAT32.dtype))
    assert catlass.run(53, "1 1 1 0 1").output.item() == 288**2
    monkeypatch.setenv("GEN_DATA_QUANT_BACKEND", "native")
    assert catlass.run(53, "1 1 1 0 1").output.item() == 320**2


@pytest.mark.parametrize("example", [53, 54])
def test_mx_transposes_change_the_files_and_not_the_result(example):
    plain, turned = (catlass.run(example, f"5 7 71 {flags}") for flags in ("0 1", "1 0"))
    oracle.assert_same(turned.output, plain.output)
    for name in ("a_scale", "b_scale"):
        assert turned.data[name].tobytes() == plain.data[name].swapaxes(0, 1).tobytes()
    assert turned.data["a"].shape[0] == turned.data["b"].shape[0] == 71


@given(st.integers(0, 2**32 - 1), st.integers(1, 5), st.integers(1, 6))
def test_sparse_weights_replay_numpys_calls(seed, n, groups):
    ours, theirs = np.random.RandomState(seed), np.random.RandomState(seed)
    expected = np.zeros((n * groups, 4), np.int8)
    for group in expected:
        for place in theirs.choice(4, 2, replace=False):
            group[place] = theirs.randint(1, 10, dtype=np.int8)
    assert (draw_weights(ours, n, 4 * groups).ravel() == expected.ravel()).all()
    assert ours.randint(2**31) == theirs.randint(2**31)
