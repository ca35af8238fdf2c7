"""The attention of one layer."""

from typing import Any

import torch
from torch import Tensor

import onchip
from onchip._torch.precision import Work, suits
from onchip.integrations.transformers._keywords import refuse_unknown
from onchip.integrations.transformers._lazy_mask import LazyMask
from onchip.integrations.transformers._models import EAGER_ONLY
from onchip.integrations.transformers._pattern import Pattern, require, require_end, restarts


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    deterministic: bool | None = None,
    precision: str | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The callback of AttentionInterface: [batch, heads, seq, dim] in, [batch, seq, heads, dim] and no weights out."""
    layer = type(module).__name__
    refuse_unknown(layer, others)
    # Norms and rotary tables that are kept in float32 widen q and k alone.
    q, k, v = (tensor.to(value.dtype).transpose(1, 2) for tensor in (query, key, value))
    if attention_mask is None:
        pattern, bias = _pattern_of_layer(module, is_causal, sliding_window), position_bias
    else:
        pattern, bias = _pattern_and_bias(attention_mask, position_bias, q, k)
    if pattern.kv_len is not None and pattern.kv_len < k.shape[1]:
        k, v = k[:, : pattern.kv_len], v[:, : pattern.kv_len]
        bias = None if bias is None else bias[..., : pattern.kv_len]

    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise ValueError(f"{layer} got only one of cu_seq_lens_q and cu_seq_lens_k; onchip needs both or neither")
    # Models hand a text's offsets on to an encoder's keys and to vision towers, where no mask of ours vouches for them.
    if cu_seq_lens_k is not None and (k.shape[1] != q.shape[1] or not isinstance(attention_mask, LazyMask)):
        require_end(cu_seq_lens_k, k.shape[0] * k.shape[1], _other_keys(layer))
    if cu_seq_lens_q is None and k.shape[1] == q.shape[1]:
        cu_seq_lens_q = cu_seq_lens_k = _offsets_from_positions(module, pattern, position_ids, q)
    if indices is not None:
        pattern = pattern.within(_selected_keys(layer, indices, q, key.shape[2])[..., : k.shape[1]])

    options: dict[str, Any] = {"causal": pattern.causal, "window": pattern.window, "chunk": pattern.chunk}
    options.update({"scale": scaling, "dropout": dropout, "softcap": softcap, "sinks": s_aux})
    options.update({"deterministic": bool(deterministic), "return_lse": sinks is not None})
    options["bias"] = bias if bias is None or bias.dtype == q.dtype else bias.float()
    if cu_seq_lens_q is None or cu_seq_lens_k is None:
        options["mask"] = pattern.mask_for(q)
    elif pattern.mask is None and bias is None and sinks is None:
        options.update({"cu_seqlens_q": cu_seq_lens_q.to(q.device), "cu_seqlens_k": cu_seq_lens_k.to(q.device)})
        options.update({"max_seqlen_q": max_length_q, "max_seqlen_k": max_length_k})
        out = call(layer, q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), options, precision)
        return out.unflatten(0, q.shape[:2]), None
    elif k.shape[1] == q.shape[1]:
        options["mask"] = pattern.separated_mask_for(q, cu_seq_lens_q)
    else:
        raise ValueError(_other_keys(layer))
    result = call(layer, q, k, v, options, precision)
    return (result if sinks is None else _with_sinks_of_each_row(layer, result[0], result[1], sinks)), None


def call(layer: str, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], precision: str | None) -> Any:
    if precision is not None:
        work = _work_of(q, k, options)
        if suits(precision, (q, k, v, options["sinks"]), work, options.get("dropout", 0), options.get("bias")):
            options["precision"] = precision
    try:
        return onchip.attention(q, k, v, **options)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise type(error)(f'onchip cannot run {layer}: {error}. attn_implementation="eager" is a way out') from error


def _work_of(q: Tensor, k: Tensor, options: dict[str, Any]) -> Work:
    if (offsets := options.get("cu_seqlens_q")) is None:
        batch, q_len, kv_len = q.shape[0], q.shape[1], k.shape[1]
    else:
        batch = max(offsets.shape[0] - 1, 1)
        q_len, kv_len = q.shape[0] // batch, k.shape[0] // batch
    pattern = (options["causal"], options["window"], options.get("chunk"))
    leaves_fast_loop = bool(options["softcap"]) or options.get("return_lse", False)
    return Work(batch, q_len, kv_len, q.shape[-2], k.shape[-2], *pattern, leaves_fast_loop)


def _pattern_of_layer(module: torch.nn.Module, is_causal: bool | None, sliding_window: int | None) -> Pattern:
    """With no mask every key is seen, as in eager attention, unless the layer says that it is causal."""
    says_causal = type(module).__module__ not in EAGER_ONLY and getattr(module, "is_causal", False)
    causal = bool(says_causal if is_causal is None else is_causal)
    window = (sliding_window - 1, 0) if causal and sliding_window is not None else None
    return Pattern(causal, window, packing_is_unknown=True)


def _pattern_and_bias(
    mask: LazyMask | Tensor, bias: Tensor | None, q: Tensor, k: Tensor
) -> tuple[Pattern, Tensor | None]:
    if isinstance(mask, LazyMask):
        # Where nothing is hidden eager attention has no mask, so a model may give one the wrong lengths.
        fits = mask.shape == (q.shape[0], 1, q.shape[1], k.shape[1]) or mask.pattern.hides_nothing()
        if fits and not mask.may_be_edited():
            return mask.pattern, bias
        if 1 < mask.shape[3] < k.shape[1]:
            raise NotImplementedError(
                f"the model extends only a tensor to its {k.shape[1]} keys, and left onchip's mask at {mask.shape[3]}; "
                'use attn_implementation="eager"'
            )
        mask = mask.tensor()
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask is a {type(mask).__name__}; give onchip a tensor or None")
    # As in eager attention, a tensor is all there is to know.
    given = mask[..., : k.shape[1]].to(q.device)
    if given.dtype == torch.bool:
        return Pattern(mask=given), bias
    return Pattern(), given if bias is None else bias + given


def _selected_keys(layer: str, indices: Tensor, q: Tensor, keys: int) -> Tensor:
    """An indexer's top-k as a mask. With expanded heads, no two rows would share the keys that a list gathers."""
    if indices.ndim != 3 or indices.shape[:2] != q.shape[:2] or indices.is_floating_point():
        raise NotImplementedError(
            f"{layer} passes {indices.dtype} indices of shape {tuple(indices.shape)}, and onchip takes integers of "
            'shape [batch, queries, top_k]; use attn_implementation="eager"'
        )
    # The padding, -1, marks a column that is then cut off.
    selected = q.new_zeros((*q.shape[:2], keys + 1), dtype=torch.bool)
    return selected.scatter_(-1, indices.to(q.device, torch.int64) + 1, True)[:, None, :, 1:]


