"""Outputs of the cube that are known element by element."""

import numpy as np
import torch

from benchmarks.recordings.recording import Recording, Sources, by_adder, differing
from cubesim import Aligned, Chip, Fused, TwoStep, cast, conv2d, fixpipe, get_chip, matmul, mmad, vector

CATLASS = "hicann/catlass"
_RIVALS = (Aligned(16), TwoStep(16), Fused(8), Fused(32))


def gemm_910b(sources: Sources) -> Recording:
    """fp16 GEMM on a 910B3, 1024 x 1234 x 1131 (CATLASS's history)."""
    if sources.has(CATLASS):
        folder = "b086b51cb28d:examples/03_gemm/01_fp16_rm_gemm/data"
        a, b, device = (
            sources.read(CATLASS, f"{folder}/{f}.bin", "f2") for f in ("input/A", "input/B", "output/our_res")
        )
        a, b, device = a.reshape(1024, -1), b.reshape(-1, 1131), device.reshape(1024, -1).copy()
        device[512:768, 256:896] = np.nan  # five tiles that the kernel's author knew to be wrong
    else:
        extract = sources.extract("910b_fp16_gemm", CATLASS)
        a, b, device = extract["a"], extract["b"], np.where(extract["valid"], extract["device"], np.nan)
    rivals = (*_RIVALS, Fused(16, "away"), Fused(16, flush_inputs=True))
    models = by_adder(lambda chip: differing(matmul(a, b, chip=chip, schedule="plain"), device), "910B3", *rivals)
    models["float64, rounded once"] = lambda: differing(cast(matmul.reference(a, b), "fp16"), device)
    models["torch on a CPU"] = lambda: differing((torch.tensor(a) @ torch.tensor(b)).numpy(), device)
    return Recording(f"of {np.count_nonzero(~np.isnan(device)):,} outputs, those that differ", 0, models)


def gemv_910b(sources: Sources) -> Recording:
    """fp16 GEMV on a 910B's cube, K = 14,592, with an fp16 epilogue (CATLASS's history)."""
    folder = "31b56e9686e6:examples/04_gemv/01_fp16_cm_epi_gemv/data"
    files = ("input/A", "input/X", "input/Y", "input/alpha", "input/beta", "output/our_res")
    a, x, y, alpha, beta, device = (sources.read(CATLASS, f"{folder}/{name}.bin", "f2") for name in files)

    def count(chip: Chip) -> int:
        product = fixpipe(mmad(x[None], a.reshape(len(x), len(y)), chip=chip), "fp16")[0]
        return differing(vector.add(vector.mul(product, alpha), vector.mul(y, beta)), device)

    return Recording(f"of {len(y):,} outputs, those that differ", 0, by_adder(count, "910b", *_RIVALS))


def _resnet_first_layer() -> tuple[np.ndarray, np.ndarray]:
    """The batch and the weights of msprobe's quick start: torchvision's resnet50 and FakeData, from seed 1234."""
    with torch.random.fork_rng():
        torch.manual_seed(1234)
        torch.rand(25_503_912)  # each layer's default initialisation
        w = _normal(64, 3, 7, 7) * np.float32((2 / (64 * 7 * 7)) ** 0.5)
        torch.rand(23_454_912 - w.size)  # the other convolutions' second one
        images = []
        for index in next(iter(torch.utils.data.DataLoader(range(1_281_167), batch_size=32, shuffle=True))):
            torch.manual_seed(index)
            images.append((_normal(3, 224, 224) * 255).astype(np.int32).astype(np.uint8))
    return np.float32(images) / 255, w


def _normal(*shape: int) -> np.ndarray:
    """`torch.randn` as its scalar sampler draws it, which the NPU's host used. x86's differs in some last bits."""
    first, second = torch.rand(shape).view(-1, 2, 8).double().numpy().swapaxes(0, 1)
    radius = np.sqrt(-2 * np.float32(np.log(1 - first)))
    angle = np.float64(np.float32(2 * np.pi * second))
    return np.stack([radius * np.float32(np.cos(angle)), radius * np.float32(np.sin(angle))], 1).reshape(shape)


