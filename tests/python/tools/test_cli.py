"""The command as a whole, `info` and `precompile`."""

import json
from dataclasses import replace
from unittest.mock import create_autospec

import pytest

import onchip
from onchip._info import Gpu, info
from onchip.cli import main, precompile
from onchip.cli.info import describe
from processes import run_python

needs_nvrtc = pytest.mark.skipif(not info().nvrtc_version, reason="needs NVRTC")


def test_runs_as_a_module():
    assert run_python("-m", "onchip", "--version") == f"onchip {onchip.__version__}\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: COMMAND"),
        ("run missing.safetensors", "no such file"),
        ("run . ", "not a file"),
        ("run x --device tpu", "expected cpu, cuda or cuda:N"),
        ("run x --chunk 0", "from 1 to"),
        ("run x --chunk 99999999999999999999", "from 1 to"),
        ("bench --seq 8 --heads 3 --kv-heads 2", "not a multiple"),
        ("bench fastest", "expected one of forward"),
        ("bench forward --device cpu", "is for a GPU"),
        ("bench --device cuda:99", "--device cuda:99"),
        ("bench cpu --peers cudnn", "does not run on cpu"),
        ("bench cpu --match (", "expected a regular expression"),
        ("bench cpu --match d999", "no case of cpu"),
        ("bench --causal", "needs --seq"),
        ("bench --seq 8,8 --batch 2", "packed batch"),
        ("bench --json forward", "name the suites first"),
        ("bench --json nowhere/run.json", "folder that exists"),
        ("bench --plot run.txt", ".png"),
        ("bench --from missing.json", "missing.json"),
        ("bench --from other.json", "is not a file that `onchip bench --json` wrote"),
        ("precompile --mask diagonal", "expected one of full, causal"),
        ("precompile --head-dim 192/", "whole number"),
        ("precompile --head-dim 600", "576"),
        ("precompile --arch sm75", "sm80"),
        ("precompile --share-prefixes", "--share-prefixes needs --page-size"),
        ("precompile --page-size 16 --backward", "--backward does not go with --page-size"),
        pytest.param("precompile --dtype fp32", "float32", marks=needs_nvrtc),
    ],
)
def test_bad_input_gets_a_message(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("{}")
    try:
        status = main(command.split())
    except SystemExit as stop:
        status = stop.code
    assert status in (1, 2)
    assert message in capsys.readouterr().err


def test_info_describes_this_machine(capsys):
    assert main(["info"]) == 0
    assert f"ready: {info().cpu_instruction_set}" in capsys.readouterr().out
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cache_directory"] == info().cache_directory


def test_info_names_what_the_gpu_backend_lacks(monkeypatch):
    monkeypatch.delenv("ONCHIP_ARCH", raising=False)
    ampere, turing = Gpu("A100", 8, 0, 108, True), Gpu("T4", 7, 5, 40, False)
    ready = replace(info(), driver_version=12080, nvrtc_version=13000, gpus=(turing, ampere))
    fields = describe(ready)
    assert (fields["GPU backend"], fields["driver"]) == ("ready", "CUDA 12.8")
    assert fields["GPU 0"] == "T4, sm_75, 40 SMs: not supported"
    assert fields["GPU 1"] == "A100, sm_80, 108 SMs: supported, with the kernels for sm80"
    assert "8.0 or later" in describe(replace(ready, gpus=(turing,)))["GPU backend"]
    fields = describe(replace(ready, nvrtc_version=0, nvrtc_problem="install it"))
    assert (fields["GPU backend"], fields["NVRTC"]) == ("needs NVRTC", "install it")


@needs_nvrtc
def test_precompile_takes_every_combination_once(monkeypatch):
    asked = []
    monkeypatch.setattr(precompile, "precompile", lambda **keywords: asked.append(keywords))
    flags = "--dtype bf16,float16,fp16 --head-dim 64,192/128 --mask full,window --deterministic"
    assert main(["precompile", *flags.split()]) == 0
    assert sorted((x["dtype"], x["head_dim"], x["v_head_dim"], "window" in x) for x in asked) == [
        (dtype, *dims, window)
        for dtype in ("bfloat16", "float16")
        for dims in ((64, 64), (192, 128))
        for window in (False, True)
    ]
    assert all(x["backward"] and x["deterministic"] and not x["softcap"] for x in asked)


@needs_nvrtc
def test_precompile_takes_each_page_size(monkeypatch):
    asked = []
    monkeypatch.setattr(precompile, "precompile_paged", create_autospec(precompile.precompile_paged))
    precompile.precompile_paged.side_effect = lambda **keywords: asked.append(keywords)
    flags = "--head-dim 128 --page-size 1,16 --mask full,causal --fp8-scales dynamic --deterministic"
    assert main(["precompile", *flags.split()]) == 0
    assert sorted((x["page_size"], x["causal"]) for x in asked) == [(1, False), (1, True), (16, False), (16, True)]
    assert all(x["fp8_scales"] == "dynamic" and x["deterministic"] and not x["share_prefixes"] for x in asked)


@needs_nvrtc
def test_precompile_fills_the_cache_once(tmp_path):
    def precompile_and_list():
        run_python("-m", "onchip", "precompile", "--head-dim", "64", "--mask", "causal", ONCHIP_CACHE_DIR=str(tmp_path))
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.glob("*.cubin")}

    kernels = precompile_and_list()
    assert any("forward" in name for name in kernels)
    assert precompile_and_list() == kernels
