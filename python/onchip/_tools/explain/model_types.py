"""What a config.json leaves to the model's class, for each `model_type` that tools/sweep_explain.py checks.

To add a type, give it an empty entry in class_defaults.json and sweep it. The failures name what is missing.
"""

import json
from importlib import resources

# By type, the class's value for a key that the file lacks, where the reader would assume another.
DEFAULTS: dict[str, dict[str, int]] = json.loads((resources.files(__package__) / "class_defaults.json").read_text())

# Multimodal types with one of those as `text_config`, and whether their class ties the embeddings by default.
WRAPPERS = {
    "cohere2_vision": True,
    "gemma3": True,
    "gemma4": True,
    "idefics3": False,
    "internvl": True,
    "kimi_k25": True,
    "llama4": False,
    "llava": False,
    "llava_next": False,
    "llava_next_video": False,
    "llava_onevision": False,
    "mistral3": True,
    "qwen2_5_vl": False,
    "qwen2_vl": False,
    "qwen3_vl": False,
    "qwen3_vl_moe": False,
    "smolvlm": False,
}

# Their MLP has two matrices, where a gated one has three.
UNGATED = {
    *("apertus", "arcee", "bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "jais2", "nanochat"),
    *("nemotron", "opt", "persimmon", "phi", "starcoder2"),
}
# Unless the file gives a width, their MLP is four times as wide as the model.
FOURFOLD_MLP = {"bloom", "falcon", "gpt2", "gpt_bigcode", "gptj"}
# Their layers differ in their heads, may share caches, and may have embeddings of their own.
GEMMA_4 = {"gemma4_text"}
# They learn an embedding for each position, and for this many more.
LEARNED_POSITIONS = {"gpt2": 0, "gpt_bigcode": 0, "opt": 2}
# Without `layer_types`, they choose the layers that have a window by a rule of their own.
OWN_WINDOW_RULES = {"cwm", "qwen2_moe", "smollm3"}
