from __future__ import annotations

from typing import TYPE_CHECKING

from onchip._api.framework import calls_for

if TYPE_CHECKING:
    from collections.abc import Sequence

    from onchip._api.attention import Array


def merge(outs: Sequence[Array] | Array, lses: Sequence[Array] | Array) -> tuple[Array, Array]:
    """Joins the results of the same queries over disjoint sets of keys into the result over all of them.

    Args:
        outs: The outputs of `attention`, as a sequence or stacked along a new first dimension.
        lses: Their LSEs, likewise.

    Returns:
        The output, in the type that the parts share or else in float32, and its LSE.
    """
    out_parts, lse_parts = list(outs), list(lses)
    if len(out_parts) == 0 or len(out_parts) != len(lse_parts):
        raise ValueError(
            f"outs has {len(out_parts)} parts and lses has {len(lse_parts)}; expected the same number, at least 1"
        )
    out, lse = calls_for(out_parts[0], "outs[0]").merge(out_parts, lse_parts)
    return out, lse
