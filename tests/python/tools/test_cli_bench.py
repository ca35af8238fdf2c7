import json
import re
from dataclasses import replace

import pytest
import torch

import onchip
from onchip._tools.bench import masked, saved, timing
from onchip._tools.bench.cases import dense
from onchip._tools.bench.machine import read_bandwidth
from onchip._tools.bench.measure import measure
from onchip._tools.bench.ratios import RECORDED, ratios, summarise
from onchip._tools.bench.results import Machine, Report, Result
from onchip._tools.bench.suites import CPU_SUITES, SUITES, paged
from onchip.cli import main

H100 = Machine("NVIDIA H100 80GB HBM3", True, "PyTorch 2.11, cuDNN 9.19", 989e12, "datasheet", read_bandwidth=3e12)
SMALL = ["--heads", "4", "--head-dim", "64", "--rounds", "1"]


@pytest.fixture(autouse=True)
def quick_cpu_peak(monkeypatch):
    monkeypatch.setattr("onchip._tools.bench.machine._matmul_flops", lambda *_: 1e11)


def case_at(suite, label):
    [case] = [case for case in SUITES[suite] if case.label == label]
    return case


def result_at(suite, label, **tflops):
    case = case_at(suite, label)
    return Result(case, {name: case.flops / rate / 1e12 for name, rate in tflops.items()})


def test_dense_flops_follow_the_published_count():
    case = dense(4, 4096, 16, 128, causal=False)
    assert case.flops == 4 * 4 * 4096**2 * 16 * 128
    assert replace(case, causal=True).flops == case.flops / 2
    assert replace(case, measure="backward").flops == case.flops * 2.5
    assert replace(case, head_dim=192).flops == case.flops * (192 + 128) / 256


@pytest.mark.parametrize(
    "changes", [{"window": 5}, {"packed": (3, 20)}, {"q_len": 7}, {"kv_len": 7}, {"q_len": 7, "window": 0}]
)
def test_sparse_flops_count_only_unmasked_scores(changes):
    case = replace(dense(2, 20, 3, 8, causal=True), **changes)
    reach = 20 if case.window is None else case.window
    kept = sum(
        0 <= i + keys - rows - j <= reach for rows, keys in case.lengths for i in range(rows) for j in range(keys)
    )
    assert case.flops == 4 * kept * 3 * 8


def test_masked_flops_count_only_kept_scores():
    case = replace(dense(2, 2300, 3, 8, causal=False), pattern="dense mask")
    assert case.flops == 4 * 2 * int(masked.dense_mask(case, "cpu").sum()) * 3 * 8


@pytest.mark.parametrize(
    ("label", "mebibytes"),
    [
        ("page16 64x1:4096", 1024),
        ("page16 1x1:65536+63x1:1024", 508),
        ("page16 fp8 static 64x1:4096", 512),
        ("page16 fp8 dynamic 64x1:4096", 528),
        ("page16 shared 32768 64x1:33280", 256),
    ],
)
def test_decode_counts_each_cached_byte_once(label, mebibytes):
    assert case_at("decode", f"d128 h32/8 {label}").bytes_moved == mebibytes * 2**20


def test_recorded_figures_name_the_first_cases_of_their_suite():
    tables = [table for gpu in RECORDED["gpus"].values() for unit in gpu.values() for table in unit.items()]
    for suite, figures in tables:
        labels = [case.label for case in SUITES[suite]]
        assert list(figures) == (labels[:10] if suite == "decode" else labels)


def test_estimates_go_through_cudnn():
    # Recorded: FA3 767 and cuDNN 689; then 338 and 402.
    fa3_leads = ratios("forward", result_at("forward", "d128 full 1x16384", onchip=720, cudnn=600, flash=300), H100)
    estimate = 1.2 / (767 / 689)
    assert fa3_leads == pytest.approx(
        {"cudnn": 1.2, "flash": 2.4, "best": 1.2, "estimated_fa3": estimate, "estimated_best": estimate}
    )
    cudnn_leads = ratios("forward", result_at("forward", "d64 full 32x512", onchip=440, cudnn=400), H100)
    assert cudnn_leads["estimated_fa3"] == pytest.approx(1.1 / (338 / 402))
    assert cudnn_leads["estimated_best"] == pytest.approx(1.1)


def test_another_version_of_cudnn_does_not_move_the_estimate():
    result = result_at("forward", "d128 full 1x16384", onchip=720, cudnn=800)
    found = ratios("forward", result, replace(H100, software="PyTorch 2.16, cuDNN 9.29"))
    assert (found["estimated_fa3"], found["estimated_best"]) == pytest.approx((720 / 767, 720 / 800))


def test_sparse_estimates_are_direct_and_only_for_the_recorded_gpu():
    result = result_at("sparse", "d128 h32/8 window 128 1x16384", onchip=306)
    assert ratios("sparse", result, H100) == pytest.approx({"estimated_fa3": 1.5})
    assert ratios("sparse", result, replace(H100, name="NVIDIA H200")) == {}


