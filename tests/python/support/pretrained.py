import os

import pytest
from huggingface_hub import snapshot_download

STORY = (
    "The lighthouse keeper climbed the stairs every evening at six, wound the clockwork, trimmed the wick and wrote "
    "the weather into a book that nobody else had ever read. One night in November,"
)


def model_folder(name):
    """Downloads a model, or skips the test; in CI, a model that cannot be had is a failure."""
    try:
        # Without a network this fails at once, where from_pretrained would retry each file.
        return snapshot_download(name, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"])
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{name} cannot be downloaded: {error}")
