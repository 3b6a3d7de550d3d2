"""How the 910B's latent attention kernel spreads long sequences over its cores, which changes the result's bits."""

from collections.abc import Sequence

from cubesim.formats.blocks import blocks, ceil_div, round_up

PAGE = 128
WIDE_HEADS = 128  # this head count has kernels of its own

_SHORTEST_PIECE = 512
_MOST_SPLITS = 8  # except in the wide kernel


def uses_amla(heads: int, q_lengths: Sequence[int], cores: int) -> bool:
    return heads == WIDE_HEADS and not _few_left_over(q_lengths, cores)


def token_splits(heads: int, q_lengths: Sequence[int], kv_lengths: Sequence[int], cores: int) -> list[list[int]]:
    """For each query token of each sequence, the number of cores that share its keys."""
    order = sorted(range(len(kv_lengths)), key=lambda i: (-kv_lengths[i], -q_lengths[i]))
    padded = [round_up(kv_lengths[i], PAGE) for i in order]
    splits = [[1] * count for count in q_lengths]
    if heads != WIDE_HEADS:
        if set(q_lengths) == {1} and max(kv_lengths) >= 2 * PAGE * cores and 5 * len(order) <= 4 * cores:
            for i, count in zip(order, _share(padded, cores - len(order), _MOST_SPLITS), strict=True):
                splits[i] = [count]
        return splits

    left_over = sum(q_lengths) % cores
    whole = sum(q_lengths) - left_over
    if not left_over or not _few_left_over(q_lengths, 20):  # the kernel tests against 20 cores on every part
        return splits
    # Its search for candidates does not count their own tokens, so it can skip some that the next loop then reaches.
    candidates, skipped = [], 0
    for i, length in zip(order, padded, strict=True):
        if skipped + q_lengths[i] < whole:
            skipped += q_lengths[i]
        else:
            candidates.append(length)
    counts = _share(candidates, cores - left_over, cores)
    counts[0] += cores - left_over - (sum(counts) - len(counts))
    before = 0
    for i in order:
        if before + q_lengths[i] >= whole:
            count = counts.pop(0) if counts else 1
            splits[i] = [count if before + token >= whole else 1 for token in range(q_lengths[i])]
        before += q_lengths[i]
    return splits


def pieces(length: int, splits: int) -> list[slice]:
    """The keys of each core: equal numbers of pages, so there may be fewer pieces than `splits`."""
    return blocks(length, ceil_div(length, PAGE * splits) * PAGE)


def _few_left_over(q_lengths: Sequence[int], cores: int) -> bool:
    return sum(q_lengths) % cores <= 10 and len(q_lengths) <= 40


def _share(lengths: Sequence[int], extra: int, most: int) -> list[int]:
    """Give extra splits, one at a time, to the sequence with the longest pieces."""
    counts = [1] * len(lengths)
    for _ in range(extra):
        able = [i for i, count in enumerate(counts) if count < most and lengths[i] // (count + 1) >= _SHORTEST_PIECE]
        if not able:
            break
        counts[max(able, key=lambda i: lengths[i] // counts[i])] += 1
    return counts
