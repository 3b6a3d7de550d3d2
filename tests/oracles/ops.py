"""The operators' dtype rules and K orders, spelled out over the exact oracle."""

import itertools

import numpy as np

from tests.oracles import exact as oracle

HF32_BITS = {"910b": 11, "950": 10}


def promoted(*arrays):
    names = {oracle.format_name(x) for x in arrays}
    return names.pop() if len(names) == 1 else "float32"


def model(compute, chip, hf32=False):
    if "float8" in compute:
        return {"group": 32, "step": oracle.aligned}
    return {"group": 16 if compute != "float32" else 8 if hf32 else {"910b": 4, "950": 1}[chip]}


def operand(x, compute, chip, hf32=None):
    """`hf32` is the tie rule, or None for no HF32."""
    x = oracle.rounded(x, compute, "away" if compute == "hifloat8" else "even")
    return oracle.rounded(x, "float32", hf32, fraction_bits=HF32_BITS[chip]) if hf32 else x


def written(accumulators, *names):
    for name in names:
        accumulators = oracle.rounded(accumulators, name, "away" if name == "hifloat8" else "even")
    return accumulators


def batched(product, a, b, c):
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    result = np.empty((*batch, a.shape[-2], b.shape[-1]))
    for index in np.ndindex(batch):
        result[index] = product(a[index], b[index], c)
    return result


def matmul(a, b, bias=None, *, chip="910b", cube_math_type=0):
    """For operands of two or more axes."""
    if a.dtype == np.int8:
        return batched(oracle.integer_matmul, a, b, 0 if bias is None else bias)
    output = promoted(a, b)
    compute = "float16" if output == "float32" and cube_math_type == 2 else output
    if a.shape[-1] == 1 and bias is None:
        with np.errstate(invalid="ignore"):
            return written(operand(a, compute, chip) * operand(b, compute, chip), compute)
    hf32 = "away" if compute == "float32" and cube_math_type in (1, 3) else None
    a, b = operand(a, compute, chip, hf32), operand(b, compute, chip, hf32)
    rule = model(compute, chip, hf32)
    sums = batched(lambda a, b, c: oracle.matmul(a, b, c, **rule), a, b, 0.0 if bias is None else bias)
    return written(sums, compute, output)


def device_order(channels, kernel, block):
    """(channel, tap) for each K slot. Channels past the last are padding."""
    taps = [range(extent) for extent in kernel]
    for *outer, first, in_plane in itertools.product(
        *taps[:-2], range(0, channels, block), itertools.product(*taps[-2:])
    ):
        for channel in range(first, first + block):
            yield channel, (*outer, *in_plane)


