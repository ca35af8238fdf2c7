import json
from dataclasses import replace

import pytest

from onchip._tools.bench import kernels, saved, timing
from onchip._tools.bench.cases import dense
from onchip._tools.bench.cliffs import find_cliffs
from onchip._tools.bench.plans import plan_of
from onchip._tools.bench.results import Machine, Plan, Report, Result
from onchip._tools.bench.suites import SUITES, paged
from onchip._tools.explain.gpus import DATASHEETS
from onchip.cli import main

H100 = Machine("NVIDIA H100 80GB HBM3", True, "PyTorch 2.11, cuDNN 9.19", 989e12, "datasheet")


def timed(case, plan=None, **tflops):
    return Result(case, {name: case.flops / rate / 1e12 for name, rate in tflops.items()}, plan=plan)


def at_length(length, tflops, tile="128x128", wave=0.0, edge=0.0):
    plan = Plan({"tile": tile}, {"edge": edge, "last wave": wave})
    return timed(dense(4, length, 16, 128, causal=False), plan, onchip=tflops, cudnn=500)


WALK = [
    at_length(1000, 600),
    at_length(1100, 480, "192x128", wave=0.2, edge=0.05),
    at_length(1200, 470, "192x128", wave=0.3),
    at_length(1300, 400, "192x128", wave=0.31),
]


def test_a_cliff_is_laid_to_what_changed_in_the_plan():
    failed = Result(dense(4, 1050, 16, 128, causal=False), skipped={"onchip": "no memory"})
    cliffs = find_cliffs([WALK[0], failed, *WALK[1:]])
    assert [(cliff.result.case.q_len, round(cliff.fall, 2), cliff.cause) for cliff in cliffs] == [
        (1100, 0.2, "last wave 0% to 20%, edge 0% to 5%, tile 128x128 to 192x128"),
        (1300, 0.15, "none in the plan"),
    ]


def test_one_tile_more_than_a_wave_shows_in_the_plan():
    whole, over = (dense(batch, 128, 1, 128, causal=False) for batch in (132, 133))
    [cliff] = find_cliffs(
        [timed(case, plan_of(case, DATASHEETS["h100"]), onchip=rate) for case, rate in ((whole, 9), (over, 5))]
    )
    assert cliff.cause.startswith("last wave idle 0% to ")
    others = (replace(whole, measure="backward"), paged((8, 1, 4096)))
    assert [plan_of(case, DATASHEETS["h100"]).choices["kernel"] for case in others] == ["backward", "decode"]
    assert plan_of(replace(whole, pattern="bias"), DATASHEETS["h100"]) is None


def test_saved_surveys_end_in_their_weak_places(tmp_path, capsys):
    lengths = [timed(case, onchip=400 if case.q_len == 701 else 600, cudnn=500) for case in SUITES["lengths"][:8]]
    report = Report(H100, {"forward by length": WALK, "lengths": lengths})
    path, plot = tmp_path / "run.json", tmp_path / "run.svg"
    path.write_text(saved.to_json(report))
    assert saved.load(path) == report
    assert len(json.loads(path.read_text())["suites"]["forward by length"]["cliffs"]) == 2
    assert main(["bench", "--from", str(path), "--plot", str(plot)]) == 0
    printed = capsys.readouterr().out
    assert "-20% at d128 full 4x1100: last wave 0% to 20%" in printed
    assert "0.800  d128 full 4x1300: tile 192x128, last wave 31%" in printed
    assert "in 1 of 8 cases. The worst places:\n  0.800  d64 full 23x701\n" in printed
    assert "-20% at 1100: last wave" in plot.read_text()


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("--sweep --steps 40:70:30 --batch 2 --head-dim 64", {"kv_len": [40, 70], "batch": [2, 2]}),
        ("--sweep batch --steps 1:4:2 --seq 40 --head-dim 64", {"batch": [1, 3], "kv_len": [40, 40]}),
        ("--sweep head-dim --steps 64:128:64 --seq 40 --batch 1", {"head_dim": [64, 128], "v_head_dim": [64, 128]}),
    ],
)
def test_a_sweep_walks_each_pass_beside_one_peer(flags, sizes, device, capsys, monkeypatch):
    monkeypatch.setattr(timing, "CPU_BURST_SECONDS", 1e-9)
    monkeypatch.setattr("onchip._tools.bench.paged.MOST_COPIES", 1)
    monkeypatch.setattr("onchip._tools.bench.machine._matmul_flops", lambda *_: 1e11)
    monkeypatch.setattr("onchip._tools.bench.machine.read_bandwidth", lambda _: 1e10)
    assert main(["bench", *flags.split(), "--heads", "2", "--rounds", "1", "--device", device, "--json"]) == 0
    suites = json.loads(capsys.readouterr().out)["suites"]
    assert [name.split()[0] for name in suites] == ["forward", "backward", "decode"]
    for name, suite in suites.items():
        cases = [result["case"] for result in suite["results"]]
        assert {field: [case[field] for case in cases] for field in sizes} == sizes
        assert {(case["measure"] == "backward", case["page_size"] > 0) for case in cases} == {
            (name.startswith("backward"), name.startswith("decode"))
        }
        for result in suite["results"]:
            assert list(result["seconds"]) == ["onchip", "fused" if device == "cpu" else "cudnn"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sweep --seq 100", "give the sizes with --steps"),
        ("--sweep batch --seq 10,20", "sequences of one length"),
        ("--sweep head-dim --steps 128:640:128", "the largest head dim is 576"),
        ("--sweep --window 8", "decode takes no --window"),
        ("ragged --sweep", "not suite 'ragged'"),
        ("--steps 1:9:1", "needs --sweep"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(flags, cause, capsys):
    assert main(["bench", *flags.split()]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("steps", ["1:9", "9:1:1", "1:9:0", "1:100000:1"])
def test_bad_steps_are_refused(steps, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--sweep", "--steps", steps])
    assert "argument --steps: expected" in capsys.readouterr().err


def test_each_family_is_compiled_once_and_a_failure_waits_for_its_case(monkeypatch):
    compiled = []

    def precompile(**options):
        compiled.append(options["head_dim"])
        raise RuntimeError("no compiler")

    monkeypatch.setattr(kernels, "precompile", precompile)
    kernels.compile_ahead([*SUITES["lengths"], replace(SUITES["lengths"][0], measure="backward")])
    assert sorted(compiled) == [64, 64, 80, 96, 128, 192, 256]
