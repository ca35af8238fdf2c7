import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import onchip
from onchip._tools.bench import flash_attention, functions, masked, mla, saved, timing
from onchip._tools.bench.cases import dense
from onchip._tools.bench.machine import read_bandwidth
from onchip._tools.bench.measure import measure
from onchip._tools.bench.ratios import RECORDED, describe_estimates, ratios, summarise
from onchip._tools.bench.results import Machine, Report, Result
from onchip._tools.bench.suites import CPU_SUITES, SUITES, in_int8, paged
from onchip.cli import main
from onchip.cli.bench import _choose_peers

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
    assert replace(case, head_dim=192, measure="backward").flops == case.flops * (3 * 192 + 2 * 128) / 256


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


@pytest.mark.parametrize(
    ("mask", "row", "keys"), [("documents", 2100, 304 + 500), ("prefix LM", 5, 2000), ("neighbourhood", 1000, 17 * 17)]
)
def test_masked_flops_count_only_kept_scores(mask, row, keys):
    case = replace(dense(2, 2304, 3, 8, causal=False), pattern="dense mask", mask=mask)
    kept = masked.dense_mask(case, "cpu")[0, 0]
    assert kept[row].sum() == keys
    assert case.flops == 4 * 2 * int(kept.sum()) * 3 * 8


@pytest.mark.parametrize("case", SUITES["functions"], ids=lambda case: case.function)
def test_the_flops_of_a_function_count_only_kept_scores(case):
    case, places = replace(case, q_len=2304, kv_len=2304), torch.arange(2304)
    keeps = functions.written(case, "cpu").function.get("mask_mod")
    kept = int(keeps(0, 0, places[:, None], places).sum()) if keeps else 2304**2
    assert case.flops == 4 * 2 * kept * 16 * 128


@pytest.mark.parametrize(
    ("label", "mebibytes"),
    [
        ("page16 64x1:4096", 1024),
        ("page16 1x1:65536+63x1:1024", 508),
        ("page16 fp8 static 64x1:4096", 512),
        ("page16 fp8 dynamic 64x1:4096", 528),
        ("page16 int8 dynamic 64x1:4096", 528),
        ("page16 shared 32768 64x1:33280", 256),
    ],
)
def test_decode_counts_each_cached_byte_once(label, mebibytes):
    assert case_at("decode", f"d128 h32/8 {label}").bytes_moved == mebibytes * 2**20


def test_mla_counts_a_latent_once_and_only_the_listed_keys():
    assert case_at("mla", "d576/512 h16/1 page64 128x1:4096").bytes_moved == 128 * 4096 * 1152
    sparse = case_at("mla", "d576/512 h64/1 page64 fp8 latent top 2048 128x2:16384")
    assert (sparse.bytes_moved, sparse.flops) == (256 * 2048 * 656, 256 * 2048 * 64 * 2 * (576 + 512))


@pytest.mark.parametrize("label", ["h16/1 page64 128", "h64/1 full top", "h64/1 page64 fp8"])
def test_mla_cases_run(label, device):
    case = next(case for case in SUITES["mla"] if label in case.label)
    [out] = mla.lineup(replace(case, batch=1, q_len=2, kv_len=130, top_k=min(case.top_k, 9)), device)["onchip"]()()
    assert out.shape == (1, 2, case.heads, 512)
    assert out.isfinite().all()


def test_recorded_figures_name_the_first_cases_of_their_suite():
    tables = [table for gpu in RECORDED["gpus"].values() for unit in gpu.values() for table in unit.items()]
    for suite, figures in tables:
        labels = [case.label for case in SUITES[suite]]
        assert list(figures) == labels[: {"decode": 10, "serving": 1}.get(suite)]


def test_no_two_cases_of_a_suite_share_a_label():
    assert all(len({case.label for case in cases}) == len(cases) for cases in SUITES.values())


def test_estimates_go_through_cudnn():
    # Recorded: FA3 588, FA4 600 and cuDNN 500; then 335, 323 and 401.
    result = result_at("forward", "d64 full 1x16384", onchip=720, cudnn=600, flash=300)
    estimates = {"estimated_fa3": 1.2 * 500 / 588, "estimated_fa4": 1.0, "estimated_best": 1.0}
    assert ratios("forward", result, H100) == pytest.approx({"cudnn": 1.2, "flash": 2.4, "best": 1.2} | estimates)
    assert "is carried over through cuDNN, which ran both times (1 of 1" in describe_estimates(
        "forward", [result], H100
    )
    cudnn_leads = ratios("forward", result_at("forward", "d64 full 32x512", onchip=440, cudnn=400), H100)
    assert cudnn_leads["estimated_fa3"] == pytest.approx(1.1 / (335 / 401))
    assert cudnn_leads["estimated_best"] == pytest.approx(1.1)


