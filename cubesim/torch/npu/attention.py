"""npu_fusion_attention, its gradient, and npu_fused_infer_attention_score."""

import math
from typing import Any

import torch
from torch import Tensor

from cubesim.errors import invalid
from cubesim.ops.attention import vendor
from cubesim.ops.attention.backward import attention_backward
from cubesim.ops.attention.flash import attention
from cubesim.ops.unmodelled import refuse_unless, refuse_unmodelled
from cubesim.torch.npu.definition import Stored, define, npu_operator
from cubesim.torch.settings import Settings
from cubesim.torch.table import Lowering, one_call

_ALL = 2**31 - 1
_MAX_HEAD_SIZE, _MAX_SHARING_HEADS, _COMPRESSED_MASK = 768, 64, (2048, 2048)
_INFER_LAYOUTS = (
    "BSH",
    "BSND",
    "BNSD",
    "TND",
    "BNSD_BSND",
    "BSND_BNSD",
    "BSND_NBSD",
    "BNSD_NBSD",
    "TND_NTD",
    "NTD",
    "NTD_TND",
)


def _check_compressed(mask: Tensor | None, options: dict[str, Any]) -> None:
    if mask is not None and "mask" not in options and mask.shape[-2:] != _COMPRESSED_MASK:
        raise invalid(f"sparse modes 2 to 4 take the compressed mask of 2048 x 2048, got shape {tuple(mask.shape)}")


