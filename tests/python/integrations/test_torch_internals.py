"""PyTorch's private names stand in one module, and the loss of one costs speed or the one feature that needs it."""

import importlib
import pkgutil
import re
import types
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import onchip
from checks import assert_same_bits
from onchip._torch import internals
from problems import randn

SOURCE = Path(internals.__file__)
NAMES = sorted(set(re.findall(r'"(torch[\w.]*:[\w.]+)"', SOURCE.read_text())))
RAW_STREAM = "torch._C:_cuda_getCurrentRawStream"
NOT_FOR_THE_OVERRIDE = ("_is_any_autocast_enabled", "_len_torch_dispatch_stack", "_is_tracing", "RawStream")
NOT_FOR_THE_OVERRIDE += ("_is_functional_tensor", "_get_current_dispatch_mode_stack", "is_functorch_wrapped_tensor")
NOT_FOR_THE_OVERRIDE += ("_cuda_getDevice", "_empty_strided_cpu", "_empty_strided_cuda")
OTHER_USERS = {
    "torch:_assert_async": lambda: internals.assert_in_graph(torch.tensor(True), "holds"),
    "torch.cuda:_sleep": lambda: internals.spin_gpu(1),
    "torch._functorch.config:donated_buffer": lambda: internals.disable_donated_buffers(),
    "torch._dynamo:config": lambda: internals.lift_recompile_limit(),
}


@pytest.fixture
def remove(monkeypatch):
    """Hides a name from onchip alone, because PyTorch itself needs it."""
    resolve = pkgutil.resolve_name

    def hide(missing):
        monkeypatch.setattr(pkgutil, "resolve_name", lambda name: resolve(f"{name}_gone" if name == missing else name))
        importlib.reload(internals)

    yield hide
    hide(None)


def results(device):
    q = randn(1, 20, 2, 64, seed=0, device=device).requires_grad_()
    out = onchip.attention(q, q, q, causal=True, deterministic=True)
    with torch.autocast(device, torch.float16), torch.no_grad():
        cast = onchip.attention(q, q, q)
    with FlopCounterMode(display=False), torch.no_grad():
        paged = onchip.paged_attention(q, q, q, None, torch.tensor([20], device=device))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        onchip.attention(forward_ad.make_dual(q, q), q, q)
    return out, *torch.autograd.grad(out, q, out), cast, paged


@pytest.mark.parametrize("name", NAMES)
def test_this_pytorch_has(name):
    if ":_cuda_" in name and not torch.backends.cuda.is_built():
        pytest.skip("this PyTorch is built without CUDA")
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("name", NAMES)
def test_without(name, remove, device):
    expected = results(device)
    remove(name)
    for pair in zip(results(device), expected, strict=True):
        assert_same_bits(*pair)
    if name in OTHER_USERS:
        with pytest.raises(NotImplementedError, match=f"needs {name.replace(':', '.')}, which PyTorch"):
            OTHER_USERS[name]()
    if name in OTHER_USERS or name.endswith(NOT_FOR_THE_OVERRIDE):
        q = randn(1, 2, 20, 64, seed=0, device=device)
        with onchip.override_sdpa():
            out = torch.nn.functional.scaled_dot_product_attention(q, q, q)
        assert_same_bits(out, onchip.scaled_dot_product_attention(q, q, q))
    else:
        with pytest.raises(NotImplementedError, match=f"override_sdpa needs .*{name.partition(':')[2]}"):
            onchip.override_sdpa()


def test_the_stream_has_a_public_fallback(remove, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: types.SimpleNamespace(cuda_stream=100 + device))
    remove(RAW_STREAM)
    assert internals.raw_stream(3) == 103


def test_no_other_module_has_a_private_name():
    private = re.compile(r"\b(torch|forward_ad|Tensor)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    assert [path for path in SOURCE.parents[1].rglob("*.py") if private.search(path.read_text())] == [SOURCE]
