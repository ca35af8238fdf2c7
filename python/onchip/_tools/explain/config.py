"""The sizes of a decoder, from its Hugging Face config.json."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onchip._tools.explain.model_types import (
    DEFAULTS,
    FOURFOLD_MLP,
    LEARNED_POSITIONS,
    OWN_WINDOW_RULES,
    UNGATED,
    WRAPPERS,
)
from onchip._tools.files import FilePath, read_object

MOST = 1 << 28
MOST_LAYERS = 4096
TIED = "tie_word_embeddings"
NESTS = ("text_config", "llm_config", "language_config")
UNSUPPORTED = {
    "kv_lora_rank": "latent attention, whose cache is not one of keys and values",
    "is_encoder_decoder": "an encoder and a decoder",
    "mamba_d_state": "state-space layers",
    "ssm_state_size": "state-space layers",
    "state_size": "state-space layers",
    "linear_num_key_heads": "linear attention",
    "block_types": "recurrent layers",
    "block_configs": "layers of different sizes",
    "per_layer_config": "layers of different sizes",
    "global_head_dim": "layers of different sizes",
    "use_bidirectional_attention": "attention that is not causal",
    "add_cross_attention": "cross-attention",
    "num_kv_shared_layers": "layers that share a cache",
}


@dataclass(frozen=True)
class Layers:
    """The layers that share one kind of attention."""

    count: int
    window: int | None = None  # keys that a row sees, its own included
    chunk: int | None = None


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    layers: tuple[Layers, ...]
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    experts: int  # routed experts in a layer; 0 for a dense model
    active_experts: int  # how many of them a token uses
    # Only matrices count; norms and biases are too small to matter.
    parameters: int
    embedding_parameters: int  # the output head has as many
    common_parameters: int  # those in the layers that every token uses
    expert_parameters: int
    stored_as: str | None  # the checkpoint's format, unless it is 16-bit
    unchecked: str | None  # why the figures may be wrong


class _Config:
    def __init__(self, source: str, values: dict[str, Any]) -> None:
        self.kind = str(values.get("model_type") or "").strip().lower()
        self.source, self.values = source, values
        self.defaults = DEFAULTS.get(self.kind, {})

    def optional(self, *names: str, least: int = 1, most: int = MOST) -> int | None:
        """The first of these that is set. The class's default counts only if the file has none of them."""
        values = self.values if self.values.keys() & names else self.defaults
        for name in names:
            value = values.get(name)
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most or value % 1:
                raise ValueError(f"{self.source}: {name} is {value!r}; expected a whole number from {least} to {most}")
            return int(value)
        return None

    def required(self, *names: str, most: int = MOST) -> int:
        if value := self.optional(*names, most=most):
            return value
        raise ValueError(f"{self.source} has no {names[0]}; if the model's class supplies it, add it to the file")

    def flag(self, name: str, *, default: bool = False) -> bool:
        value = self.values.get(name, self.defaults.get(name))
        if value not in (None, True, False):
            raise ValueError(f"{self.source}: {name} is {value!r}; expected true or false")
        return default if value is None else bool(value)

    def entries(self, name: str) -> list[Any] | None:
        value = self.values.get(name)
        if value is not None and not isinstance(value, list):
            raise ValueError(f"{self.source}: {name} is {value!r}; expected a list")
        return value


def config_file(path: FilePath) -> Path:
    """`path` is the file, or the folder that holds it."""
    return Path(path) / "config.json" if Path(path).is_dir() else Path(path)


def read_model(path: FilePath) -> Model:
    file = config_file(path)
    outer = _Config(str(file), read_object(file))
    nest = next((name for name in NESTS if isinstance(outer.values.get(name), dict)), None)
    config = _Config(f"{nest} of {file}", outer.values[nest]) if nest else outer
    for name, what in UNSUPPORTED.items():
        if config.values.get(name):
            raise NotImplementedError(f"{config.source} sets {name}; explain does not cover models with {what}")
    if "bert" in config.kind:
        raise NotImplementedError(f"{config.source} describes {config.kind}, an encoder; explain covers decoders")

    hidden = config.required("hidden_size", "n_embd", "d_model")
    depth = config.required("num_hidden_layers", "n_layer", "n_layers", "num_layers", most=MOST_LAYERS)
    heads, kv_heads, head_dim = _heads(config, hidden)
    dense, expert_parameters, experts, active_experts = _feed_forward(config, hidden, depth)
    common = depth * 2 * hidden * head_dim * (heads + kv_heads) + dense
    embedding = config.required("vocab_size", "padded_vocab_size") * hidden
    tied = outer.flag(TIED) or config.flag(TIED)
    positions = 0
    if config.kind in LEARNED_POSITIONS:
        positions = config.required("n_positions", "max_position_embeddings") + LEARNED_POSITIONS[config.kind]
    is_float32 = "float32" in (outer.values.get("dtype"), outer.values.get("torch_dtype"))
    return Model(
        name=config.kind or file.name,
        layers=_layers(config, depth),
        hidden_size=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        experts=experts,
        active_experts=active_experts,
        parameters=common + expert_parameters + embedding * (1 if tied else 2) + positions * hidden,
        embedding_parameters=embedding,
        common_parameters=common,
        expert_parameters=expert_parameters,
        stored_as="quantised" if outer.values.get("quantization_config") else "float32" if is_float32 else None,
        unchecked=_why_unchecked(outer, config),
    )


