"""Compiled FlexAttention as an entrant."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from onchip._tools.bench.cases import Case
from onchip._tools.bench.entrants import Call, Inputs, random_inputs, timed_pass
from onchip._torch import internals

Function = Callable[..., Tensor]


def entrant(
    inputs: Inputs, *learned: Tensor, score_mod: Function | None = None, mask_mod: Function | None = None
) -> Call:
    """The mask must be the same for every sequence and head. Its BlockMask is made here, outside the timing."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    internals.disable_donated_buffers()
    internals.lift_recompile_limit()
    # With gradients on in both passes, a forward kernel is compiled only once.
    q, k, v = (x.view(-1, *x.shape[-3:]).transpose(1, 2).requires_grad_() for x in (inputs.q, inputs.k, inputs.v))
    blocks = None if mask_mod is None else create_block_mask(mask_mod, None, None, q.shape[2], k.shape[2], q.device)
    # With fullgraph, what cannot be compiled is an error, and never runs eagerly.
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    attend = partial(compiled, q, k, v, score_mod, blocks, enable_gqa=q.shape[1] != k.shape[1])

    def tried(**keywords: Any) -> Call:
        call = timed_pass(lambda: cast(Tensor, attend(**keywords)).transpose(1, 2), inputs, *learned)
        call()  # the backward pass compiles only now
        return call

    try:
        return tried()
    except Exception as error:
        if "out of resource" not in str(error):
            raise
        # The loads of a score function can take its default pipeline past the shared memory.
        return tried(kernel_options={"num_stages": 2})


def of_layer(case: Case, device: str) -> Call:
    """Causal self-attention with the case's window, softcap and packing, each written as a function."""
    window, cap = case.window, case.softcap
    document = document_numbers(case.packed, device) if case.packed else None

    def keeps(_batch: Tensor, _head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        kept = key <= row
        if window is not None:
            kept = kept & (row - key <= window)
        return kept if document is None else kept & (document[row] == document[key])

    return entrant(random_inputs(case, device), score_mod=softcap(cap) if cap else None, mask_mod=keeps)


def document_numbers(lengths: tuple[int, ...], device: str) -> Tensor:
    """Of each token."""
    return torch.repeat_interleave(torch.tensor(lengths)).to(device, torch.int32)


def softcap(cap: float) -> Function:
    return lambda score, _batch, _head, _row, _key: cap * torch.tanh(score / cap)
