"""The solvers, in the order in which they are tried."""

from cubesim.analysis.diagnose.causes.hypothesis import Solver
from cubesim.analysis.diagnose.causes.solvers import (
    foreign_blocks,
    k_range,
    key_ranges,
    key_weights,
    masks,
    moves,
    narrow_sums,
    offsets,
    operand_blocks,
    residual,
    scalings,
    sparse,
    values,
    whole_operand,
)

CHEAP: tuple[Solver, ...] = (
    values.fills,
    values.overflows,
    values.casts,
    values.activations,
    scalings.constant_gain,
    offsets.repeated_addend,
    scalings.separate_gains,
    k_range.one_range,
    k_range.whole_taps,
    k_range.overread,
    masks.other_masks,
    masks.hidden_first_blocks,
    key_ranges.key_ranges,
    key_ranges.padded_keys,
    key_ranges.stale_keys,
    key_weights.other_scales,
    key_weights.other_heads,
    key_weights.missing_rescales,
    foreign_blocks.other_matrices,
    moves.moved_blocks,
)
DEAR: tuple[Solver, ...] = (
    operand_blocks.block_pairs,
    foreign_blocks.foreign_blocks,
    scalings.line_gains,
    offsets.constant_offset,
    offsets.line_offsets,
    offsets.row_statistics,
)
# These test their patch themselves. The first that passes is taken.
LAST_RESORTS: tuple[Solver, ...] = (
    narrow_sums.narrow_sums,
    sparse.scattered_indices,
    moves.scattered_runs,
    moves.mixed_rows,
)
# These, too, but they tell less than a guess that misses only by what lay beyond a buffer.
STATISTICAL: tuple[Solver, ...] = (
    whole_operand.misread_operand,
    key_weights.block_weights,
    residual.foreign_padding,
    foreign_blocks.unknown_block,
    scalings.group_gains,
    values.other_function,
    residual.foreign_terms,
    residual.foreign_keys,
    residual.rounding_noise,
    residual.empty_sums,
    residual.foreign_values,
)