def test_a_live_figure_replaces_the_estimate():
    at = partial(result_at, "forward", "d64 full 1x16384", onchip=720, cudnn=500, fa4=480)
    expected = {"cudnn": 1.44, "fa4": 1.5, "best": 1.44, "estimated_fa3": 720 / 588, "estimated_best": 720 / 588}
    assert ratios("forward", at(), H100) == pytest.approx(expected)
    assert ratios("forward", at(fa3=600), H100) == pytest.approx({"cudnn": 1.44, "fa3": 1.2, "fa4": 1.5, "best": 1.2})
    assert describe_estimates("forward", [at(fa3=600)], H100) == ""


def test_the_best_peer_includes_a_cudnn_that_did_not_run():
    found = ratios("forward", result_at("forward", "d64 full 32x512", onchip=440), H100)
    assert found["estimated_best"] == found["estimated_cudnn"] == pytest.approx(440 / 401)


def test_another_version_of_cudnn_does_not_move_the_estimate():
    result = result_at("forward", "d128 full 1x16384", onchip=720, cudnn=800)
    found = ratios("forward", result, replace(H100, software="PyTorch 2.16, cuDNN 9.29"))
    assert (found["estimated_fa3"], found["estimated_best"]) == pytest.approx((720 / 757, 720 / 800))


def test_estimates_without_a_recorded_cudnn_are_direct_and_only_for_the_recorded_gpu():
    result = result_at("models", "DeepSeek V3: d192/128 causal backward 2x4096", onchip=454, cudnn=227)
    expected = {"cudnn": 2, "best": 2}
    assert ratios("models", result, H100) == pytest.approx(expected | {"estimated_fa4": 1, "estimated_best": 1})
    assert "is taken as it is (1 of 1" in describe_estimates("models", [result], H100)
    assert ratios("models", result, replace(H100, name="NVIDIA H200")) == pytest.approx(expected)


def test_fp8_is_compared_with_fa3_through_cudnn_in_bf16():
    # Recorded: FA3 1,282 in FP8, and cuDNN 750.
    result = result_at("fp8", "d256 full 1x16384", onchip=1300, quantizing=1200, unquantized=800, cudnn=700)
    found = ratios("fp8", result, H100)
    assert found["estimated_fa3"] == pytest.approx(1300 / 700 / (1282 / 750))
    assert (found["unquantized"], found["quantizing"], found["best"]) == pytest.approx((1.625, 1.5, 1300 / 700))


def test_int8_is_compared_with_fp8_and_plain_e4m3_with_fa3():
    rates = {"onchip": 1300, "unquantized": 800, "cudnn": 750, "int8": 1200, "int8 quantizing": 1000, "e4m3": 1282}
    found = ratios("fp8", result_at("fp8", "d256 full 1x16384", **rates), H100)
    expected = {"int8": 12 / 13, "int8_over_unquantized": 1.5, "int8 quantizing": 1.25, "e4m3_over_estimated_fa3": 1}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    live = ratios("fp8", result_at("fp8", "d256 full 1x16384", **rates, fa3=641), H100)
    assert (live["e4m3_over_fa3"], "e4m3_over_estimated_fa3" in live) == (pytest.approx(2), False)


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


def test_a_burst_is_queued_before_the_spin_ends(monkeypatch):
    """Tracing a function takes the host as long as some kernels take the GPU."""
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(timing, "_gpu_burst", lambda *_: 0.35e-3)
    for host_seconds in (0.3e-3, 1e-3):
        monkeypatch.setattr(timing, "_wall_burst", lambda *_, seconds=host_seconds: seconds)
        assert (timing._gpu_burst_length(lambda: None) + 1) * host_seconds < 0.7 * timing.SPIN_SECONDS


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
        *(
            pytest.param(
                replace(dense(1, 200, 2, 128, causal=True), fp8=True, window=window),
                ["quantizing", "quantizer", "unquantized", "int8", "int8 quantizing", "e4m3"],
                marks=pytest.mark.hopper,
            )
            for window in (None, 20)
        ),
        (replace(dense(1, 200, 2, 64, causal=False), int8=True), ["quantizing", "quantizer", "unquantized"]),
        (small((3, 1, 70)), [PEER]),
        (small((1, 1, 90), (2, 1, 20), deterministic=True), []),
        (small((2, 1, 70), cache_scales="static"), ["unquantized"]),
        (small((2, 4, 70), cache_scales="dynamic"), ["unquantized"]),
        *((in_int8(small((2, 1, 70), k_offset=offset)), ["unquantized"]) for offset in (False, True)),
        (in_int8(small((2, 3, 70), measure="append")), []),
        (small((3, 1, 70), shared_keys=48), ["unshared"]),
        (small((2, 40, 70)), ["contiguous"]),
        (small((3, 1, 50), (1, 40, 70)), ["apart"]),
        (small((2, 3, 70), measure="append", cache_scales="dynamic"), []),
        (replace(SMALL_DENSE, pattern="prepared mask"), []),
        (replace(SMALL_DENSE, pattern="prepared mask", mask="neighbourhood", measure="backward"), []),
        (replace(SMALL_DENSE, pattern="dense mask", measure="backward"), [PEER]),
        (replace(dense(2, 64, 2, 64, causal=False), pattern="bias"), [PEER]),
        (replace(dense(2, 64, 2, 64, causal=False), pattern="learned bias", measure="backward"), []),
        (replace(SMALL_DENSE, function="ALiBi"), ["built-in"]),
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


