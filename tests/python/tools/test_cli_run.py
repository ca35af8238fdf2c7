import re
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import onchip
from checks import assert_attention
from onchip._tools.run import float64_check
from onchip.cli import main
from processes import run_python


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sample(dtype=torch.bfloat16, q_shape=(2, 50), kv_shape=(2, 70)):
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (*q_shape, 4, 64), "k": (*kv_shape, 2, 64), "v": (*kv_shape, 2, 32)}
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}


def run(tensors, flags="", **metadata):
    save_file(tensors, "in.safetensors", metadata or None)
    return main(["run", "in.safetensors", *flags.split()])


def written():
    return load_file("in.out.safetensors")


def printed_error(capsys):
    return float(re.search(r"error +(\S+) relative", capsys.readouterr().out)[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_writes_the_output_and_reports_its_error(dtype, device, capsys):
    tensors = sample(dtype)
    assert run(tensors, f"--causal --check --lse --device {device}") == 0
    out, lse = written()["out"], written()["lse"]
    assert (out.dtype, lse.shape) == (dtype, (2, 4, 50))
    assert_attention(out, **tensors, causal=True)
    exact = onchip.attention(*(x.float() for x in tensors.values()), causal=True)
    assert printed_error(capsys) == pytest.approx(float((out - exact).norm() / exact.norm()), rel=0.01)


@pytest.mark.parametrize(
    ("flags", "metadata", "options"),
    [
        ("--window 9,none --scale 0.3", {}, {"window": (9, None), "scale": 0.3}),
        ("--chunk 16 --softcap 1.5", {}, {"chunk": 16, "softcap": 1.5}),
        ("", {"causal": "True", "window": "(5, None)", "format": "pt"}, {"causal": True, "window": (5, None)}),
        ("", {"window": "[null, 3]", "scale": "0"}, {"window": (None, 3), "scale": 0.0}),
        ("", {"Causal": "true", "softmax_scale": "0.3", "Soft-Cap": "2"}, {"causal": True, "scale": 0.3, "softcap": 2}),
        ("--window 7,0", {"sliding_window": "8", "dropout_p": "0.0", "rope_scaling": "yarn"}, {"window": (7, 0)}),
        ("--ignore causal,loss_scale", {"causal": "true", "loss_scale": "8", "sliding_window": "None"}, {}),
        ("--no-causal --window none --scale 1", {"causal": "true", "window": "4,0", "scale": "x"}, {"scale": 1.0}),
    ],
)
def test_options_come_from_flags_then_metadata(flags, metadata, options, capsys):
    tensors = sample(torch.float32, q_shape=(2, 90))  # the first rows stand before every key
    assert run(tensors, f"{flags} --check", **metadata) == 0
    assert_attention(written()["out"], **tensors, **options)
    assert printed_error(capsys) < 1e-5


def test_packed_batch_with_slopes_and_sinks(device, capsys):
    tensors = sample(torch.float16, q_shape=(50,), kv_shape=(70,)) | {
        "cu_seqlens_q": torch.tensor([0, 10, 10, 20, 45], dtype=torch.int32),
        "cu_seqlens_k": torch.tensor([0, 30, 35, 35, 70], dtype=torch.int32),
        "alibi_slopes": torch.linspace(0, 0.5, 16).view(4, 4),
        "sinks": torch.tensor([0.0, 1.0, -2.0, 3.0]),
    }
    assert run(tensors, f"--causal --check --device {device}") == 0
    assert_attention(written()["out"], **tensors, causal=True)
    assert printed_error(capsys) < 1e-3


def test_offsets_that_overrun_are_refused(device, capsys):
    offsets = {name: torch.tensor([0, 99], dtype=torch.int32) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    assert run(sample(q_shape=(50,), kv_shape=(70,)) | offsets, f"--device {device}") == 1
    assert "cu_seqlens_q" in capsys.readouterr().err


def test_pytorch_layout_and_conversion(capsys):
    tensors = sample(torch.float32)
    heads_first = {name: x.transpose(1, 2).double().contiguous() for name, x in tensors.items()}
    assert run(heads_first | {"hidden": torch.ones(3)}, "--layout bhsd --dtype fp32", note="x") == 0
    assert_attention(written()["out"].transpose(1, 2), **tensors)
    assert re.search("ignored +hidden, metadata 'note'", capsys.readouterr().out)


@pytest.mark.parametrize(("q_len", "kv_len", "kv_heads"), [(256, 256, 2), (256, 256, 8), (8, 8, 8), (1, 100, 2)])
def test_heads_before_tokens_need_a_layout(q_len, kv_len, kv_heads, capsys):
    tensors = {"q": torch.randn(1, 8, q_len, 64)} | {name: torch.randn(1, kv_heads, kv_len, 64) for name in "kv"}
    assert run(tensors) == 1
    assert "--layout bhsd" in capsys.readouterr().err
    assert run(tensors, layout="bhsd") == 0
    assert_attention(written()["out"].transpose(1, 2), *(x.transpose(1, 2) for x in tensors.values()))


def test_more_heads_than_tokens_run_when_the_layout_is_given():
    tensors = sample(q_shape=(1, 2), kv_shape=(1, 2))
    assert run(tensors, "--layout bshd") == 0
    assert_attention(written()["out"], **tensors)


def test_is_causal_is_causal_where_the_lengths_are_equal():
    tensors = sample(kv_shape=(2, 50))
    assert run(tensors, is_causal="True") == 0
    assert_attention(written()["out"], **tensors, causal=True)


def test_only_an_entry_that_is_read_settles_what_is_causal_means(capsys):
    assert run(sample(), "--ignore causal", causal="true", is_causal="true") == 1
    assert "'is_causal' in the file's metadata is ambiguous" in capsys.readouterr().err
    assert run(sample(), Causal="true", is_causal="true") == 0
    assert_attention(written()["out"], **sample(), causal=True)


def test_a_mask_and_a_bias_are_applied(device, capsys):
    generator = torch.Generator().manual_seed(1)
    mask, bias = torch.rand(2, 1, 50, 70, generator=generator) < 0.5, torch.randn(4, 50, 70, generator=generator)
    mask[0, 0, 3] = False
    tensors = sample(torch.float16) | {"mask": mask, "bias": bias}
    assert run(tensors, f"--causal --softcap 3 --check --device {device}") == 0
    assert_attention(written()["out"], **tensors, causal=True, softcap=3)
    assert printed_error(capsys) < 1e-3
    assert run(tensors, "--ignore mask,bias --force") == 0
    assert_attention(written()["out"], **sample(torch.float16))


@pytest.mark.parametrize(("name", "value"), [("q", torch.nan), ("v", torch.nan), ("v", torch.inf)])
def test_the_check_fails_on_an_output_that_is_not_finite(name, value, capsys):
    tensors = sample()
    tensors[name][1, 7, 1, 5] = value
    assert run(tensors, "--check") == 1
    assert f"NaN or infinity is in: {name}, out" in capsys.readouterr().err


def test_a_conversion_that_overflows_is_refused(capsys):
    assert run(sample() | {"k": sample()["k"] * 1e6}, "--dtype fp16") == 1
    assert "k holds values too large for float16" in capsys.readouterr().err


def test_files_are_not_overwritten(tmp_path, capsys):
    (tmp_path / "in.out.safetensors").write_text("precious")
    assert run(sample()) == 1
    assert "--force" in capsys.readouterr().err
    assert (tmp_path / "in.out.safetensors").read_text() == "precious"
    assert run(sample(), "--force") == 0
    assert list(written()) == ["out"]

    (tmp_path / "link").symlink_to("in.safetensors")
    assert run(sample(), "--force --output link") == 1
    assert "is the input" in capsys.readouterr().err
    assert set(load_file("in.safetensors")) == {"q", "k", "v"}


@pytest.mark.parametrize(
    ("changes", "metadata", "message"),
    [
        ({"v": None, "value": torch.ones(1)}, {}, "named q, k and v; it holds: k, q, value"),
        ({"q": torch.ones(2, 50, 4, 64, dtype=torch.float64)}, {}, "--dtype"),
        ({"q": torch.ones(2, 50, 4, 64).to(torch.float8_e4m3fn)}, {}, "F8_E4M3"),
        ({"q": torch.ones(2, 50, 3, 64).bfloat16()}, {}, "heads"),
        ({"q": torch.tensor(1.0).bfloat16()}, {}, "q "),
        ({}, {"scale": "0,125"}, "'scale' in the file's metadata"),
        ({}, {"window": "128"}, "LEFT,RIGHT"),
        ({}, {"sliding_window": "128"}, "'sliding_window': '128' in the file's metadata"),
        ({}, {"window_right": "0"}, "'window_right'"),
        ({}, {"dropoutP": "0.1"}, "--ignore dropoutP"),
        ({}, {"causal": "true", "Causal": "false"}, "'Causal' and 'causal' in the file's metadata disagree"),
        ({}, {"is_causal": "true"}, "'is_causal' in the file's metadata is ambiguous"),
        ({"attn_mask": torch.ones(70, dtype=torch.bool)}, {}, "named 'attn_mask'"),
        ({"cu_seqlens": torch.tensor([0, 50])}, {}, "named 'cu_seqlens'"),
        ({"mask": torch.zeros(70)}, {}, "mask"),
    ],
)
def test_bad_contents_get_a_message(changes, metadata, message, tmp_path, capsys):
    tensors = {name: x for name, x in (sample() | changes).items() if x is not None}
    assert run(tensors, **metadata) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "in.out.safetensors").exists()


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file_gets_a_message(length, tmp_path, capsys):
    path = tmp_path / "cut.safetensors"
    save_file(sample(), path)
    path.write_bytes(path.read_bytes()[:length])
    assert main(["run", str(path)]) == 1
    assert "not a valid safetensors file" in capsys.readouterr().err


def test_bfloat16_needs_no_pytorch():
    tensors = sample()
    save_file(tensors, "in.safetensors")
    script = "import sys; sys.modules['torch'] = None; from onchip.cli import main; sys.exit(main(sys.argv[1:]))"
    assert "relative to float64" in run_python("-c", script, "run", "in.safetensors", "--check")
    assert_attention(written()["out"], **tensors)


def test_the_check_never_holds_the_score_matrix(monkeypatch):
    monkeypatch.setattr(float64_check, "BLOCK_SCORES", 1 << 14)
    tokens = 2000
    arrays = dict(zip("qkv", np.random.default_rng(0).standard_normal((3, 1, tokens, 1, 8), np.float32), strict=True))
    out = onchip.attention(**arrays, causal=True)
    out[0, -1, 0, 0] += 0.5
    tracemalloc.start()
    error = float64_check.compare(out, arrays, {"causal": True}, lambda _: None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert error.largest == pytest.approx(0.5, abs=1e-4)
    assert peak < tokens**2 * 8 / 10
