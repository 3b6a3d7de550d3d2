"""The chips that cubesim knows."""

from cubesim.formats.catalog import Rounding
from cubesim.hardware.accumulation import Aligned, Fused, TwoStep
from cubesim.hardware.chip import Chip, Unit
from cubesim.hardware.evidence import Evidence, Support
from cubesim.hardware.stock import attention, conv, matmul, vector

RECORDED, DOCUMENTED, SOURCE = Evidence.RECORDED, Evidence.DOCUMENTED, Evidence.SOURCE
FITTED, ASSUMED = Evidence.FITTED, Evidence.ASSUMED

_SHARED_SUPPORT = (
    Support("matmul_hf32_rounding", SOURCE, "MatMulV3 sets the ties-away bit"),
    Support("mmad_hf32_rounding", DOCUMENTED, "the instruction's default"),
    Support("hf32_flushes_subnormals", ASSUMED, "one vendor golden flushes, the others round"),
    Support("saturate", DOCUMENTED, "results default to Inf/NaN mode; one register page says otherwise"),
    Support("lerp_rounds_scalar", SOURCE),
    Support("fixpipe_shifts", DOCUMENTED),
    Support("fixpipe_scales_any_float", DOCUMENTED),
)
_CLAMP = "that it clamps after each group is assumed"
_RESNET = "a 2-D convolution, on a chip inferred to be of this family"
_AS_MX = "same path as MX fp8"

ASCEND_910B = Chip(
    name="910b",
    arch=2201,
    soc_names=(
        *("Ascend910B", "Ascend910B1", "Ascend910B2", "Ascend910B2C", "Ascend910B3", "Ascend910B4", "Ascend910B4-1"),
        *("Ascend910_93", "Ascend910_9391", "Ascend910_9392", "Ascend910_9381", "Ascend910_9382"),
        *("Ascend910_9372", "Ascend910_9362", "Ascend910_9363"),
    ),
    cores=24,
    fused_multiply_add=False,
    matmul=matmul.ON_910B,
    conv=conv.ON_910B,
    vector=vector.ON_910B,
    attention=attention.ON_910B,
    hf32_fraction_bits=11,
    fixpipe_shifts=True,
    usual_parts=((24, "Ascend910B1"), (20, "Ascend910B3")),
    units=(
        Unit("fp16", 16, Fused(16), RECORDED, "a 910B3's GEMM, bit for bit, with subnormal operands kept"),
        Unit("bf16", 16, Fused(16), FITTED, "matches a device's ratio of bf16 to fp32 error", (TwoStep(16),)),
        Unit("fp32", 8, Fused(4), FITTED, "matches how often a device differed from a sequential sum"),
        Unit("hf32", 8, Fused(8), FITTED, "two outputs of a convolution, bit for bit", (Fused(4), TwoStep(8))),
        Unit("int8", 32, Fused(32), DOCUMENTED, _CLAMP),
        Unit("int4", 64, Fused(64), DOCUMENTED, _CLAMP),
        Unit("sparse", 32, Fused(32), DOCUMENTED, _CLAMP),
    ),
    support=(
        Support("cores", SOURCE, "20 or 24 by part; only K schedules depend on it"),
        Support("hf32_fraction_bits", RECORDED, _RESNET),
        Support("conv_hf32_rounding", RECORDED, _RESNET),
        *_SHARED_SUPPORT,
        Support("fused_multiply_add", RECORDED, "two fp32 GEMVs, bit for bit; documented for fp16"),
        Support("vector_flushes_subnormals", RECORDED, "fp32 exp and 1/x keep subnormals"),
    ),
)