def test_fp8_is_compared_with_fa3_through_cudnn_in_bf16():
    # Recorded: FA3 1,285 in FP8, and cuDNN 753.
    result = result_at("fp8", "d256 full 1x16384", onchip=1300, quantizing=1200, unquantized=800, cudnn=700)
    found = ratios("fp8", result, H100)
    assert found["estimated_fa3"] == pytest.approx(1300 / 700 / (1285 / 753))
    assert (found["unquantized"], found["quantizing"], found["best"]) == pytest.approx((1.625, 1.5, 1300 / 700))


@pytest.mark.parametrize(("gpu", "fa3_over_cudnn"), [(H100.name, 366 / 351), ("NVIDIA H200", 266 / 245)])
def test_decode_estimates_follow_the_gpu(gpu, fa3_over_cudnn):
    result = Result(case_at("decode", "d128 h32/8 page16 64x1:4096"), {"onchip": 300e-6, "cudnn": 330e-6})
    assert ratios("decode", result, replace(H100, name=gpu))["estimated_fa3"] == pytest.approx(1.1 * fa3_over_cudnn)


def test_summary_skips_cases_without_the_peer():
    summary = summarise([{"cudnn": 1.0, "flash": 3.0}, {"cudnn": 4.0}])
    assert summary["geometric mean"] == pytest.approx({"cudnn": 2.0, "flash": 3.0})
    assert summary["minimum"] == {"cudnn": 1.0, "flash": 3.0}


def test_entrants_take_turns_and_the_median_counts(monkeypatch):
    order, seconds = [], iter([1, 1, 5, 2, 90, 4, 7, 3])
    monkeypatch.setattr(timing, "_wall_burst", lambda call, _: call() or next(seconds))
    calls = {name: lambda name=name: order.append(name) for name in "ab"}
    assert timing.race_on_cpu(calls, rounds=3) == {"a": 7, "b": 3}
    assert "".join(order) == "ab" * 4


@pytest.mark.parametrize("shape", ["--seq 256 --causal --kv-heads 2", "--seq 128,128", "--seq 256 --backward"])
def test_a_custom_shape_races_a_peer(shape, device, capsys):
    peer = "fused" if device == "cpu" else "cudnn"
    assert main(["bench", *shape.split(), *SMALL, "--device", device, "--peers", peer, "--json"]) == 0
    [result] = json.loads(capsys.readouterr().out)["suites"]["custom"]["results"]
    assert result["ratios"][peer] == result["seconds"][peer] / result["seconds"]["onchip"]
    assert result["differences"][peer] < 0.01


