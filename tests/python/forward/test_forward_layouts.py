"""Views and strides."""

import pytest
import torch

import onchip
from checks import assert_attention, check_forward
from layouts import LAYOUTS, READABLE_ON_GPU
from onchip._torch import launch
from problems import Problem, amid_nan, randn


@pytest.mark.parametrize("layout", LAYOUTS)
def test_input_layouts(layout, device):
    q, k, v, options = Problem(150, 210, causal=True).make(device)
    check_forward(*map(LAYOUTS[layout], (q, k, v)), **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_what_the_gpu_cannot_read_is_copied(layout, device):
    tensor = LAYOUTS[layout](randn(2, 5, 4, 64, seed=0, device=device))
    assert (launch._readable(tensor) is tensor) == (device == "cpu" or layout in READABLE_ON_GPU)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("q_len", "kv_len"), [(150, 210), (3, 4_000)])
def test_output_layouts(q_len, kv_len, dtype, layout, device):
    q, k, v, options = Problem(q_len, kv_len, causal=True).make(device)
    out = LAYOUTS[layout](torch.full(q.shape, torch.nan, dtype=dtype, device=device))
    onchip.attention(q, k, v, out=out, **options)
    assert_attention(out, q, k, v, **options)
    whole = out.new_empty(0).set_(out.untyped_storage())
    assert (~whole.isnan()).sum() == out.numel(), "something was written between the output's elements"


@pytest.mark.small
def test_slices_of_one_projection(device):
    projection = randn(2, 200, 8, 128, seed=0, device=device)
    check_forward(*projection.split([4, 2, 2], dim=2), causal=True)
    check_forward(*randn(2, 200, 3, 2, 128, seed=1, device=device).unbind(2), causal=True)


@pytest.mark.parametrize("dim", [40, 46])
def test_padding_after_an_odd_head_dim_is_not_read(dim, device):
    q, k, v, options = Problem(150, dim=dim, causal=dim == 40).make(device)
    padded = (torch.nn.functional.pad(tensor, (0, 64 - dim), value=torch.nan)[..., :dim] for tensor in (q, k, v))
    check_forward(*padded, **options)


@pytest.mark.parametrize("stride", [0, 1, 3, 2**45 + 1])
@pytest.mark.parametrize("side", [0, 1, 2])
def test_any_stride_on_a_side_of_length_one(side, stride, device):
    def restrided(tensor):
        tensor = tensor.narrow(side, 0, 1)
        return tensor.as_strided(tensor.shape, [*tensor.stride()[:side], stride, *tensor.stride()[side + 1 :]])

    q, k, v, _ = Problem(70).make(device)
    check_forward(restrided(q), restrided(k), restrided(v))


@pytest.mark.parametrize("sides", [(0,), (1,), (2,), (0, 2), (3,)], ids=str)
def test_expanded_inputs(sides, device):
    def expanded(tensor):
        return tensor[tuple(slice(1 if side in sides else None) for side in range(4))].expand(tensor.shape)

    q, k, v, _ = Problem(150, 210, batch=3).make(device)
    check_forward(q, expanded(k), expanded(v), causal=True)
    check_forward(expanded(q), k, v, causal=True)


def test_strided_side_inputs(device):
    q, k, v, options = Problem((70, 130), dim=64, causal=True, alibi="sequence", sinks=True).make(device)
    for name in ("cu_seqlens_q", "cu_seqlens_k", "sinks"):
        options[name] = options[name].repeat_interleave(3)[::3]
    options["alibi_slopes"] = options["alibi_slopes"].T.contiguous().T
    check_forward(q, k, v, **options)


@pytest.mark.parametrize("packed", [False, True])
def test_offsets_beyond_32_bits(packed, device):
    stride = 2**29 + 64
    buffer = torch.empty(5 * stride + 512, dtype=torch.bfloat16, device=device)
    q, k, v, out = (buffer.as_strided((1, 6, 1, 128), (0, stride, 128, 1), 128 * index) for index in range(4))
    for seed, tensor in enumerate((q, k, v)):
        tensor.copy_(randn(*tensor.shape, seed=seed))
    options = {"causal": True}
    if packed:
        q, k, v, out = q[0], k[0], v[0], out[0]
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = torch.tensor([0, 4, 6], dtype=torch.int32, device=device)
    onchip.attention(q, k, v, out=out.fill_(torch.nan), **options)
    assert_attention(out, q, k, v, **options)


def test_packed_heads_first(device):
    q, k, v, options = Problem((70, 130), causal=True).make(device)
    check_forward(*(amid_nan(tensor.transpose(0, 1), heads=2).transpose(0, 1) for tensor in (q, k, v)), **options)
