from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import onchip
from onchip._layout import out_shape
from onchip._scalars import flag, require_integer
from onchip._torch.conversions import require_tensor
from onchip.distributed._ranks import Ranks


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | None,
    kv_lens: Tensor,
    *,
    group: ProcessGroup | None = None,
    newest_rank: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    max_seqlen_k: int | None = None,
    share_prefixes: bool = False,
    deterministic: bool = False,
    return_lse: bool = False,
    check_ranks: bool = True,
) -> Any:
    """Decodes over a cache whose tokens are spread over the ranks in any way. Every rank gets the whole result.

    Args:
        q: [batch, q_len, heads, dim], the same on all ranks.
        k_cache: This rank's pages. With `v_cache`, `page_table`, `kv_lens` and the scales, they describe only the
            tokens that this rank holds, as for `onchip.paged_attention`; a length may be 0.
        group: By default, all processes.
        newest_rank: With several queries a sequence, the rank whose last tokens they are. It masks them causally.
        sinks: [heads], the same on all ranks; they count once.
        check_ranks: Make sure that all ranks have succeeded with the same shapes and options before they exchange
            results, for which the host must wait.
    """
    ranks = Ranks(group)
    check_ranks = flag(check_ranks, "check_ranks")
    failure = out = None
    try:
        return_lse = flag(return_lse, "return_lse")
        _check_queries(q, newest_rank, ranks)
        require_tensor(v_cache, "v_cache")
        out, lse = onchip.paged_attention(
            q,
            k_cache,
            v_cache,
            page_table,
            kv_lens,
            causal=ranks.rank == newest_rank,
            scale=scale,
            softcap=softcap,
            sinks=sinks if ranks.rank == 0 else None,
            k_scale=k_scale,
            v_scale=v_scale,
            max_seqlen_k=max_seqlen_k,
            share_prefixes=share_prefixes,
            deterministic=deterministic,
            return_lse=True,
            out=q.new_empty(out_shape(q.shape, v_cache.shape), dtype=torch.float32),
        )
    except (TypeError, ValueError, RuntimeError) as error:
        if not check_ranks:
            raise
        failure = error
    if check_ranks:
        options = {"newest_rank": newest_rank, "scale": scale, "softcap": softcap, "sinks": sinks}
        ranks.require_agreement({"the function": "paged_attention", "q": q, "the output": out, **options}, failure)
    assert out is not None

    # One message holds both, padded so that each rank's output stays aligned for vector loads.
    sizes = [out.numel(), lse.numel(), -(out.numel() + lse.numel()) % 4]
    outs, lses, _ = ranks.gather(torch.cat([out.flatten(), lse.flatten(), lse.new_empty(sizes[2])])).split(sizes, dim=1)
    out, lse = onchip.merge(outs.unflatten(1, out.shape), lses.unflatten(1, lse.shape))
    return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)


def _check_queries(q: Tensor, newest_rank: int | None, ranks: Ranks) -> None:
    require_tensor(q, "q")
    if q.dim() != 4:
        raise ValueError(f"q has shape {list(q.shape)}; expected [batch, q_len, heads, dim]")
    if newest_rank is not None:
        require_integer(newest_rank, "newest_rank")
    if newest_rank not in range(ranks.size) and (newest_rank is not None or q.shape[1] > 1):
        raise ValueError(
            f"newest_rank is {newest_rank!r}; expected the rank, from 0 to {ranks.size - 1}, that holds the keys of "
            f"each sequence's {q.shape[1]} queries"
        )
