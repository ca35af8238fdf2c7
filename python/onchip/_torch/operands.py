"""onchip.quantize and onchip.prepare_mask on PyTorch tensors."""

from torch import Tensor

from onchip._arguments import Inputs
from onchip._layout import without_repeats
from onchip._opaque import PreparedMask, Quantized
from onchip._torch import launch, ops
from onchip._torch.attention import prepared
from onchip._torch.routing import DIRECT, refuse_gradients, route


def quantize(given: Inputs) -> Quantized:
    inputs = prepared(given, draw_seed=False)
    if route(inputs) == DIRECT:
        parts = launch.quantize(inputs)
    else:
        refuse_gradients(inputs, "onchip.quantize")
        parts = ops.quantize(inputs.q, inputs.k, inputs.v, inputs.cu_seqlens_q, inputs.cu_seqlens_k)
    return Quantized(parts, inputs.q.dtype, given.cu_seqlens_q, given.cu_seqlens_k)


def prepare_mask(mask: Tensor) -> PreparedMask[Tensor]:
    if 0 in mask.stride():
        mask = mask[without_repeats(mask.stride())]
    prepare = launch.prepare_mask if route((mask,)) == DIRECT else ops.prepare_mask
    return PreparedMask(prepare(mask), tuple(mask.shape))
