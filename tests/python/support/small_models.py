"""Builds any model type of transformers small and with random weights, from its default config."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 40_000_000
VOCABULARY, WINDOW, LENGTH, BATCH = 320, 8, 24, 2

LAYERS = re.compile(r"(num_|n_)\w*(layers?|blocks)|(en|de)coder_layers|depth|layers")
HEADS = re.compile(r"\w*(attention_heads?|n_heads?|num_heads|query_heads)")
KV_HEADS = re.compile(r"\w*(key_value_heads|kv_heads|kv_n_heads)")
WIDTH = re.compile(r"\w*(hidden_size|hidden_dim|d_model|embed_dim|embedding_size|embedding_dim|n_embd|emb_dim)|dim")
INNER = re.compile(r"\w*(intermediate|ffn|d_ff|n_inner|mlp_dim|lora_rank|projection_dim|ff_dim)\w*")
EXPERTS = re.compile(r"(\w*_)?(num|n)_(local_|routed_)?experts")
FEW = {"num_experts_per_tok": 2, "num_experts_per_token": 2, "moe_topk": 2, "moe_k": 2, "top_k_experts": 2}
FEW |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_kv_shared_layers": 0, "index_topk": WINDOW}
FEW |= dict.fromkeys(["sliding_window", "sliding_window_size", "attention_chunk_size", "local_attention"], WINDOW)
FEW |= {"n_groups": 1, "mamba_n_groups": 1, "mamba_chunk_size": 16, "mamba_d_state": 16, "ssm_state_size": 16}
FEW |= {"index_kpool": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mm_tokens_per_image": 4}
# Some defaults are None where the model needs a value.
MISSING = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "vocab_size": VOCABULARY}
MISSING |= {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}, "pad_token_id": 1}
MISSING |= {"attn_layer_indices": [1], "prediction_length": 4, "num_experts": 4, "moe_intermediate_size": 64}

# (width, heads, whether layers are cut, whether the vocabulary is). Fields depend on each other in ways that no
# config states, so these are tried in turn. A width of None leaves every head and width as it is.
RECIPES = [(64, 4, True, True), (256, 2, True, True), (128, 2, True, True), (64, 4, False, True)]
RECIPES += [(256, 2, False, True), (None, None, True, True), (64, 4, True, False), (None, None, False, False)]

# Classes with a head come first, since they pass more keywords on, and can generate.
FIRST = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM"]
MAPPINGS = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in FIRST]
MAPPINGS += [table for name, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)]


def model_types():
    return sorted({model_type for table in MAPPINGS for model_type in table})


def class_of(model_type):
    name = next(table[model_type] for table in MAPPINGS if model_type in table)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def small_config(model_type, recipe=RECIPES[0], **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind.from_dict(shrunk(kind().to_dict(), *recipe) | changes)


def shrunk(fields, width, heads, cut_layers, cut_vocabulary):
    small = {name: MISSING.get(name) if value is None else value for name, value in fields.items()}
    numbers = {name: value for name, value in fields.items() if type(value) is int and value > 0}
    most_heads = max((value for name, value in numbers.items() if HEADS.fullmatch(name)), default=0)
    for name, value in fields.items():
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            small[name] = shrunk(value, width, heads, cut_layers, cut_vocabulary)
        elif name == "per_layer_config" and value:
            small[name] = {layer: shrunk(own, width, heads, False, cut_vocabulary) for layer, own in value.items()}
        elif name == "head_dim" and value is None and width is not None:
            small[name] = width // heads
        elif name == "mrope_section" and value and width == 64:
            small[name] = [8 - 2 * (len(value) - 1)] + [2] * (len(value) - 1)
        elif cut_vocabulary and re.search(r"token_(id|index)$", name) and isinstance(value, (int, list)):
            ids = [
                token if token < VOCABULARY else 200 + token % 120 for token in torch.tensor(value).view(-1).tolist()
            ]
            small[name] = ids if isinstance(value, list) else ids[0]
        elif name == "depths" and cut_layers and isinstance(value, (list, tuple)):
            small[name] = [min(depth, 2) for depth in value]
    for name, value in numbers.items():
        if name in FEW:
            small[name] = min(value, FEW[name])
        elif "vocab_size" in name and cut_vocabulary:
            small[name] = min(value, VOCABULARY)
        elif EXPERTS.fullmatch(name):
            small[name] = min(value, 4)
        elif INNER.fullmatch(name) and value > 64:
            small[name] = 64
        elif name == "max_position_embeddings":
            small[name] = min(value, 4096)
        elif name == "image_size" and "patch_size" in numbers and width is not None and "depths" not in fields:
            small[name] = min(value, 4 * fields["patch_size"])
        elif width is None:
            continue
        elif KV_HEADS.fullmatch(name):
            small[name] = heads if value == most_heads else min(value, heads // 2)
        elif HEADS.fullmatch(name):
            small[name] = heads
        elif WIDTH.fullmatch(name):
            small[name] = width
        elif name in ("head_dim", "d_kv", "d_head", "rotary_dim"):
            small[name] = min(value, 128 if "qk_rope_head_dim" in fields else width // heads)
        elif name in ("mamba_d_head", "mamba_head_dim", "mamba_headdim", "mamba_d_ssm"):
            small[name] = fields.get("mamba_expand", 2) * width // (1 if name == "mamba_d_ssm" else heads)
    return small | (fewer_layers(small, numbers) if cut_layers else {})


def fewer_layers(fields, numbers):
    """The first two layers, and the first of every other kind."""
    changed = {}
    for name, count in numbers.items():
        if LAYERS.fullmatch(name) and name not in FEW and count > 2:
            lists = {key: value for key, value in fields.items() if isinstance(value, list) and len(value) == count}
            kinds = [[value[layer] for key, value in lists.items() if "type" in key] for layer in range(count)]
            kept = sorted({0, 1} | {kinds.index(kind) for kind in kinds})
            changed |= {key: [value[layer] for layer in kept] for key, value in lists.items()} | {name: len(kept)}
            if own := {int(layer): value for layer, value in (fields.get("per_layer_config") or {}).items()}:
                changed["per_layer_config"] = {place: own[layer] for place, layer in enumerate(kept) if layer in own}
    return changed


def unfilled(kind, config, implementation):
    torch.manual_seed(0)
    return kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)


def count_parameters(kind, config):
    with torch.device("meta"):
        return sum(weight.numel() for weight in unfilled(kind, config, "eager").parameters())


def build(kind, config, implementation):
    """The default weights are so small, or zero, that a wrong mask would hardly show."""
    model = unfilled(kind, config, implementation).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                if not weight.is_floating_point() or weight.numel() == 0:
                    continue
                if isinstance(module, torch.nn.Embedding):
                    weight.normal_(0, 0.3, generator=generator)
                elif weight.ndim > 1:
                    inputs = weight[0].numel() if "Conv" in type(module).__name__ else weight.shape[-1]
                    weight.normal_(0, inputs**-0.5, generator=generator)
                elif weight.abs().max() < 1e-3:
                    weight.normal_(0, 0.3, generator=generator)
    return model


def field(config, *names, default=None):
    """The first of `names` in the config or one of its parts."""
    parts = [getattr(config, name, None) for name in sorted(config.sub_configs, reverse=True)]
    values = (getattr(part, name, None) for name in names for part in (config, *parts))
    return next((value for value in values if value is not None), default)


def image_shape(config):
    size = field(config, "image_size", default=64)
    sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    # A model that insists on a huge image is not a small one.
    return field(config, "num_channels", default=3), *(side if side <= 512 else 256 for side in sides)


def patch_shapes(config):
    side = field(config, "patch_size", default=14)
    return [(3 * field(config, "temporal_patch_size", default=1) * side**2,), (3, side, side)]


def possible_inputs(model):
    """Unpadded batches that the model may take, the fullest first."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    torch.manual_seed(1)
    image, frames = image_shape(config), field(config, "num_frames", default=2)
    bins = field(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    text = {"input_ids": torch.randint(5, 30, (BATCH, LENGTH))} if "input_ids" in takes else {}
    decoder = {"decoder_input_ids": torch.randint(5, 30, (BATCH, LENGTH - 5))} if "decoder_input_ids" in takes else {}
    shapes = [
        ("pixel_values", image),
        ("pixel_values", (frames, *image)),
        ("pixel_values_videos", (frames, *image)),
        ("input_values", (4000,)),
        ("input_values", (1, 4000)),
        ("input_values", (field(config, "max_length", default=64), bins)),
        ("input_features", (bins, 2 * field(config, "max_source_positions", default=32))),
        ("input_features", (64, bins)),
        ("past_values", (field(config, "context_length", default=64), field(config, "num_input_channels", default=1))),
        ("past_values", (64,)),
    ]
    media = [(name, shape) for name, shape in shapes if name in takes]
    # A generating model wants placeholders for its images among the tokens, in a form of its own.
    if text and model.can_generate():
        yield text | decoder
    for name, shape in media:
        yield text | decoder | {name: torch.randn(BATCH, *shape)}
    if text:
        yield text | decoder
    if "grid_thw" in takes:  # a vision tower that packs the patches of two images
        for shape in patch_shapes(config):
            yield {next(iter(takes)): torch.randn(40, *shape), "grid_thw": torch.tensor([[1, 4, 4], [1, 4, 6]])}
    if "inputs_embeds" in takes:
        yield {"inputs_embeds": torch.randn(BATCH, LENGTH, field(config, "hidden_size", default=64))}


def possible_inputs_with_images(model, inputs):
    """Guesses at how a generating model wants an image in each row, and how many placeholders stand for it."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    placeholder = field(config, "image_token_id", "image_token_index")
    if "pixel_values" not in takes or "pixel_values" in inputs or placeholder is None:
        return
    torch.manual_seed(1)
    if "image_grid_thw" in takes:
        grid = {"image_grid_thw": torch.tensor([[1, 4, 4]] * BATCH)}
        images = [grid | {"pixel_values": torch.randn(BATCH * 16, *shape)} for shape in patch_shapes(config)]
    else:
        shape = image_shape(config)
        sizes = {"image_sizes": torch.tensor([shape[1:]] * BATCH)} if "image_sizes" in takes else {}
        images = [sizes | {"pixel_values": torch.randn(BATCH, *tiles, *shape)} for tiles in [(), (1,)]]
    for image in images if images[0]["pixel_values"].numel() < 10**6 else []:
        for count in (4, 16, 1):
            is_image = ((torch.arange(LENGTH) >= 2) & (torch.arange(LENGTH) < 2 + count)).expand(BATCH, -1)
            kinds = {name: is_image.long() for name in ("token_type_ids", "mm_token_type_ids") if name in takes}
            yield inputs | image | kinds | {"input_ids": inputs["input_ids"].masked_fill(is_image, placeholder)}
