"""onchip.compat.install(), after transformers has concluded that there is no FlashAttention."""

import importlib.metadata
import sys

import pytest
import torch
import transformers
from transformers.utils import import_utils

import onchip.compat
from onchip.compat import fa2, fa3

PROBES = (import_utils.is_flash_attn_2_available, import_utils.is_flash_attn_3_available)


@pytest.fixture(autouse=True)
def undone_afterwards(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in ("flash_attn", "flash_attn_interface"):
        monkeypatch.setitem(import_utils.PACKAGE_DISTRIBUTION_MAPPING, name, [])
    # transformers offers FlashAttention only where there is a GPU.
    monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
    assert not any(probe() for probe in PROBES)
    yield
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]
    for probe in PROBES:
        probe.cache_clear()


def test_modules_and_distributions():
    onchip.compat.install()
    onchip.compat.install()
    import flash_attn.flash_attn_interface
    import flash_attn_interface
    from flash_attn.bert_padding import pad_input

    assert flash_attn.flash_attn_func is fa2.flash_attn_func
    assert flash_attn.flash_attn_interface._flash_attn_forward is fa2._flash_attn_forward
    assert pad_input is fa2.bert_padding.pad_input
    assert flash_attn_interface._flash_attn_forward is fa3._flash_attn_forward
    assert importlib.metadata.version("flash_attn") == flash_attn.__version__
    assert "flash-attn-3" in importlib.metadata.packages_distributions()["flash_attn_interface"]


def test_it_comes_too_late_after_flash_attention_is_imported():
    sys.modules["flash_attn"] = sys
    with pytest.raises(RuntimeError, match="flash_attn is imported already"):
        onchip.compat.install()
    assert "flash_attn_interface" not in sys.modules


@pytest.mark.parametrize("name", ["flash_attention_2", "flash_attention_3"])
def test_a_model_that_asks_for_flash_attention(name, device):
    onchip.compat.install()
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=50, num_hidden_layers=1, sliding_window=9, **sizes)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation=name).to(device)
    tokens = torch.randint(50, (2, 30), device=device)
    real = torch.arange(30, device=device) >= torch.tensor([[11], [0]], device=device)
    ours = model(tokens, real).last_hidden_state[real]
    model.set_attn_implementation("eager")
    exact = model.float()(tokens, real).last_hidden_state[real]
    assert (ours - exact).norm() < 0.02 * exact.norm()
