"""FlashAttention's rotary functions, against products of complex numbers."""

import pytest
import torch
from torch.testing import assert_close

from onchip.compat import rotary
from problems import offsets, randn

PAIRS = 6
ANGLES = torch.arange(40.0)[:, None] * 100 ** -(torch.arange(PAIRS) / PAIRS)
TABLES = ANGLES.cos(), ANGLES.sin()


def floats(*shape):
    return randn(*shape, seed=0, dtype=torch.float32)


def turned(x, first=0, interleaved=False, sign=1):
    """`x` is [seq, heads, dim]."""
    real, imaginary = torch.arange(2 * PAIRS).view(PAIRS, 2).T if interleaved else torch.arange(2 * PAIRS).view(2, -1)
    product = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * sign * ANGLES[first:][: len(x), None])
    x = x.clone()
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


def each_turned(x, *arguments):
    return torch.stack([turned(sequence, *arguments) for sequence in x])


@pytest.mark.parametrize("interleaved", [False, True])
def test_offsets_packing_and_the_conjugate(interleaved):
    x, firsts = floats(2, 7, 3, 16), torch.tensor([5, 20])
    assert_close(rotary.apply_rotary_emb(x, *TABLES, interleaved, seqlen_offsets=33), each_turned(x, 33, interleaved))
    found = rotary.apply_rotary(x.flatten(0, 1), *TABLES, firsts, offsets([4, 10], "cpu"), 10, interleaved, False, True)
    sequences = zip(x.flatten(0, 1).split([4, 10]), firsts, strict=True)
    assert_close(found, torch.cat([turned(sequence, first, interleaved, -1) for sequence, first in sequences]))


@pytest.mark.parametrize("module", [False, True])
@pytest.mark.parametrize("form", ["qkv", "grouped", "kv"])
def test_in_place_with_gradients(form, module):
    leaf = floats(2, 7, 6, 16).requires_grad_()
    rotated = {"qkv": 4, "grouped": 5, "kv": 3}[form]
    expected = torch.cat([each_turned(leaf[:, :, :rotated], 3), leaf[:, :, rotated:]], 2)
    x, layer = leaf.clone(), rotary.RotaryEmbedding(2 * PAIRS, base=100)
    packed = x if form == "grouped" else x.unflatten(2, (len(form), -1))
    if form == "kv" and module:
        assert_close(layer(floats(2, 7, 1, 16), packed, seqlen_offset=3)[0], each_turned(floats(2, 7, 1, 16), 3))
    elif form == "kv":
        rotary.apply_rotary_emb_kv_(packed, *TABLES, seqlen_offsets=3)
    elif module:
        layer(packed, seqlen_offset=3, num_heads_q=4)
    else:
        rotary.apply_rotary_emb_qkv_(packed, *TABLES, seqlen_offsets=3, num_heads_q=4)
    assert_close(x, expected)
    assert_close(*(torch.autograd.grad(result, leaf, leaf.flip(1)) for result in (x, expected)))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="40 positions"):
        rotary.apply_rotary(floats(2, 7, 3, 16), *TABLES, 34)
    with pytest.raises(ValueError, match="at most 4 pairs"):
        rotary.apply_rotary(floats(2, 7, 3, 8), *TABLES)
    with pytest.raises(NotImplementedError, match="scale_base"):
        rotary.RotaryEmbedding(16, scale_base=512)
