"""onchip as vLLM's attention backend "ONCHIP". vLLM finds `register` by its entry point, in each of its processes."""

# Up here because vLLM survives a plugin that fails to import, as this does beside a vLLM that is too old for it.
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

__all__ = ["register"]

NAME = "ONCHIP"


def register() -> AttentionBackendEnum:
    """Gives vLLM the backend's name and path. It imports the backend only if that name is chosen."""
    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__name__}._selector.OnchipSelector")
        # A process that vLLM spawns unpickles its config before it loads plugins.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[NAME]
