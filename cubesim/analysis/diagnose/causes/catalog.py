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

    SATURATED_OUTPUT = "saturated_output", "Check the overflow mode (CTRL[48]), and any clamp or ReLU on the way out."
    UNWRITTEN_OUTPUT = "unwritten_output", "Check the tile count, the last tile's size and the wait before the copy."
    CUBE_MATH_TYPE = "cube_math_type", "Pass the cube_math_type that the device ran with, or change the device's."
    HF32_RULE = "hf32_rule", "If the device is right, say so with get_chip(hf32_rounding=...)."
    CHIP = "chip", "Pass the chip that produced this output."
    OPERAND_PRECISION = "operand_precision", "Look for a cast or a flush to zero ahead of the kernel."
    TRUNCATED_OUTPUT = "truncated_output", "Cast with CAST_RINT, not by dropping bits or with a directed mode."
    OUTPUT_PRECISION = "output_precision", "Check the dtype of each buffer between the accumulator and the output."
    MISSING_BIAS = "missing_bias", "Check that the bias is loaded, and that the first K step starts from it."
    DOUBLED_BIAS = "doubled_bias", "Add the bias once: in the first K slice only, and not again in the epilogue."
    MISPLACED_BIAS = "misplaced_bias", "Check the bias's axis and each tile's offset into it."
    LATE_BIAS = "late_bias", "Start the accumulator from the bias, or add it before the cast."
    DROPPED_K_RANGE = "dropped_k_range", "Check the K loop's bounds, its tail and the flag that clears the accumulator."
    DOUBLED_K_RANGE = "doubled_k_range", "Check for K slices that overlap, and for a tile that is loaded twice."
    SPLIT_K_16_BIT = "split_k_16_bit", "Keep the partial sums in float32, and cast once after the last."
    TRANSPOSED_OPERAND = "transposed_operand", "Check the operand's layout tag, and make strided views contiguous."
    FRACTAL_OPERAND = "fractal_operand", "Convert the operand with cubesim.layouts, or fix the kernel's layout tag."
    TRANSPOSED_OUTPUT = "transposed_output", "Check the output's layout tag, or load the file with that layout."
    FRACTAL_OUTPUT = "fractal_output", "Turn on Fixpipe's NZ to ND conversion, or load the file with that layout."
    MISPLACED_OUTPUT = "misplaced_output", "Check the offsets of the tile's loads and of its store."
    SWAPPED_NIBBLES = "swapped_nibbles", "The even element belongs in the low nibble."
    SHIFTED_MX_SCALES = "shifted_mx_scales", "Check the offset into the scales, and their paired layout."
    WRONG_SPARSE_INDICES = "wrong_sparse_indices", "Compare the index bytes with SparseWeights.index_nz()."
    SWAPPED_OPERANDS = "swapped_operands", "Check the order of the arguments."
    CONSTANT_GAIN = "constant_gain", "Check alpha, the dequantisation scale, and atomic adds that run twice."
