"""The standards in whole-array NumPy, written from their descriptions. Each takes float64 a, g, b and a kind."""

import ml_dtypes
import numpy as np

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}


def by_kind(fp16, bf16, fp32):
    return {"fp16": 2.0**fp16, "bf16": 2.0**bf16, "fp32": 2.0**fp32}


T, S, E = by_kind(-10, -7, -13), by_kind(-11, -8, -14), by_kind(-16, -16, -30)
C, B = by_kind(-5, -3, -8), by_kind(-10, -7, -14)
EPSILON, MSPROBE_SMALL = by_kind(-23, -8, -52), by_kind(-10, -10, -20)


def ulp(g, kind):
    fraction, lowest = {"fp16": (10, -14), "bf16": (7, -126), "fp32": (23, -126)}[kind]
    exponent = np.select([g == 0, np.isinf(g)], [lowest, np.inf], np.maximum(np.frexp(g)[1] - 1, lowest))
    return 2.0 ** (exponent - fraction)


def narrowed(g, kind):
    return g.astype(np.float32).astype(DTYPES[kind]).astype(np.float64)


def largest(kind):
    return float(ml_dtypes.finfo(DTYPES[kind]).max)


def same(x, y):
    return (x == y) | (np.isnan(x) & np.isnan(y))


def relative(x, g):
    return abs(x - g) / (abs(g) + 1e-7)


def figures(x, g, r=None):
    r = relative(x, g) if r is None else r
    return np.array([r.max(), r.mean(), np.sqrt(np.mean((x - g) ** 2))]) if x.size else np.zeros(3)


def balanced(a, g, kind):
    return abs(np.mean((a - g) / np.maximum(abs(g), 1))) <= B[kind]


def mixed(a, g, b, kind):
    rtol, atol, cap = (
        by_kind(-9, -6, -10)[kind],
        by_kind(-9, -6, -16)[kind],
        {"fp16": 0.1, "bf16": 1, "fp32": 0.01}[kind],
    )
    finite = np.isfinite(a) & np.isfinite(g)
    if not same(a, g)[~finite].all():
        return False
    e, g = abs(a - g)[finite], g[finite]
    return 100 * (e > atol + rtol * abs(g)).sum() <= a.size and (e <= np.maximum(cap, 32 * ulp(g, kind))).all()


def mere_mare(a, g, b, kind):
    return relative(a, g).mean() < T[kind] and relative(a, g).max() < 10 * T[kind]


def cann_bench(a, g, b, kind):
    g = narrowed(g, kind)
    both = np.isinf(a) & np.isinf(g)
    if (np.isnan(a) != np.isnan(g)).any() or (a != g)[both].any():
        return False
    a, g, b = (np.clip(x[~both & ~np.isnan(a)], -largest(kind), largest(kind)) for x in (a, g, b))
    if not a.size or mere_mare(a, g, b, kind):
        return True
    small = abs(g) < S[kind]
    cancelled = ~small & (abs(g) < C[kind]) & (abs(a) < C[kind])
    ours, theirs = (np.where(small, abs(x - g) > E[kind], relative(x, g) > 10 * T[kind]) for x in (a, b))
    sets = ((small, 1), (cancelled, 1), (~small & ~cancelled, 0))
    return all(ours[members].sum() <= 2 * max(theirs[members].sum(), floor) for members, floor in sets)


def dual(limits):
    def rule(a, g, b, kind):
        finite = np.isfinite(a) & np.isfinite(g) & np.isfinite(b)
        normal, small = finite & (abs(g) >= S[kind]), finite & (abs(g) < S[kind])
        ratios = figures(a[normal], g[normal]) / np.maximum(figures(b[normal], g[normal]), S[kind])
        ours, theirs = ((abs(x - g) > E[kind])[small].sum() for x in (a, b))
        specials = same(a, b) | (~np.isfinite(g) & same(a, g))
        return (ratios <= limits).all() and ours <= 2 * max(theirs, 1) and specials[~finite].all()

    return rule


def single_bm(*exponents):
    def rule(a, g, b, kind):
        if not np.isfinite(g).all():
            return True
        return (abs(a - g) <= by_kind(*exponents)[kind] * np.maximum(abs(g), 1)).all() and balanced(a, g, kind)

    return rule


def cv_fused(a, g, b, kind):
    if not np.isfinite(b).all() or not np.isfinite(a).all():
        return not np.isfinite(b).all()
    ratios = figures(a, g) / np.maximum(figures(b, g), S[kind])
    return not (ratios > (10, 2, 2)).any() and (balanced(a, g, kind) or not np.isfinite(g).all())


def msprobe_sets(x, g, kind):
    finite = np.isfinite(x) & np.isfinite(narrowed(g, "fp16" if kind == "fp16" else "fp32"))
    return finite, finite & (abs(g) <= MSPROBE_SMALL[kind])


def msprobe_relative(x, g, kind):
    return abs(x - g) / (abs(g) + EPSILON[kind])


