"""FlashAttentionScore, its gradient, and FusedInferAttentionScore."""

from functools import partial
from typing import Any

from cubesim.aclnn.glue import call_of, receiving, then
from cubesim.aclnn.tensors import Optional, OptionalOut, Out, Target, flag, only_tensor, tensor
from cubesim.errors import as_integer
from cubesim.formats.catalog import FLOAT32
from cubesim.hardware.chip import Chip
from cubesim.ops.attention import vendor
from cubesim.ops.attention.backward import attention_backward
from cubesim.ops.attention.flash import attention
from cubesim.ops.plan import Call
from cubesim.ops.unmodelled import refuse_unless, refuse_unmodelled


def _options(chip: Chip, layout: str, heads: Any, scale: Any) -> dict[str, Any]:
    return {"layout": layout, "heads": as_integer(heads, "the number of heads", 1), "scale": scale, "chip": chip}


def _flash(operands: tuple[Any, ...], options: dict[str, Any], outputs: tuple[Any, ...]) -> Call:
    q, k, v = map(tensor, operands, ("query", "key", "value"))
    call = call_of(attention, q, k, v, statistics="max_sum", **options)
    rows = (*vendor.statistics_shape(q, options["layout"], options["heads"]), vendor.COPIES)

    as_stored = partial(vendor.stored_statistic, lengths=options.get("q_lengths"))
    maxima, sums = (
        Target(x, name, (FLOAT32,)) for x, name in zip(outputs, ("softmaxMaxOut", "softmaxSumOut"), strict=False)
    )
    targets = {maxima: rows, sums: rows, Target(outputs[2], "attentionOutOut", (call.plan.format,)): call.plan.shape}
    return receiving(then(call, lambda found: (as_stored(found[1]), as_stored(found[2]), found[0])), targets)


def flash_attention(
    chip: Chip, query: Any, key: Any, value: Any, realShiftOptional: Optional, dropMaskOptional: Optional,
    paddingMaskOptional: Optional, attenMaskOptional: Optional, prefixOptional: Optional, scaleValue: Any,
    keepProb: Any, preTokens: Any, nextTokens: Any, headNum: Any, inputLayout: Any, innerPrecise: Any, sparseMode: Any,
    softmaxMaxOut: Out, softmaxSumOut: Out, softmaxOutOut: Optional, attentionOutOut: Out,
) -> Call:  # fmt: skip
    refuse_unmodelled(dropMask=dropMaskOptional, paddingMask=paddingMaskOptional, prefix=prefixOptional)
    refuse_unless("inputLayout", inputLayout, *vendor.PADDED_LAYOUTS)
    options = _options(chip, inputLayout, headNum, scaleValue)
    options |= vendor.flash_options(
        realShiftOptional, attenMaskOptional, keepProb, preTokens, nextTokens, innerPrecise, sparseMode
    )
    return _flash((query, key, value), options, (softmaxMaxOut, softmaxSumOut, attentionOutOut))


def flash_attention_varlen(
    chip: Chip, query: Any, key: Any, value: Any, realShiftOptional: Optional, dropMaskOptional: Optional,
    paddingMaskOptional: Optional, attenMaskOptional: Optional, prefixOptional: Optional, actualSeqQLenOptional: Any,
    actualSeqKvLenOptional: Any, scaleValue: Any, keepProb: Any, preTokens: Any, nextTokens: Any, headNum: Any,
    inputLayout: Any, innerPrecise: Any, sparseMode: Any, softmaxMaxOut: Out, softmaxSumOut: Out,
    softmaxOutOut: Optional, attentionOutOut: Out,
) -> Call:  # fmt: skip
    refuse_unmodelled(dropMask=dropMaskOptional, paddingMask=paddingMaskOptional, prefix=prefixOptional)
    refuse_unmodelled(realShift=realShiftOptional)
    refuse_unless("inputLayout", inputLayout, "TND")
    options = _options(chip, inputLayout, headNum, scaleValue)
    options |= vendor.flash_options(None, attenMaskOptional, keepProb, preTokens, nextTokens, innerPrecise, sparseMode)
    options["q_lengths"] = vendor.counts(actualSeqQLenOptional, "actualSeqQLenOptional")
    options["kv_lengths"] = vendor.counts(actualSeqKvLenOptional, "actualSeqKvLenOptional")
    return _flash((query, key, value), options, (softmaxMaxOut, softmaxSumOut, attentionOutOut))


