"""The INT8 cache, and the offset that takes a bias out of the keys of any 8-bit cache."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import onchip
import reference
from checks import assert_attention, assert_same_bits, relative_error
from paged import BAD_CONTENTS, E4M3, Call, Paged, as_integers, check_graph_replays, key_rotation
from problems import randn

SAMPLE = Path(__file__).parents[3] / "examples" / "data" / "smollm2.safetensors"

# Most cases share these options, and so their kernels.
USUAL = Paged(int8=True, k_offset=True)
# On a GPU these sequences decode, prefill from the cache, and prefill from a copy.
MIXED = replace(USUAL, q_len=(1, 4, 20, 0, 300), kv_lens=(130, 700, 200, 50, 333))
SHARED = replace(USUAL, kv_lens=(700, 641, 900), follows=(None, (0, 40), (0, 40)), sinks=True)
# The queries of a sequence for each of those ways.
each_path = pytest.mark.parametrize("q_len", [4, 40, 300], ids=["decode", "prefill", "copy"])

CASES = {
    "decode": USUAL,
    "long decode": replace(USUAL, kv_lens=(9_000, 0, 33), kv_heads=3, sinks=True),
    "32 rows": replace(USUAL, kv_lens=(8, 200), q_len=8),
    "64 rows": replace(USUAL, kv_lens=(16, 200), q_len=16),
    "no table": replace(USUAL, page_size=None),
    "mixed": MIXED,
    "window and small pages": replace(MIXED, window=(90, 0), page_size=3, sinks=True),
    "softcap and alibi in float16": replace(MIXED, softcap=3.0, alibi=True, dim=64, dtype=torch.float16),
    "runs of 16 channels without an offset": replace(MIXED, dim=80, v_dim=48, k_offset=False),
    "dim 256": replace(MIXED, dim=256),
    "e4m3 with dynamic scales": replace(MIXED, int8=False, fp8="token", sinks=True),
    "e4m3 with static scales": replace(MIXED, int8=False, fp8="sequence", sinks=True),
}


def filled(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dtype: torch.dtype = torch.int8, **options) -> Call:
    """Appends to a new cache with one page for each sequence, and gives the call that attends over it."""
    caches = [torch.zeros(x.shape, device=x.device).to(dtype) for x in (k, v)]
    options = {name: torch.zeros(k.shape[:3], device=k.device) for name in ("k_scale", "v_scale")} | options
    lengths = torch.full((len(k),), k.shape[1], dtype=torch.int32, device=k.device)
    onchip.append_kv(k, v, *caches, None, lengths, **options)
    return Call(q, *caches, None, lengths, options)


def tokens(q_len: int, kv_len: int, device: str, dim: int = 128, kv_heads: int = 2) -> list[torch.Tensor]:
    shapes = [(q_len, 4 * kv_heads), (kv_len, kv_heads), (kv_len, kv_heads)]
    return [randn(1, *shape, dim, seed=i, device=device, dtype=torch.bfloat16) for i, shape in enumerate(shapes)]


def offset_for(k: torch.Tensor) -> torch.Tensor:
    return 0.5 * randn(*k.shape[2:], seed=9, device=k.device, dtype=torch.float32)


@pytest.mark.parametrize("problem", CASES.values(), ids=list(CASES))
def test_matches_the_reference(problem, device):
    problem.make(device).check()


@pytest.mark.parametrize("options", [{"share_prefixes": True}, {"deterministic": True}], ids=str)
def test_shared_pages(options, device):
    SHARED.make(device).check(**options)


@pytest.mark.parametrize("dim", [1, 6, 24, 96, 192])
def test_the_cpu_takes_any_dim(dim):
    q, k, v = (x.float() for x in tokens(5, 40, "cpu", dim))
    out, _ = filled(q, k, v, k_offset=offset_for(k)).check()
    assert relative_error(out, reference.attention(q, k, v, causal=True)[0]) < 0.015


@pytest.mark.parametrize("dim", [16, 80, 96, 128, 192, 256])
def test_append_writes_the_documented_format(dim, device):
    q, k, v = tokens(1, 37, device, dim, kv_heads=5)
    v[0, 3] = 0
    call = filled(q, k, v, k_offset=offset_for(k))
    rotated = (k.double() - offset_for(k)) @ key_rotation(dim).to(device).T
    for rows, cache, name in [(rotated, call.k_cache, "k_scale"), (v.double(), call.v_cache, "v_scale")]:
        scale = (rows.abs().amax(-1) / 127).clamp(min=2.0**-126)
        torch.testing.assert_close(call.options[name].double(), scale, rtol=1e-6, atol=0)
        assert (cache - rows / scale[..., None]).abs().max() < 0.5001


@pytest.mark.parametrize("dtype", [torch.int8, E4M3], ids=str)
def test_slots_and_the_rotary_embedding_come_before_the_offset(dtype, device):
    q, k, v = tokens(9, 9, device)
    angles = randn(9, 32, seed=5, device=device, dtype=torch.float32)
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "positions": torch.arange(9, device=device)[None]}
    slots = torch.tensor([[8, 7, 6, 5, -1, 3, 2, 1, 0]], device=device)
    call = filled(q, v, k, dtype, k_offset=offset_for(k))
    before = call.contents("k")
    turned_q = onchip.append_kv(k, v, *call[1:3], slots=slots, q=q, **rotary, **call.options)
    plain = torch.zeros_like(k), torch.zeros_like(v)
    assert_same_bits(turned_q, onchip.append_kv(k, v, *plain, slots=slots, q=q, **rotary))
    written = slots[slots >= 0]
    for name, exact in zip("kv", plain, strict=True):
        assert relative_error(call.contents(name)[written], exact[0, written]) < (0.04 if dtype == E4M3 else 0.01)
    assert torch.equal(call.contents("k")[4], before[4])


def errors_of(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args, **options) -> tuple[float, float]:
    """Of a prefill, and of decoding every eighth token."""
    exact = reference.attention(q, k, v, causal=True)[0]
    call = filled(q, k, v, *args, **options)
    lengths = torch.arange(8, k.shape[1] + 1, 8, dtype=torch.int32, device=k.device)
    steps = call._replace(q=q[0, 7::8, None], page_table=0 * lengths[:, None], kv_lens=lengths)
    return relative_error(call.run()[0], exact), relative_error(steps.run()[0][:, 0], exact[0, 7::8])


def test_error_on_real_activations(device):
    """Prints the figures of docs/low-precision.md."""
    q, k, v = (load_file(SAMPLE, device=device)[name] for name in "qkv")
    mean = k[0].float().mean(0)
    errors = {"INT8": errors_of(q, k, v), "INT8 with k_offset": errors_of(q, k, v, k_offset=mean)}
    for name, (prefill, decode) in errors.items():
        print(f"real activations on {device}, {name}: prefill {prefill:.2%}, decode {decode:.2%}")
    assert max(*errors["INT8"], *errors["INT8 with k_offset"]) <= 0.012


@pytest.mark.parametrize(
    ("dtype", "biased", "bound"), [(torch.int8, "k", 0.012), (torch.int8, "qk", 0.2), (E4M3, "k", 0.05)], ids=str
)
def test_error_with_biased_keys(dtype, biased, bound, device):
    """Prints the figures of docs/low-precision.md."""
    q, k, v = tokens(1_024, 1_024, device)
    for name in biased:
        {"q": q, "k": k}[name][..., :4] += 200
    prefill, decode = errors_of(q, k, v, dtype, k_offset=k[0, :128].float().mean(0))
    without = errors_of(q, k, v, dtype, k_offset=torch.zeros(k.shape[2:], device=device))[1]
    print(f"bias in {biased} on {device}, {dtype}: prefill {prefill:.2%}, decode {decode:.2%}; no offset {without:.0%}")
    assert max(prefill, decode) < bound < without


@each_path
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", "kv")
def test_a_token_that_is_not_finite_reaches_only_the_rows_that_see_it(name, value, q_len, device):
    q, k, v = tokens(q_len, 330, device)
    clean = filled(q, k, v, k_offset=offset_for(k)).run()[0]
    {"k": k, "v": v}[name][0, -2, 1, 77] = value
    call = filled(q, k, v, k_offset=offset_for(k))
    assert call.options[f"{name}_scale"].isnan().nonzero().tolist() == [[0, 328, 1]]
    assert not getattr(call, f"{name}_cache")[0, -2, 1].any()
    out = call.run()[0]
    assert out[0, -2:, 4:].isnan().all()
    out[0, -2:, 4:] = clean[0, -2:, 4:]
    assert relative_error(out, clean) < 2**-8  # a NaN makes its warp raise the running max of other rows


def test_queries_of_any_size(device):
    call = USUAL.make(device)
    call.q[0] = 0
    call.q[1] *= 2.0**-60
    call.q[2] *= 8
    clean, _ = call.check()
    call.q[3, 0, 0, 5], call.q[3, 0, 7, 100] = torch.nan, torch.inf
    out, _ = call.run()
    assert out[3, 0, [0, 7]].isnan().all()
    assert relative_error(out[3, 0, 1:7], clean[3, 0, 1:7]) < 2**-8


@pytest.mark.gpu
@each_path
def test_a_page_that_does_not_exist_gives_nan(q_len):
    call = replace(USUAL, kv_lens=(330, 400), q_len=q_len).make("cuda")
    clean, _ = call.run()
    BAD_CONTENTS["page past the end"][0](call)
    out, _ = call.run()
    assert out[1].isnan().all()
    assert_same_bits(out[0], clean[0])


def test_a_tree_mask(device):
    call = replace(USUAL, kv_lens=(97,), q_len=3).make(device)
    out, _ = call.run(mask=torch.eye(3, dtype=torch.bool, device=device))
    for draft in range(3):
        k, v = (call.contents(name)[None, [*range(94), 94 + draft]] for name in "kv")
        assert_attention(out[:, [draft]], call.q[:, [draft]], k, v)


def test_indices(device):
    call = replace(USUAL, kv_lens=(200,)).make(device)
    keys = [*range(199, 0, -3)]
    out, _ = call.run(indices=torch.tensor([-1, *keys], dtype=torch.int32, device=device).view(1, 1, 1, -1))
    assert_attention(out, call.q, *(call.contents(name)[None, keys] for name in "kv"))


def test_functions_see_the_true_scores(device):
    call = replace(USUAL, kv_lens=(200,), q_len=5).make(device)
    functions = {"score_mod": lambda score, *_: 3 * torch.tanh(score / 3), "mask_mod": lambda b, h, row, key: key < 150}
    out, _ = call.run(**functions)
    assert_attention(out, call.q, *(call.contents(name)[None, :150] for name in "kv"), softcap=3.0)


@pytest.mark.gpu
@pytest.mark.parametrize("q_len", [1, (20,) * 5], ids=["decode", "packed"])
def test_a_cuda_graph_replays_at_other_lengths(q_len):
    check_graph_replays(replace(USUAL, kv_lens=(8_000,) * 5, q_len=q_len).make("cuda"), packed=q_len != 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_step_compiles(device):
    def step(call, k, v):
        q, *cache, options = call
        onchip.append_kv(k, v, *cache, **options)
        return onchip.paged_attention(q, *cache, **options)

    q, k, v = tokens(1, 20, device)
    eager, traced = (filled(q, v, k, k_offset=offset_for(k)) for _ in range(2))
    torch.compiler.reset()
    assert_same_bits(torch.compile(step, fullgraph=True, backend="aot_eager")(traced, k, v), step(eager, k, v))
    assert torch.equal(traced.k_cache, eager.k_cache)


def test_numpy_arrays():
    q, k, v = (x.float() for x in tokens(3, 20, "cpu"))
    call = filled(q, k, v, k_offset=offset_for(k))
    options = {name: tensor.numpy().copy() for name, tensor in call.options.items()}
    cache = 0 * call.k_cache.numpy(), 0 * call.v_cache.numpy(), None, call.kv_lens.numpy()
    onchip.append_kv(k.numpy(), v.numpy(), *cache, **options)
    assert_same_bits(torch.from_numpy(onchip.paged_attention(q.numpy(), *cache, **options)), call.run()[0])


def both_scales(scale: torch.Tensor | float | None) -> dict[str, torch.Tensor | float | None]:
    return {"k_scale": scale, "v_scale": scale}


@pytest.mark.parametrize(
    ("dtype", "dim", "options", "words"),
    [
        (torch.int8, 32, both_scales(None), "only dynamic scales"),
        (torch.int8, 32, both_scales(1.0), "only dynamic scales"),
        (torch.int8, 32, both_scales(torch.ones(2)), "only dynamic scales"),
        (torch.int8, 32, both_scales(torch.ones(1, 4, 2, 1)), "only dynamic scales"),
        (torch.int8, 32, {"v_scale": None}, "v_scale is missing"),
        (torch.int8, 272, {}, "at most 256"),
        (torch.int8, 32, {"k_rope_cache": torch.zeros(1, 4, 2, 16, dtype=torch.bfloat16)}, "holds whole keys"),
        (torch.int8, 32, {"k_offset": torch.zeros(32)}, r"k_offset has shape \[32\]"),
        (torch.bfloat16, 32, both_scales(None) | {"k_offset": torch.zeros(2, 32)}, "k_offset is given, but"),
        (E4M3, 32, both_scales(torch.ones(1, 4, 2, 1)) | {"k_offset": torch.zeros(2, 32)}, "with block scales"),
    ],
)
def test_what_the_cache_cannot_hold_is_refused(dtype, dim, options, words):
    q, k, v = tokens(1, 4, "cpu", dim)
    stored = dim - 16 * ("k_rope_cache" in options)
    cache = (*(torch.zeros(1, 4, 2, width).to(dtype) for width in (stored, dim)), None, torch.tensor([4]))
    options = {name: torch.ones(1, 4, 2) for name in ("k_scale", "v_scale")} | options
    with pytest.raises((ValueError, NotImplementedError), match=words):
        onchip.append_kv(k, v, *cache, **options)
    with pytest.raises((ValueError, NotImplementedError), match=words):
        onchip.paged_attention(q, *cache, **options)
    assert not as_integers(cache[0]).any()


@pytest.mark.parametrize("dtype", [torch.int8, E4M3], ids=str)
def test_such_keys_cannot_serve_as_values(dtype):
    q, k, v = tokens(1, 4, "cpu")
    call = filled(q, k, v, dtype, k_offset=offset_for(k))
    with pytest.raises(ValueError, match="cannot serve as values"):
        call._replace(v_cache=call.k_cache[..., :64]).run(v_scale=call.options["k_scale"])
    with pytest.raises(ValueError, match="cannot serve as values"):
        onchip.append_kv(k, None, call.k_cache, None, None, call.kv_lens, **call.options | {"v_scale": None})
