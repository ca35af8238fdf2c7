"""The operators' formulas for torch.utils.flop_counter.

They count as PyTorch counts its own attention, so that switching does not change a model's figure: every pair of a
query and a key of one sequence, hidden or not, and in the backward pass the scores again.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from onchip._arguments import Inputs, Pages
from onchip._torch import internals


def register() -> None:
    """Waits for the program to import the counter, which imports Triton."""
    if "torch.utils.flop_counter" in sys.modules:
        formulas = _registered()
        # A counter copies the formulas as it is made, which may be before onchip's first call.
        for table in internals.tables_of_running_flop_counters():
            for operator, formula in formulas.items():
                table.setdefault(operator, formula)


@functools.cache
def _registered() -> dict[Any, Callable[..., int]]:
    from torch.utils.flop_counter import register_flop_formula

    operators = torch.ops.onchip
    formulas: dict[Any, Callable[..., int]] = {
        operators.attention: _forward,
        operators.attention_into: lambda out, *inputs, **options: _forward(*inputs, **options),
        operators.attention_backward: _backward,
        operators.paged_attention: _paged,
        operators.attention_with_functions: lambda *tensors, **options: _forward(*tensors[2:], **options),
        operators.attention_with_functions_into: lambda *tensors, **options: _forward(*tensors[3:], **options),
        operators.attention_with_functions_backward: lambda *tensors, **options: _backward(*tensors[2:], **options),
        operators.paged_attention_with_functions: lambda *tensors, **options: _paged(*tensors[2:], **options),
    }
    for operator, formula in formulas.items():
        register_flop_formula(operator, get_raw=True)(formula)
    return formulas


def _forward(*tensors: Any, **options: Any) -> int:
    scores, dim, v_dim = _sizes(Inputs(*tensors), options)
    return 2 * scores * (dim + v_dim)


def _backward(wanted: Any, d_out: Any, d_lse: Any, out: Any, lse: Any, *tensors: Any, **options: Any) -> int:
    scores, dim, v_dim = _sizes(Inputs(*tensors), options)
    return 2 * scores * (3 * dim + 2 * v_dim)


def _paged(out: Tensor, lse: Tensor | None, *tensors: Any, **options: Any) -> int:
    pages, inputs = Pages(*tensors[: len(Pages._fields)]), Inputs(*tensors[len(Pages._fields) :])
    q, v = inputs.q, inputs.v
    capacity = v.shape[1] * (1 if pages.page_table is None else pages.page_table.shape[1])
    pairs = _pairs(inputs, q.shape[:-2], pages.kv_lens, options.get("max_seqlen_k") or capacity)
    flops: int = 2 * pairs * q.shape[-2] * (q.shape[-1] + v.shape[-1])
    return flops


def _sizes(inputs: Inputs, options: Mapping[str, Any]) -> tuple[int, int, int]:
    """The number of scores, and the two head dims."""
    q, k, v = inputs.q.shape, inputs.k.shape, inputs.v.shape
    if shapes := options.get("quantized_shapes"):
        rank = len(shapes) // 3
        q, k, v = shapes[:rank], shapes[rank:-rank], shapes[-rank:]
    heads, tokens = (-3, -2) if options.get("heads_first") else (-2, -3)
    if inputs.cu_seqlens_k is None:
        pairs = _pairs(inputs, (q[0], q[tokens]), None, k[tokens])
    else:
        kv_lens = inputs.cu_seqlens_k.diff() if _has_values(inputs.cu_seqlens_k) else None
        pairs = _pairs(inputs, (q[0],), kv_lens, options.get("max_seqlen_k") or k[0])
    return pairs * q[heads], q[-1], v[-1]


def _pairs(inputs: Inputs, q_sides: tuple[int, ...], kv_lens: Tensor | None, most_keys: int) -> int:
    """`q_sides` is (batch, q_len) or (tokens,). Where the lengths cannot be read, every query has `most_keys`."""
    queries = q_sides[0] * q_sides[1] if len(q_sides) == 2 else q_sides[0]
    if inputs.indices is not None:
        top_k: int = inputs.indices.shape[-1]
        return queries * top_k
    if kv_lens is None or not _has_values(kv_lens):
        return queries * most_keys
    q_lens = q_sides[1] if inputs.cu_seqlens_q is None else inputs.cu_seqlens_q.diff()
    return int((kv_lens.long() * q_lens).sum())


def _has_values(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta
