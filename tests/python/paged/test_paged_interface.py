"""The arguments of paged_attention and append_kv: conversions, NumPy, and errors that name the one at fault."""

import ml_dtypes
import numpy as np
import pytest
import torch

import onchip
from catalogue import each
from checks import assert_same_bits
from layouts import UNREADABLE_ON_GPU
from paged import E4M3, Paged, as_integers
from problems import randn

# What to change in a valid call on four sequences and an FP8 cache; the error; words that it must hold.
MISTAKES = {
    "cache rank": (lambda call: {"k_cache": call.k_cache[0]}, ValueError, "k_cache"),
    "cache types": (lambda call: {"v_cache": call.v_cache.to(torch.bfloat16)}, ValueError, "v_cache"),
    "cache E5M2": (lambda call: {"k_cache": call.k_cache.view(torch.float8_e5m2)}, TypeError, "k_cache.*e5m2"),
    "cache list": (lambda call: {"v_cache": [0]}, TypeError, "v_cache is a list"),
    "table rows": (lambda call: {"page_table": call.page_table[:3]}, ValueError, "page_table.*3"),
    "lengths None": (lambda call: {"kv_lens": None}, TypeError, "kv_lens .*None"),
    "lengths float": (lambda call: {"kv_lens": call.kv_lens.float()}, ValueError, "kv_lens.*float32"),
    "one scale": (lambda call: {"v_scale": None}, ValueError, "v_scale"),
    "scale list": (lambda call: {"k_scale": [1.0]}, TypeError, "k_scale is a list"),
    "dynamic scale type": (lambda call: {"k_scale": call.options["k_scale"].half()}, ValueError, "k_scale.*float16"),
    "gradient": (lambda call: {"q": call.q.requires_grad_()}, NotImplementedError, "no gradients"),
}


@pytest.mark.parametrize("function", ["paged_attention", "append_kv"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_are_named(mistake, function, device):
    change, error, words = MISTAKES[mistake]
    call = Paged((1, 2, 3, 17), fp8="token").make(device)
    arguments = dict(zip(call._fields[:5], call, strict=False)) | {
        name: call.options[name] for name in ("k_scale", "v_scale")
    }
    if function == "append_kv":
        arguments |= {"k": call.q[:, :, :2], "v": call.q[:, :, 2:4]}
    with pytest.raises(error, match=words):
        getattr(onchip, function)(**arguments | change(call))


@pytest.mark.gpu
def test_an_unreadable_cache_is_not_copied():
    call = Paged().make("cuda")
    call = call._replace(v_cache=UNREADABLE_ON_GPU["odd_padding"](call.v_cache))
    with pytest.raises(ValueError, match=r"v_cache.*16 bytes"):
        call.run()
    with pytest.raises(ValueError, match=r"v_cache.*16 bytes"):
        onchip.append_kv(call.q[:, :, :2], call.q[:, :, :2], *call[1:5])


def test_side_inputs_are_converted(device):
    call = Paged(q_len=(1, 2, 1, 1), fp8="head", sinks=True).make(device)
    sinks, scale = call.options["sinks"].half(), torch.tensor(1 / 64, device=device)
    expected, _ = call.run(sinks=sinks.float(), k_scale=scale.repeat(2), v_scale=scale.repeat(4, 2))
    loose = call._replace(page_table=call.page_table.long(), kv_lens=call.kv_lens.long())
    out, _ = loose.run(
        sinks=sinks, k_scale=scale, v_scale=scale.double(), cu_seqlens_q=call.options["cu_seqlens_q"].long()
    )
    assert_same_bits(out, expected)


@pytest.mark.parametrize("name", ["k_cache", "v_cache", "page_table", "kv_lens"])
def test_a_call_without_options_is_converted_and_checked_too(name, device):
    call = Paged().make(device)
    if name in ("page_table", "kv_lens"):
        wide = call._replace(**{name: getattr(call, name).long()})
        assert_same_bits(onchip.paged_attention(*wide[:5]), onchip.paged_attention(*call[:5]))
    if name != "page_table":
        with pytest.raises(TypeError, match=f"{name} is a NoneType"):
            onchip.paged_attention(*call._replace(**{name: None})[:5])


def test_autograd_notices_that_a_saved_cache_was_written():
    call = Paged().make("cpu")
    product = (torch.ones((), requires_grad=True) * call.k_cache).sum()
    onchip.append_kv(call.q[:, :, :2], call.q[:, :, :2], *call[1:5])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def as_array(value):
    if not torch.is_tensor(value):
        return value
    dtype = {torch.bfloat16: ml_dtypes.bfloat16, E4M3: ml_dtypes.float8_e4m3fn}.get(value.dtype)
    return value.numpy().copy() if dtype is None else as_integers(value).numpy().view(dtype).copy()


def step(k, v, q, k_cache, v_cache, page_table, kv_lens, cos, sin, **scales):
    cache = (k_cache, v_cache, page_table, kv_lens)
    q = onchip.append_kv(k, v, *cache, q=q, rotary_cos=cos, rotary_sin=sin, **scales)
    return onchip.paged_attention(q, *cache, **scales)


@each([Paged(), Paged(fp8="head"), Paged(fp8="token")])
def test_numpy(problem):
    call = problem.make("cpu")
    tensors = (*randn(2, 4, 1, 2, 128, seed=0), *call[:4], call.kv_lens.long(), *randn(2, 200, 32, seed=1))
    scales = {name: value for name, value in call.options.items() if name.endswith("_scale")}
    arrays = [as_array(tensor) for tensor in tensors]
    out = step(*arrays, **{name: as_array(scale) for name, scale in scales.items()})
    assert out.tobytes() == as_array(step(*tensors, **scales)).tobytes()
    assert arrays[3].tobytes() == as_array(call.k_cache).tobytes()


def test_a_read_only_array_can_be_attended_but_not_appended_to():
    q, k_cache, v_cache, *pages = (as_array(tensor) for tensor in Paged().make("cpu")[:5])
    v_cache.flags.writeable = False
    assert np.isfinite(onchip.paged_attention(q, k_cache, v_cache, *pages).astype(np.float32)).all()
    with pytest.raises(ValueError, match="v_cache is read-only"):
        onchip.append_kv(q[:, :, :2], q[:, :, :2], k_cache, v_cache, *pages)


@pytest.mark.gpu
def test_a_graph_appends_and_attends_step_after_step():
    captured, eager = (Paged((90, 200, 130), fp8="token").make("cuda") for _ in range(2))
    new, tables = randn(2, 3, 1, 2, 128, seed=0, device="cuda"), randn(2, 200, 64, seed=1, device="cuda")

    def run(call):
        return step(*new, *call[:5], *tables, k_scale=call.options["k_scale"], v_scale=call.options["v_scale"])

    for call in (captured, eager):
        call.kv_lens.sub_(20)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.kv_lens.add_(1)
        out = run(captured)
    for _ in range(20):
        new.copy_(new.roll(1, -1))
        graph.replay()
        eager.kv_lens.add_(1)
        assert_same_bits(out, run(eager))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [4, 128])
def test_lengths_that_the_kernel_ahead_writes_at_its_very_end(batch):
    """Decode starts beside that kernel and plans from the old lengths; it must notice."""
    q = randn(batch, 1, 8, 128, seed=1, device="cuda")
    k, v = (randn(batch, 700, 2, 128, seed=seed, device="cuda") for seed in (2, 3))
    expected = onchip.paged_attention(q, k, v, None, torch.full((batch,), 700, dtype=torch.int32, device="cuda"))
    ones = torch.ones(1, 2, 1, 128, dtype=torch.bfloat16, device="cuda")
    # Attention gives back the value that all keys have, whose bits are the new lengths.
    many = torch.full((1, 50_000, 1, 64), 700, dtype=torch.int32, device="cuda").view(torch.bfloat16)
    for _ in range(3):
        lengths = torch.ones(128, dtype=torch.int32, device="cuda")
        torch.cuda._sleep(20_000_000)  # while the host queues both
        onchip.attention(ones, many, many, out=lengths.view(torch.bfloat16).view(ones.shape), max_multiprocessors=1)
        out = torch.empty_like(q)
        onchip.paged_attention(q, k, v, None, lengths[:batch], out=out)
        assert_same_bits(out, expected, "out")