def sums(x, w, start, extents, slots, source_of, groups, rule):
    """Accumulators for weights [outputs, inputs per group, taps...]. `source_of(position, tap)` is None to skip."""
    result = np.empty((len(x), len(w), *extents))
    for image, out, *position in np.ndindex(result.shape):
        left, right = [], []
        for channel, tap in slots:
            if (source := source_of(position, tap)) is None:
                continue
            real = channel < w.shape[1]
            inside = real and all(0 <= i < n for i, n in zip(source, x.shape[2:], strict=True))
            left.append(float(x[image, out // (len(w) // groups) * w.shape[1] + channel, *source]) if inside else 0.0)
            right.append(float(w[out, channel, *tap]) if real else 0.0)
        result[image, out, *position] = oracle.dot(left or [0.0], right or [0.0], float(start[out]), **rule)
    return result


def _sides(padding, rank):
    return (padding, padding) if len(padding) == rank else (padding[::2], padding[1::2])


def _block(compute):
    return 8 if compute == "float32" else 32 if "float8" in compute else 16


def conv(x, w, bias=None, *, stride, padding, dilation, groups=1, chip="910b", cube_math_type=0):
    rank, kernel, output = x.ndim - 2, w.shape[2:], promoted(x, w)
    low, high = _sides(padding, rank)
    compute = "float16" if cube_math_type == 2 and "float8" not in output else output
    hf32 = "even" if compute == "float32" and cube_math_type in (1, 3) else None
    plain = groups == 1 and not any(padding) and set(dilation) == {1}
    slots = list(device_order(w.shape[1], kernel, _block(compute)))
    rerouted = plain and rank > 1 and x.shape[2:] == kernel and "float8" not in compute
    if rerouted:
        hf32, slots = hf32 and "away", [(channel, tuple(tap)) for channel, *tap in np.ndindex(w.shape[1:])]

    start = np.zeros(len(w)) if bias is None else oracle.values(bias)
    if chip == "910b" and rank == 3 and plain and set(kernel + stride) == {1} and not rerouted:
        start = operand(start, "float32", chip, hf32)
    elif "float8" not in compute and (chip, compute) != ("910b", "bfloat16"):
        start = oracle.rounded(start, compute)

    def source_of(position, tap):
        return [o * s - p + t * d for o, s, p, t, d in zip(position, stride, low, tap, dilation, strict=True)]

    axes = zip(x.shape[2:], low, high, dilation, kernel, stride, strict=True)
    extents = [(n + lo + hi - d * (k - 1) - 1) // s + 1 for n, lo, hi, d, k, s in axes]
    x, w = operand(x, compute, chip, hf32), operand(w, compute, chip, hf32)
    return written(sums(x, w, start, extents, slots, source_of, groups, model(compute, chip, hf32)), compute, output)


def conv_transpose(
    x, w, bias=None, *, stride, padding, dilation, output_padding, groups=1, chip="910b", cube_math_type=0
):
    rank, kernel, output = x.ndim - 2, w.shape[2:], promoted(x, w)
    low, high = _sides(padding, rank)
    compute = "float16" if cube_math_type == 2 and "float8" not in output else output
    hf32 = "even" if compute == "float32" and cube_math_type in (1, 3) else None
    w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2).reshape(-1, len(w) // groups, *kernel)
    flipped = [
        (channel, tuple(k - 1 - t for k, t in zip(kernel, tap, strict=True)))
        for channel, tap in device_order(w.shape[1], kernel, _block(compute))
    ]
    start = np.zeros(len(w)) if bias is None else oracle.values(bias)
    plain = groups == 1 and not any(padding + output_padding) and set(dilation) == {1} and "float8" not in compute
    if chip == "950" and x.shape[2:] == (1,) and plain and (bias is None or kernel == (1,)):
        a, b = (operand(each, compute, chip, hf32 and "away") for each in (x[..., 0], w.swapaxes(0, 1)))
        product = oracle.matmul(a, b.reshape(len(b), -1), np.repeat(start, kernel[0]), **model(compute, chip, hf32))
        return written(product.reshape(len(x), len(w), -1), compute, output)

    def source_of(position, tap):
        places = [divmod(o + p - t * d, s) for o, s, p, t, d in zip(position, stride, low, tap, dilation, strict=True)]
        return None if any(rest for _, rest in places) else [place for place, _ in places]

    axes = zip(x.shape[2:], low, high, dilation, kernel, stride, output_padding, strict=True)
    extents = [(n - 1) * s - lo - hi + d * (k - 1) + extra + 1 for n, lo, hi, d, k, s, extra in axes]
    late = bias is not None and chip == "910b" and rank == 3
    x, w = operand(x, compute, chip, hf32), operand(w, compute, chip, hf32)
    y = sums(x, w, np.zeros(len(w)) if late else start, extents, flipped, source_of, groups, model(compute, chip, hf32))
    if not late:
        return written(y, compute, output)
    with np.errstate(invalid="ignore", over="ignore"):
        y = written(y, compute).astype(np.float32) + start.astype(np.float32)[:, None, None, None]
    return written(y, compute if oracle.format_name(bias) == compute else "float32", output)
