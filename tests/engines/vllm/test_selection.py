"""The choice among the three backends, as vLLM's own CUDA platform makes it."""

import sys
from unittest import mock

import pytest
import torch
from vllm.platforms.interface import DeviceCapability
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.selector import AttentionSelectorConfig

from onchip.integrations.vllm import register

MLA = {"head_size": 576, "use_mla": True}
SPARSE = MLA | {"use_sparse": True}


@pytest.fixture(autouse=True)
def without_cuda_kernels(monkeypatch):
    """The platform imports them, which needs a driver. Choosing a backend calls none."""
    monkeypatch.setitem(sys.modules, "vllm._C_stable_libtorch", mock.Mock())


def selected(capability=(9, 0), **layer):
    from vllm.platforms.cuda import CudaPlatformBase

    plain = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": None}
    with mock.patch.object(CudaPlatformBase, "get_device_capability", return_value=DeviceCapability(*capability)):
        path = CudaPlatformBase.get_attn_backend_cls(register(), AttentionSelectorConfig(**plain | layer))
    return resolve_obj_by_qualname(path)


def test_each_kind_of_layer_gets_its_backend():
    backends = [selected(**layer) for layer in (SPARSE, {}, MLA, {})]
    assert [(backend.is_mla(), backend.is_sparse()) for backend in backends] == [(1, 1), (0, 0), (1, 0), (0, 0)]


def test_every_gpu_since_the_a100_is_served():
    assert selected((8, 0)) is selected((12, 0)) is selected()
    with pytest.raises(ValueError, match="compute capability"):
        selected((7, 5))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (SPARSE | {"use_dcp": True}, "DCP not supported"),
        (SPARSE | {"use_hisparse": True}, "HiSparse not supported"),
        (MLA | {"use_pcp": True}, "PCP not supported"),
        (MLA | {"has_sliding_window": True}, "sliding window not supported"),
        (MLA | {"use_batch_invariant": True}, "batch invariance not supported"),
        (MLA | {"kv_cache_dtype": "float16"}, "onchip needs the model's type"),
    ],
)
def test_what_mla_cannot_serve_is_refused(layer, message):
    with pytest.raises(ValueError, match=message):
        selected(**layer)
