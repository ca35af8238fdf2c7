"""A mask over the new tokens. generated/ draws its shapes and options."""

import pytest
import torch

import onchip
from checks import assert_attention
from problems import randn

PARENTS = [None, 0, 0, 1, 1, 2, 5]
OLD = 93  # so that the drafts lie on both sides of a tile's end


def path_to(draft):
    return [] if draft is None else [*path_to(PARENTS[draft]), draft]


def call(device="cpu", query_heads=4):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    q, k, v = (randn(1, OLD + 7, heads, 32, seed=heads, device=device, dtype=dtype) for heads in (query_heads, 2, 2))
    return q[:, OLD:], k, v.flip(-1), None, torch.tensor([OLD + 7], device=device)


@pytest.mark.parametrize("query_heads", [4, 40], ids=["decode", "prefill"])
def test_each_draft_gets_what_its_own_chain_would(query_heads, device):
    q, k, v, *_ = arguments = call(device, query_heads)
    mask = torch.tensor([[key in path_to(draft) for key in range(7)] for draft in range(7)], device=device)
    out = onchip.paged_attention(*arguments, mask=mask)
    for draft in range(7):
        keys = [*range(OLD), *(OLD + key for key in path_to(draft))]
        assert_attention(out[:, [draft]], q[:, [draft]], k[:, keys], v[:, keys])


def test_a_mask_over_all_keys_is_refused():
    with pytest.raises(ValueError, match="over the new tokens alone"):
        onchip.paged_attention(*call(), mask=torch.ones(1, 7, OLD + 7, dtype=torch.bool))


def test_the_mask_must_cover_the_longest_packed_sequence():
    q, *rest = call()
    with pytest.raises(ValueError, match="sequence 0 has 7 new tokens, but mask covers 6"):
        onchip.paged_attention(q[0], *rest, cu_seqlens_q=torch.tensor([0, 7]), mask=torch.ones(6, 6, dtype=torch.bool))


@pytest.mark.gpu
@pytest.mark.parametrize("query_heads", [4, 40], ids=["decode", "prefill"])
def test_on_a_gpu_such_a_sequence_gets_nan(query_heads):
    q, *rest = call("cuda", query_heads)
    mask = torch.ones(6, 6, dtype=torch.bool, device="cuda")
    assert (
        onchip.paged_attention(q[0], *rest, cu_seqlens_q=torch.tensor([0, 7], device="cuda"), mask=mask).isnan().all()
    )
