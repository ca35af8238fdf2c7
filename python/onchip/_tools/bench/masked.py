"""The entrants of a case with a mask or a bias."""

from functools import partial
from typing import cast

import torch
from torch import Tensor

import onchip
from onchip._tools.bench.cases import DOCUMENT_TOKENS, GLOBAL_KEYS, Case
from onchip._tools.bench.entrants import Call, Forward, Inputs, Lineup, ours, random_inputs, sdpa, timed_pass
from onchip._tools.bench.results import OURS
from onchip._torch import internals

MASKING_BACKENDS = ("cudnn", "efficient", "fused")


def lineup(case: Case, device: str) -> Lineup:
    inputs = random_inputs(case, device)
    dense = dense_mask(case, device) if case.is_masked else _random_bias(case, device)
    if case.pattern == "prepared mask":
        return {
            OURS: lambda: timed_pass(ours(case, inputs, mask=onchip.prepare_mask(dense)), inputs),
            "flex": lambda: timed_pass(_flex(case, inputs), inputs),
        }
    learned = [dense] if dense.requires_grad else []

    def peer(backend: str) -> Call:
        return timed_pass(sdpa(case, inputs, backend, dense), inputs, *learned)

    forward = ours(case, inputs, **{"mask" if case.is_masked else "bias": dense})
    found: Lineup = {OURS: partial(timed_pass, forward, inputs, *learned)}
    return found | {backend: partial(peer, backend) for backend in MASKING_BACKENDS}


def dense_mask(case: Case, device: str) -> Tensor:
    places = torch.arange(case.kv_len, device=device)
    return _keeps(places[:, None], places)[None, None]


def _keeps(row: Tensor, key: Tensor) -> Tensor:
    return (row // DOCUMENT_TOKENS == key // DOCUMENT_TOKENS) | (key < GLOBAL_KEYS)


def _random_bias(case: Case, device: str) -> Tensor:
    generator, dtype = torch.Generator(device).manual_seed(1), getattr(torch, case.dtype)
    bias = torch.randn(1, case.heads, case.q_len, case.kv_len, generator=generator, device=device, dtype=dtype)
    return bias.requires_grad_(case.pattern == "learned bias")


def _flex(case: Case, inputs: Inputs) -> Forward:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    internals.disable_donated_buffers()
    blocks = create_block_mask(
        lambda _batch, _head, row, key: _keeps(row, key), None, None, case.q_len, case.kv_len, inputs.q.device
    )
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    q, k, v = (x.transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v))
    return lambda: cast(Tensor, compiled(q, k, v, block_mask=blocks)).transpose(1, 2)
