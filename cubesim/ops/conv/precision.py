"""The dtypes of aclnnConvolution and its relatives."""

from cubesim.errors import CubeSimError, Status
from cubesim.formats.catalog import E4M3, E5M2, FLOAT16, FLOAT64, HIFLOAT8, Format
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.ops.conv.geometry import Geometry
from cubesim.ops.precision import WIDE_FLOATS, CubeMathType, promote, require_format

_NARROW_KINDS = {HIFLOAT8: "hifloat8", E4M3: "fp8", E5M2: "fp8"}


def check_formats(
    chip: Chip, transposed: bool, tensors: dict[str, Format], bias: Format | None = None, output: Format | None = None
) -> None:
    chip.require_cube()
    where = f"transposed convolution on {chip}" if transposed else f"convolution on {chip}"
    allowed = WIDE_FLOATS + tuple(format for format, kind in _NARROW_KINDS.items() if chip.has(kind))
    if bias is not None:
        require_format("bias", bias, WIDE_FLOATS, where)
    for name, format in tensors.items():
        require_format(name, format, allowed, where)
    if output is not None:
        require_format("out_dtype", output, tuple(format for format in allowed if format != FLOAT64), where)


def beyond_aclnn(transposed: bool, sources: tuple[Format, Format]) -> tuple[str, ...]:
    """A note, if the cube can multiply these operands but the stock operator does not take them."""
    if E5M2 in sources or (E4M3 in sources and not transposed):
        return ("aclnnConvolution refuses this fp8 type; the result is that of a kernel with the same K order.",)
    return ()


def compute_format(math_type: CubeMathType, *sources: Format) -> Format:
    """What the operands are cast to. Unlike matmul, USE_FP16 narrows bf16 too."""
    if HIFLOAT8 in sources and len(set(sources)) > 1:
        names = " and ".join(format.name for format in sources)
        raise CubeSimError(f"if one operand is hifloat8 all must be, got {names}", Status.INNER_NULLPTR)
    promoted = promote(*sources)
    return FLOAT16 if math_type == CubeMathType.USE_FP16 and promoted.bits > 8 else promoted


def tie_rule(math_type: CubeMathType, as_matmul: bool = False) -> str | None:
    """The chip parameter that says how this call rounds to HF32, or None if it does not."""
    if not math_type.allows_hf32:
        return None
    return "matmul_hf32_rounding" if as_matmul else "conv_hf32_rounding"


def order_claims(shapes: Geometry, transposed: bool) -> tuple[Claim, ...]:
    order = "depth tap, channel block, tap, channel" if shapes.rank == 3 else "channel block, tap, channel"
    if transposed:
        return (Claim("K order", f"{order}, with the kernel flipped", Evidence.ASSUMED),)
    if shapes.groups > 1:
        return (Claim("K order", f"{order}, each group on its own", Evidence.ASSUMED),)
    return (Claim("K order", order, Evidence.GOLDEN, "it fits two outputs recorded in 2-D with HF32"),)
