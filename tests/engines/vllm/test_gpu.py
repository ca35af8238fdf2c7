"""Real vLLM on a GPU under CUDA graphs, in bfloat16, against its own backends and against transformers."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
OWN_BACKENDS = {"llama": "FLASH_ATTN", "sinks": "FLASH_ATTN", "mla": "FLASH_ATTN_MLA"}
DECODE, EVERY_STEP, DEFAULT = "FULL_DECODE_ONLY", "FULL", "FULL_AND_PIECEWISE"
CASES = [("llama", DECODE), ("llama", EVERY_STEP), ("sinks", DECODE), ("sinks", EVERY_STEP), ("mla", DECODE)]
CASES += [("llama", DEFAULT), ("mla", DEFAULT), ("llama+fp8", EVERY_STEP), ("mla+fp8_ds_mla", DECODE)]
MOST_RMS, MOST_ERROR = 0.03, 0.15
FP8_SLACK = 4  # E4M3 rounds 16 times as coarsely as bfloat16, but only the keys and values

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize(("model", "graphs"), CASES)]


class Engine:
    """A run of gpu_engine.py, with a kernel cache of its own."""

    def __init__(self, arguments, folder, environment):
        self.folder = folder
        paths = [environment.get("PYTHONPATH"), str(HERE.parents[1] / "python" / "support")]
        environment = environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, HERE / "gpu_engine.py", *arguments, folder],
                env=environment | {"ONCHIP_CACHE_DIR": str(folder / "kernels")},
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def report(self):
        self.process.wait()
        assert (self.folder / "report.json").exists(), (self.folder / "log").read_text()
        return json.loads((self.folder / "report.json").read_text())


@pytest.fixture(scope="module")
def engines(request, gpu_environment, tmp_path_factory):
    """Those of all selected tests start at once, since starting takes far longer than serving."""
    cases = [item.callspec.params for item in request.session.items if item.module is request.module]
    runs = {(case["model"], "ONCHIP", case["graphs"]) for case in cases}
    runs |= {(case["model"], OWN_BACKENDS[case["model"]], DECODE) for case in cases if case["model"] in OWN_BACKENDS}
    started = {run: Engine(run, tmp_path_factory.mktemp("-".join(run)), gpu_environment) for run in sorted(runs)}
    yield started
    for engine in started.values():
        engine.process.kill()
        engine.process.wait()


@pytest.fixture
def report(engines, model, graphs):
    return engines[model, "ONCHIP", graphs].report()


def distance(found, expected):
    """The RMS and the largest of the differences."""
    errors = [abs(a - b) for a, b in zip(found, expected, strict=True)]
    return math.hypot(*errors) / math.sqrt(len(errors)), max(errors)


def assert_close(found, expected, model):
    distances = {part: distance(found[part], expected[part]) for part in expected}
    print("; ".join(f"{part}: RMS {rms:.4f}, at most {most:.4f}" for part, (rms, most) in distances.items()))
    slack = FP8_SLACK if "fp8" in model else 1
    assert all(rms < slack * MOST_RMS and most < slack * MOST_ERROR for rms, most in distances.values())


def test_log_probabilities_match_transformers(report, model):
    assert_close(report["found"], report["exact"], model)


def test_log_probabilities_match_vllms_own_backend(report, engines, model):
    if model not in OWN_BACKENDS:
        pytest.skip("from an FP8 cache, vLLM's own backends round the queries too, or do not serve it")
    own = engines[model, OWN_BACKENDS[model], DECODE].report()
    assert_close(report["found"], own["found"], model)
    ours, theirs = (distance(run["found"]["prompts"], run["exact"]["prompts"])[0] for run in (report, own))
    print(f"RMS error of the prompts against float32: {ours:.4f}, and {theirs:.4f} with {OWN_BACKENDS[model]}")
    assert ours < 1.25 * theirs


def test_steps_were_mixed_and_replayed_and_prefixes_hit(report, graphs):
    steps = report["steps"]
    assert any(min(step) == 1 and max(step) > 500 for step in steps), "no chunk of a prompt shared a step with decode"
    assert report["cached tokens"] == [1296, 688, 288]
    whole = sum(graphs == EVERY_STEP or max(step) == 1 for step in steps)
    if graphs == DEFAULT:  # the other steps replay graphs before, between and after the two layers' attention
        assert report["replays"] >= whole + 3 * (len(steps) - whole)
    else:
        assert report["replays"] == whole


def test_no_kernel_compiles_after_start_up(report):
    assert report["kernels at the end"] == report["kernels at start-up"] != []
