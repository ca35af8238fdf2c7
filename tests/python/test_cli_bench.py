import json
from dataclasses import replace

import pytest
import torch

import onchip
from onchip.cli import main
from onchip.cli.bench import saved, timing
from onchip.cli.bench.cases import dense
from onchip.cli.bench.measure import measure
from onchip.cli.bench.ratios import RECORDED, ratios, summarise
from onchip.cli.bench.results import Machine, Report, Result
from onchip.cli.bench.suites import SUITES

H100 = Machine(RECORDED["gpu"], True, "PyTorch", 989e12, "datasheet")
SMALL = ["--heads", "4", "--head-dim", "64", "--rounds", "1"]


@pytest.fixture(autouse=True)
def quick_cpu_peak(monkeypatch):
    monkeypatch.setattr("onchip.cli.bench.machine._matmul_flops", lambda *_: 1e11)


def result_at(suite, label, **tflops):
    case = next(case for case in SUITES[suite] if case.label == label)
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


@pytest.mark.parametrize("suite", RECORDED["tflops"])
def test_recorded_figures_cover_their_suite(suite):
    assert list(RECORDED["tflops"][suite]) == [case.label for case in SUITES[suite]]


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


def test_sparse_estimates_are_direct_and_only_for_the_recorded_gpu():
    result = result_at("sparse", "d128 h32/8 window 128 1x16384", onchip=306)
    assert ratios("sparse", result, H100) == pytest.approx({"estimated_fa3": 1.5})
    assert ratios("sparse", result, replace(H100, name="NVIDIA H200")) == {}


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