ASCEND_950 = Chip(
    name="950",
    arch=3510,
    soc_names=("Ascend950", "Ascend950PR", "Ascend950DT", "Ascend910_95"),
    cores=32,
    fused_multiply_add=True,
    matmul=matmul.ON_950,
    conv=conv.ON_950,
    vector=vector.ON_950,
    attention=attention.ON_950,
    hf32_fraction_bits=10,
    vector_flushes_subnormals=True,
    lerp_rounds_scalar=False,
    fixpipe_scales_any_float=True,
    usual_parts=(
        (32, "Ascend950PR_9589"), (36, "Ascend950PR_9599"), (28, "Ascend950PR_9579"), (8, "Ascend950DT_950x"),
        (4, "Ascend950PR_950z"),
    ),
    units=(
        Unit("fp16", 16, Fused(16), ASSUMED, "29 of 30 printed outputs; one is unexplained", (TwoStep(16),)),
        Unit("bf16", 16, Fused(16), FITTED, "matches how often a device differed from a CPU", (TwoStep(16),)),
        Unit("fp32", 8, Fused(1), ASSUMED, "a recorded gap to a CPU result is too small for truncation"),
        Unit("hf32", 8, Fused(8), ASSUMED, "", (Aligned(8),)),
        Unit("fp8", 32, Aligned(32), ASSUMED, _AS_MX, (Fused(32),)),
        Unit("hifloat8", 32, Aligned(32), ASSUMED, _AS_MX, (Fused(32),)),
        Unit(
            "mxfp8", 32, Aligned(32), FITTED, "close to four recorded mismatch counts, on positive data only",
            (Aligned(32, Rounding.FLOOR),),
        ),
        Unit("mxfp4", 64, Aligned(64), ASSUMED, _AS_MX, (Aligned(32),)),
        Unit("int8", 32, Fused(32), DOCUMENTED, _CLAMP),
    ),
    support=(
        Support("cores", SOURCE, "4 to 36 by part; only K schedules depend on it"),
        Support("hf32_fraction_bits", DOCUMENTED),
        Support("conv_hf32_rounding", SOURCE, "forward kernels; assumed for transposed and backward"),
        *_SHARED_SUPPORT,
        Support("fused_multiply_add", DOCUMENTED),
        Support("vector_flushes_subnormals", DOCUMENTED, "in exp, ln, sqrt and divide"),
    ),
)  # fmt: skip

ASCEND_910 = Chip(
    name="910",
    arch=1001,
    soc_names=("Ascend910", "Ascend910A", "Ascend910ProA", "Ascend910PremiumA", "Ascend910ProB"),
    cores=32,
    fused_multiply_add=False,
    # Its cube is not modelled: with no units, every cube operator refuses it before these are read.
    matmul=matmul.ON_910B,
    conv=conv.ON_910B,
    attention=attention.ON_910B,
    vector=vector.ON_910,
    usual_parts=((32, "Ascend910A"), (30, "Ascend910ProB")),
    support=(
        Support("fused_multiply_add", ASSUMED, "lerp's source multiplies and adds separately"),
        Support("lerp_rounds_scalar", SOURCE),
    ),
)

CHIPS = (ASCEND_910B, ASCEND_950, ASCEND_910)

# Cube cores, from the vendor's platform files, of the parts that differ from their family's record.
PART_CORES = {
    **dict.fromkeys(("Ascend910B3", "Ascend910B4", "Ascend910B4-1"), 20),
    **dict.fromkeys(("Ascend910_9372", "Ascend910_9362", "Ascend910_9363"), 20),
    "Ascend910ProB": 30,
}
# A 950 part is named like Ascend950PR_9579, and its count follows from how the suffix starts.
CORES_BY_950_SUFFIX = {"950x": 8, "950y": 8, "950z": 4, "957": 28, "958": 32, "959": 36, "95a": 36}
# Product series and other names in common use.
NICKNAMES = {"a2": "910b", "a3": "910_93", "910c": "910_93", "a5": "950"}
# SoC names that stand for several parts, and the usual one of each.
FAMILY_PARTS = {
    "Ascend910": "Ascend910A",
    "Ascend910B": "Ascend910B1",
    "Ascend910_93": "Ascend910_9391",
    "Ascend950DT": "Ascend950DT_9581",
    **dict.fromkeys(("Ascend950", "Ascend950PR", "Ascend910_95"), "Ascend950PR_9589"),
}
