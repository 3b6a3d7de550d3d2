"""The aclnn operators by name. Each function's parameters, after the chip, are the vendor's, in the vendor's order."""

from collections.abc import Callable

from cubesim.aclnn import attention, conv, products, quantized, vector
from cubesim.ops.matmul.addmm import addbmm, baddbmm
from cubesim.ops.plan import Call
from cubesim.vector import gelu, relu, sigmoid, silu

OPERATORS: dict[str, Callable[..., Call]] = {
    "Convolution": conv.convolution,
    "ConvDepthwise2d": conv.conv_depthwise_2d,
    "ConvolutionBackward": conv.convolution_backward,
    "ConvTbc": conv.conv_tbc,
    "ConvTbcBackward": conv.conv_tbc_backward,
    "Matmul": products.product(range(1, 7)),
    "Mm": products.product(range(2, 3)),
    "BatchMatMul": products.product(range(3, 4)),
    "Mv": products.mv,
    "Addmm": products.addmm,
    "InplaceAddmm": products.inplace_addmm,
    "Addmv": products.addmv,
    "Addbmm": products.batched_sum(addbmm),
    "Baddbmm": products.batched_sum(baddbmm),
    "Gemm": products.gemm,
    "Einsum": products.einsum,
    "QuantMatmulV3": quantized.quant_matmul_v3,
    "QuantMatmulV4": quantized.quant_matmul_v4,
    "QuantMatmulV5": quantized.quant_matmul_v5,
    "QuantMatmulWeightNz": quantized.quant_matmul_v5,  # arrays are in their logical shape, whatever the device's layout
    "FusedQuantMatmul": quantized.fused_quant_matmul,
    "FusedQuantMatmulWeightNz": quantized.fused_quant_matmul,
    "WeightQuantBatchMatmulV2": quantized.weight_quant_matmul_v2,
    "WeightQuantBatchMatmulV3": quantized.weight_quant_matmul_v3,
    "GroupedMatmulV4": quantized.grouped_matmul_v4,
    "FlashAttentionScore": attention.flash_attention,
    "FlashAttentionVarLenScore": attention.flash_attention_varlen,
    "FlashAttentionScoreGrad": attention.flash_attention_grad,
    "FusedInferAttentionScore": attention.infer_attention,
    "RmsNorm": vector.rms_norm,
    "AddRmsNorm": vector.add_rms_norm,
    "LayerNorm": vector.layer_norm,
    "LayerNormWithImplMode": vector.layer_norm_with_mode,
    "Softmax": vector.softmax,
    "SwiGlu": vector.swiglu,
    "RotaryPositionEmbedding": vector.rotary,
    "Gelu": vector.activation(gelu),
    "GeluV2": vector.gelu_v2,
    "Relu": vector.activation(relu),
    "LeakyRelu": vector.leaky_relu,
    "Sigmoid": vector.activation(sigmoid),
    "Silu": vector.activation(silu),
    "Lerp": vector.lerp,
    "Lerps": vector.lerps,
    "InplaceLerp": vector.inplace_lerp,
    "InplaceLerps": vector.inplace_lerps,
    "DynamicQuant": vector.dynamic_quant,
    "DynamicMxQuant": vector.mx_quant,
    "DynamicMxQuantV2": vector.mx_quant_v2,
    "DynamicMxQuantV3": vector.mx_quant_v3,
}
