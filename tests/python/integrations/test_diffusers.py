"""diffusers looks for FlashAttention as it is imported, so this runs itself in a new process."""

import importlib.util
import json
import sys

import pytest
import torch

import onchip.compat
from onchip._torch.precision import FEWEST_QUERIES
from processes import run_python

pytestmark = pytest.mark.skipif(importlib.util.find_spec("diffusers") is None, reason="needs diffusers")

BACKENDS = ["flash", "flash_varlen", "_flash_3", "_flash_varlen_3"]


def small_flux(device, pixels=30):
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    sizes = {"attention_head_dim": 64, "num_attention_heads": 2, "axes_dims_rope": (16, 24, 24), "in_channels": 4}
    model = FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, joint_attention_dim=8, pooled_projection_dim=8, **sizes
    ).to(device)
    shapes = [(2, pixels, 4), (2, 9, 8), (2, 8), (2,), (pixels, 3), (9, 3)]
    return model, [torch.randn(shape, device=device) for shape in shapes]


def errors_of_backends(device):
    onchip.compat.install()
    from diffusers.models import attention_dispatch

    # diffusers registers its wrapper of FlashAttention-3 for CUDA alone.
    attention_dispatch._wrapped_flash_attn_3.register_kernel("cpu", attention_dispatch._wrapped_flash_attn_3._init_fn)
    model, inputs = small_flux(device)
    errors = {}
    with torch.no_grad():
        expected = model(*inputs).sample
        for backend in BACKENDS:
            model.set_attention_backend(backend)
            with torch.autocast(device, torch.float16, enabled=device == "cuda"), torch.profiler.profile() as profile:
                found = model(*inputs).sample
            assert not any("scaled_dot_product" in event.name for event in profile.events()), backend
            errors[backend] = ((found - expected).norm() / expected.norm()).item()
    return errors


def errors_of_precisions(device):
    model, inputs = small_flux(device, 8192 if device == "cuda" else FEWEST_QUERIES)
    outs = {}
    for precision in (None, "fp8", "int8"):
        autocast = torch.autocast(device, torch.float16, enabled=device == "cuda")
        with torch.no_grad(), autocast, onchip.override_sdpa(precision=precision):
            outs[precision] = model(*inputs).sample.float()
    return {name: ((outs[name] - outs[None]).norm() / outs[None].norm()).item() for name in ("fp8", "int8")}


def measured(function, device):
    return json.loads(run_python(__file__, function.__name__, device, PYTHONPATH=":".join(sys.path)))


def test_a_flux_model_under_each_flash_backend(device):
    errors = measured(errors_of_backends, device)
    assert list(errors) == BACKENDS
    assert all(error < (1e-5 if device == "cpu" else 1e-2) for error in errors.values()), errors


@pytest.mark.hopper
def test_the_override_gives_a_flux_model_each_precision(device):
    errors = measured(errors_of_precisions, device)
    assert all(0 < error < 0.02 for error in errors.values()), errors
    assert errors["fp8"] != errors["int8"]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
