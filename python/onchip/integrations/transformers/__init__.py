"""onchip as an attention implementation of Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from onchip.integrations.transformers._attention import attention
from onchip.integrations.transformers._batching import serve_continuous_batching
from onchip.integrations.transformers._mask import describe
from onchip.integrations.transformers._models import check_models

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="onchip"` valid. Call it before a model is built or switched."""
    AttentionInterface.register("onchip", attention)
    AttentionMaskInterface.register("onchip", describe)
    check_models()
    serve_continuous_batching()
