"""Turns away, as they are built, the models whose layers would never call onchip."""

import functools
import inspect
import sys
import warnings
from typing import Any, NoReturn

from transformers import PreTrainedModel

_WAY_OUT = (
    'use attn_implementation="eager", or "sdpa" with onchip.override_sdpa(). '
    'A dict such as {"text_config": "onchip", "vision_config": "sdpa"} chooses for each part of a model'
)

# Modules whose models have only eager attention. Nothing reads their layers' is_causal, and in some it is wrong.
EAGER_ONLY: set[str] = set()


@functools.cache
def check_models() -> None:
    """transformers accepts a registered name for every model, and has no callback for this."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def checked(model: Any, *args: Any, **kwargs: Any) -> str:
        name: str = choose(model, *args, **kwargs)
        return _implementation_for(model) if name == "onchip" else name

    PreTrainedModel.get_correct_attn_implementation = checked


def _implementation_for(model: Any) -> str:
    # A user's subclass has the layers of the model that it extends.
    kinds = [kind for kind in type(model).__mro__ if issubclass(kind, PreTrainedModel) and kind is not PreTrainedModel]
    spaces = [vars(sys.modules[kind.__module__]) for kind in kinds if kind.__module__ in sys.modules]
    if not model._supports_sdpa and not model._supports_flash_attn:
        EAGER_ONLY.update(kind.__module__ for kind in kinds if kind.__module__.startswith("transformers."))
    for space in spaces:
        # Older models look the class of a layer up by the implementation's name.
        for name, table in space.items():
            if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault("onchip", functools.partial(_refuse, table["eager"].__name__))
    if _borrows_a_part(model.config) or not _has_only_its_own_attention(spaces):
        return "onchip"
    if not _is_a_part(model):
        _refuse(type(model).__name__)
    message = f"{type(model).__name__} computes attention itself, so this part of the model does not run on onchip"
    warnings.warn(message, stacklevel=2)
    return "eager"


def _borrows_a_part(config: Any) -> bool:
    """A part of another model type, such as a language model, may call onchip though the rest does not."""
    parts = [getattr(config, name, None) for name in config.sub_configs]
    return any(part is not None and type(part).__module__ != type(config).__module__ for part in parts)


def _has_only_its_own_attention(spaces: list[dict[str, Any]]) -> bool:
    layers = [
        kind
        for space in spaces
        for name, kind in space.items()
        if "Attention" in name and isinstance(kind, type) and hasattr(kind, "forward")
    ]
    homes = [vars(sys.modules[kind.__module__]) for kind in layers if kind.__module__ in sys.modules]
    return bool(layers) and not any("ALL_ATTENTION_FUNCTIONS" in space for space in spaces + homes)


def _is_a_part(model: Any) -> bool:
    """Whether another model is building this one, as its vision tower or audio codec."""
    frame = inspect.currentframe()
    while frame is not None:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
        frame = frame.f_back
    return False


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{name} computes attention itself and cannot call onchip; {_WAY_OUT}")
