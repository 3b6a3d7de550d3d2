"""The solvers, in the order in which they are tried."""

from cubesim.analysis.diagnose.causes.hypothesis import Solver
from cubesim.analysis.diagnose.causes.solvers import (
    borders,
    decodings,
    foreign_blocks,
    formulas,
    k_groups,
    k_range,
    key_addresses,
    key_ranges,
    key_sources,
    key_weights,
    masks,
    moves,
    narrow_sums,
    offsets,
    old_data,
    operand_blocks,
    residual,
    scalings,
    sparse,
    values,
)

CHEAP: tuple[Solver, ...] = (
    values.fills,
    old_data.padding_nans,
    values.overflows,
    values.casts,
    values.activations,
    scalings.constant_gain,
    offsets.constant_offset,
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
    key_addresses.other_addresses,
    key_weights.scaled_channels,
    scalings.line_gains,
    offsets.line_offsets,
)
# These test their patch themselves. The first that passes is taken.
LAST_RESORTS: tuple[Solver, ...] = (
    narrow_sums.narrow_sums,
    sparse.scattered_indices,
    sparse.unknown_indices,
    decodings.other_decodings,
    moves.scattered_runs,
    moves.mixed_rows,
)
# These, too, but they tell less than a guess that misses only by what lay beyond a buffer.
STATISTICAL: tuple[Solver, ...] = (
    key_weights.block_weights,
    masks.own_edges,
    key_sources.replaced_keys,
    formulas.unknown_statistics,
    borders.foreign_padding,
    borders.seams,
    k_groups.zero_points,
    k_groups.other_scales,
    foreign_blocks.unknown_block,
    values.other_function,
    old_data.added_data,
    old_data.foreign_operand,
    residual.rounding_noise,
    old_data.replaced_data,
)
