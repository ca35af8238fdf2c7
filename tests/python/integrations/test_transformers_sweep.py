"""A sample of sweep_transformers.py, with one model type for each kind of mask."""

import pytest

import onchip
import sweep_transformers as sweep
from onchip.integrations.transformers import register
from small_models import model_types

register()
pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = {
    "llama": "causal",
    "gemma3_text": "causal within a window",
    "llama4_text": "causal within chunks",
    "bert": "bidirectional",
    "modernbert": "bidirectional within a window",
    "splinter": "bidirectional, in layers that do not say so",
    "bridgetower": "bidirectional, in layers that say that they are causal",
    "vit": "none",
    "t5": "across to an encoder, with a bias",
    "doge": "edited by the model",
    "deepseek_v32": "the top-k of an indexer",
    "gemma4_text": "causal, with heads of two widths",
    "inkling2": "causal, with a sink for each token",
}


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_type_matches(model_type):
    if model_type == "inkling2" and model_type not in model_types():
        pytest.skip("this transformers has no Inkling2")
    verdict, detail = sweep.compare(model_type)
    assert verdict == sweep.MATCHED, detail
    assert "padded" in detail


@pytest.mark.parametrize("model_type", ["longformer", "bloom", "gpt_neo", "git", "blip"])
def test_a_type_that_cannot_call_onchip_is_refused(model_type):
    verdict, detail = sweep.compare(model_type)
    assert verdict == sweep.REFUSED, detail
    assert "computes attention itself" in detail


@pytest.mark.parametrize("dropped", ["causal", "window", "mask", "cu_seqlens_q"])
def test_the_sweep_finds_a_dropped_option(dropped, monkeypatch):
    attention = onchip.attention

    def faulty(*qkv, **options):
        if dropped == "cu_seqlens_q" and dropped in options:
            options["cu_seqlens_q"] = options["cu_seqlens_k"] = options[dropped][[0, -1]]
        elif dropped in options:
            del options[dropped]
        return attention(*qkv, **options)

    monkeypatch.setattr(onchip, "attention", faulty)
    verdict, detail = sweep.compare("gemma3_text")
    assert verdict == sweep.WRONG
    assert detail.startswith("unpadded"), "the numbers must differ, with nothing raised"
