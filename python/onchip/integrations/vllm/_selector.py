"""Gives three backends one name. vLLM wants a class for each of ordinary attention, MLA and sparse MLA."""

from typing import Any, ClassVar

from vllm.v1.attention.backend import AttentionBackend

from onchip.integrations.vllm._backend import OnchipBackend


class OnchipSelector(OnchipBackend):
    """For each kind of layer, vLLM validates the registered class and then imports the class that it names."""

    _validated: ClassVar[type[AttentionBackend]] = OnchipBackend

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        cls._validated = OnchipBackend
        if layer["use_mla"]:
            # vLLM's MLA modules are slow to import, and other models do not need them.
            from onchip.integrations.vllm._mla.backend import OnchipMLABackend, OnchipSparseMLABackend

            cls._validated = OnchipSparseMLABackend if layer["use_sparse"] else OnchipMLABackend
        return list(cls._validated.validate_configuration(**layer))

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._validated.__module__, cls._validated.__qualname__