def exact(q, k, v, *, causal=False, window_size=(None, None), softcap=0.0):
    q, k, v = (x.float().repeat_interleave(q.shape[-2] // x.shape[-2], -2).transpose(-2, -3) for x in (q, k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    behind = torch.arange(k.shape[-2] - q.shape[-2], k.shape[-2])[:, None] - torch.arange(k.shape[-2])
    hidden = (behind < 0) & causal | (behind > (window_size[0] or k.shape[-2]))
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(-2, -3).bfloat16()


def exact_packed(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    assert (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()) == (max_seqlen_q, max_seqlen_k)
    return torch.cat([exact(q[a:b], k[a:b], v[a:b], **options) for a, b in pairwise(cu_seqlens_q)])


def exact_paged(q, k_cache, v_cache, *, cache_seqlens, page_table, causal, cu_seqlens_q=None, max_seqlen_q=None):
    queries = q if cu_seqlens_q is None else q.split(cu_seqlens_q.diff().tolist())
    return torch.cat(
        [
            exact(rows, *(x[pages].flatten(0, 1)[:length] for x in (k_cache, v_cache)), causal=causal)
            for rows, pages, length in zip(queries, page_table, cache_seqlens, strict=True)
        ]
    )


FA3 = SimpleNamespace(flash_attn_func=exact, flash_attn_varlen_func=exact_packed, flash_attn_with_kvcache=exact_paged)
FA4 = SimpleNamespace(
    flash_attn_func=lambda *tensors, **options: (exact(*tensors, **options), None),
    flash_attn_varlen_func=lambda *tensors, **options: (exact_packed(*tensors, **options), None),
)
LAYER = dense(2, 40, 4, 64, causal=True, kv_heads=2)
LAYERS = [
    replace(LAYER, causal=False, head_dim=96),
    replace(LAYER, window=5),
    replace(LAYER, softcap=0.5),
    replace(LAYER, packed=(40, 7)),
]


@pytest.fixture
def install(monkeypatch):
    """Hides any real FlashAttention, and gives a function that puts a stand-in in its place."""
    monkeypatch.setattr(timing, "CPU_BURST_SECONDS", 1e-9)
    monkeypatch.setattr("onchip._tools.bench.paged.MOST_COPIES", 2)
    for names in flash_attention.MODULES.values():
        for name in names:
            monkeypatch.setitem(sys.modules, name, None)
    return partial(monkeypatch.setitem, sys.modules)


@pytest.mark.parametrize(
    ("case", "peers"),
    [
        *((replace(case, measure=name), ["fa3", "fa4"]) for case in LAYERS for name in ("forward", "backward")),
        (replace(dense(1, 200, 2, 128, causal=True), fp8=True), ["fa3"]),
        (small((2, 4, 70)), ["fa3"]),
        (small((3, 1, 50), (1, 40, 70)), ["fa3"]),
        (small((2, 1, 70), cache_scales="static"), []),
    ],
    ids=lambda value: getattr(value, "label", ""),
)
def test_flash_attention_races_where_it_is_installed(case, peers, install):
    install("flash_attn_interface", FA3)
    install("flash_attn.cute", FA4)
    result = measure(case, ["fa3", "fa4"], "cpu", rounds=1)
    assert (result.skipped, result.failed) == ({}, False)
    assert [name for name in result.seconds if name.startswith("fa") and name in result.differences] == peers


def test_a_missing_flash_attention_is_left_out_unless_it_is_asked_for(install):
    install("flash_attn_3.flash_attn_interface", FA3)
    assert _choose_peers(None, "cuda:0") == ["cudnn", "flash", "efficient", "flex", "fa3"]
    result = measure(LAYERS[2], ["fused", *_choose_peers(["fa4"], "cuda:0")], "cpu", rounds=1)
    assert "flash_attn.cute" in result.skipped["fa4"]
    assert "no softcap" in result.skipped["fused"]
    assert not result.failed


def test_onchip_does_not_race_itself_as_flash_attention():
    script = (
        "import onchip.compat; onchip.compat.install(); from onchip._tools.bench import flash_attention as peers;"
        "assert peers.is_missing('fa4'); peers.interface('fa3')"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
    assert "flash_attn_interface is onchip.compat's" in errors


@pytest.fixture
def flex_graphs(monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    # FlexAttention has no CPU kernel with gradients, but its graph can be run as it is.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(timing, "CPU_BURST_SECONDS", 1e-9)
    torch.compiler.reset()
    with torch._dynamo.config.patch(cache_size_limit=1):  # which the entrant must lift
        yield graphs


def race_flex(case, **sizes):
    result = measure(replace(case, **sizes), ["flex"], "cpu", 1)
    assert (result.skipped, result.failed) == ({}, False)
    assert list(result.differences) == list(result.seconds)[1:]
    return [name for name in result.differences if name != "flex"], "flex" in result.differences


def test_flex_agrees_and_compiles_once_a_mask(flex_graphs, monkeypatch):
    monkeypatch.setattr(masked, "DOCUMENT_TOKENS", 100)
    for name in ("GLOBAL_KEYS", "PREFIX_KEYS"):
        monkeypatch.setattr(masked, name, 30)
    for case in SUITES["masks"]:
        if case.pattern == "prepared mask":
            assert race_flex(case, batch=1, q_len=256, kv_len=256, heads=1, kv_heads=1) == ([], True)
    assert len(flex_graphs) == 3


def test_flex_and_the_built_in_agree_with_each_function(flex_graphs, monkeypatch):
    monkeypatch.setattr(functions, "WINDOW_KEYS", 20)
    monkeypatch.setattr(functions, "SOFTCAP", 0.5)
    monkeypatch.setattr(masked, "PREFIX_KEYS", 30)
    monkeypatch.setattr("onchip._tools.bench.cases.UNEVEN_DOCUMENTS", (50, 7))
    for case in (*SUITES["functions"], *SUITES["functions-backward"]):
        others = ["built-in"] if case.function in ("causal", "ALiBi", "softcap") else []
        assert race_flex(case, batch=1, q_len=128, kv_len=128, heads=2, kv_heads=2) == (others, True)
    assert len(flex_graphs) == len(SUITES["functions"])


def test_flex_runs_the_layers_that_cudnn_cannot(flex_graphs):
    for case in (*LAYERS, replace(LAYER, packed=(7, 40))):
        for name in ("forward", "backward"):
            assert race_flex(case, model="any", measure=name) == ([], case is not LAYERS[0])
    assert len(flex_graphs) == 3


def test_each_model_has_two_variants_of_its_kind():
    def kind(case):
        return case.measure, case.v_head_dim < case.head_dim, case.window is None, case.softcap, bool(case.packed)

    twice = [kind(case) for case in SUITES["models"] for _ in range(2)]
    assert list(map(kind, SUITES["model-variants"])) == twice
    assert len({sum(case.packed) for case in SUITES["model-variants"] if case.packed}) == 1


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
        for suite in ("forward", "sparse", "models", "masks", "functions")
    }
    path, plot = tmp_path / "run.json", tmp_path / "run.svg"
    path.write_text(saved.to_json(Report(H100, suites)))
    assert saved.load(path) == Report(H100, suites)
    assert main(["bench", "forward", "--from", str(path), "--plot", str(plot)]) == 0
    printed = capsys.readouterr().out
    [mean] = [line.split() for line in printed.splitlines() if line.startswith("geometric mean")]
    assert mean[2] == "1.250"
    assert "est.: that peer did not run" in printed
    assert all(f"FlashAttention-{version} (estimated)" in plot.read_text() for version in "34")
    assert main(["bench", "models", "--from", str(path), "--plot", str(plot), "--force"]) == 0
    assert "Gemma 2 27B" in plot.read_text()


def test_decode_is_shown_in_time_and_bandwidth(tmp_path, capsys):
    results = [Result(case, {"onchip": case.bytes_moved / 2.7e12}) for case in SUITES["decode"]]
    path = tmp_path / "run.json"
    path.write_text(saved.to_json(Report(H100, {"decode": results})))
    assert saved.load(path).suites["decode"] == results
    assert main(["bench", "--from", str(path)]) == 0
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("d128 h32/8 page16 64x4:4096")]
    assert line.split()[4:] == ["397.7", "369.0", "1024", "2700", "90.0%", "-", "0.928", "0.928"]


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
