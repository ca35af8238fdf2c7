"""The attention of a decoder's layers, from its config: what each sees, caches and multiplies."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from onchip._tools.explain.config_values import Config
from onchip._tools.explain.model_types import GEMMA_4

SPARSE_LAYER_TYPES = ("deepseek_sparse_attention", "indexed_attention")


@dataclass(frozen=True, kw_only=True)
class Latent:
    """MLA: a token's cache is `rank` channels, from which each head's K and V are expanded, and `rope_dim` of K."""

    rank: int
    rope_dim: int
    v_head_dim: int


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """It scores all earlier tokens, with one cached key each, and lists the best for attention."""

    heads: int
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class Layers:
    """The layers that share one kind of attention."""

    count: int = 1
    kv_heads: int
    head_dim: int  # of MLA, that of the expanded Q and K
    window: int | None = None  # keys that a row sees, its own included
    chunk: int | None = None
    latent: Latent | None = None
    top_k: int = 0
    indexer: Indexer | None = None  # a sparse layer without one takes an earlier layer's lists
    owns_cache: bool = True  # or reads an earlier layer's


def read_layers(config: Config, hidden: int, depth: int, heads: int) -> tuple[tuple[Layers, ...], int]:
    """Returns the kinds of layers, and the parameters of all their attention."""
    kinds = config.entries("layer_types") or _implied_layer_types(config, depth)
    if len(kinds) != depth:
        raise ValueError(f"{config.source}: layer_types has {len(kinds)} entries for {depth} layers")
    if config.kind in GEMMA_4:
        kinds = [*kinds[:-1], "full_attention"]  # its class insists
    plain = _latent_layer(config, heads) if config.optional("kv_lora_rank") else _grouped_layer(config, hidden, heads)
    layers = [_of_kind(config, plain, str(kind)) for kind in kinds]
    if config.kind in GEMMA_4:
        layers = _as_in_gemma_4(config, layers, heads)
    if config.optional("index_topk"):
        layers = _with_indexers(config, layers)
    counts = Counter(layers)
    parameters = sum(count * _parameters(config, layer, hidden, heads) for layer, count in counts.items())
    return tuple(replace(layer, count=count) for layer, count in counts.items()), parameters


def _grouped_layer(config: Config, hidden: int, heads: int) -> Layers:
    kv_heads = config.optional("num_key_value_heads", "num_kv_heads", "multi_query_group_num") or heads
    if "multi_query" in (*config.values, *config.defaults) and not config.flag("new_decoder_architecture"):
        kv_heads = 1 if config.flag("multi_query") else heads
    _check_groups(config, heads, kv_heads)
    head_dim = config.optional("head_dim", "kv_channels")
    if head_dim is None and hidden % heads:
        raise ValueError(f"{config.source} has no head_dim, and hidden_size {hidden} is no multiple of {heads} heads")
    return Layers(kv_heads=kv_heads, head_dim=head_dim or hidden // heads)


def _check_groups(config: Config, heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise ValueError(f"{config.source}: {heads} attention heads are not a multiple of {kv_heads} key-value heads")


def _latent_layer(config: Config, heads: int) -> Layers:
    rope_dim = 0 if config.optional("qk_rope_head_dim", least=0) == 0 else config.required("qk_rope_head_dim")
    latent = Latent(rank=config.required("kv_lora_rank"), rope_dim=rope_dim, v_head_dim=config.required("v_head_dim"))
    return Layers(kv_heads=heads, head_dim=config.required("qk_nope_head_dim") + rope_dim, latent=latent)


def _of_kind(config: Config, plain: Layers, kind: str) -> Layers:
    if kind == "sliding_attention":
        return replace(plain, window=config.required("sliding_window"))
    if kind == "chunked_attention":
        return replace(plain, chunk=config.required("attention_chunk_size"))
    if kind in SPARSE_LAYER_TYPES:
        config.required("index_topk")
    elif kind != "full_attention":
        raise NotImplementedError(f"{config.source}: explain does not cover layers of type {kind}")
    return plain


def _as_in_gemma_4(config: Config, layers: list[Layers], heads: int) -> list[Layers]:
    """Its global layers have heads of their own, and its last layers may have no cache."""
    listed = config.values.get("per_layer_config") or {}
    if not isinstance(listed, dict) or not all(key.isdigit() and isinstance(listed[key], dict) for key in listed):
        raise ValueError(f"{config.source}: per_layer_config is {listed!r}; expected an object for each layer's number")
    changes: dict[int, dict[str, Any]] = {int(key): values for key, values in listed.items()}
    if "per_layer_config" not in config.values:
        kv_heads = config.optional("num_global_key_value_heads") if config.flag("attention_k_eq_v") else None
        wide = {"head_dim": config.required("global_head_dim"), "num_key_value_heads": kv_heads}
        changes = {index: wide for index, layer in enumerate(layers) if layer.window is None}
    owners = len(layers) - (config.optional("num_kv_shared_layers", least=0, most=len(layers) - 1) or 0)

    def changed(index: int, layer: Layers) -> Layers:
        own = Config(f"layer {index} of {config.source}", changes.get(index, {}))
        if others := own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise NotImplementedError(f"{own.source} sets {min(others)}; explain covers only heads that differ")
        kv_heads = own.optional("num_key_value_heads") or layer.kv_heads
        _check_groups(own, heads, kv_heads)
        return replace(
            layer, kv_heads=kv_heads, head_dim=own.optional("head_dim") or layer.head_dim, owns_cache=index < owners
        )

    return [changed(index, layer) for index, layer in enumerate(layers)]


def _with_indexers(config: Config, layers: list[Layers]) -> list[Layers]:
    if layers[0].latent is None:
        raise NotImplementedError(f"{config.source} sets index_topk; explain covers an indexer only beside MLA")
    indexer = Indexer(heads=config.required("index_n_heads"), head_dim=config.required("index_head_dim"))
    pattern = config.values.get("index_topk_pattern")
    kinds = config.entries("indexer_types") or (
        list(pattern) if isinstance(pattern, str) else config.entries("index_topk_pattern")
    )
    if kinds is None:
        period, offset = config.optional("index_topk_freq") or 1, config.optional("index_skip_topk_offset", least=0)
        steps = (max(index + 1 - (2 if offset is None else offset), 0) for index in range(len(layers)))
        kinds = ["shared" if step % period else "full" for step in steps]
    if len(kinds) != len(layers) or any(kind not in ("full", "shared", "F", "S") for kind in kinds):
        raise ValueError(f"{config.source}: the indexers are {kinds}; expected full or shared for {len(layers)} layers")
    return [
        replace(layer, top_k=config.required("index_topk"), indexer=indexer if kind in ("full", "F") else None)
        for layer, kind in zip(layers, kinds, strict=True)
    ]


def _parameters(config: Config, layer: Layers, hidden: int, heads: int) -> int:
    if (latent := layer.latent) is None:
        is_k_v = config.kind in GEMMA_4 and config.flag("attention_k_eq_v") and layer.window is None
        projections = 0 if not layer.owns_cache else 1 if is_k_v else 2
        return hidden * layer.head_dim * (2 * heads + projections * layer.kv_heads)
    q_rank = config.optional("q_lora_rank")
    queries = hidden * (q_rank or 0) + (q_rank or hidden) * heads * layer.head_dim
    total = queries + hidden * (latent.rank + latent.rope_dim + heads * latent.v_head_dim) + expansion_parameters(layer)
    if indexer := layer.indexer:
        total += (q_rank or hidden) * indexer.heads * indexer.head_dim + hidden * (indexer.head_dim + indexer.heads)
    return total


def expansion_parameters(layer: Layers) -> int:
    """Those that make every head's K and V from a latent."""
    latent = layer.latent
    return latent.rank * layer.kv_heads * (layer.head_dim - latent.rope_dim + latent.v_head_dim) if latent else 0


def local_layer_type(config: Config) -> str | None:
    if config.optional("attention_chunk_size"):
        return "chunked_attention"
    if config.flag("use_sliding_window", default=True) and config.optional("sliding_window", least=0):
        return "sliding_attention"
    return None


def _implied_layer_types(config: Config, depth: int) -> list[str]:
    local = local_layer_type(config)
    if local is None:
        return ["full_attention"] * depth
    if local == "chunked_attention" and (has_rope := config.entries("no_rope_layers")):  # Llama 4 lists 1 for RoPE
        return [local if rope else "full_attention" for rope in has_rope]
    period = config.optional("sliding_window_pattern", "no_rope_layer_interval") or depth + 1
    first = config.optional("max_window_layers", least=0) or 0
    return ["full_attention" if layer < first or (layer + 1) % period == 0 else local for layer in range(depth)]
