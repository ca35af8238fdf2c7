"""The attention of one vLLM layer. Nothing here reads a tensor on the host, so CUDA graphs can capture all of it."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from onchip import append_kv, attention, paged_attention
from onchip.integrations.vllm._metadata import OnchipMetadata

FP8_CACHE_DTYPES = ("fp8", "fp8_e4m3")
CACHE_DTYPES = ("auto", "float16", "bfloat16", *FP8_CACHE_DTYPES)


class OnchipImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        # A model that names its backend itself skips vLLM's checks.
        if kv_cache_dtype not in CACHE_DTYPES:
            raise NotImplementedError(f"onchip cannot serve a KV cache of {kv_cache_dtype}, only {CACHE_DTYPES}")
        if self.dcp_world_size > 1:
            raise NotImplementedError("onchip cannot serve decode context parallelism (DCP)")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.attn_type, self.kv_cache_dtype = attn_type, kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.has_cache = attn_type != AttentionType.ENCODER_ONLY
        self.fp8 = self.has_cache and kv_cache_dtype in FP8_CACHE_DTYPES
        self.deterministic = bool(envs.VLLM_BATCH_INVARIANT)
        # The parameter itself: its values are loaded later, and may be updated between steps.
        self.sinks = sinks
        self._slopes = alibi_slopes
        self._options: dict[str, Any] = {
            "scale": self.scale,
            # vLLM's window counts the query's own token. A causal step closes the right side.
            "window": None if sliding_window is None else (sliding_window - 1, sliding_window - 1),
            "softcap": logits_soft_cap or None,
        }

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: OnchipMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("onchip does not quantise its output (output_scale)")
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        tokens = attn_metadata.num_actual_tokens
        if self.has_cache:
            self._attend_to_cache(self._writer(layer), query[:tokens], kv_cache, attn_metadata, output[:tokens])
        else:
            self._encode(query[:tokens], key[:tokens], value[:tokens], attn_metadata, output[:tokens])
        return output

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.has_cache:
            tokens = slot_mapping.shape[0]  # K and V may be padded beyond it
            _write_slots(key[:tokens], value[:tokens], *self._split(kv_cache), slot_mapping, self._scales(layer))

    def prepare(self, layer: Any, device: torch.device) -> None:
        """Runs one token on scratch memory. A first call compiles and loads its kernels for every batch and length."""
        if self._slopes is not None:
            self._options["alibi_slopes"] = torch.as_tensor(self._slopes, dtype=torch.float32, device=device)

        def zeros(*shape: int, dtype: torch.dtype = layer.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        dims = (self.head_size, layer.head_size_v)
        q, out = (zeros(1, self.num_heads, dim) for dim in dims)
        k, v = (zeros(1, self.num_kv_heads, dim) for dim in dims)
        offsets, slots = torch.arange(2, dtype=torch.int32, device=device), zeros(1, dtype=torch.int64)
        step = OnchipMetadata(
            1, offsets, offsets[1:], offsets[None, :1], slots, self.attn_type == AttentionType.DECODER, 1, 1
        )
        with torch.no_grad():
            if self.has_cache:
                cache = zeros(1, self.num_kv_heads, 16, sum(dims), dtype=torch.uint8 if self.fp8 else layer.dtype)
                self.do_kv_cache_update(layer, k, v, cache, slots)
                self._attend_to_cache(layer, q, cache, step, out)
            else:
                self._encode(q, k, v, step, out)

    def _attend_to_cache(self, writer: Any, q: Tensor, kv_cache: Tensor, step: OnchipMetadata, out: Tensor) -> None:
        k_cache, v_cache = self._split(kv_cache)
        paged_attention(
            q,
            k_cache,
            v_cache,
            step.block_table,
            step.seq_lens,
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=step.max_seq_len,
            causal=step.causal,
            sinks=self.sinks,
            deterministic=self.deterministic,
            out=out,
            **self._options,
            **self._scales(writer),
        )

    def _encode(self, q: Tensor, k: Tensor, v: Tensor, step: OnchipMetadata, out: Tensor) -> None:
        attention(
            q,
            k,
            v,
            cu_seqlens_q=step.query_start_loc,
            cu_seqlens_k=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=step.max_query_len,
            sinks=self.sinks,
            out=out,
            **self._options,
        )

    def _split(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's [pages, kv_heads, page_size, K then V], as views of K and of V."""
        rows = (kv_cache.view(torch.float8_e4m3fn) if self.fp8 else kv_cache).transpose(1, 2)
        return rows[..., : self.head_size], rows[..., self.head_size :]

    def _writer(self, layer: Any) -> Any:
        """The layer whose scales quantised the cache that this one reads."""
        target = layer.kv_sharing_target_layer_name
        return get_forward_context().no_compile_layers[target] if self.fp8 and target else layer

    def _scales(self, layer: Any) -> dict[str, Any]:
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self.fp8 else {}


def _write_slots(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, scales: dict[str, Any]) -> None:
    """Writes each token at its slot, `page * page_size + offset`, as the last token of a sequence of that one page."""
    page_size = k_cache.shape[1]
    pages, lengths = slots.new_empty((2, slots.shape[0]), dtype=torch.int32)
    torch.div(slots, page_size, rounding_mode="floor", out=pages)
    # fmod keeps the sign, so vLLM's padding, -1, gets the length 0, which is skipped.
    torch.fmod(slots, page_size, out=lengths).add_(1)
    append_kv(k[:, None], v[:, None], k_cache, v_cache, pages[:, None], lengths, **scales)
