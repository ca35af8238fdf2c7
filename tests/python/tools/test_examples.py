import re
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import onchip
import reference
from checks import check_forward, relative_error
from peers import cudnn_attention, error_ratio
from processes import run_python

EXAMPLES = Path(__file__).parents[3] / "examples"
SAMPLE = EXAMPLES / "data" / "smollm2.safetensors"


def test_real_activations(device):
    check_forward(**load_file(SAMPLE, device=device), causal=True)


def through_cache(q, k, v, dtype):
    cache = (*(torch.empty_like(k, dtype=dtype) for _ in "kv"), None, torch.tensor([1_024], device=q.device))
    scales = {name: torch.empty(k.shape[:3], device=q.device) for name in ("k_scale", "v_scale")}
    onchip.append_kv(k, v, *cache, **scales)
    return onchip.paged_attention(q, *cache, **scales)


def test_fp8_and_int8_on_real_activations(device):
    """Prints the figures of docs/low-precision.md."""
    q, k, v = (load_file(SAMPLE, device=device)[name] for name in "qkv")
    exact = onchip.attention(*(x.cpu().float() for x in (q, k, v)), causal=True).to(device)
    a_head = [reference.round_to_e4m3(x.transpose(1, 2).flatten(2)).unflatten(2, (-1, 64)) for x in (q, k, v)]
    outs = {
        "bfloat16": onchip.attention(q, k, v, causal=True),
        "FP8": onchip.attention(q, k, v, causal=True, precision="fp8"),
        "INT8": onchip.attention(q, k, v, causal=True, precision="int8"),
        "FP8 cache": through_cache(q, k, v, torch.float8_e4m3fn),
        "INT8 cache": through_cache(q, k, v, torch.int8),
        "one scale a head": onchip.attention(*(x.transpose(1, 2).cpu() for x in a_head), causal=True).to(device),
    }
    errors = {name: relative_error(out, exact) for name, out in outs.items()}
    print(f"real activations on {device}:", ", ".join(f"{name} {error:.2%}" for name, error in errors.items()))
    assert errors["bfloat16"] < errors["FP8"] < errors["one scale a head"]
    assert errors["FP8 cache"] < errors["one scale a head"]
    assert errors["INT8"] <= 0.029
    assert errors["INT8 cache"] <= 0.012


@pytest.mark.gpu
def test_error_on_real_activations_is_close_to_cudnns():
    q, k, v = (load_file(SAMPLE, device="cuda")[name] for name in "qkv")
    exact, _ = reference.attention(q, k, v, causal=True)
    theirs, _ = cudnn_attention(q, *(x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v)), True)
    ratio = error_ratio(onchip.attention(q, k, v, causal=True), theirs, exact)
    print(f"real activations: error {ratio:.3f} times cuDNN's")
    assert ratio <= 1.15


def test_demo_shows_less_error_and_memory_than_unfused_attention():
    printed = run_python(EXAMPLES / "demo.py")
    rows = re.findall(r"^(onchip|unfused) +(\S+) +\S+ \w+ +(\S+) MB$", printed, re.MULTILINE)
    (_, our_error, our_memory), (_, unfused_error, unfused_memory) = rows
    assert float(our_error) < float(unfused_error)
    assert our_memory == "nan" or float(our_memory) < float(unfused_memory) / 4


def train(monkeypatch, device):
    monkeypatch.setattr("sys.argv", ["train.py", "--steps", "30", "--device", device])
    runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")


def test_training_follows_pytorch(device, monkeypatch, capsys):
    train(monkeypatch, device)
    losses = [float(loss) for loss in re.findall(r"^ *\d+-\d+ +(\S+)", capsys.readouterr().out, re.MULTILINE)]
    assert len(losses) == 10
    assert losses[-1] < 0.7 * losses[0]


def test_training_notices_wrong_attention(monkeypatch):
    monkeypatch.setattr(onchip, "attention", lambda q, k, v, causal: torch.roll(v, -1, dims=1))
    with pytest.raises(SystemExit, match="curves part"):
        train(monkeypatch, "cpu")
