"""torch.compile on quantised operands, prepared masks and paged caches."""

from functools import partial

import pytest
import torch

import onchip
from checks import assert_same_bits, with_peak_bytes
from onchip._arguments import Inputs, NewTokens, Pages
from onchip._info import HOPPER, info
from onchip._torch import ops
from onchip.compat import fa2, fa3
from paged import Paged
from problems import Problem, randn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compile_for(device, function, **settings):
    """Inductor takes seconds of CI's time, and decides nothing that depends on the device."""
    return torch.compile(function, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor", **settings)


def test_opcheck(device):
    """The check that compiles takes seconds, so the CPU leaves compiling to the tests below."""
    opcheck = partial(
        torch.library.opcheck, **{"test_utils": ("test_schema", "test_faketensor")} if device == "cpu" else {}
    )
    call = Paged((20, 33)).make(device)
    q, k, v = call.q, randn(2, 1, 2, 128, seed=0, device=device), randn(2, 1, 2, 128, seed=1, device=device)
    caches, pages = [cache.nan_to_num() for cache in call[1:3]], Pages(call.page_table, call.kv_lens)
    opcheck(ops.paged_attention, (torch.zeros_like(q), None, *pages, *Inputs(q, *caches)), {"causal": True})
    opcheck(ops.append_kv, (*caches, None, None, None, torch.zeros_like(q), *pages, *NewTokens(k, v, q)))
    opcheck(ops.prepare_mask, (q > 0,))
    if device == "cpu" or info().gpus[0].arch == HOPPER:
        opcheck(ops.quantize, tuple(Inputs(q, k, v)))
    opcheck(ops.quantize, tuple(Inputs(q, k, v)), {"precision": "int8"})


@pytest.mark.usefixtures("data_dependent_values")
def test_one_graph_quantises_and_prepares_masks_at_every_length(device):
    def layer(q, k, v, mask):
        in_fp8 = onchip.attention(*onchip.quantize(q, k, v), causal=True)
        return in_fp8, onchip.attention(q, k, v, mask=onchip.prepare_mask(mask.expand(len(q), 1, -1, -1)))

    compiled = compile_for(device, layer, dynamic=True)
    for index, (q_len, kv_len) in enumerate([(40, 50), (70, 300)]):
        q, k, v, _ = Problem(q_len, kv_len, batch=3).make(device)
        inputs = (q.clone(), k.clone(), v.clone(), randn(q_len, kv_len, seed=0, device=device) > 0)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = compiled(*inputs)
        for pair in zip(actual, layer(*inputs), strict=True):
            assert_same_bits(*pair)


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_operands_cross_the_edges_of_graphs(precision, device):
    q, k, v, options = Problem((30, 70), causal=True).make(device)
    packing = {name: options[name] for name in ("cu_seqlens_q", "cu_seqlens_k")}
    operands = compile_for(device, onchip.quantize)(q, k, v, precision=precision, **packing)
    actual = compile_for(device, onchip.attention)(*operands, causal=True)
    assert_same_bits(actual, onchip.attention(q, k, v, precision=precision, **options))


@pytest.mark.parametrize("scales", [pytest.param(None, marks=pytest.mark.gpu), "token"])
def test_a_step_writes_the_caches_in_place(scales, device):
    def step(new, q, k_cache, v_cache, page_table, kv_lens, options):
        cache, scales = (
            (k_cache, v_cache, page_table, kv_lens),
            {name: options.get(name) for name in ("k_scale", "v_scale")},
        )
        q = onchip.append_kv(new[0], new[1], *cache, q=q, **scales)
        return onchip.paged_attention(q, *cache, return_lse=True, **options)

    compiled, eager = (Paged(fp8=scales).make(device) for _ in range(2))
    new = randn(2, 4, 1, 2, 128, seed=0, device=device)
    actual, expected = compile_for(device, step)(new, *compiled), step(new, *eager)
    for pair in zip((*actual, *compiled[1:3]), (*expected, *eager[1:3]), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("interface", [fa2, fa3], ids=["fa2", "fa3"])
def test_flash_attentions_step(interface, device):
    q, k, v, angles = randn(4, 2, 1, 2, 64, seed=0, device=device)
    rotary = {"rotary_cos": angles.view(8, 32).cos(), "rotary_sin": angles.view(8, 32).sin()}
    lengths, rows = torch.tensor([[3, 7], [1, 0]], dtype=torch.int32, device=device)
    results = []
    for step in (interface.flash_attn_with_kvcache, compile_for(device, interface.flash_attn_with_kvcache)):
        caches = [randn(2, 8, 2, 64, seed=seed, device=device) for seed in (1, 2)]
        out = step(q, *caches, k, v, cache_seqlens=lengths, cache_batch_idx=rows, **rotary)
        results.append((out, step(q, *caches, cache_seqlens=lengths), *caches))
    for pair in zip(*results, strict=True):
        assert_same_bits(*pair)


@pytest.mark.gpu
def test_inductor_does_not_copy_the_caches():
    def step(q, caches, page_table, kv_lens):
        onchip.append_kv(q, q, caches[0], caches[1], page_table, kv_lens)
        return onchip.paged_attention(q, caches[0], caches[1], page_table, kv_lens)

    caches = torch.zeros(2, 8_192, 16, 2, 128, dtype=torch.bfloat16, device="cuda")
    table = torch.tensor([[5]], dtype=torch.int32, device="cuda")
    inputs = (randn(1, 1, 2, 128, seed=0, device="cuda"), caches, table, table.new_ones(1))
    compiled = compile_for("cuda", step)
    assert_same_bits(compiled(*inputs), inputs[0])
    _, peak = with_peak_bytes(lambda: compiled(*inputs))
    assert peak < 2**21  # a cache has 64 MiB