def _why_unchecked(outer: _Config, config: _Config) -> str | None:
    """None if tools/sweep_explain.py vouches for such a config."""
    if config.kind not in DEFAULTS or (outer is not config and outer.kind not in WRAPPERS):
        return f"explain has not been checked against model_type {outer.kind or 'none'}, and takes it for a Llama"
    if outer.values.get("quantization_config"):
        return "the checkpoint is quantised, but every matrix is counted in one type"
    if config.kind in OWN_WINDOW_RULES and _local_layer_type(config) and not config.entries("layer_types"):
        return "without layer_types, the file does not say which layers have a window"
    if config.flag("new_decoder_architecture"):
        return "transformers caches a copy of K and V for every query head, and these figures count one"
    if config.optional("word_embed_proj_dim") not in (None, config.values.get("hidden_size")):
        return "the embeddings have a width of their own"
    if outer is not config and outer.flag(TIED, default=WRAPPERS[outer.kind]) != config.flag(TIED):
        return f"the model and its text_config differ on {TIED}"
    return None


def _heads(config: _Config, hidden: int) -> tuple[int, int, int]:
    heads = config.required("num_attention_heads", "n_head", "n_heads")
    kv_heads = config.optional("num_key_value_heads", "num_kv_heads", "multi_query_group_num") or heads
    if "multi_query" in (*config.values, *config.defaults) and not config.flag("new_decoder_architecture"):
        kv_heads = 1 if config.flag("multi_query") else heads
    if heads % kv_heads:
        raise ValueError(f"{config.source}: {heads} attention heads are not a multiple of {kv_heads} key-value heads")
    head_dim = config.optional("head_dim", "kv_channels")
    if head_dim is None and hidden % heads:
        raise ValueError(f"{config.source} has no head_dim, and hidden_size {hidden} is no multiple of {heads} heads")
    return heads, kv_heads, head_dim or hidden // heads


def _feed_forward(config: _Config, hidden: int, depth: int) -> tuple[int, int, int, int]:
    """Returns the MLPs' common parameters, their routed parameters, and a layer's experts and active experts."""
    names = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner")
    width = config.optional(*names) or (4 * hidden if config.kind in FOURFOLD_MLP else config.required(*names))
    per_width = (2 if config.kind in UNGATED else 3) * hidden
    experts = config.optional("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", least=0) or 0
    if experts <= 1:
        return depth * per_width * width, 0, 0, 0

    active = config.required("num_experts_per_tok", "experts_per_token", "moe_k", most=experts)
    expert_width = config.optional("moe_intermediate_size") or width
    shared_width = config.optional("shared_expert_intermediate_size", "shared_intermediate_size", least=0)
    if shared_width is None:
        shared = config.optional("n_shared_experts", "moe_num_shared_experts", least=0)
        shared_width = (shared or int(config.kind == "llama4_text")) * expert_width
    step = config.optional("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval") or 1
    first = config.optional("first_k_dense_replace", "moe_layer_start_index", least=0) or 0
    last = config.optional("moe_layer_end_index", least=-1)
    stop = depth if last is None or last < 0 else min(last + 1, depth)
    always_dense = config.entries("mlp_only_layers") or []
    routed = sum((layer + 1) % step == 0 and layer not in always_dense for layer in range(first, stop))
    if (listed := config.entries("moe_layers")) is not None:
        routed = sum(layer in listed for layer in range(depth))
    dense_width = config.optional("intermediate_size_mlp") or width
    common = per_width * ((depth - routed) * dense_width + routed * shared_width) + routed * hidden * experts
    if config.kind == "qwen2_moe":  # its shared expert has a gate
        common += routed * hidden
    return common, routed * experts * per_width * expert_width, experts, active


def _layers(config: _Config, depth: int) -> tuple[Layers, ...]:
    kinds = config.entries("layer_types") or _implied_layer_types(config, depth)
    if len(kinds) != depth:
        raise ValueError(f"{config.source}: layer_types has {len(kinds)} entries for {depth} layers")

    def of_kind(kind: str, count: int) -> Layers:
        if kind == "sliding_attention":
            return Layers(count, window=config.required("sliding_window"))
        if kind == "chunked_attention":
            return Layers(count, chunk=config.required("attention_chunk_size"))
        if kind != "full_attention":
            raise NotImplementedError(f"{config.source}: explain does not cover layers of type {kind}")
        return Layers(count)

    return tuple(of_kind(kind, count) for kind, count in Counter(map(str, kinds)).items())


def _local_layer_type(config: _Config) -> str | None:
    if config.optional("attention_chunk_size"):
        return "chunked_attention"
    if config.flag("use_sliding_window", default=True) and config.optional("sliding_window", least=0):
        return "sliding_attention"
    return None


def _implied_layer_types(config: _Config, depth: int) -> list[str]:
    local = _local_layer_type(config)
    if local is None:
        return ["full_attention"] * depth
    if local == "chunked_attention" and (has_rope := config.entries("no_rope_layers")):  # Llama 4 lists 1 for RoPE
        return [local if rope else "full_attention" for rope in has_rope]
    period = config.optional("sliding_window_pattern", "no_rope_layer_interval") or depth + 1
    first = config.optional("max_window_layers", least=0) or 0
    return ["full_attention" if layer < first or (layer + 1) % period == 0 else local for layer in range(depth)]
