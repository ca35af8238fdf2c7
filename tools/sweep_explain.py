"""Checks `onchip explain --model` against the decoders of transformers, built on the meta device.

A model type is tried with its default config, with a resized one, and with each key of that left out or changed. Unless
`explain` refuses a config or marks it as unchecked, its parameters and KV cache must be the model's.
"""

import argparse
import json
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

import onchip
from onchip._tools.explain.model import ModelExplanation, cached_bytes

Values = dict[str, Any]

CAUSAL_LMS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MODEL_TYPES = sorted({*CAUSAL_LMS, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
TIED = "tie_word_embeddings"
VERDICTS = ("matched", "refused", "unchecked", "could not be built", "wrong")
# No size is a class's default or follows from another, so a reader that guesses one is caught.
RESIZED = {
    "hidden_size": 12288,
    "word_embed_proj_dim": 12288,
    "num_hidden_layers": 7,
    "num_attention_heads": 96,
    "num_key_value_heads": 6,
    "num_kv_heads": 6,
    "head_dim": 48,
    "intermediate_size": 1000,
    "vocab_size": 3000,
    "sliding_window": 300,
    "max_window_layers": 2,
    "use_sliding_window": True,
    "kv_lora_rank": 160,
    "q_lora_rank": 200,
    "qk_nope_head_dim": 40,
    "qk_rope_head_dim": 24,
    "index_head_dim": 72,
}
# Gemma 4's default config leaves these parts out. Its files may give the global heads in place of a list of layers.
GEMMA_4_PARTS = {
    "global_head_dim": 144,
    "num_global_key_value_heads": 3,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 1,
    "use_double_wide_mlp": True,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 70,
}


class Sizes(NamedTuple):
    parameters: int
    cache: Counter[tuple[int, int | None]]  # layers, by the elements that a token takes and by window


def explained(values: Values) -> Sizes | str:
    """The sizes that `explain` vouches for, or else "refused" or "unchecked"."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(values))
        try:
            found = onchip.explain(model=folder, device="h100", q_len=16)
        except (ValueError, NotImplementedError):
            return "refused"
    assert isinstance(found, ModelExplanation)
    if found.model.unchecked:
        return "unchecked"
    cache: Counter[tuple[int, int | None]] = Counter()
    for kind in found.model.layers:
        if kind.owns_cache:
            cache[cached_bytes(found.model, kind, found.workload) // 2, kind.window or kind.chunk] += kind.count
    return Sizes(found.model.parameters, cache)


class Reference:
    """Measures the models of one type. A forward pass is slow, so configs that build alike share one."""

    def __init__(self, model_type: str) -> None:
        self.config_class = transformers.CONFIG_MAPPING[model_type]
        is_wrapper = "text_config" in self.config_class.sub_configs or model_type not in CAUSAL_LMS
        self.auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
        self.caches: dict[str, Counter[tuple[int, int | None]]] = {}

    def sizes(self, values: Values) -> Sizes:
        config = self.config_class.from_dict(deepcopy(values))
        with torch.device("meta"):
            model = self.auto.from_config(config, attn_implementation="eager", experts_implementation="eager")
        decoder = model.eval().get_decoder()
        named = [*decoder.named_parameters(), *model.get_output_embeddings().named_parameters()]
        matrices = {id(x): x for name, x in named if x.ndim > 1 and "bias" not in name and "norm" not in name}
        parameters = sum(x.numel() for x in matrices.values())
        if latents := [module for module in decoder.modules() if hasattr(module, "kv_a_proj_with_mqa")]:
            return Sizes(parameters, Counter((self._latent_elements(layer), None) for layer in latents))
        cache = transformers.DynamicCache(config=config)
        windows = [getattr(layer, "sliding_window", None) for layer in cache.layers]
        attention = [x.shape for name, x in named if x.ndim > 1 and ("attn" in name or "attention" in name)]
        key = repr((windows, attention or values))
        if key not in self.caches:
            self._fill(decoder, cache)
            self.caches[key] = Counter(
                (layer.keys[0, :, 0].numel() + layer.values[0, :, 0].numel(), window)
                for layer, window in zip(cache.layers, windows, strict=True)
                if layer.keys is not None  # it reads another layer's
            )
        return Sizes(parameters, self.caches[key])

    @staticmethod
    def _latent_elements(layer: Any) -> int:
        """What an engine caches. Some of transformers' models cache the expanded heads instead."""
        indexer = getattr(layer, "indexer", None)
        return int(layer.kv_a_proj_with_mqa.out_features + (indexer.wk.out_features if indexer else 0))

    @staticmethod
    def _fill(decoder: Any, cache: Any) -> None:
        # Routing depends on values, which the meta device lacks. The cache does not depend on it.
        for name, module in decoder.named_modules():
            if name.endswith(".experts"):
                module.forward = lambda hidden, *_, **__: hidden
        # So does the making of a mask, which a 4-D one skips. ALiBi is built from a 2-D one.
        has_alibi = decoder.config.model_type == "bloom" or getattr(decoder.config, "alibi", False)
        with torch.device("meta"), torch.no_grad():
            token, mask = torch.zeros(1, 1, dtype=torch.long), torch.zeros((1,) * (2 if has_alibi else 4))
            decoder(input_ids=token, position_ids=token, attention_mask=mask, past_key_values=cache, use_cache=True)


def variations(config: Any) -> Iterator[tuple[str, Values]]:
    """Named contents of a config.json."""
    default = _saved(config)
    text_config, text = config.get_text_config(), default.get("text_config", default)

    def whole(text: Values) -> Values:
        return default | {"text_config": text} if "text_config" in default else text

    # Older files list nothing for each layer; the class then derives those lists.
    depth = getattr(text_config, "num_hidden_layers", None)
    terse = {key: value for key, value in text.items() if not (isinstance(value, list) and len(value) == depth)}
    sizes = {text_config.attribute_map.get(name, name): size for name, size in RESIZED.items()}
    terse |= {key: size for key, size in sizes.items() if key in text} | {"pad_token_id": 0}
    if text.get("num_experts_per_tok", 0) is None:
        terse["num_experts_per_tok"] = 2
    if "attention_k_eq_v" in text:
        terse = _without(terse, "per_layer_config") | GEMMA_4_PARTS
    yield "default", default
    yield "terse", whole(terse)
    yield from (
        (f"terse, {name}", whole(values)) for name, values in _changes(terse, "layer|window|chunk|global|k_eq_v")
    )
    try:
        full = _saved(type(text_config).from_dict(deepcopy(terse)))
    except Exception:
        return
    yield "resized", whole(full)
    yield from ((name, whole(values)) for name, values in _changes(full, "^(?!output_|return_|use_cache|.*token_id)"))
    heads = text_config.attribute_map.get("num_attention_heads", "num_attention_heads")
    yield "more heads, without head_dim", whole(_without(full, "head_dim") | {heads: 192})
    if "text_config" in default:
        for inner, outer in product(({}, {TIED: False}, {TIED: True}), repeat=2):
            values = _without(whole(_without(full, TIED) | inner), TIED) | outer
            yield f"{inner} inside {outer}", values


def _saved(config: Any) -> Values:
    values: Values = json.loads(config.to_json_string(use_diff=False))
    return values


def _without(values: Values, key: str) -> Values:
    return {name: value for name, value in values.items() if name != key}


def _changes(values: Values, keys: str) -> Iterator[tuple[str, Values]]:
    """Leaves out, and then flips or doubles, each flag or integer whose key matches."""
    for key, value in values.items():
        if re.search(keys, key) and isinstance(value, int):
            changed = not value if isinstance(value, bool) else 2 * value or 1
            yield f"without {key}", _without(values, key)
            yield f"{key}={changed}", values | {key: changed}


def check(model_type: str) -> tuple[str, str]:
    """One of VERDICTS, and the details."""
    try:
        reference = Reference(model_type)
        configs = list(variations(reference.config_class()))
    except Exception as error:
        found = explained({"model_type": model_type} | RESIZED)
        return found if isinstance(found, str) else "could not be built", repr(error)[:100]
    outcomes: dict[str, list[str]] = {verdict: [] for verdict in VERDICTS}
    for name, values in configs:
        found = explained(values)
        if isinstance(found, str):
            outcomes[found].append(name)
            continue
        try:
            true = reference.sizes(values)
        except Exception as error:
            outcomes["could not be built"].append(f"{name}: {error!r}"[:100])
            continue
        outcomes["matched" if found == true else "wrong"].append(f"{name}: {found} for {true}")
    verdict = next(v for v in ("wrong", "matched", "could not be built", "unchecked", "refused") if outcomes[v])
    counts = ", ".join(f"{len(names)} {outcome}" for outcome, names in outcomes.items() if names)
    return verdict, "\n    ".join([counts, *(outcomes[verdict] if verdict in VERDICTS[3:] else ())])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=MODEL_TYPES, metavar="MODEL_TYPE", help="default: all")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts: Counter[str] = Counter()
    for model_type in parser.parse_args().types:
        verdict, details = check(model_type)
        counts[verdict] += 1
        print(f"{model_type}: {verdict} ({details})", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{counts[name]} {name}" for name in VERDICTS))
    return int(counts["wrong"] + counts["could not be built"] > 0)


if __name__ == "__main__":
    sys.exit(main())