def _offsets_from_positions(
    module: torch.nn.Module, pattern: Pattern, position_ids: Tensor | None, q: Tensor
) -> Tensor | None:
    batch, length = q.shape[:2]
    if not pattern.packing_is_unknown or position_ids is None or length == 1:
        return pattern.cu_seqlens
    if position_ids.ndim != 2 or position_ids.shape[1] != length or position_ids.shape[0] not in (1, batch):
        return None
    if "Cross" in type(module).__name__ or getattr(module, "is_cross_attention", False):
        return None
    config = getattr(module, "config", None)
    has_encoder = getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False)
    if has_encoder and not pattern.causal:
        require(
            ~restarts(position_ids).any(),
            "position_ids restart, and onchip cannot tell whether a layer's keys are the same tokens or an encoder's; "
            "pad the batch in place of packing it",
        )
        return None
    pattern.find_packing(position_ids.expand(batch, length))
    return pattern.cu_seqlens


def _other_keys(layer: str) -> str:
    return f"cu_seq_lens_k does not describe the keys of {layer}; for onchip, pad the batch in place of packing it"


def _with_sinks_of_each_row(layer: str, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """A sink adds to the softmax's denominator alone, so it scales the row's output."""
    if sinks.shape != (*lse.shape, 1):
        raise NotImplementedError(
            f"{layer} passes sinks of shape {tuple(sinks.shape)}, and onchip takes [batch, heads, queries, 1]; "
            'use attn_implementation="eager"'
        )
    return (out * torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)).to(out.dtype)
