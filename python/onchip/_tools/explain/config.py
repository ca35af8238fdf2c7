"""The sizes of a decoder, from its Hugging Face config.json."""

from dataclasses import dataclass
from pathlib import Path

from onchip._tools.explain.config_values import Config
from onchip._tools.explain.layers import Layers, local_layer_type, read_layers
from onchip._tools.explain.model_types import (
    DEFAULTS,
    FOURFOLD_MLP,
    GEMMA_4,
    LEARNED_POSITIONS,
    OWN_WINDOW_RULES,
    UNGATED,
    WRAPPERS,
)
from onchip._tools.files import FilePath, read_object

MOST_LAYERS = 4096
TIED = "tie_word_embeddings"
NESTS = ("text_config", "llm_config", "language_config")
UNSUPPORTED = {
    "compress_ratios": "compressed keys",
    "compress_rates": "compressed keys",
    "linear_attn_config": "linear attention",
    "is_encoder_decoder": "an encoder and a decoder",
    "mamba_d_state": "state-space layers",
    "ssm_state_size": "state-space layers",
    "state_size": "state-space layers",
    "linear_num_key_heads": "linear attention",
    "block_types": "recurrent layers",
    "block_configs": "layers of different sizes",
    "use_bidirectional_attention": "attention that is not causal",
    "add_cross_attention": "cross-attention",
}
ONLY_IN_GEMMA_4 = {
    "per_layer_config": "layers of different sizes",
    "global_head_dim": "layers of different sizes",
    "num_kv_shared_layers": "layers that share a cache",
}


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    layers: tuple[Layers, ...]
    hidden_size: int
    heads: int
    kv_heads: int  # this and the next are of the first layer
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


def config_file(path: FilePath) -> Path:
    """`path` is the file, or the folder that holds it."""
    return Path(path) / "config.json" if Path(path).is_dir() else Path(path)


def read_model(path: FilePath) -> Model:
    file = config_file(path)
    outer = Config(str(file), read_object(file))
    nest = next((name for name in NESTS if isinstance(outer.values.get(name), dict)), None)
    config = Config(f"{nest} of {file}", outer.values[nest]) if nest else outer
    for name, what in (UNSUPPORTED if config.kind in GEMMA_4 else UNSUPPORTED | ONLY_IN_GEMMA_4).items():
        # With "vision", only image tokens attend in both directions.
        if config.values.get(name) and config.values[name] != "vision":
            raise NotImplementedError(f"{config.source} sets {name}; explain does not cover models with {what}")
    if "bert" in config.kind:
        raise NotImplementedError(f"{config.source} describes {config.kind}, an encoder; explain covers decoders")

    hidden = config.required("hidden_size", "n_embd", "d_model")
    depth = config.required("num_hidden_layers", "n_layer", "n_layers", "num_layers", most=MOST_LAYERS)
    heads = config.required("num_attention_heads", "n_head", "n_heads")
    layers, attention = read_layers(config, hidden, depth, heads)
    feed_forward = _gemma_4_feed_forward if config.kind in GEMMA_4 else _feed_forward
    dense, expert_parameters, experts, active_experts = feed_forward(config, hidden, depth)
    common = attention + dense
    embedding = config.required("vocab_size", "padded_vocab_size") * hidden
    tied = outer.flag(TIED) or config.flag(TIED)
    tables = 0  # beside the embedding; a token reads one row of each
    if config.kind in LEARNED_POSITIONS:
        tables = hidden * (config.required("n_positions", "max_position_embeddings") + LEARNED_POSITIONS[config.kind])
    if config.kind in GEMMA_4 and (width := config.optional("hidden_size_per_layer_input", least=0)):
        tables = depth * width * config.required("vocab_size_per_layer_input")
        common += 3 * depth * width * hidden
    is_float32 = "float32" in (outer.values.get("dtype"), outer.values.get("torch_dtype"))
    return Model(
        name=config.kind or file.name,
        layers=layers,
        hidden_size=hidden,
        heads=heads,
        kv_heads=layers[0].kv_heads,
        head_dim=layers[0].head_dim,
        experts=experts,
        active_experts=active_experts,
        parameters=common + expert_parameters + embedding * (1 if tied else 2) + tables,
        embedding_parameters=embedding,
        common_parameters=common,
        expert_parameters=expert_parameters,
        stored_as="quantised" if outer.values.get("quantization_config") else "float32" if is_float32 else None,
        unchecked=_why_unchecked(outer, config),
    )


def _why_unchecked(outer: Config, config: Config) -> str | None:
    """None if tools/sweep_explain.py vouches for such a config."""
    if config.kind not in DEFAULTS or (outer is not config and outer.kind not in WRAPPERS):
        like = "DeepSeek" if config.optional("kv_lora_rank") else "Llama"
        return f"explain has not been checked against model_type {outer.kind or 'none'}, and takes it for a {like}"
    if outer.values.get("quantization_config"):
        return "the checkpoint is quantised, but every matrix is counted in one type"
    if config.kind in OWN_WINDOW_RULES and local_layer_type(config) and not config.entries("layer_types"):
        return "without layer_types, the file does not say which layers have a window"
    if config.flag("new_decoder_architecture"):
        return "transformers caches a copy of K and V for every query head, and these figures count one"
    if config.optional("word_embed_proj_dim") not in (None, config.values.get("hidden_size")):
        return "the embeddings have a width of their own"
    if outer is not config and outer.flag(TIED, default=WRAPPERS[outer.kind]) != config.flag(TIED):
        return f"the model and its text_config differ on {TIED}"
    return None


def _feed_forward(config: Config, hidden: int, depth: int) -> tuple[int, int, int, int]:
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
    if config.optional("index_topk") and (kinds := config.entries("mlp_layer_types")):
        routed = kinds[:depth].count("sparse")
    dense_width = config.optional("intermediate_size_mlp") or width
    common = per_width * ((depth - routed) * dense_width + routed * shared_width) + routed * hidden * experts
    if config.kind == "qwen2_moe":  # its shared expert has a gate
        common += routed * hidden
    return common, routed * experts * per_width * expert_width, experts, active


def _gemma_4_feed_forward(config: Config, hidden: int, depth: int) -> tuple[int, int, int, int]:
    """As `_feed_forward`. Every layer has a dense MLP, which may be twice as wide in those without a cache."""
    doubled = config.optional("num_kv_shared_layers", least=0) if config.flag("use_double_wide_mlp") else 0
    common = 3 * hidden * config.required("intermediate_size") * (depth + (doubled or 0))
    if not config.flag("enable_moe_block"):
        return common, 0, 0, 0
    experts = config.required("num_experts")
    routed = depth * experts * 3 * hidden * config.required("moe_intermediate_size")
    return common + depth * hidden * experts, routed, experts, config.required("top_k_experts", most=experts)