def msprobe_absolute(a, g, b, kind):
    finite, small = msprobe_sets(a, g, kind)
    limit, top = by_kind(-10, -8, -20)[kind], largest(kind)
    clipped = abs(np.clip(a, -top, top) - np.clip(g, -top, top)) / (abs(g) + EPSILON[kind])
    return (
        (abs(a - g)[small] <= {"fp16": 2**-16, "bf16": 1e-16, "fp32": 2**-30}[kind]).all()
        and (msprobe_relative(a, g, kind)[finite & ~small] <= limit).all()
        and ((np.isnan(a) & np.isnan(g)) | (clipped <= limit))[~finite].all()
    )


def msprobe_thousandth(a, g, b, kind):
    return 1000 * (msprobe_relative(a, g, kind) < 0.001).sum() >= 999 * a.size


def msprobe_ulp(a, g, b, kind):
    u, theirs = (abs(x - g) / ulp(np.where(g == 0, 1, g), kind) for x in (a, b))
    share, their_share = (np.mean(x > (32 if kind == "fp32" else 1)) for x in (u, theirs))
    alone = u.mean() < 64 or share < 0.05 if kind == "fp32" else share < 0.001
    return alone or share / max(their_share, S[kind]) < 1


def msprobe_benchmark(a, g, b, kind):
    def measured(x):
        finite, small = msprobe_sets(x, g, kind)
        used = finite & ~small
        r, e = msprobe_relative(x, g, kind)[used], abs(x - g)
        rmse = np.sqrt((e[used] ** 2).sum() / g.size * (g.size / (used.sum() + 1e-4) + 1e-4))
        share = (e[small] > (2**-30 if kind == "fp32" else 1e-16)).sum() / max(small.sum(), 1)
        return np.array([r.max(initial=0), r.sum() / max(r.size, 1), rmse, share])

    return (measured(a) / np.maximum(measured(b), S[kind]) <= (10, 2, 2, 2)).all()


def cosine(a, g):
    norms = np.linalg.norm(a) * np.linalg.norm(g)
    return (a * g).sum() / norms if norms else float(not a.any() and not g.any())


def msprobe_precheck(a, g, b, kind):
    limit = 0.001 if kind == "fp32" else 0.01
    return (a.size == 1 or not cosine(a, g) <= 0.99) and (
        abs(a - g).max() < 0.001 or np.mean(~(msprobe_relative(a, g, kind) < limit)) < limit
    )


def msprobe_dump(a, g, b, kind):
    error = abs(a - g).max()
    return not ((cosine(a, g) < 0.99 and error > 0.001) or cosine(a, g) < 0.9 or error > 1)


def compare_data(threshold, floor):
    def rule(a, g, b, kind):
        a, g = a.astype(np.float32), g.astype(np.float32)
        return not (abs(a - g) > np.float32(threshold) * np.maximum(np.float32(floor), abs(g))).any()

    return rule


def catlass_metrics(a, g, b, kind):
    ours, theirs = (np.array([np.nanmax(relative(x, g), initial=0), *figures(x, g)[1:]]) for x in (a, b))
    return (np.where(theirs > 0, ours / theirs, 0) <= (5, 1.5, 1.5)).all()


def script(floors):
    def rule(a, g, b, kind):
        ours, theirs = (figures(x, g, abs((x - g) / (g + 1e-7))) for x in (a, b))
        return (ours / np.maximum(theirs, floors or by_kind(-11, -8, -12)[kind]) < (10, 2, 2)).all()

    return rule


def catlass_62(a, g, b, kind):
    def measured(x):
        large = np.minimum(abs(x), abs(g)) > 2**-6
        count = (abs(x - g) > 2**-6)[np.minimum(abs(a), abs(g)) <= 2**-6].sum()
        r = abs((x - g) / (g + 1e-7))[large]
        return np.array([*figures(x[large], g[large], r)[:2], figures(x, g)[2], count])

    return (measured(a) / np.maximum(measured(b), (2**-6, 2**-6, 2**-2, 1)) < (10, 2, 2, 2)).all()


def verify_result(a, g, b, kind):
    return np.mean(~np.isclose(a, g, 1e-3, 1e-3, equal_nan=True)) <= 1e-3


RULES = {
    "mixed": mixed,
    "mere_mare": mere_mare,
    "cann_bench": cann_bench,
    "dual_l0": dual((10, 2, 2)),
    "dual_l1": dual((5, 1.5, 1.5)),
    "dual_l2": dual((2, 1.2, 1.2)),
    "atk_high_precision": single_bm(-11, -8, -14),
    "atk_vector_fused": single_bm(-9, -7, -12),
    "atk_high_performance": single_bm(-8, -7, -11),
    "atk_cv_fused": cv_fused,
    "msprobe_absolute": msprobe_absolute,
    "msprobe_thousandth": msprobe_thousandth,
    "msprobe_ulp": msprobe_ulp,
    "msprobe_benchmark": msprobe_benchmark,
    "msprobe_precheck": msprobe_precheck,
    "msprobe_dump": msprobe_dump,
    "catlass": compare_data(2**-8, 1),
    "catlass_bf16": compare_data(2**-7, 2**-8),
    "catlass_metrics": catlass_metrics,
    "catlass_55": script(None),
    "catlass_62": catlass_62,
    "catlass_62_scales": script((2**-11, 2**-11, 2**-6)),
    "verify_result": verify_result,
    "equal": lambda a, g, b, kind: (a == g).all(),
    "stand_quantize": lambda a, g, b, kind: ((a == g) | (abs(a - g) <= 1)).all(),
}