def flash_attention_grad(
    chip: Chip, query: Any, keyIn: Any, value: Any, dy: Any, pseShiftOptional: Optional, dropMaskOptional: Optional,
    paddingMaskOptional: Optional, attenMaskOptional: Optional, softmaxMaxOptional: Any, softmaxSumOptional: Any,
    softmaxInOptional: Optional, attentionInOptional: Any, prefixOptional: Optional, scaleValue: Any, keepProb: Any,
    preTokens: Any, nextTokens: Any, headNum: Any, inputLayout: Any, innerPrecise: Any, sparseMode: Any, dqOut: Out,
    dkOut: Out, dvOut: Out, dpseOut: Optional,
) -> Call:  # fmt: skip
    refuse_unmodelled(
        dropMask=dropMaskOptional, paddingMask=paddingMaskOptional, prefix=prefixOptional, dpseOut=dpseOut
    )
    refuse_unless("inputLayout", inputLayout, *vendor.PADDED_LAYOUTS)
    options = _options(chip, inputLayout, headNum, scaleValue)
    options |= vendor.flash_options(
        pseShiftOptional, attenMaskOptional, keepProb, preTokens, nextTokens, innerPrecise, sparseMode
    )
    options["output"] = tensor(attentionInOptional, "attentionInOptional")
    options["row_max"] = tensor(softmaxMaxOptional, "softmaxMaxOptional", range(4, 5), (FLOAT32,))[..., 0]
    options["row_sum"] = tensor(softmaxSumOptional, "softmaxSumOptional", range(4, 5), (FLOAT32,))[..., 0]
    operands = list(map(tensor, (query, keyIn, value), ("query", "keyIn", "value")))
    call = call_of(attention_backward, tensor(dy, "dy"), *operands, **options)
    given = zip(("dqOut", "dkOut", "dvOut"), (dqOut, dkOut, dvOut), operands, strict=True)
    return receiving(call, {Target(output, name, (call.plan.format,)): x.shape for name, output, x in given})


def infer_attention(
    chip: Chip, query: Any, key: Any, value: Any, pseShift: Optional, attenMask: Optional, actualSeqLengths: Optional,
    actualSeqLengthsKv: Optional, deqScale1: Optional, quantScale1: Optional, deqScale2: Optional,
    quantScale2: Optional, quantOffset2: Optional, antiquantScale: Optional, antiquantOffset: Optional,
    blockTable: Optional, queryPaddingSize: Optional, kvPaddingSize: Optional, numHeads: Any, scaleValue: Any,
    preTokens: Any, nextTokens: Any, inputLayout: Any, numKeyValueHeads: Any, sparseMode: Any, innerPrecise: Any,
    blockSize: Any, antiquantMode: Any, softmaxLseFlag: Any, attentionOut: Out, softmaxLse: OptionalOut,
) -> Call:  # fmt: skip
    refuse_unmodelled(
        deqScale1=deqScale1, quantScale1=quantScale1, deqScale2=deqScale2, quantScale2=quantScale2,
        quantOffset2=quantOffset2, antiquantScale=antiquantScale, antiquantOffset=antiquantOffset,
        queryPaddingSize=queryPaddingSize, kvPaddingSize=kvPaddingSize,
    )  # fmt: skip
    refuse_unless("inputLayout", inputLayout, "BSH", "BSND", "BNSD")
    for name, number in {
        "numKeyValueHeads": numKeyValueHeads,
        "blockSize": blockSize,
        "antiquantMode": antiquantMode,
    }.items():
        as_integer(number, name, 0)  # the tensors' shapes say the same
    q = tensor(query, "query", range(len(inputLayout), len(inputLayout) + 1))
    k, v = tensor(only_tensor(key, "key"), "key"), tensor(only_tensor(value, "value"), "value")
    if blockTable is not None:
        k, v = vendor.paged(k, blockSize), vendor.paged(v, blockSize)
    options = _options(chip, inputLayout, numHeads, scaleValue)
    rows = vendor.statistics_shape(q, inputLayout, options["heads"])
    options |= vendor.infer_options(pseShift, attenMask, preTokens, nextTokens, innerPrecise, sparseMode, rows[-1] == 1)
    options |= {"block_table": blockTable, "q_lengths": actualSeqLengths, "kv_lengths": actualSeqLengthsKv}
    with_lse = flag(softmaxLseFlag, "softmaxLseFlag")
    call = call_of(attention, q, k, v, statistics="lse" if with_lse else None, **options)
    out = Target(attentionOut, "attentionOut", (call.plan.format,))
    lse = Target(softmaxLse, "softmaxLse", (FLOAT32,))
    if not with_lse:
        return out.receiving(call)
    targets = {out: call.plan.shape, lse: (*rows, 1)}
    return receiving(then(call, lambda found: (found[0], found[1][..., None])), targets)
