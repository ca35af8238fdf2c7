"""onchip.compat.install(), after transformers has concluded that there is no FlashAttention."""

import importlib.metadata
import sys

import pytest
import torch
import transformers
from transformers.utils import import_utils

import onchip.compat
from onchip.compat import fa2, fa3, fa4, rotary
from processes import run_python

PROBES = [getattr(import_utils, f"is_flash_attn_{version}_available") for version in (2, 3, 4)]


@pytest.fixture(autouse=True)
def undone_afterwards(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in ("flash_attn", "flash_attn_interface", "flash_attn_3"):
        monkeypatch.setitem(vars(import_utils).get("PACKAGE_DISTRIBUTION_MAPPING", {}), name, [])
    # transformers offers FlashAttention only where there is a GPU.
    monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
    assert not any(probe() for probe in PROBES)
    yield
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]
    for name, function in vars(import_utils).items():
        if name.startswith(("is_flash_attn", "_package_distribution")) and hasattr(function, "cache_clear"):
            function.cache_clear()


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


def test_it_can_be_the_first_line_of_a_program():
    script = "import onchip.compat; onchip.compat.install(); import flash_attn; print(flash_attn.__version__)"
    assert run_python("-c", script).strip() == fa2.__version__


def test_the_names_that_other_libraries_import():
    onchip.compat.install()
    from flash_attn.cute import flash_attn_varlen_func
    from flash_attn.cute.interface import flash_attn_combine
    from flash_attn.flash_attn_interface import _wrapped_flash_attn_backward, _wrapped_flash_attn_forward
    from flash_attn.layers.rotary import apply_rotary_emb
    from flash_attn.ops.triton.rotary import apply_rotary
    from flash_attn_3 import flash_attn_interface

    assert (flash_attn_varlen_func, flash_attn_combine) == (fa4.flash_attn_varlen_func, fa4.flash_attn_combine)
    assert _wrapped_flash_attn_forward is fa2._flash_attn_forward
    assert _wrapped_flash_attn_backward is fa2._flash_attn_backward
    assert (apply_rotary_emb, apply_rotary) == (rotary.apply_rotary_emb, rotary.apply_rotary)
    assert flash_attn_interface.flash_attn_func is fa3.flash_attn_func


def test_an_installed_flash_attention_keeps_its_other_modules(tmp_path, monkeypatch):
    files = {
        "__init__.py": "import flash_attn_2_cuda",
        "flash_attn_interface.py": "import flash_attn_2_cuda",
        "layers/__init__.py": "",
        "layers/rotary.py": "apply_rotary_emb = 'theirs'",
        "modules/mha.py": "from flash_attn import flash_attn_func",
        "cute/__init__.py": "import cutlass",
        "cute/mask.py": "AttentionMask = 'theirs'",
    }
    for name, text in files.items():
        (tmp_path / "flash_attn" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "flash_attn" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    onchip.compat.install()
    from flash_attn.cute.mask import AttentionMask
    from flash_attn.layers.rotary import apply_rotary_emb
    from flash_attn.modules.mha import flash_attn_func

    assert (apply_rotary_emb, AttentionMask, flash_attn_func) == ("theirs", "theirs", fa2.flash_attn_func)


def test_it_comes_too_late_after_flash_attention_is_imported():
    sys.modules["flash_attn"] = sys
    with pytest.raises(RuntimeError, match="flash_attn is imported already"):
        onchip.compat.install()
    assert "flash_attn_interface" not in sys.modules


@pytest.mark.parametrize("name", ["flash_attention_2", "flash_attention_3", "flash_attention_4"])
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
