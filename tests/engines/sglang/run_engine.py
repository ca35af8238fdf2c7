"""Gives batches to a new engine. SGLang kills the process that started it if it fails, so that is one of its own."""

import json
import sys
from pathlib import Path

from processes import run_python

# So few tokens a step that prompts are cut into chunks, and share steps with other requests' decoding.
SETTINGS = {
    "attention_backend": "onchip",
    "device": "cpu",
    "dtype": "float32",
    "host": "127.0.0.1",
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "context_length": 256,
    "max_total_tokens": 2048,
    "page_size": 16,
    "chunked_prefill_size": 32,
    "enable_mixed_chunk": True,
    "disable_overlap_schedule": True,
}
NEW_TOKENS = 12


def generate(model, batches, scratch, **changes):
    """The results of all batches of prompts, which run one after another."""
    settings, results = SETTINGS | changes | {"model_path": str(model)}, scratch / "results.json"
    run_python(__file__, json.dumps([settings, batches]), results, PYTHONPATH=":".join(sys.path))
    return json.loads(results.read_text())


if __name__ == "__main__":
    import sglang

    settings, batches = json.loads(sys.argv[1])
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    with sglang.Engine(**settings) as engine:
        found = [engine.generate(input_ids=batch, sampling_params=greedy, return_logprob=True) for batch in batches]
        Path(sys.argv[2]).write_text(json.dumps([result for batch in found for result in batch]))
