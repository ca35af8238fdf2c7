"""`generate_batch`: transformers gathers each sequence's keys, so a step is a packed batch."""

import functools
import inspect
import traceback
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager

from onchip.integrations.transformers._attention import attention, call
from onchip.integrations.transformers._keywords import refuse_unknown

# With "flash" in the name, transformers passes offsets in place of a dense mask.
NAME = "onchip_flash"
_WAY_OUT = "use generate in place of generate_batch"
_FOR_THE_MANAGER = ("read_index", "write_index", "logits_indices", "logits_processor_args")


@functools.cache
def serve_continuous_batching() -> None:
    """transformers would refuse the name "onchip", or switch to FlashAttention, and has no callback for this."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switched(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation not in ("onchip", NAME):
            switch(manager, model, *args, **kwargs)
            return
        if not model._supports_flash_attn:
            raise NotImplementedError(
                f"{type(model).__name__} needs a mask, which onchip does not get here; {_WAY_OUT}"
            )
        # set_attn_implementation would look for a kernel of that name on the Hub.
        model.config._attn_implementation, manager._original_attn_impl = NAME, "onchip"

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switched


def step(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    precision: str | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    layer, take = type(module).__name__, keywords.pop
    if keywords.get("cu_seq_lens_q") is None:
        # transformers first probes the model for the shapes of its cache.
        if any(frame.name == "hook_cached_tensor_meta" for frame in traceback.extract_stack()):
            return attention(module, query, key, value, attention_mask, **keywords)
        raise NotImplementedError(f"{layer} gets no offsets, so onchip cannot keep the requests apart; {_WAY_OUT}")
    k, v = _with_older_tokens(take("cache", None), key, value, module.layer_idx, keywords)
    of_cache = _window_of_cache(module.config, module.layer_idx)
    window = take("sliding_window", None) or of_cache
    of_k, longest_k = take("cu_seq_lens_k"), take("max_length_k", None) or take("max_seqlen_k", None)
    if isinstance(of_k, dict):
        kind = "sliding_attention" if of_cache else "full_attention"
        of_k, longest_k = of_k[kind], longest_k[kind]
    options = {
        "cu_seqlens_q": take("cu_seq_lens_q"),
        "cu_seqlens_k": of_k,
        "max_seqlen_q": take("max_length_q", None) or take("max_seqlen_q", None),
        "max_seqlen_k": longest_k,
        "causal": True,
        "window": (window - 1, 0) if window else None,
        "scale": take("scaling", None),
        "softcap": take("softcap", None),
        "sinks": take("s_aux", None),
    }
    for name in (*_FOR_THE_MANAGER, "dropout", "is_causal", "position_ids"):
        take(name, None)
    refuse_unknown(layer, keywords | {"attention_mask": attention_mask})
    return call(layer, query[0].transpose(0, 1).to(v.dtype), k.to(v.dtype), v, options, precision)[None], None


def _window_of_cache(config: Any, layer: int) -> int | None:
    """Some layers have a `sliding_window` that they do not use, and others pass none, as their masks have it."""
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if kinds is None or kinds[layer] == "sliding_attention" else None


def _with_older_tokens(
    cache: Any, key: Tensor, value: Tensor, layer: int, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Gives [tokens, kv_heads, dim]. Newer versions of transformers pass no cache, since the layer has updated it."""
    if cache is not None and _takes_indices(cache.__class__):
        k, v = cache.update(key, value, layer, keywords["read_index"], keywords["write_index"])
        return k, v
    if cache is not None:
        key, value = cache.update(key, value, layer, keywords)
    return key[0].transpose(0, 1), value[0].transpose(0, 1)


@functools.cache
def _takes_indices(kind: Any) -> bool:
    return "read_index" in inspect.signature(kind.update).parameters
