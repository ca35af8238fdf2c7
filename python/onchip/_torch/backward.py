"""The backward pass without autograd, for callers that own the output and the LSE, as ring attention does."""

from torch import Tensor

from onchip._arguments import Gradients, Inputs, Options
from onchip._opaque import PreparedMask, open_mask
from onchip._torch import launch
from onchip._torch.attention import prepared


def backward(
    inputs: Inputs, options: Options, out: Tensor, lse: Tensor, gradients: Gradients, *, accumulate: bool = False
) -> None:
    """Writes those gradients that `gradients` holds; with `accumulate`, adds to them in float32.

    `out` and `lse` may cover more keys than `inputs.k` holds. Then d_q is this block's share of the whole, and the
    sinks belong to one block only.
    """
    if isinstance(inputs.mask, PreparedMask):
        inputs, options = open_mask(inputs, options)
    launch.backward(prepared(inputs, draw_seed=False), options, out, lse, gradients, accumulate)