def test_a_peer_that_cannot_run_says_why(capsys):
    assert main(["bench", "--seq", "64", "--window", "8", *SMALL, "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-2].startswith("d64 fp32 window 8 1x64")
    assert lines[-2].split()[-1] == "-"
    assert "no sliding window" in lines[-1]


@pytest.mark.gpu
def test_flash_runs_a_packed_window():
    case = replace(dense(2, 300, 4, 64, causal=True, kv_heads=2), packed=(300, 77), window=40)
    result = measure(case, ["cudnn", "flash"], "cuda:0", rounds=1)
    assert (list(result.seconds), list(result.skipped), result.failed) == (["onchip", "flash"], ["cudnn"], False)


def small(*parts, **changes):
    return replace(paged(*parts, heads=(4, 2), head_dim=64), **changes)


SMALL_DENSE = dense(1, 1100, 1, 64, causal=False)
SMALL_RING = replace(dense(1, 16 * 24, 2, 64, causal=True), ranks=8)
RING_ENTRANTS = ["single", *(f"rank {rank}" for rank in range(8))]
PEER = "peer"


@pytest.mark.parametrize(
    ("case", "others"),
    [
        (replace(dense(1, 200, 2, 128, causal=True), fp8=True), ["quantizing", "quantizer", "unquantized"]),
        (replace(dense(1, 200, 2, 128, causal=True), fp8=True, window=20), ["quantizing", "quantizer", "unquantized"]),
        (small((3, 1, 70)), [PEER]),
        (small((1, 1, 90), (2, 1, 20), deterministic=True), []),
        (small((2, 1, 70), cache_scales="static"), ["unquantized"]),
        (small((2, 4, 70), cache_scales="dynamic"), ["unquantized"]),
        (small((3, 1, 70), shared_keys=48), ["unshared"]),
        (small((2, 40, 70)), ["contiguous"]),
        (small((3, 1, 50), (1, 40, 70)), ["apart"]),
        (small((2, 3, 70), measure="append", cache_scales="dynamic"), []),
        (replace(SMALL_DENSE, pattern="prepared mask"), []),
        (replace(SMALL_DENSE, pattern="dense mask", measure="backward"), [PEER]),
        (replace(dense(2, 64, 2, 64, causal=False), pattern="bias"), [PEER]),
        (replace(dense(2, 64, 2, 64, causal=False), pattern="learned bias", measure="backward"), []),
        (SMALL_RING, RING_ENTRANTS),
        (replace(SMALL_RING, measure="backward"), RING_ENTRANTS),
    ],
    ids=lambda value: getattr(value, "label", ""),
)
def test_the_entrants_of_each_kind_of_case_agree(case, others, device, monkeypatch):
    monkeypatch.setattr(timing, "CPU_BURST_SECONDS", 1e-9)
    monkeypatch.setattr("onchip._tools.bench.paged.MOST_COPIES", 2)
    peer = "fused" if device == "cpu" else "efficient" if case.pattern else "cudnn"
    result = measure(case, [peer] if PEER in others else [], device, rounds=1)
    assert result.skipped == {}
    assert list(result.seconds) == ["onchip", *(peer if name == PEER else name for name in others)]
    assert result.differences.keys() == result.seconds.keys() - {"onchip", "quantizer", *RING_ENTRANTS[1:]}
    assert not result.failed


def test_read_bandwidth_is_that_of_the_fastest_reader(monkeypatch):
    def race(readers, _):
        return {name: 2 + place for place, (name, read) in enumerate(readers.items()) if read().isfinite().all()}

    monkeypatch.setattr(timing, "race_on_cpu", race)
    assert read_bandwidth("cpu", 1 << 20) == 1 << 19


def test_a_case_that_fails_leaves_the_others(monkeypatch, tmp_path, capsys):
    fine = replace(dense(1, 32, 2, 64, causal=False), dtype="float32")
    monkeypatch.setitem(CPU_SUITES, "cpu", [replace(fine, batch=2**60), fine, replace(fine, causal=True)])
    path = tmp_path / "run.json"
    assert main(["bench", "cpu", "--match", "full", "--rounds", "1", "--peers", "none", "--json", str(path)]) == 1
    assert [list(result.seconds) for result in saved.load(path).suites["cpu"]] == [[], ["onchip"]]
    assert "onchip cannot run a case" in capsys.readouterr().out


def test_a_wrong_result_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(onchip, "attention", lambda q, *_, **__: torch.full_like(q, torch.nan))
    assert main(["bench", "--seq", "64", *SMALL, "--device", "cpu"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_a_saved_run_gives_table_and_plot_again(tmp_path, capsys):
    suites = {
        suite: [result_at(suite, case.label, onchip=750, cudnn=600) for case in SUITES[suite]]
        for suite in ("forward", "sparse")
    }
    path, plot = tmp_path / "run.json", tmp_path / "run.svg"
    path.write_text(saved.to_json(Report(H100, suites)))
    assert saved.load(path) == Report(H100, suites)
    assert main(["bench", "forward", "--from", str(path), "--plot", str(plot)]) == 0
    printed = capsys.readouterr().out
    [mean] = [line.split() for line in printed.splitlines() if line.startswith("geometric mean")]
    assert mean[2] == "1.250"
    assert "FA3 did not run" in printed
    assert "FlashAttention-3 (estimated" in plot.read_text()


def test_decode_is_shown_in_time_and_bandwidth(tmp_path, capsys):
    results = [Result(case, {"onchip": case.bytes_moved / 2.7e12}) for case in SUITES["decode"]]
    path = tmp_path / "run.json"
    path.write_text(saved.to_json(Report(H100, {"decode": results})))
    assert saved.load(path).suites["decode"] == results
    assert main(["bench", "--from", str(path)]) == 0
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("d128 h32/8 page16 64x4:4096")]
    assert line.split()[4:] == ["397.7", "369.0", "1024", "2700", "90.0%", "0.928"]


def test_a_run_saved_without_the_optional_fields_loads(tmp_path):
    sizes = dict.fromkeys(("batch", "q_len", "kv_len", "heads", "kv_heads", "head_dim", "v_head_dim"), 8)
    result = {"case": sizes | {"packed": []}, "seconds": {"onchip": 1}, "skipped": {}, "differences": {}}
    machine = {"name": "any", "is_gpu": True, "software": "", "peak_flops": 1, "peak_source": ""}
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"machine": machine, "suites": {"forward": {"results": [result]}}}))
    assert saved.load(path).suites == {"forward": [Result(dense(8, 8, 8, 8, causal=False), {"onchip": 1})]}


def test_a_saved_run_is_read_by_value_or_refused_by_name(tmp_path):
    path = tmp_path / "run.json"
    text = saved.to_json(Report(H100, {"sparse": [result_at("sparse", SUITES["sparse"][0].label, onchip=700)]}))
    path.write_text(json.dumps(json.loads(text, parse_int=float)), encoding="utf-16")
    assert saved.to_json(saved.load(path)) == text
    for key, value in {
        "peak_flops": "NaN",
        "heads": '"32"',
        "q_len": "1.5",
        "causal": '"false"',
        "name": "null",
    }.items():
        path.write_text(re.sub(f'"{key}": .*,', f'"{key}": {value},', text))
        with pytest.raises(ValueError, match=f"{key} is"):
            saved.load(path)
