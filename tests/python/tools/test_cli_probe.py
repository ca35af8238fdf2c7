import json
from itertools import pairwise

import pytest
import torch

from onchip import _core
from onchip._tools.explain.gpus import datasheet_of
from onchip._tools.probe import experiments
from onchip._tools.probe.experiments import STEP_WORDS, Kind, launch, link_at_random
from onchip._tools.probe.findings import Findings, Products, Strided, WorkingSet
from onchip.cli import main
from onchip.cli import probe as command

MADE_UP = Findings(
    gpu="NVIDIA H100 80GB HBM3",
    multiprocessors=132,
    l2_bytes=50 << 20,
    shared_memory=[WorkingSet(128 << 10, 30e12, 15e-9, 30)],
    global_memory=[WorkingSet(8 << 20, 6e12, 150e-9, 300), WorkingSet(2 << 30, 1.675e12, 400e-9, 800)],
    hbm_strides=[Strided(16, 3e12), Strided(64, 0.75e12)],
    bank_strides=[Strided(4, 32e12), Strided(128, 1e12)],
    products={"bf16": Products(800e12, 1.6e9), "fp8": Products(1500e12, 1.5e9)},
)


def words(count, device="cpu"):
    return torch.zeros(count, dtype=torch.int32, device=device)


def records(blocks=1):
    return torch.zeros(blocks, 5, dtype=torch.int64)


def follow(links, rounds):
    visited = [0]
    for _ in range(rounds):
        visited.append(links[visited[-1]])
    return visited[1:]


def test_findings_are_shown_saved_and_used_by_explain(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(command, "choose_device", lambda _: "cuda:0")
    monkeypatch.setattr(experiments, "probe", lambda _: MADE_UP)
    path, plot = tmp_path / "gpu.json", tmp_path / "gpu.svg"
    assert main(["probe", "--json", str(path), "--plot", str(plot)]) == 0
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()]
    assert ["L2", "8 MiB", "6,000", "150", "300"] in rows
    assert ["HBM, GB/s", "1,675", "3,350", "50%", "-"] in rows
    assert ["FP8, TFLOP/s", "1,500", "1,979", "76%", "1,500"] in rows
    assert ["128", "1,000", "32.0"] in rows
    assert "Bank conflicts" in plot.read_text()

    assert main(["explain", "--q-len", "1", "--kv-len", "4096", "--probe", str(path), "--json"]) == 0
    explained = json.loads(capsys.readouterr().out)
    assert explained["floor_seconds"] == pytest.approx(explained["hbm_bytes"] / 1.675e12, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "needs a Hopper GPU (H100 or H200), and PyTorch sees none"),
        (["--device", "cpu"], "not the CPU"),
        (["--json", "no/such/gpu.json"], "a folder that exists"),
        (["--json", "gpu.svg", "--plot", "gpu.svg"], "both name gpu.svg"),
    ],
)
def test_a_probe_that_cannot_run_says_why(flags, cause, monkeypatch, capsys):
    monkeypatch.setattr("onchip._tools.devices.supported_gpus", list)
    assert main(["probe", *flags]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kind": 6}, "kind is 6"),
        ({"rounds": 65537}, "rounds is 65537"),
        ({"stride": 0}, "stride is 0"),
        ({"results": records(0)}, "rows of results is 0"),
        ({"results": records()[:, :4]}, "results has shape"),
        ({"results": records(4)[::2]}, "results must be contiguous"),
        ({"data": words(1024).float()}, "data has dtype"),
        ({"data": words(2048)[::2]}, "data must be contiguous"),
        ({"data": words(1025)[1:]}, "multiple of 16"),
        ({"data": words(1000)}, "multiple of 32"),
        ({"data": words(32800)}, "from 512 to 32768"),
        ({"kind": Kind.READ_GLOBAL.value, "stride": 2, "results": records(3)}, f"must be from {6 * STEP_WORDS}"),
        ({}, "only a Hopper GPU"),
    ],
)
def test_the_library_refuses_what_a_kernel_could_not_read(changes, cause):
    valid = {"kind": Kind.READ_SHARED.value, "data": words(1024), "rounds": 1, "stride": 1, "results": records()}
    with pytest.raises(ValueError if changes else NotImplementedError, match=cause):
        _core.probe(**valid | changes, stream=0)


def test_random_links_make_one_cycle():
    data = words(50 * 32)
    link_at_random(data, 32)
    visited = follow(data.tolist(), 50)
    assert sorted(visited) == list(range(0, 50 * 32, 32)) != visited


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("stride", [1, 3])
def test_reads_load_all_that_they_count(stride):
    data = torch.randint(100, (2 * 5 * stride * STEP_WORDS + 100,), dtype=torch.int32, device="cuda")
    wanted = data[:-100].view(-1, stride, 4)[:, 0]
    run = launch(Kind.READ_GLOBAL, data, blocks=5, rounds=3, stride=stride)
    assert (run.work, run.checksum) == (3 * wanted.nbytes, 3 * int(wanted.sum()))
    run = launch(Kind.READ_SHARED, words(544, "cuda") + 1, blocks=2, rounds=7, stride=stride)
    assert run.work == 4 * run.checksum > 0


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("kind", [Kind.CHASE_GLOBAL, Kind.CHASE_SHARED])
def test_a_chase_follows_its_links_and_stays_inside(kind):
    data = words(1024, "cuda")
    link_at_random(data, 1)
    run = launch(kind, data, blocks=1, rounds=77)
    assert (run.work, run.checksum) == (77, follow(data.tolist(), 77)[-1])
    assert launch(kind, data.fill_(-1), blocks=1, rounds=77).checksum == 1023


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("kind", "dtype"), experiments.PRODUCTS.values())
def test_products_compute_all_that_they_count(kind, dtype):
    run = launch(kind, torch.ones(4096, device="cuda").to(dtype).view(torch.int32), blocks=2, rounds=3)
    assert run.work == 2 * run.checksum > 0


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.timing
def test_a_probe_is_plausible():
    found = experiments.probe("cuda:0")
    shared, l2, hbm = found.levels.values()
    assert 15 < shared.latency_cycles < 50 < l2.latency_cycles < hbm.latency_cycles < 3000
    assert shared.bytes_per_second > l2.bytes_per_second > hbm.bytes_per_second
    assert found.hbm_strides[0].bytes_per_second > 3 * found.hbm_strides[-1].bytes_per_second
    *conflicts, padded = (point.bytes_per_second for point in found.bank_strides)
    assert all(1.5 < fewer / more < 2.5 for fewer, more in pairwise(conflicts))
    assert padded == pytest.approx(conflicts[0], rel=0.1)
    # The datasheet assumes a clock that a short burst may exceed, so the limit is taken for each cycle.
    for dtype, most in (("bf16", 4096), ("fp8", 8192)):
        products = found.products[dtype]
        assert 0.7 < products.flops / products.clock_hertz / found.multiprocessors / most < 1.01
    if sheet := datasheet_of(found.gpu):
        assert 0.7 < hbm.bytes_per_second / sheet.bandwidth < 1