def _training_options(settings: Settings, scale: float, given: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """From the arguments that both passes take. Also the sequences' lengths, if the statistics lie heads first."""
    refuse_unmodelled(**{name: given.get(name) for name in ("padding_mask", "sink", "dropout_mask")})
    refuse_unmodelled(prefix=given["prefix"] or None)
    layout, heads, query = given["input_layout"].upper(), given["head_num"], given["query"]
    refuse_unless("input_layout", layout, *vendor.PADDED_LAYOUTS, "TND")
    refuse_unless("softmax_layout", given["softmax_layout"], "", *(["TND"] if layout == "TND" else []))
    if query.numel() > _MAX_HEAD_SIZE * math.prod(vendor.statistics_shape(query, layout, heads)):
        raise invalid(f"the head size must be at most {_MAX_HEAD_SIZE}")
    names = ("pse", "atten_mask", "keep_prob", "pre_tockens", "next_tockens", "inner_precise", "sparse_mode")
    options = vendor.flash_options(*(given[name] for name in names))
    _check_compressed(given["atten_mask"], options)
    options |= {"layout": layout, "heads": heads, "scale": scale, "chip": settings.chip}
    if layout != "TND":
        refuse_unmodelled(**{name: given[name] or None for name in ("actual_seq_qlen", "actual_seq_kvlen")})
        return options, None
    refuse_unmodelled(**{"pse in layout TND": given["pse"]})
    options["q_lengths"] = vendor.counts(given["actual_seq_qlen"], "actual_seq_qlen")
    options["kv_lengths"] = vendor.counts(given["actual_seq_kvlen"], "actual_seq_kvlen")
    return options, None if given["softmax_layout"] else options["q_lengths"]


@npu_operator("(Tensor, Tensor, Tensor, Tensor, int, int, int)", on_cube=True)
def npu_fusion_attention(
    settings: Settings, query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str,
    pse: Tensor | None = None, padding_mask: Tensor | None = None, atten_mask: Tensor | None = None, scale: float = 1.0,
    keep_prob: float = 1.0, pre_tockens: int = _ALL, next_tockens: int = _ALL, inner_precise: int = 0,
    prefix: list[int] | None = None, actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None, sparse_mode: int = 0, gen_mask_parallel: bool = True, sync: bool = False,
    softmax_layout: str = "", sink: Tensor | None = None, dropout_mask: Tensor | None = None, seed: int = 0,
    offset: int = 0,
) -> Lowering:  # fmt: skip
    options, lengths = _training_options(settings, scale, locals())

    def write(results: tuple[Tensor, ...]) -> tuple[Any, ...]:
        output, *rows = results
        if options["layout"] == "TND":
            scores = head_num * int(options["q_lengths"] @ options["kv_lengths"])
        else:
            scores = rows[0].numel() * key.shape[options["layout"].index("S")]
        statistics = (vendor.stored_statistic(each, lengths).contiguous() for each in rows)
        return output.contiguous(), *statistics, output.new_empty(0), seed, offset, scores

    def read(results: Any) -> tuple[Any, ...]:
        output, *rows = (results, None, None) if isinstance(results, Tensor) else results[:3]
        return output, *(None if each is None else vendor.read_statistic(each, lengths) for each in rows)

    return one_call(attention, query, key, value, statistics="max_sum", finish=Stored(write, read), **options)


@npu_operator("(Tensor, Tensor, Tensor, Tensor, Tensor)", on_cube=True)
def npu_fusion_attention_grad(
    settings: Settings, query: Tensor, key: Tensor, value: Tensor, dy: Tensor, head_num: int, input_layout: str, *,
    pse: Tensor | None = None, padding_mask: Tensor | None = None, atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None, softmax_sum: Tensor | None = None, softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None, scale_value: float = 1.0, keep_prob: float = 1.0, pre_tockens: int = _ALL,
    next_tockens: int = _ALL, inner_precise: int = 0, seed: int = 0, offset: int = 0, numels: int = 0,
    prefix: list[int] | None = None, actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None, sparse_mode: int = 0, gen_mask_parallel: bool = True, sync: bool = False,
    softmax_layout: str = "", sink: Tensor | None = None,
) -> Lowering:  # fmt: skip
    """The gradients of `pse` and `sink` come back empty."""
    options, lengths = _training_options(settings, scale_value, locals())
    refuse_unmodelled(softmax_in=softmax_in if softmax_in is not None and softmax_in.numel() else None)
    if softmax_max is None or softmax_sum is None or attention_in is None:
        raise invalid("softmax_max, softmax_sum and attention_in, the results of the forward pass, are required")
    options["row_max"], options["row_sum"] = (vendor.read_statistic(x, lengths) for x in (softmax_max, softmax_sum))
    finish = Stored(
        lambda gradients: (*gradients, query.new_empty(0), query.new_empty(0, dtype=torch.float32)),
        lambda gradients: tuple(gradients[:3]),
    )
    return one_call(attention_backward, dy, query, key, value, output=attention_in, finish=finish, **options)


def _derivative(grad: Tensor, results: tuple[Tensor, ...], arguments: dict[str, Any]) -> dict[str, Tensor]:
    shared = {name: x for name, x in arguments.items() if name not in ("scale", "dropout_mask", "chip")}
    saved = dict(zip(("attention_in", "softmax_max", "softmax_sum"), results, strict=False))
    gradients = npu_fusion_attention_grad(dy=grad, scale_value=arguments["scale"], **shared, **saved)
    return dict(zip(("query", "key", "value"), gradients, strict=False))


npu_fusion_attention.derivative = _derivative


def _relaid(source: str, target: str, x: Tensor) -> Tensor:
    return x if source == target else x.permute([source.index(axis) for axis in target])


@npu_operator("(Tensor, Tensor)", on_cube=True)
def npu_fused_infer_attention_score(
    settings: Settings, query: Tensor, key: Tensor, value: Tensor, *, pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None, actual_seq_lengths: list[int] | None = None,
    actual_seq_lengths_kv: list[int] | None = None, dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None, dequant_scale2: Tensor | None = None, quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None, antiquant_scale: Tensor | None = None, antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None, key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None, value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None, query_padding_size: Tensor | None = None, kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None, value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: list[int] | None = None, query_rope: Tensor | None = None, key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None, num_heads: int = 1, scale: float = 1.0, pre_tokens: int = _ALL,
    next_tokens: int = _ALL, input_layout: str = "BSH", num_key_value_heads: int = 0, sparse_mode: int = 0,
    inner_precise: int = 0, block_size: int = 0, antiquant_mode: int = 0, key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0, softmax_lse_flag: bool = False,
) -> Lowering:  # fmt: skip
    given = locals().copy()
    unread = ("quant_scale", "quant_offset", "padding_size", "shared_prefix")
    refuse_unmodelled(**{name: x for name, x in given.items() if any(word in name for word in unread)})
    refuse_unless("input_layout", input_layout, *_INFER_LAYOUTS)
    source, target = input_layout.split("_")[0], input_layout.split("_")[-1]
    layout = "TND" if source == "NTD" else source
    rows = vendor.statistics_shape(query, layout, num_heads)
    key_heads = num_key_value_heads or num_heads
    if num_heads < 1 or key_heads < 1 or num_heads % key_heads or num_heads // key_heads > _MAX_SHARING_HEADS:
        raise invalid(f"num_heads must be 1 to {_MAX_SHARING_HEADS} times num_key_value_heads")
    if (query_rope is None) != (key_rope is None):
        raise invalid("query_rope and key_rope must be given together")
    if block_table is not None and not actual_seq_lengths_kv:
        raise invalid("block_table needs actual_seq_lengths_kv")

    def operand(x: Tensor, rope: Tensor | None, heads: int, is_paged: bool) -> Tensor:
        parts = [
            vendor.paged(each, block_size) if is_paged else _relaid(source, layout, each)
            for each in (x, rope)
            if each is not None
        ]
        is_flat = parts[0].ndim == 3 and (is_paged or layout == "BSH")
        if parts[0].shape[-1] % heads if is_flat else parts[0].shape[2 if is_paged else layout.index("N")] != heads:
            raise invalid(f"a tensor of shape {tuple(x.shape)} does not have {heads} heads; see num_key_value_heads")
        if rope is None:
            return parts[0]
        return (
            torch.cat([each.unflatten(-1, (heads, -1)) for each in parts], -1).flatten(-2)
            if is_flat
            else torch.cat(parts, -1)
        )

    q = operand(query, query_rope, num_heads, False)
    k, v = (operand(x, rope, key_heads, block_table is not None) for x, rope in ((key, key_rope), (value, None)))
    one_query = layout != "TND" and rows[-1] == 1 and query_rope is None
    options = vendor.infer_options(
        pse_shift, atten_mask, pre_tokens, next_tokens, inner_precise, sparse_mode, one_query
    )
    _check_compressed(atten_mask, options)
    options |= {"layout": layout, "heads": num_heads, "scale": scale, "block_table": block_table, "chip": settings.chip}
    for option, name in (("q_lengths", "actual_seq_lengths"), ("kv_lengths", "actual_seq_lengths_kv")):
        lengths = given[name] or None
        if layout == "TND" and (option == "q_lengths" or block_table is None):
            options[option] = vendor.counts(lengths, name)
        elif layout == "TND" or lengths is None:
            options[option] = lengths
        elif option == "kv_lengths" or not one_query:  # one number serves every sequence
            options[option] = lengths * rows[0] if len(lengths) == 1 else lengths[: rows[0]]

    def write(result: Any) -> tuple[Tensor, Tensor]:
        output, lse = (result[0], result[1][..., None]) if softmax_lse_flag else (result, torch.zeros(0))
        return _relaid(layout, target, output).contiguous(), lse.contiguous()

    def read(result: Any) -> Any:
        output, lse = (result, None) if isinstance(result, Tensor) else result
        output = None if output is None else _relaid(target, layout, output)
        return (output, None if lse is None else lse[..., 0]) if softmax_lse_flag else output

    return one_call(
        attention, q, k, v, statistics="lse" if softmax_lse_flag else None, finish=Stored(write, read), **options
    )


def _infer_into(
    *args: Tensor, out: list[Tensor], workspace: Tensor | None = None, **options: Any
) -> tuple[Tensor, ...]:
    output, lse = npu_fused_infer_attention_score(*args, **options)
    out[0].copy_(output.view(out[0].shape))
    if lse.numel():
        out[1].copy_(lse.view(out[1].shape))
    return tuple(out)


define(npu_fused_infer_attention_score.schema("out", ", Tensor? workspace=None, Tensor(a!)[] out"), _infer_into)
