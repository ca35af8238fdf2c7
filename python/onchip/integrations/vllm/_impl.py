"""The attention of one vLLM layer. Nothing here reads a tensor on the host, so CUDA graphs can capture all of it."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from onchip import append_kv, attention, merge, paged_attention
from onchip.integrations.vllm._metadata import OnchipMetadata

FP8_CACHE_DTYPES = ("fp8", "fp8_e4m3")
CACHE_DTYPES = ("auto", "float16", "bfloat16", *FP8_CACHE_DTYPES)
# Layers with and without a window share the kernels of decode and of long prefills, but not that of a prefill this
# short. Only a call that lacks its own kernel loads the others that the layer may come to need.
_SCRATCH_TOKENS = 128


class OnchipImpl(AttentionImpl):
    supports_dcp = can_return_lse_for_decode = True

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
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.attn_type, self.kv_cache_dtype = attn_type, kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.has_cache = attn_type != AttentionType.ENCODER_ONLY
        self.fp8 = self.has_cache and kv_cache_dtype in FP8_CACHE_DTYPES
        self.deterministic = bool(envs.VLLM_BATCH_INVARIANT)
        # The parameter itself: its values are loaded later, and may be updated between steps.
        self.sinks = sinks
        self.slopes, self.window = alibi_slopes, sliding_window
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
        step, tokens = attn_metadata, attn_metadata.num_actual_tokens
        q, out = query[:tokens], output[:tokens]
        if not self.has_cache:
            self._attend_to_new_tokens(q, key[:tokens], value[:tokens], step, out=out)
        elif step.shard:
            lengths = step.shard.lengths[: step.seq_lens.shape[0]]
            part = self._attend_to_shard(layer, step.shard.gather_heads(q), kv_cache, lengths, step)
            self._add_new_tokens(step.shard.reduce_heads(*part), q, key[:tokens], value[:tokens], step, out)
        else:
            self._attend_to_cache(self._writer(layer), q, kv_cache, step, out)
        return output

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.has_cache:
            tokens = slot_mapping.shape[0]  # K and V may be padded beyond it
            append_kv(key[:tokens], value[:tokens], *self._split(kv_cache), slots=slot_mapping, **self._scales(layer))

    def prepare(self, layer: Any, device: torch.device, sharded: bool) -> None:
        """Runs a short prefill on scratch memory, which compiles and loads the kernels for every batch and length."""
        if self.slopes is not None:
            self._options["alibi_slopes"] = torch.as_tensor(self.slopes, dtype=torch.float32, device=device)

        def zeros(*shape: int, dtype: torch.dtype = layer.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        tokens, dims = _SCRATCH_TOKENS, (self.head_size, layer.head_size_v)
        q, out = (zeros(tokens, self.num_heads, dim) for dim in dims)
        k, v = (zeros(tokens, self.num_kv_heads, dim) for dim in dims)
        offsets, slots = torch.arange(2, dtype=torch.int32, device=device) * tokens, torch.arange(tokens, device=device)
        causal = self.attn_type == AttentionType.DECODER
        step = OnchipMetadata(tokens, offsets, offsets[1:], offsets[None, :1], slots, causal, tokens, tokens)
        with torch.no_grad():
            if self.has_cache:
                cache = zeros(1, self.num_kv_heads, tokens, sum(dims), dtype=torch.uint8 if self.fp8 else layer.dtype)
                self.do_kv_cache_update(layer, k, v, cache, slots)
                if sharded:
                    self._add_new_tokens(
                        self._attend_to_shard(layer, q, cache, step.seq_lens, step), q, k, v, step, out
                    )
                else:
                    self._attend_to_cache(layer, q, cache, step, out)
            else:
                self._attend_to_new_tokens(q, k, v, step, out=out)

    def _attend_to_cache(self, writer: Any, q: Tensor, kv_cache: Tensor, step: OnchipMetadata, out: Tensor) -> None:
        self._read_pages(writer, q, kv_cache, step.seq_lens, step, causal=step.causal, sinks=self.sinks, out=out)

    def _attend_to_shard(
        self, layer: Any, q: Tensor, kv_cache: Tensor, lengths: Tensor, step: OnchipMetadata
    ) -> tuple[Tensor, Tensor]:
        """`lengths` leave out the new tokens, so every query sees every key."""
        out, lse = self._read_pages(layer, q, kv_cache, lengths, step, causal=False, return_lse=True)
        return out, lse

    def _add_new_tokens(
        self, context: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, step: OnchipMetadata, out: Tensor
    ) -> None:
        """Every rank has the new tokens whole. The sinks go with them, and so count once."""
        new = self._attend_to_new_tokens(q, k, v, step, causal=step.causal, return_lse=True)
        out.copy_(merge([context[0], new[0]], [context[1], new[1]])[0])

    def _read_pages(
        self, writer: Any, q: Tensor, kv_cache: Tensor, lengths: Tensor, step: OnchipMetadata, **options: Any
    ) -> Any:
        k_cache, v_cache = self._split(kv_cache)
        return paged_attention(
            q,
            k_cache,
            v_cache,
            step.block_table,
            lengths,
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=step.max_seq_len,
            deterministic=self.deterministic,
            **options,
            **self._options,
            **self._scales(writer),
        )

    def _attend_to_new_tokens(self, q: Tensor, k: Tensor, v: Tensor, step: OnchipMetadata, **options: Any) -> Any:
        return attention(
            q,
            k,
            v,
            cu_seqlens_q=step.query_start_loc,
            cu_seqlens_k=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=step.max_query_len,
            sinks=self.sinks,
            **options,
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
