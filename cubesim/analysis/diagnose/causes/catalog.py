"""The causes that a diagnosis can name."""

from enum import StrEnum


class Cause(StrEnum):
    """Equal to its name in lower case. `advice` says where to look. Of two that fit alike, the lower rank wins."""

    advice: str
    rank: int

    def __new__(cls, name: str, advice: str) -> "Cause":
        member = str.__new__(cls, name)
        member._value_, member.advice, member.rank = name, advice, len(cls.__members__)
        return member

    def __repr__(self) -> str:
        return repr(self.value)

    FUSED_ACTIVATION = "fused_activation", "Turn the epilogue's activation off, or add it to the expected call."
    MISSING_ACTIVATION = "missing_activation", "Check that the epilogue's activation is switched on."
    SATURATED_OUTPUT = "saturated_output", "Check the overflow mode (CTRL[48]), and any clamp or ReLU on the way out."
    UNWRITTEN_OUTPUT = "unwritten_output", "Check the tile count, the last tile's size and the wait before the copy."
    INTERMEDIATE_OVERFLOW = "intermediate_overflow", "Widen the intermediate, or scale it down first."
    CUBE_MATH_TYPE = "cube_math_type", "Pass the cube_math_type that the device ran with, or change the device's."
    HF32_RULE = "hf32_rule", "If the device is right, say so with get_chip(hf32_rounding=...)."
    OPERAND_PRECISION = "operand_precision", "Look for a cast or a flush to zero ahead of the kernel."
    CHIP = "chip", "Pass the chip that produced this output."
    TRUNCATED_OUTPUT = "truncated_output", "Cast with CAST_RINT, not by dropping bits or with a directed mode."
    ROUNDING_MODE = "rounding_mode", "Check the cast's rounding mode and its rule for ties."
    OUTPUT_PRECISION = "output_precision", "Check the dtype of each buffer between the accumulator and the output."
    MISSING_BIAS = "missing_bias", "Check that the bias is loaded, and that the first K step starts from it."
    DOUBLED_BIAS = "doubled_bias", "Add the bias once: in the first K slice only, and not again in the epilogue."
    MISPLACED_BIAS = "misplaced_bias", "Check the bias's axis and each tile's offset into it."
    LATE_BIAS = "late_bias", "Start the accumulator from the bias, or add it before the cast."
    MISSING_STEP = "missing_step", "Check that this step runs, and that its result is the one read next."
    LOST_ADDEND = "lost_addend", "Check that every core's store is atomic, and that none is skipped."
    DOUBLED_ADDEND = "doubled_addend", "Check for a partial result that is stored twice."
    MASK_IGNORED = "mask_ignored", "Check that the mask is passed, and applied in every key block."
    MASK_MISALIGNED = "mask_misaligned", "Check the corner that the mask is aligned to, its offset, and < against <=."
    UNMASKED_TAIL = "unmasked_tail", "Mask the padding past the true length, or leave it out of the sum."
    WRONG_MASK = "wrong_mask", "Check the mask's sense (non-zero hides), its value and its layout."
    DROPPED_KEY_BLOCK = "dropped_key_block", "Check the key loop's bounds, and which blocks are skipped as hidden."
    MISSING_RESCALE = "missing_rescale", "Multiply the running sum and output by exp(old max - new max)."
    WRONG_HEAD = "wrong_head", "Query head h uses key head h // (heads // key_heads)."
    WRONG_PAGE = "wrong_page", "Check the block table's row stride, the page size and the offset in a page."
    WRONG_EXPERT = "wrong_expert", "Check the group list (ends or counts) and the offset into the weights."
    MISSING_SCALE = "missing_scale", "Check that every scale is loaded and applied."
    ROUNDED_SCALE = "rounded_scale", "Keep the scale in float32, or pass the rounded one."
    MISPLACED_SCALE = "misplaced_scale", "Check the scale's axis and each tile's or group's offset into it."
    SHIFTED_MX_SCALES = "shifted_mx_scales", "Check the offset into the scales, and their paired layout."
    WRONG_ZERO_POINT = "wrong_zero_point", "Check the offset's sign, and that it is applied before the scale."
    WRONG_EPSILON = "wrong_epsilon", "Check epsilon's value, and that it is added under the root."
    WRONG_DIVISOR = "wrong_divisor", "Divide by the true length, without padding."
    WRONG_FORMULA = "wrong_formula", "The kernel computes another form of this function; choose one for both."
    WRONG_PADDING = "wrong_padding", "Check each side's padding, and that it is filled with zeros."
    WRONG_ATTRIBUTE = "wrong_attribute", "Compare the attributes that the kernel received with the call's."
    WRONG_SCALE = "wrong_scale", "Check the scale's value, and that it is applied once."
    DROPPED_K_RANGE = "dropped_k_range", "Check the K loop's bounds, its tail and the flag that clears the accumulator."
    K_PADDING = "k_padding", "Zero both operands' buffers from K up to the end of the last block."
    DOUBLED_K_RANGE = "doubled_k_range", "Check for K slices that overlap, and for a tile that is loaded twice."
    SPLIT_K_16_BIT = "split_k_16_bit", "Keep the partial sums in float32, and cast once after the last."
    NARROW_ACCUMULATOR = "narrow_accumulator", "Accumulate in float32, and cast once at the end."
    TRANSPOSED_OPERAND = "transposed_operand", "Check the operand's layout tag, and make strided views contiguous."
    FRACTAL_OPERAND = "fractal_operand", "Convert the operand with cubesim.layouts, or fix the kernel's layout tag."
    TRANSPOSED_OUTPUT = "transposed_output", "Check the output's layout tag, or load the file with that layout."
    FRACTAL_OUTPUT = "fractal_output", "Turn on Fixpipe's NZ to ND conversion, or load the file with that layout."
    SWAPPED_NIBBLES = "swapped_nibbles", "The even element belongs in the low nibble."
    PACKING_AXIS = "packing_axis", "Pack and unpack 4-bit values along one axis, in one order."
    UNSIGNED_OPERAND = "unsigned_operand", "Sign-extend the operand, and check any offset of 8 or 128."
    OPERAND_FORMAT = "operand_format", "Check the dtype that the kernel was built for."
    WRONG_SPARSE_INDICES = "wrong_sparse_indices", "Compare the index bytes with SparseWeights.index_nz()."
    SWAPPED_OPERANDS = "swapped_operands", "Check the order of the arguments."
    WRONG_BATCH = "wrong_batch", "Check the batch strides, the order of batch axes, and broadcasting."
    WRONG_STRIDE = "wrong_stride", "Check the leading dimension, and whether it counts padding."
    MISPLACED_OUTPUT = "misplaced_output", "Check the offsets of the tile's loads and of its store."
    WRONG_OFFSET = "wrong_offset", "Check the offsets of the tile's loads."
    STALE_BUFFER = "stale_buffer", "Check the waits between a buffer's refill and its use, and its ping-pong index."
    CONSTANT_GAIN = "constant_gain", "Check alpha, the dequantisation scale, and atomic adds that run twice."
    UNCLEARED_ACCUMULATOR = (
        "uncleared_accumulator",
        "Clear the accumulator on a tile's first K step, and the output before atomic adds.",
    )


# A kernel with one of these faults may read past its buffer, where nothing is known.
OUT_OF_BOUNDS = (Cause.WRONG_OFFSET, Cause.WRONG_STRIDE, Cause.FRACTAL_OPERAND, Cause.SHIFTED_MX_SCALES)
