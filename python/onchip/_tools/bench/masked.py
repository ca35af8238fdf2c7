"""The entrants of a case with a mask or a bias."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import onchip
from onchip._tools.bench import flex
from onchip._tools.bench.cases import DOCUMENT_TOKENS, GLOBAL_KEYS, IMAGE_WIDTH, PIXEL_REACH, PREFIX_KEYS, Case, Mask
from onchip._tools.bench.entrants import Call, Lineup, ours, random_inputs, sdpa, timed_pass
from onchip._tools.bench.results import OURS

MASKING_BACKENDS = ("cudnn", "efficient", "fused")
# Whether a row sees a key, as FlexAttention's mask_mod.
KEEPS: dict[Mask, Callable[[object, object, Tensor, Tensor], Tensor]] = {
    "documents": lambda _b, _h, row, key: (row // DOCUMENT_TOKENS == key // DOCUMENT_TOKENS) | (key < GLOBAL_KEYS),
    "prefix LM": lambda _b, _h, row, key: (key <= row) | (key < PREFIX_KEYS),
    "neighbourhood": lambda _b, _h, row, key: (
        ((row // IMAGE_WIDTH - key // IMAGE_WIDTH).abs() <= PIXEL_REACH)
        & ((row % IMAGE_WIDTH - key % IMAGE_WIDTH).abs() <= PIXEL_REACH)
    ),
}


def lineup(case: Case, device: str) -> Lineup:
    inputs = random_inputs(case, device)
    dense = dense_mask(case, device) if case.is_masked else _random_bias(case, device)
    if case.pattern == "prepared mask":
        return {
            OURS: lambda: timed_pass(ours(case, inputs, mask=onchip.prepare_mask(dense)), inputs),
            "flex": lambda: flex.entrant(inputs, mask_mod=KEEPS[case.mask]),
        }
    learned = [dense] if dense.requires_grad else []

    def peer(backend: str) -> Call:
        return timed_pass(sdpa(case, inputs, backend, dense), inputs, *learned)

    forward = ours(case, inputs, **{"mask" if case.is_masked else "bias": dense})
    found: Lineup = {OURS: partial(timed_pass, forward, inputs, *learned)}
    return found | {backend: partial(peer, backend) for backend in MASKING_BACKENDS}


def dense_mask(case: Case, device: str) -> Tensor:
    places = torch.arange(case.kv_len, device=device)
    return KEEPS[case.mask](None, None, places[:, None], places)[None, None]


def _random_bias(case: Case, device: str) -> Tensor:
    generator, dtype = torch.Generator(device).manual_seed(1), getattr(torch, case.dtype)
    bias = torch.randn(1, case.heads, case.q_len, case.kv_len, generator=generator, device=device, dtype=dtype)
    return bias.requires_grad_(case.pattern == "learned bias")
