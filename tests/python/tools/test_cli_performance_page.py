"""docs/performance.md, and the tool that writes it. All times here are made up."""

import re
import runpy
from pathlib import Path

import pytest

from onchip._tools.bench import saved
from onchip._tools.bench.results import Machine, Report, Result
from onchip._tools.bench.suites import SUITES

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
TOOL = runpy.run_path(str(ROOT / "tools/performance_page.py"))
H100 = Machine("NVIDIA H100 80GB HBM3", True, "PyTorch 2.11, cuDNN 9.19", 989e12, "datasheet", read_bandwidth=3e12)


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "performance.md").write_text(PAGE, encoding="utf-8")
    return tmp_path


def save(docs, name="run", **suites):
    (docs / f"results/{name}.json").write_text(saved.to_json(Report(H100, suites)))


def generate(docs):
    assert TOOL["main"](["--docs", str(docs)]) == 0
    return (docs / "performance.md").read_text(encoding="utf-8")


def parts(page):
    return dict(TOOL["PART"].findall(page))


def test_the_page_is_not_stale():
    assert TOOL["main"](["--check"]) == 0
    assert {name.partition(":")[0] for name in parts(PAGE)} == TOOL["PARTS"].keys() == {*SUITES, "predictions"}


def test_a_saved_suite_rewrites_its_own_part(docs):
    cases = SUITES["forward"][:2]  # the second was recorded at 393 TFLOP/s for FA3, 408 for FA4 and 447 for cuDNN
    times = [
        {"onchip": case.flops / rate, "cudnn": case.flops / 400e12}
        for case, rate in zip(cases, (400e12, 900e12), strict=True)
    ]
    save(docs, forward=list(map(Result, cases, times)))
    assert TOOL["main"](["--docs", str(docs), "--check"]) == 1
    page = generate(docs)
    assert "| `d64 full 16x1024` | 900 | 2.25 | 2.56 | 2.47 | 2.25 (cuDNN) |" in page
    assert "| Times cuDNN | Times FA3, est. | Times FA4, est. | Times the best peer |" in page
    assert "**1.500 times cuDNN** (least 1.000)" in page
    assert page.replace(parts(page)["forward"], "") == PAGE.replace(parts(PAGE)["forward"], "")
    assert TOOL["main"](["--docs", str(docs), "--check"]) == 0


def test_the_models_name_their_best_peer_and_mark_estimates(docs):
    forward, backward = SUITES["models"][0], SUITES["models"][8]  # FA3 was recorded at 683 TFLOP/s, and FA4 at 454
    rates = {forward: {"onchip": 700, "fa3": 500, "cudnn": 350}, backward: {"onchip": 227}}
    times = [{name: case.flops / rate / 1e12 for name, rate in rates[case].items()} for case in rates]
    save(docs, models=list(map(Result, rates, times)))
    part = " ".join(parts(generate(docs))["models"].split())
    assert "| 700 | 1.40 (FA3) | 2.00 |" in part
    assert "**1.400 times the best peer**" in part
    assert "| 227 | 0.50 (FA4, est.) |" in part
    assert "**0.500 times the best peer, est.**" in part
    assert "taken as it is (1 of 2 cases)" in part


def test_functions_are_compared_with_flex_and_apart_from_that_with_the_built_in(docs):
    (docs / "performance.md").write_text("<!-- results: functions -->\n<!-- end -->")
    times = [{"flex": 9e-3, "built-in": 0.9e-3}, {"flex": 1e-3}, {"flex": 4e-3}]
    cases = SUITES["functions"][:3]
    save(docs, functions=[Result(case, {"onchip": 1e-3} | x) for case, x in zip(cases, times, strict=True)])
    page = " ".join(generate(docs).split())
    assert "| Share of the built-in's speed | Times FlexAttention | |" in page
    assert "| `d128 causal function 2x8192` | 1,000 | 550 | 0.90 | 9.00 |" in page
    assert "**2.000 times FlexAttention** (least 1.000; 2 of 3 cases); **0.900 of the built-in's speed**" in page


def test_each_8_bit_mode_gets_a_table(docs):
    (docs / "performance.md").write_text("<!-- results: fp8 -->\n<!-- end -->")
    case = SUITES["fp8"][0]  # FA3 was recorded at 932 TFLOP/s
    rates = {"onchip": 1000, "quantizing": 900, "unquantized": 750, "int8": 950, "int8 quantizing": 825, "e4m3": 932}
    save(docs, fp8=[Result(case, {name: case.flops / rate / 1e12 for name, rate in rates.items()})])
    lines = [line for line in generate(docs).splitlines() if line.startswith(f"| `{case.label}`")]
    cells = [line.strip("| ").split(" | ")[1:] for line in lines]
    assert cells[0][:2] == ["1,000", "1.20"]
    assert cells[1:] == [["950", "0.95", "1.27", "1.10"], ["932", "0.93", "1.00"]]


def test_the_commands_of_the_page_save_every_suite_once():
    saving = re.findall(r"^onchip bench (.*?) --.*--json docs/results/\w+\.json$", PAGE, re.MULTILINE)
    assert sorted(" ".join(saving).split()) == sorted(SUITES)


def test_every_part_can_be_written_and_no_cell_holds_three_numbers(docs):
    times = {"onchip": 1e-3, "cudnn": 2e-3, "single": 9e-4, "rank 0": 1e-4}
    results = {suite: [Result(case, times) for case in cases] for suite, cases in SUITES.items()}
    save(docs, "sm80", **results)
    save(docs, "sm89", **{suite: results[suite] for suite in ("mma", "mma-backward")})
    page = generate(docs)
    assert all(text != parts(PAGE)[name] for name, text in parts(page).items())
    cells = [cell for line in (PAGE + page).splitlines() if line.startswith("|") for cell in line.split("|")[2:]]
    assert [cell for cell in cells if len(re.findall(r"(?<![\w.,])\d[\d.,]*", cell)) > 2] == []


def test_the_speed_up_of_a_ring_counts_its_transfers(docs):
    times = {"onchip": 0.160, "single": 0.144, "rank 0": 0.019, "rank 1": 0.018}
    save(docs, ring=[Result(SUITES["ring"][1], times)])
    # A rank takes 20 ms. Its K and V travel in 0.149 ms, and their gradients in 0.298.
    speed_ups = (144 / 20.298, 144 / (20 * 132 / 124 + 0.298), 144 / (20 + 7 * 0.149 + 8 * 0.298))
    assert " | ".join(f"{x:.1f}" for x in speed_ups) in generate(docs)


@pytest.mark.parametrize(("other", "message"), [({}, "another file"), ({"onchip": "no memory"}, "onchip failed")])
def test_doubtful_results_are_refused(docs, other, message, capsys):
    for name in "ab":
        save(docs, name, forward=[Result(SUITES["forward"][0], {"onchip": 1e-3}, skipped=other)])
    with pytest.raises(SystemExit, match="1"):
        generate(docs)
    assert message in capsys.readouterr().err
