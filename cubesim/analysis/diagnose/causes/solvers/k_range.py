"""Solve for the one range of K whose products were left out, or taken twice."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis, runs
from cubesim.analysis.diagnose.causes.mismatch import TILE_SIZES, Patch, rms
from cubesim.analysis.diagnose.causes.solvers.borders import seam
from cubesim.ops.products import Product, dots

_POINTS = 48
_MOST_TERMS = 1 << 19
_MOST_EDGES = 160
_MOST_TAPS = 64
_SHORT_RANGES = (1, 2, 4, 8, 16, 32, 64)
_CHANNEL_BLOCKS = (16, 8, 32)
_FRACTAL_DEPTHS = (8, 16, 32, 64)  # the K of one cube step, by the operands' width


def one_range(patch: Patch) -> Iterator[Hypothesis]:
    if (product := patch.product) is None:
        return
    terms, (rows, columns) = sampled_terms(patch, _POINTS)
    errors = patch.error[rows, columns]
    weights = 1 / (patch.slack[rows, columns] + abs(errors) / 16 + np.median(abs(errors)) / 16)
    # The sums start from the addend, which is lost with the first products.
    for order, with_addend in itertools.product(k_orders(product), (False, True) if patch.addend.any() else (False,)):
        sums = running_sums(terms[:, order])
        sums[:, 1:] += with_addend * patch.addend[rows, columns, None]
        for sign in (-1, 1):
            start, stop, misfit = best_range(sums * weights[:, None], sign * errors * weights)
            if misfit >= 0.7 * np.square(errors * weights).sum() or (with_addend and start):
                continue
            # All of K is a gain or an empty output, unless a bias is left to tell them apart.
            if stop - start < len(order) or (patch.addend.any() and not with_addend):
                ks, neighbours = order[start:stop], np.roll(order, 1)[start:stop]
                unique = len(ks) == len(order) or not np.array_equal(terms[:, ks].sum(1), terms[:, neighbours].sum(1))
                doubt = "" if unique else " (or as many others: this data is too uniform to tell which)"
                for each in range_hypotheses(patch, np.sort(ks), sign, edge_freedom(start, stop, product.k), doubt):
                    yield _with_addend(each, sign) if with_addend else each


def _with_addend(hypothesis: Hypothesis, sign: int) -> Hypothesis:
    def predict(patch: Patch) -> np.ndarray | None:
        assert hypothesis.predict
        values = hypothesis.predict(patch)
        return None if values is None else values + sign * patch.addend

    explanation = f"{hypothesis.explanation}, with the addend that they start from"
    return replace(hypothesis, explanation=explanation, predict=predict, second_choice=True)


def whole_taps(patch: Patch) -> Iterator[Hypothesis]:
    """Regress a convolution's errors on its taps' contributions: a column of taps is no range in any order."""
    product = patch.product
    if product is None or not product.k_axes or not 1 < (taps := product.k_axes[1][1]) <= _MOST_TAPS:
        return
    terms, at = sampled_terms(patch, 8 * _MOST_TAPS)
    if len(terms) >= 2 * taps:
        parts = terms.reshape(len(terms), -1, taps).sum(1)
        counts = np.rint(np.linalg.lstsq(parts, patch.error[at])[0])
        for sign in (sign for sign in (-1, 1) if set(counts) == {0, sign}):
            yield from range_hypotheses(patch, np.flatnonzero(np.resize(counts, product.k)), sign, taps)


def overread(patch: Patch) -> Iterator[Hypothesis]:
    """K was rounded up, and each row ran on into the next."""
    if (product := patch.product) is None or product.k_axes:
        return

    def predict(padding: int, patch: Patch) -> np.ndarray | None:
        if patch.product is None or patch.product.k < padding:
            return None
        (m, n), rows = patch.matrix.shape, patch.rows + 1
        left = patch.product.left(rows % m)[:, :padding] * (rows < m)[:, None]
        return patch.unrounded + dots(left, patch.product.right((patch.columns + 1) % n)[:, :padding])

    few = patch.thinned(8, 8)
    cause = Cause.K_PADDING if patch.mismatch.invocation.call.roles.factors else Cause.UNMASKED_TAIL
    for padding in {-product.k % size for size in (*_FRACTAL_DEPTHS, 128, 256)} - {0}:
        if (values := predict(padding, few)) is not None and rms(values - few.device) < 0.7 * rms(few.error):
            explanation = f"Each sum of {product.k} terms ran on over the first {padding} of the next"
            yield Hypothesis(cause, explanation, partial(predict, padding), freedom=4)


def range_hypotheses(patch: Patch, ks: np.ndarray, sign: int, freedom: float, doubt: str = "") -> Iterator[Hypothesis]:
    """The products `ks` are missing, or with `sign` 1 were added twice."""
    product = patch.product
    assert product
    words, predict = describe_ks(product, ks), partial(_with_products, ks, sign)
    if sign < 0:
        yield Hypothesis(Cause.DROPPED_K_RANGE, f"The products of {words} are missing{doubt}", predict, freedom=freedom)
        if len(ks) == product.k:
            explanation = "The elements hold the addend alone, as if their products were never computed or stored"
            yield Hypothesis(Cause.UNWRITTEN_OUTPUT, explanation, predict, freedom=freedom)
        elif words.startswith("kernel taps") and (place := seam(patch.mismatch)):
            explanation = (
                f"At {place}, the input that {words} meet was taken for padding, as when a tile lacks its halo"
            )
            yield Hypothesis(Cause.WRONG_PADDING, explanation, predict, freedom=freedom)
        return
    yield Hypothesis(
        Cause.DOUBLED_K_RANGE, f"The products of {words} were added twice{doubt}", predict, freedom=freedom
    )
    # What an earlier K block left in both buffers, between K and the end of the last step.
    start, stop = int(ks[0]), int(ks[-1]) + 1
    left_over = stop - start == len(ks) and start < product.k - len(ks) + 1 and (product.k - start) % TILE_SIZES[0] == 0
    if left_over and any(len(ks) == -product.k % size for size in (*_FRACTAL_DEPTHS, *TILE_SIZES)):
        explanation = f"K = {product.k} was padded by {len(ks)}, and the padding still held {words}"
        # A last block that is moved back to be whole gives the same.
        overlap = product.k - start in TILE_SIZES and stop % (product.k - start) == 0
        yield Hypothesis(Cause.K_PADDING, explanation, predict, freedom=freedom, second_choice=overlap)


def _with_products(ks: np.ndarray, sign: int, patch: Patch) -> np.ndarray | None:
    if patch.product is None or patch.product.k <= ks[-1]:
        return None
    left, right = patch.factors
    return patch.unrounded + sign * dots(left[:, ks], right[:, ks])


def describe_ks(product: Product, ks: np.ndarray) -> str:
    if not product.k_axes:
        tail = len(ks) == product.k - ks[0] <= ks[0]
        return f"k = {runs(ks)} of {product.k}{' (the K tail)' if tail else ''}"
    hit = [np.unique(each) for each in np.divmod(ks, product.k_axes[1][1])]
    axes = zip(product.k_axes, hit, strict=True)
    text = ", ".join(f"{name} {runs(own)} of {extent}" for (name, extent), own in axes if len(own) < extent) or "K"
    return text if len(ks) == len(hit[0]) * len(hit[1]) else f"{len(ks)} of the terms in {text}"


def k_orders(product: Product) -> list[np.ndarray]:
    """The orders in which a kernel may walk K: for a convolution, channels may come in blocks around the taps."""
    ks = np.arange(product.k)
    if not product.k_axes:
        return [ks]
    outer, inner = np.divmod(ks, product.k_axes[1][1])
    orders = [np.lexsort((outer, inner, outer // size)) for size in (*_CHANNEL_BLOCKS, 1, product.k)]
    return list({order.tobytes(): order for order in orders}.values())


def sampled_terms(patch: Patch, most: int) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """The single products [points, k] of some wrong elements, and where in the patch those are."""
    left, right = patch.factors
    rows, columns = np.nonzero(patch.wrong)
    count = max(8, min(most, _MOST_TERMS // left.shape[1]))
    chosen = np.random.default_rng(0).permutation(len(rows))[:count]
    return left[rows[chosen]] * right[columns[chosen]], (rows[chosen], columns[chosen])


def running_sums(terms: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(terms), terms.shape[1] + 1))
    np.cumsum(terms, 1, out=sums[:, 1:])
    return sums


def edge_freedom(start: int, stop: int, length: int) -> float:
    """The bits that it takes to choose a range. Aligned edges take fewer."""
    return sum(math.log2(length / (edge & -edge)) for edge in (start, stop) if 0 < edge < length)


def best_range(sums: np.ndarray, target: np.ndarray, mass: np.ndarray | None = None) -> tuple[int, int, float]:
    """The start and stop for which `sums[:, stop] - sums[:, start]` is nearest the target, and the squared distance.

    With `mass`, distances are divided by `1 + mass[stop] - mass[start]`, as a softmax's are.
    """
    length = sums.shape[1] - 1
    every, squares, pulls = np.arange(length + 1), np.einsum("pk,pk->k", sums, sums), np.einsum("p,pk->k", target, sums)

    def best(starts: np.ndarray, stops: np.ndarray, overlaps: np.ndarray) -> tuple[int, int]:
        misfits = squares[starts] + squares[stops] - 2 * (overlaps + pulls[stops] - pulls[starts]) + target @ target
        if mass is not None:
            misfits = (abs(misfits) + 1e-12 * squares.max()) / np.square(1 + mass[stops] - mass[starts])
        misfits[(starts >= stops) | np.isnan(misfits)] = np.inf
        # Uniform data fits many ranges alike, of which the last is the likeliest.
        index = misfits.size - 1 - misfits.reshape(-1)[::-1].argmin()
        return int(np.broadcast_to(starts, misfits.shape).flat[index]), int(
            np.broadcast_to(stops, misfits.shape).flat[index]
        )

    def distance(start: int, stop: int) -> float:
        misfit = np.square(sums[:, stop] - sums[:, start] - target).sum()
        return float(misfit if mass is None else (misfit + 1e-12 * squares.max()) / (1 + mass[stop] - mass[start]) ** 2)

    def to(stop: int) -> tuple[int, int]:
        return best(every, np.array(stop), np.einsum("p,pk->k", sums[:, stop], sums))

    def since(start: int) -> tuple[int, int]:
        return best(np.array(start), every, np.einsum("p,pk->k", sums[:, start], sums))

    # All pairs of edges on a grid, then each end moved freely; and short ranges anywhere.
    edges = np.unique([*every[:: 1 << (length // _MOST_EDGES).bit_length()], length])
    start, stop = best(edges[:, None], edges, dots(sums.T[edges], sums.T[edges]))
    for _ in range(2):
        start, stop = since(to(stop)[0])
    found = [to(length), since(0), (start, stop)]
    for size in (size for size in _SHORT_RANGES if size < length):
        found.append(best(every[:-size], every[size:], np.einsum("pk,pk->k", sums[:, :-size], sums[:, size:])))
    misfits = np.nan_to_num([distance(*each) for each in found], nan=np.inf, posinf=np.inf)
    index = int(np.argmax(misfits <= misfits.min() * 1.01 + 1e-9))
    return *found[index], float(misfits[index])