def conv_hf32(sources: Sources) -> Recording:
    """ResNet-50's first convolution with cube_math_type 3 (msprobe's quick start)."""
    x, w = _resnet_first_layer()

    def extremes(chip: Chip, cube_math_type: int = 3) -> tuple[str, ...]:
        y = conv2d(x, w, stride=2, padding=3, cube_math_type=cube_math_type, chip=chip)
        return f"{y.max():.9f}", f"{y.min():.9f}", f"{y.mean(dtype=np.float64):.8f}"

    models = by_adder(extremes, "910b", Aligned(8), Fused(4), TwoStep(8))
    models["HF32 truncated"] = lambda: extremes(get_chip(hf32_rounding="truncate"))
    models["HF32 ties away"] = lambda: extremes(get_chip(hf32_rounding="away"))
    models["10 fraction bits"] = lambda: extremes(get_chip("950"))
    models["float32"] = lambda: extremes(get_chip(), 0)
    return Recording("the output's maximum, minimum and mean", ("0.848495007", "-0.852605641", "0.00541261"), models)


def tik_conv(sources: Sources) -> Recording:
    """The TIK manual's conv2d example, float32 output, for an Ascend 310 or its simulator."""
    printed = """
        3568.7373 3612.8433 3657.0618 3701.162 3745.287 3789.4834 3833.6282 3877.876
        3921.9812 3966.0745 4010.311 4054.4119 4098.5713 4142.702 4186.8457 4231.0312
        3753.9888 3801.3733 3848.8735 3896.2534 3943.6558 3991.1353 4038.5586 4086.0913
        4133.4736 4180.8457 nan nan nan nan nan 4465.4844
        4309.196 4366.4077 4423.745 4480.9565 4538.1816 4595.5054 4652.755 4710.135
        4767.34 4824.5405 4881.897 4939.1104 4996.374 5053.6226 5110.871 5168.179
        4494.4526 4554.944 4615.564 4676.0557 4736.5586 4797.166 4857.695 4918.3604
        4978.8433 5039.323 5099.9624 5160.456 5220.999 5281.5293 5342.0566 5402.6475"""
    device = np.array(printed.split(), np.float32).reshape(4, 16)
    ramp = vector.mul(np.arange(2048).astype(np.float16), 0.01)
    image, weights = ramp[:512].reshape(2, 4, 4, 16), ramp.reshape(8, 16, 16)
    patches = np.stack([image[:, y::2, x::2].ravel() for y in (0, 1) for x in (0, 1)])  # 2 x 2 taps, dilated by 2
    filters = weights.swapaxes(1, 2).reshape(128, 16)
    models = by_adder(lambda chip: differing(mmad(patches, filters, chip=chip), device), "910b", *_RIVALS)
    return Recording("of 59 printed outputs, those that differ", 0, models)


def matmul_950(sources: Sources) -> Recording:
    """The corners of an fp16 matmul on a 950PR, K = 8192 (tilelang-ascend issue 1446)."""
    printed = """
        93.5 -67 23.5469 192.5 9.1875 173.25  13.2656 33.875 35.75 44.2812 55.9062 3.166
        26.2812 18.5938 37.8438 -16.3906 84.6875 59.7188  -93.625 -29.5781 -109.625 -14.9766 66.6875 8.4922
        -112.1875 32.4688 99.875 nan nan nan  85.625 -61.6875 23.7344 nan nan nan"""
    device = np.array(printed.split(), np.float16).reshape(6, 6)
    generator, ends = torch.Generator().manual_seed(0), [0, 1, 2, -3, -2, -1]
    a = torch.randn(8192, 8192, generator=generator)[ends].half().numpy()
    b = torch.randn(8192, 1024, generator=generator)[:, ends].half().numpy()
    models = by_adder(lambda chip: differing(matmul(a, b, chip=chip, schedule="plain"), device), "950", *_RIVALS)
    return Recording("of 30 printed outputs, those that differ", 0, models)
