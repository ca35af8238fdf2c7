"""onchip as SGLang's attention backend "onchip". SGLang finds `register` by its entry point, in each process."""

from typing import Any

from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.server_args import add_attention_backend_choices

__all__ = ["register"]

NAME = "onchip"


def register() -> None:
    """Gives SGLang the backend's name. The backend is imported only if that name is chosen."""
    add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_backend_for)


def _backend_for(runner: Any) -> Any:
    from onchip.integrations.sglang._backend import OnchipBackend

    return OnchipBackend(runner)
