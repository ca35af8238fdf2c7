import inspect

import pytest
import torch

import onchip
from checks import assert_attention, assert_same_bits
from onchip.compat.fa3 import flash_attn_func, flash_attn_varlen_func
from problems import Problem

SHARED = (
    "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits pack_gqa "
    "deterministic sm_margin return_attn_probs"
)
TRANSLATIONS = [
    ({}, {}),
    ({"softmax_scale": 0.2, "causal": True}, {"scale": 0.2, "causal": True}),
    ({"window_size": (30, -1)}, {"window": (30, None)}),
    ({"window_size": [-1, 0]}, {"causal": True}),
    ({"window_size": (30, 9), "causal": True}, {"window": (30, 0)}),
    ({"attention_chunk": 40, "causal": True}, {"chunk": 40, "causal": True}),
    ({"softcap": 2.0}, {"softcap": 2.0}),
    ({"num_splits": 4, "pack_gqa": True, "sm_margin": 8, "deterministic": True}, {}),
]


def test_parameters_have_flash_attentions_names_and_order():
    packing = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k"
    assert " ".join(inspect.signature(flash_attn_func).parameters) == f"q k v {SHARED}"
    assert " ".join(inspect.signature(flash_attn_varlen_func).parameters) == f"q k v {packing} {SHARED}"


@pytest.mark.parametrize(("theirs", "ours"), TRANSLATIONS, ids=lambda options: ",".join(options))
def test_options_are_honoured(theirs, ours, device):
    q, k, v, _ = Problem(100, 130).make(device)
    assert_attention(flash_attn_func(q, k, v, **theirs), q, k, v, **ours)
    q, k, v, options = Problem((100, 7), (130, 50)).make(device)
    packing = {name: options[name] for name in ("cu_seqlens_q", "cu_seqlens_k")}
    assert_attention(flash_attn_varlen_func(q, k, v, *packing.values(), 100, 130, **theirs), q, k, v, **ours, **packing)


def test_return_attn_probs_gives_the_lse(device):
    q, k, v, _ = Problem(100, 30).make(device)
    results = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    for actual, expected in zip(results, onchip.attention(q, k, v, causal=True, return_lse=True), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", ["qv", "q_descale", "k_descale", "v_descale", "seqused_q", "seqused_k"])
def test_unsupported_arguments_are_refused_by_name(name):
    q, k, v, options = Problem((4,)).make("cpu")
    with pytest.raises(NotImplementedError, match=name):
        flash_attn_varlen_func(q, k, v, options["cu_seqlens_q"], options["cu_seqlens_k"], 4, 4, **{name: torch.ones(1)})
    if not name.startswith("seqused"):
        with pytest.raises(NotImplementedError, match=name):
            flash_attn_func(q[None], k[None], v[None], **{name: torch.ones(1)})
