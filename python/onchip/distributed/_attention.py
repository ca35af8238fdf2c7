from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from onchip._arguments import Inputs, Options
from onchip._scalars import flag
from onchip._torch.conversions import prepared
from onchip.distributed import _ring, _ulysses
from onchip.distributed._ranks import Ranks
from onchip.distributed._shards import require_shard


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    strategy: Literal["ring", "ulysses"] = "ring",
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    max_multiprocessors: int | None = None,
    return_lse: bool = False,
    check_ranks: bool = True,
) -> Any:
    """This rank's shard of attention over the whole sequence. Every rank of the group must call it, and its backward.

    Args:
        q: [batch, tokens, heads, dim], as `shard` lays it out.
        k: Likewise; in a causal ring, as long as q.
        v: As k.
        group: By default, all processes.
        strategy: "ring" passes K and V from rank to rank. "ulysses" gives each rank all tokens of some heads.
        window: As for `onchip.attention`, with "ulysses" only. The other options serve both strategies.
        sinks: [heads], the same on all ranks. As with any such parameter, the ranks' gradients add up to the whole.
        check_ranks: First make sure that all ranks have the same shapes and options, for which the host must wait.

    Returns:
        The shard of the output, and with `return_lse` the [batch, heads, tokens] of the same rows.
    """
    ranks = Ranks(group)
    options: Options = {
        "causal": causal,
        "scale": scale,
        "softcap": softcap,
        "deterministic": deterministic,
        "max_multiprocessors": max_multiprocessors,
    }
    if flag(check_ranks, "check_ranks"):
        autocast = [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        tensors = {"q": q, "k": k, "v": v, "sinks": sinks}
        choices = {"strategy": strategy, "window": window, "return_lse": return_lse, "autocast": autocast}
        ranks.require_agreement({"the function": "attention", **tensors, **choices, **options})

    # The ranks now have the same arguments, so each error below is raised on all of them.
    causal, return_lse = flag(causal, "causal"), flag(return_lse, "return_lse")
    inputs = prepared(Inputs(q, k, v, sinks=sinks))
    q, k, v, sinks = inputs.q, inputs.k, inputs.v, inputs.sinks
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [batch, tokens, heads, dim]")
        require_shard(tensor, name)
    if strategy == "ulysses":
        out, lse = _ulysses.attention(q, k, v, sinks, ranks, return_lse, window=window, **options)
    elif strategy != "ring":
        raise ValueError(f'strategy is {strategy!r}; expected "ring" or "ulysses"')
    elif window is not None:
        raise NotImplementedError('strategy "ring" has no window; use "ulysses"')
    elif causal and q.shape[1] != k.shape[1]:
        raise ValueError(f"q has {q.shape[1]} tokens and k has {k.shape[1]}; a causal ring expects as many of each")
    else:
        out, lse = _ring.attention(q, k, v, sinks, options, ranks)
    return (out, lse) if return_lse else out
