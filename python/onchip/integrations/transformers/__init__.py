"""onchip as an attention implementation of Hugging Face transformers."""

from functools import partial

from transformers import AttentionInterface, AttentionMaskInterface

from onchip._scalars import Precision, require_precision
from onchip.integrations.transformers import _batching
from onchip.integrations.transformers._attention import attention
from onchip.integrations.transformers._mask import describe
from onchip.integrations.transformers._models import check_models

__all__ = ["register"]


def register(*, precision: Precision | None = None) -> None:
    """Makes `attn_implementation="onchip"` valid. Call it before a model is built or switched.

    Args:
        precision: For every model of the process, until this is called again. Calls that 8 bits do not suit, such as
            those of training and of decoding, keep the model's type; docs/migrating.md lists them.
    """
    if precision is not None:
        require_precision(precision)
    for name, callback in (("onchip", attention), (_batching.NAME, _batching.step)):
        AttentionInterface.register(name, callback if precision is None else partial(callback, precision=precision))
    AttentionMaskInterface.register("onchip", describe)
    check_models()
    _batching.serve_continuous_batching()
