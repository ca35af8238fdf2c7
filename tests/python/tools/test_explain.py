"""`onchip.explain` and its command, for one call."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import onchip
from onchip._info import Gpu, info
from onchip._tools.explain import counts, gpus, measure
from onchip._tools.explain.call import Shape, explain_call
from onchip.cli import main

LLAMA_HEADS = {"heads": 32, "kv_heads": 8}


def on_h100(**keywords):
    return onchip.explain(device="h100", **keywords)


def test_the_ridge_of_an_h100_divides_prefill_from_decode():
    prefill, decode = on_h100(q_len=4096), on_h100(batch=64, q_len=1, kv_len=4096)
    assert round(prefill.ridge) == 295
    assert (prefill.bound, decode.bound) == ("compute", "memory")
    assert prefill.floor_seconds == pytest.approx(4 * 4096**2 * 16 * 128 / 989e12)
    assert decode.floor_seconds == pytest.approx(64 * 4097 * 16 * 128 * 4 / 3.35e12)


@pytest.mark.parametrize(
    ("q_len", "kv_len", "window"), [(300, 300, None), (7, 500, None), (500, 7, None), (9, 500, 64)]
)
def test_counts_the_scores_and_keys_that_rows_see(q_len, kv_len, window):
    distance = np.arange(kv_len - q_len, kv_len)[:, None] - np.arange(kv_len)
    seen = (distance >= 0) & (distance <= (window or kv_len))
    shape = {"q_len": q_len, "kv_len": kv_len, "window": window, "causal": True, "head_dim": 192, "v_head_dim": 128}
    found = on_h100(batch=3, heads=6, kv_heads=2, **shape)
    assert found.flops == 2 * 3 * 6 * seen.sum() * 320
    assert found.least_hbm_bytes == found.hbm_bytes == 2 * 3 * 320 * (6 * q_len + 2 * seen.any(0).sum())
    assert found.unfused_hbm_bytes == found.hbm_bytes + 4 * 2 * 3 * 6 * seen.size


def test_fp8_and_the_backward_pass_scale_the_work():
    plain, fp8, backward = on_h100(), on_h100(dtype="fp8"), on_h100(backward=True)
    assert fp8.least_hbm_bytes == plain.least_hbm_bytes * 5 / 8
    assert fp8.floor_seconds == pytest.approx(plain.floor_seconds / 2, rel=0.01)
    assert backward.flops == 2.5 * plain.flops
    assert backward.least_hbm_bytes == pytest.approx(2 * plain.least_hbm_bytes, rel=0.01)


@pytest.mark.parametrize(("q_len", "kv_len"), [(300, 300), (7, 500), (500, 7)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "backward": True},
        {"causal": True, "window": 64},
        {"causal": True, "chunk": 96},
        {"causal": True, "page_size": 16, "fp8_cache": True},
    ],
)
def test_shapes_beyond_the_cost_model_are_counted_by_its_rules(q_len, kv_len, options):
    shape = Shape(batch=3, q_len=q_len, kv_len=kv_len, heads=6, kv_heads=2, head_dim=192, v_head_dim=128, **options)
    found = explain_call(shape, gpus.DATASHEETS["h100"])
    assert counts.count(shape) == (found.flops, found.least_hbm_bytes, found.unfused_hbm_bytes)


def test_absorbed_mla_reads_its_latent_once():
    few, many = (on_h100(absorbed=True, batch=128, q_len=q_len, kv_len=4096, heads=128) for q_len in (1, 2))
    assert few.flops == 2 * 128 * 128 * 4096 * (576 + 512)
    assert few.hbm_bytes == 2 * 128 * (4096 * 576 + 128 * (576 + 512))
    assert (few.bound, many.bound) == ("memory", "compute")
    assert few.plan is None
    assert "the cost model does not cover absorbed MLA" in str(few)
    fp8 = on_h100(absorbed=True, batch=128, q_len=1, kv_len=4096, heads=128, fp8_cache=True)
    assert few.hbm_bytes - fp8.hbm_bytes == 128 * 4096 * (2 * 576 - 656)


def test_sparse_attention_follows_top_k_and_not_the_length():
    short, long = (on_h100(absorbed=True, q_len=1, kv_len=kv_len, top_k=2048) for kv_len in (4096, 65536))
    assert short.flops == long.flops == 2 * 16 * 2048 * 1088
    assert short.hbm_bytes == long.hbm_bytes == 2048 * (2 * 576 + 4) + 2 * 16 * 1088
    prompt = on_h100(q_len=300, top_k=64, causal=True)
    assert prompt.flops == 4 * 16 * 128 * sum(min(row + 1, 64) for row in range(300))
    assert prompt.hbm_bytes == 300 * (4 * 2 * 16 * 128 + 4 * 64)


def test_wide_heads_have_a_floor_but_no_plan():
    wide, narrow = on_h100(head_dim=512), on_h100(head_dim=256)
    assert (wide.floor_seconds, wide.hbm_bytes) == (2 * narrow.floor_seconds, 2 * narrow.least_hbm_bytes)
    assert wide.plan is None


def test_mla_is_measured_as_the_benchmark_runs_it():
    found = on_h100(absorbed=True, batch=4, q_len=1, kv_len=4096, top_k=2048, fp8_cache=True, causal=True)
    case = measure.case_of(found.shape)
    assert (case.absorbed, case.top_k, case.cached_token_bytes, case.flops) == (True, 2048, 656, found.flops)


def test_the_longest_sequences_are_summed_from_samples():
    length = 2**28 + 12345
    found = on_h100(q_len=length, heads=1, causal=True)
    assert found.flops == pytest.approx(2 * 128 * length * (length + 1), rel=1e-6)
    assert "do not fit in 80 GB" in found.advice


def test_keys_that_overflow_l2_are_read_again():
    short, long = on_h100(q_len=2048, kv_len=2048), on_h100(q_len=262144)
    assert (short.plan.fits_l2, long.plan.fits_l2) == (True, False)
    assert short.hbm_bytes == short.least_hbm_bytes
    assert long.hbm_bytes > 4 * long.least_hbm_bytes


def test_a_last_wave_that_is_launched_apart_reads_the_keys_again():
    found = on_h100(q_len=16384)
    assert found.plan.fits_l2
    assert found.hbm_bytes == 1.5 * found.least_hbm_bytes  # K and V are half of the four tensors
    assert found.plan.last_wave_waste < 0.02


def test_waste_is_laid_to_its_cause():
    # Tiles are 128 x 64 at this head dim, and an H100 runs 132 at once.
    full, spilled = (on_h100(batch=batch, q_len=1024, heads=1, head_dim=256, kv_len=64).plan for batch in (33, 34))
    assert (full.tile_rows, full.tile_keys, full.waves) == (128, 64, 2)
    assert (full.last_wave_waste, full.padded_waste, full.masked_waste) == pytest.approx((0, 0, 0))
    assert spilled.last_wave_waste == pytest.approx(1 - 34 * 8 / (3 * 132))
    assert spilled.largest_loss[1] == "last wave: 31% idle"
    assert on_h100(batch=66, q_len=192, kv_len=1024, head_dim=256).plan.padded_waste == pytest.approx(0.25)
    assert on_h100(batch=66, q_len=256, head_dim=256, causal=True).plan.masked_waste == pytest.approx(1 - 257 / 384)


# Microseconds, measured on an H100 80GB HBM3.
@pytest.mark.parametrize(
    ("shape", "measured"),
    [
        ({"batch": 32, "q_len": 512, "heads": 32, "head_dim": 64}, 150),
        ({"batch": 32, "q_len": 512, "heads": 8, "head_dim": 256, "causal": True}, 101),
        ({"batch": 4, "q_len": 4096, "head_dim": 96}, 603),
        ({"batch": 2, "q_len": 8192, "causal": True, **LLAMA_HEADS}, 1366),
        ({"q_len": 16384, "window": 128, **LLAMA_HEADS}, 126),
        ({"q_len": 128, "kv_len": 65536, **LLAMA_HEADS}, 195),
        ({"batch": 4, "q_len": 4096, "backward": True}, 2203),
        ({"q_len": 1, "kv_len": 4096, "page_size": 16, **LLAMA_HEADS}, 12.5),
        ({"batch": 64, "q_len": 4, "kv_len": 4096, "page_size": 16, "causal": True, **LLAMA_HEADS}, 366),
        ({"batch": 64, "q_len": 1, "kv_len": 4096, "fp8_cache": True, **LLAMA_HEADS}, 191),
        ({"batch": 2, "q_len": 8192, "causal": True, "fp8_cache": True, **LLAMA_HEADS}, 1507),
        ({"batch": 4, "q_len": 512, "kv_len": 16384, "causal": True, "fp8_cache": True, **LLAMA_HEADS}, 919),
        ({"batch": 100, "q_len": 1, "kv_len": 4096, "page_size": 16, "heads": 64, "kv_heads": 1}, 76),
    ],
)
def test_predicts_recorded_times(shape, measured):
    assert on_h100(**shape).plan.predicted_seconds * 1e6 == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({"q_len": 64}, "Launch latency"),
        ({"batch": 64, "q_len": 1, "kv_len": 4096}, "an FP8 cache"),
        ({"batch": 512, "q_len": 32}, "rows see few keys"),
        ({"q_len": 1152, "head_dim": 256}, "last wave"),
        ({"batch": 64, "q_len": 1, "kv_len": 4096, "absorbed": True}, "more heads a GPU would cost little"),
        ({"absorbed": True}, "fewer FLOPs on expanded heads"),
        ({"absorbed": True, "top_k": 512, "heads": 128}, "a smaller top_k"),
        ({"batch": 16}, "faster memory would not help"),
    ],
)
def test_ends_with_advice(shape, words):
    assert words in str(on_h100(**shape)).splitlines()[-1]


def test_other_architectures_have_a_floor_but_no_plan():
    a100, b200 = (onchip.explain(device=device) for device in ("a100", "B200"))
    assert a100.plan is b200.plan is None
    assert a100.floor_seconds / b200.floor_seconds == pytest.approx(2250 / 312)


@pytest.fixture
def install_gpus(monkeypatch):
    """Each GPU is given as its name, SMs, MiB of memory, MiB of L2 and bandwidth."""

    def install(*devices):
        machine = replace(info(), gpus=tuple(Gpu(name, 9, 0, sms, True) for name, sms, *_ in devices))
        memories = [(memory << 20, l2 << 20, bandwidth) for _, _, memory, l2, bandwidth in devices]
        monkeypatch.setattr(gpus, "info", lambda: machine)
        monkeypatch.setattr(gpus._core, "gpu_memory", memories.__getitem__, raising=False)

    return install


def test_the_default_device_is_the_one_present(install_gpus):
    install_gpus()
    assert onchip.explain().gpu.name == "H100"
    install_gpus(("NVIDIA H200 NVL", 132, 143_000, 60, 4.8e12), ("NVIDIA Z1", 1, 1, 1, 1))
    assert onchip.explain().gpu.name == "H200 NVL"
    with pytest.raises(ValueError, match="no datasheet for NVIDIA Z1"):
        onchip.explain(device="cuda:1")


@pytest.mark.parametrize(
    ("device", "tflops"),
    [
        (("NVIDIA GH200 480GB", 132, 97_280, 60, 4.02e12), 989),
        (("NVIDIA H800 PCIe", 114, 81_000, 50, 2.04e12), 756),
        (("NVIDIA H20", 78, 97_285, 60, 4.02e12), 148),
        (("NVIDIA H100", 132, 95_000, 60, 2.45e12), 989),  # a variant that has no datasheet of its own
        (("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 60, 40_448, 25, 1.68e12), 989 * 60 / 132),
    ],
)
def test_a_gpu_that_is_present_gives_its_own_figures(device, tflops, install_gpus):
    install_gpus(device)
    found = onchip.explain(batch=8)
    gpu = found.gpu
    assert (gpu.multiprocessors, gpu.memory_bytes >> 20, gpu.l2_bytes >> 20, gpu.bandwidth) == device[1:]
    assert found.floor_seconds == pytest.approx(found.flops / tflops / 1e12)
    assert found.floor_seconds < found.plan.predicted_seconds < 2 * found.floor_seconds


@pytest.mark.gpu
def test_the_driver_agrees_with_pytorch_and_the_datasheet():
    gpu, properties = onchip.explain().gpu, torch.cuda.get_device_properties(0)
    assert (gpu.memory_bytes, gpu.l2_bytes) == (properties.total_memory, properties.L2_cache_size)
    sheet = gpus.datasheet_of(properties.name, properties.multi_processor_count)
    assert (gpu.bandwidth, gpu.l2_bytes) == pytest.approx((sheet.bandwidth, sheet.l2_bytes), rel=0.03)


@pytest.mark.parametrize(
    ("name", "sms", "figures"),
    [
        ("NVIDIA H200", 132, (141, 60, 4.8e12)),
        ("NVIDIA GH200 120GB", 132, (96, 60, 4e12)),
        ("NVIDIA GH200 144G HBM3e", 132, (144, 60, 4.9e12)),
        ("NVIDIA H800", 132, (80, 50, 3.35e12)),
        ("NVIDIA H20-3e", 78, (141, 60, 4.8e12)),
        ("NVIDIA H200 MIG 2g.35gb", 32, (35, 15, 1.2e12)),
    ],
)
def test_a_probe_of_another_machine_names_its_gpu(name, sms, figures, tmp_path):
    probe = tmp_path / "probe.json"
    probe.write_text(
        json.dumps({"gpu": name, "multiprocessors": sms, "bf16_flops": 1e14, "hbm_bytes_per_second": 1e12})
    )
    gpu = onchip.explain(probe=probe).gpu
    assert (gpu.multiprocessors, gpu.memory_gb, gpu.l2_bytes >> 20, gpu.bandwidth) == (sms, *figures)


def test_a_probe_replaces_the_roofs(tmp_path):
    probe = tmp_path / "probe.json"
    probe.write_text(json.dumps({"gpu": "NVIDIA H200", "bf16_flops": 8e14, "hbm_bytes_per_second": 4e12}))
    found = onchip.explain(probe=probe)
    assert (found.gpu.name, found.ridge, found.floor_seconds) == ("H200", 200, found.flops / 8e14)
    with pytest.raises(ValueError, match="measured on NVIDIA H200, but the device is H100"):
        on_h100(probe=probe)


@pytest.mark.parametrize(("keywords", "error"), [({"batch": 1.5}, TypeError), ({"heads": 0}, ValueError)])
def test_refuses_sizes_that_are_not_counts(keywords, error):
    with pytest.raises(error, match=next(iter(keywords))):
        on_h100(**keywords)


def test_the_command_gives_json_and_a_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(measure, "_time", lambda call: 2 * call.floor_seconds)
    shape = "--batch 2 --q-len 512 --kv-len 8192 --heads 32 --kv-heads 8 --head-dim 64 --dtype fp16 --causal"
    plot = tmp_path / "roofline.svg"
    assert main(["explain", *shape.split(), "--device", "h100", "--measure", "--plot", str(plot), "--json"]) == 0
    saved = json.loads(capsys.readouterr().out)
    found = on_h100(batch=2, q_len=512, kv_len=8192, head_dim=64, dtype="float16", causal=True, **LLAMA_HEADS)
    assert all(saved[key] == getattr(found, key) for key in ("flops", "hbm_bytes", "bound", "floor_seconds"))
    assert saved["measured"]["attention"]["share_of_peak"] == 0.5
    assert "attention, measured" in plot.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--heads 3 --kv-heads 2", "multiple"),
        ("--dtype fp32", "expected one of bf16"),
        ("--device v100", "expected one of a100"),
        ("--device cuda:99", "cuda:99"),
        ("--device a100 --dtype fp8", "no FP8 rate"),
        ("--device b200 --measure", "needs the GPU that is explained"),
        ("--q-len 2000000000", "q_len is 2000000000"),
        ("--batch 500000000 --q-len 500000000 --heads 500000000", "the most is 2^40"),
        ("--fp8-cache --backward", "no backward pass"),
        ("--model other.json --heads 8", "does not go with a model"),
        ("--model other.json --top-k 8", "does not go with a model"),
        ("--absorbed --head-dim 256/512", "V is a part of K"),
        ("--absorbed --heads 3 --kv-heads 2", "multiple"),
        ("--absorbed --dtype fp8", "do not go with absorbed MLA"),
        ("--top-k 8 --measure", "only as forward MLA"),
        ("--absorbed --top-k 8 --causal --measure", "8 keys that every query sees"),
        ("--model missing", "no such file"),
        ("--model other.json --json other.json", "is the input"),
        ("--probe other.json", "bf16_flops is None"),
    ],
)
def test_bad_options_get_a_message(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("{}")
    try:
        status = main(["explain", "--device", "h100", *flags.split()])
    except SystemExit as stop:
        status = stop.code
    assert status in (1, 2)
    assert message in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.timing
@pytest.mark.parametrize("flags", ["--batch 4 --causal", "--batch 16 --q-len 1 --kv-len 4096 --page-size 16"])
def test_measures_what_it_predicts(flags, capsys):
    assert main(["explain", *flags.split(), "--measure", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["plan"]["predicted_seconds"] == pytest.approx(found["measured"]["attention"]["seconds"], rel=0.15)
