"""FlashAttentionScore, its gradient, and FusedInferAttentionScore."""

from typing import Any

import numpy as np

from cubesim.aclnn.glue import call_of, receiving, refuse_unless, refuse_unmodelled, then
from cubesim.aclnn.tensors import Optional, OptionalOut, Out, Target, flag, only_tensor, optional, tensor
from cubesim.errors import as_integer, invalid
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import FLOAT32
from cubesim.hardware.chip import Chip
from cubesim.ops.attention.backward import attention_backward
from cubesim.ops.attention.flash import attention
from cubesim.ops.plan import Call

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD")
_COPIES = 8  # of each row's maximum and sum, which fill 32 bytes


def _hidden(mask: Any, mode: Any, before: Any, after: Any) -> dict[str, Any]:
    """Modes 2 to 4 come with a compressed mask, which only turns them on."""
    refuse_unless("sparseMode", mode, 0, 1, 2, 3, 4)
    window = as_integer(before, "preTokens"), as_integer(after, "nextTokens")
    if mask is None:
        return {}
    mask = as_array(mask, "the attention mask")
    if mask.dtype.kind not in "biu" or mask.ndim < 2:
        raise invalid(f"the attention mask must be a bool or 8-bit matrix, got {mask.dtype} of shape {mask.shape}")
    if mode < 2:
        return {"mask": mask[:, None] if mask.ndim == 3 else mask}
    return {"window": window} if mode == 4 else {"causal": "top_left" if mode == 2 else "bottom_right"}


def _counts(ends: Any, name: str) -> np.ndarray:
    ends = as_array(ends, name)
    if ends.ndim != 1 or ends.dtype.kind not in "iu":
        raise invalid(f"{name} must be a list of integers")
    return np.diff(ends, prepend=0)


def _options(chip: Chip, layout: str, heads: Any, scale: Any, precise: Any) -> dict[str, Any]:
    refuse_unless("innerPrecise", precise, 0, 1, 2, 3)
    return {"layout": layout, "heads": as_integer(heads, "the number of heads", 1), "scale": scale, "chip": chip}


def _statistics_shape(q: np.ndarray, layout: str, heads: int) -> tuple[int, ...]:
    extents = dict(zip(layout, q.shape, strict=True))
    return (extents["T"], heads) if layout == "TND" else (extents["B"], heads, extents["S"])


def _flash(operands: tuple[Any, ...], options: dict[str, Any], outputs: tuple[Any, ...]) -> Call:
    q, k, v = map(tensor, operands, ("query", "key", "value"))
    call = call_of(attention, q, k, v, kernel="flash", statistics="max_sum", **options)
    rows = (*_statistics_shape(q, options["layout"], options["heads"]), _COPIES)

    def as_stored(x: Any) -> Any:
        """TND statistics keep that shape, but each sequence's are stored heads first."""
        if options["layout"] == "TND":
            sequences = np.split(np.arange(x.size).reshape(x.shape), np.cumsum(options["q_lengths"]))
            x = x.reshape(-1)[np.concatenate([each.T.ravel() for each in sequences])].reshape(x.shape)
        return x[..., None][..., [0] * _COPIES]

    maxima, sums = (
        Target(x, name, (FLOAT32,)) for x, name in zip(outputs, ("softmaxMaxOut", "softmaxSumOut"), strict=False)
    )
    targets = {maxima: rows, sums: rows, Target(outputs[2], "attentionOutOut", (call.plan.format,)): call.plan.shape}
    return receiving(then(call, lambda found: (as_stored(found[1]), as_stored(found[2]), found[0])), targets)


def _flash_options(pse: Any, mask: Any, keep: Any, before: Any, after: Any, precise: Any, mode: Any) -> dict[str, Any]:
    refuse_unless("keepProb", keep, 1)
    options = _hidden(mask, mode, before, after) | {"bias": optional(pse, "the shift"), "scale_bias": True}
    return options | ({"zero_hidden_rows": precise >= 2} if "mask" in options else {})


def flash_attention(
    chip: Chip, query: Any, key: Any, value: Any, realShiftOptional: Optional, dropMaskOptional: Optional,
    paddingMaskOptional: Optional, attenMaskOptional: Optional, prefixOptional: Optional, scaleValue: Any,
    keepProb: Any, preTokens: Any, nextTokens: Any, headNum: Any, inputLayout: Any, innerPrecise: Any, sparseMode: Any,
    softmaxMaxOut: Out, softmaxSumOut: Out, softmaxOutOut: Optional, attentionOutOut: Out,
) -> Call:  # fmt: skip
    refuse_unmodelled(dropMask=dropMaskOptional, paddingMask=paddingMaskOptional, prefix=prefixOptional)
    refuse_unless("inputLayout", inputLayout, *_LAYOUTS)
    options = _options(chip, inputLayout, headNum, scaleValue, innerPrecise)
    options |= _flash_options(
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
    options = _options(chip, inputLayout, headNum, scaleValue, innerPrecise)
    options |= _flash_options(None, attenMaskOptional, keepProb, preTokens, nextTokens, innerPrecise, sparseMode)
    options["q_lengths"] = _counts(actualSeqQLenOptional, "actualSeqQLenOptional")
    options["kv_lengths"] = _counts(actualSeqKvLenOptional, "actualSeqKvLenOptional")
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
    refuse_unless("inputLayout", inputLayout, *_LAYOUTS)
    options = _options(chip, inputLayout, headNum, scaleValue, innerPrecise)
    options |= _flash_options(
        pseShiftOptional, attenMaskOptional, keepProb, preTokens, nextTokens, innerPrecise, sparseMode
    )
    options["output"] = tensor(attentionInOptional, "attentionInOptional")
    options["row_max"] = tensor(softmaxMaxOptional, "softmaxMaxOptional", range(4, 5), (FLOAT32,))[..., 0]
    options["row_sum"] = tensor(softmaxSumOptional, "softmaxSumOptional", range(4, 5), (FLOAT32,))[..., 0]
    operands = list(map(tensor, (query, keyIn, value), ("query", "keyIn", "value")))
    call = call_of(attention_backward, tensor(dy, "dy"), *operands, kernel="flash", **options)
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
        k, v = (x.swapaxes(1, 2) if x.ndim == 4 else x for x in (k, v))  # from [pages, heads, page, size]
        if k.shape[1:2] != (blockSize,):
            raise invalid(f"blockSize is {blockSize}, which is not the length of the cache's pages")
    options = _options(chip, inputLayout, numHeads, scaleValue, innerPrecise)
    rows = _statistics_shape(q, inputLayout, options["heads"])
    options |= _hidden(attenMask, sparseMode, preTokens, nextTokens)
    if rows[-1] == 1:  # one query takes its mask whole in every mode
        options = {name: x for name, x in options.items() if name not in ("causal", "window")}
        options |= _hidden(attenMask, 0, 0, 0)
    options |= {"bias": optional(pseShift, "pseShift"), "block_table": blockTable, "kernel": "infer"}
    options |= {"q_lengths": actualSeqLengths, "kv_lengths": actualSeqLengthsKv}
    options["high_performance"] = innerPrecise in (1, 3)
    with_lse = flag(softmaxLseFlag, "softmaxLseFlag")
    call = call_of(attention, q, k, v, statistics="lse" if with_lse else None, **options)
    out = Target(attentionOut, "attentionOut", (call.plan.format,))
    lse = Target(softmaxLse, "softmaxLse", (FLOAT32,))
    if not with_lse:
        return out.receiving(call)
    targets = {out: call.plan.shape, lse: (*rows, 1)}
    return receiving(then(call, lambda found: (found[0], found[1][..., None])), targets)
