"""Compares an output with plain attention in float64, a few rows at a time so that memory stays bounded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onchip._tools.run.tensor_files import Arrays

Floats = NDArray[np.float64]

BLOCK_SCORES = 1 << 21


@dataclass(frozen=True)
class Error:
    relative: float  # |out - exact| / |exact|, in the 2-norm
    largest: float
    of_rounding: float  # the relative error of rounding the exact result to the output's type; a lower bound


def compare(out: NDArray[Any], arrays: Arrays, options: Mapping[str, Any], advance: Callable[[int], None]) -> Error:
    """`onchip.attention` has accepted `arrays` and `options`. `advance` gets the number of elements in each block."""
    squares = np.zeros(3)
    largest = 0.0
    with np.errstate(all="ignore"):
        for ours, exact in _blocks(out, arrays, options):
            miss = ours.astype(np.float64) - exact
            rounding = exact.astype(out.dtype).astype(np.float64) - exact
            squares += [np.square(block).sum() for block in (miss, rounding, exact)]
            largest = np.abs(miss).max(initial=largest)
            advance(exact.size)
        relative, of_rounding = np.sqrt(squares[:2] / (squares[2] or 1))
    return Error(float(relative), float(largest), float(of_rounding))


def _blocks(out: NDArray[Any], arrays: Arrays, options: Mapping[str, Any]) -> Iterator[tuple[NDArray[Any], Floats]]:
    """Pairs of a part of `out` and its exact value."""
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    heads = q.shape[-2]
    sequences = _sequences(arrays)
    slopes = np.broadcast_to(arrays.get("alibi_slopes", np.zeros(1)), (len(sequences), heads)).astype(np.float64)
    sinks = arrays.get("sinks", np.full(heads, -np.inf)).astype(np.float64)
    scores_shape = (len(q), heads, q.shape[-3], k.shape[-3])
    bias, mask = (np.broadcast_to(arrays[name], scores_shape) if name in arrays else None for name in ("bias", "mask"))
    for sequence, (queries, keys) in enumerate(sequences):
        for head in range(heads):
            kv_head = head // (heads // k.shape[-2])
            q_head, k_head, v_head = (
                x.astype(np.float64) for x in (q[queries][:, head], k[keys][:, kv_head], v[keys][:, kv_head])
            )
            positions = np.arange(len(q_head)) + len(k_head) - len(q_head)
            step = max(BLOCK_SCORES // max(len(k_head), 1), 1)
            for first in range(0, len(q_head), step):
                rows = slice(first, first + step)
                scores = _scores(q_head[rows], k_head, positions[rows, None], slopes[sequence, head], options)
                if bias is not None:
                    added = bias[sequence, head, rows].astype(np.float64)
                    scores = np.where(np.isneginf(added) | np.isneginf(scores), -np.inf, scores + added)
                if mask is not None:
                    scores[~mask[sequence, head, rows]] = -np.inf
                # A key that no row sees has no effect, even if its value is NaN.
                values = np.where(np.isneginf(scores).T.all(axis=1, keepdims=True), 0, v_head)
                yield out[queries][rows, head], _softmax(scores, sinks[head]) @ values


def _sequences(arrays: Arrays) -> list[tuple[int | slice, int | slice]]:
    """For each sequence, its index into the first side of q and that of k."""
    if "cu_seqlens_q" not in arrays:
        return [(index, index) for index in range(len(arrays["q"]))]
    bounds = zip(pairwise(arrays["cu_seqlens_q"]), pairwise(arrays["cu_seqlens_k"]), strict=True)
    return [(slice(*queries), slice(*keys)) for queries, keys in bounds]


def _scores(q: Floats, k: Floats, positions: NDArray[Any], slope: float, options: Mapping[str, Any]) -> Floats:
    scores: Floats = q @ k.T * options.get("scale", q.shape[-1] ** -0.5)
    if softcap := options.get("softcap"):
        scores = softcap * np.tanh(scores / softcap)
    keys = np.arange(len(k))
    behind = positions - keys
    if slope:
        scores -= slope * np.abs(behind)
    left, right = options.get("window", (None, None))
    if options.get("causal"):
        right = 0
    if left is not None:
        scores[behind > left] = -np.inf
    if right is not None:
        scores[behind < -right] = -np.inf
    if chunk := options.get("chunk"):
        scores[keys // chunk != positions // chunk] = -np.inf
    return scores


def _softmax(scores: Floats, sink: float) -> Floats:
    peak = scores.max(axis=1, keepdims=True, initial=sink)
    peak[np.isneginf(peak)] = 0  # a row that sees nothing
    exponentials = np.exp(scores - peak)
    total = exponentials.sum(axis=1, keepdims=True) + np.exp(sink - peak)
    return np.asarray(exponentials / np.where(total == 0, 1, total))
