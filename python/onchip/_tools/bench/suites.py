"""The named lists of cases."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from onchip._tools.bench.cases import Case, Mask, Measure, Pattern, Scales, Variant, dense

GRID_TOKENS = 16384
GRID_WIDTH = 2048  # heads * head_dim
FULL_THEN_CAUSAL = (False, True)
SCALES: tuple[Scales, ...] = ("static", "dynamic")
MIXED_LENGTHS = (97, 4100, 811, 33, 2500, 1290, 6000, 420, 133, 1000)
# Both sum to 12,288, so that FlexAttention compiles once for the two.
CHAT_LENGTHS = (212, 845, 96, 1530, 388, 671, 154, 1102, 59, 493, 2048, 277, 730, 341, 918, 125, 1264, 566, 183, 286)
LONG_LENGTHS = (7350, 1210, 3728)


def grid(lengths: tuple[int, ...], head_dims: tuple[int, ...] = (64, 128, 256)) -> list[Case]:
    return [
        dense(round(GRID_TOKENS / length), length, GRID_WIDTH // head_dim, head_dim, causal=causal)
        for head_dim in head_dims
        for causal in FULL_THEN_CAUSAL
        for length in lengths
    ]


def grouped(batch: int, length: int) -> Case:
    """A causal layer shaped like Llama 3 8B's."""
    return dense(batch, length, 32, 128, causal=True, kv_heads=8)


def packed(lengths: tuple[int, ...]) -> Case:
    return replace(grouped(len(lengths), max(lengths)), packed=lengths)


def short_queries(batch: int, q_len: int, kv_len: int) -> Case:
    # Not causal, because PyTorch would align the first query with the first key.
    return replace(grouped(batch, kv_len), q_len=q_len, causal=False)


def measuring(measure: Measure, cases: Iterable[Case]) -> list[Case]:
    return [replace(case, measure=measure) for case in cases]


def matching(cases: Iterable[Case], pattern: re.Pattern[str]) -> list[Case]:
    return [case for case in cases if pattern.search(case.label)]


def unusual_shapes() -> list[Case]:
    odd_dims = [
        replace(dense(4, 4096, 16, head_dim, causal=causal), v_head_dim=v_head_dim)
        for head_dim, v_head_dim in ((80, 80), (96, 96), (192, 192), (192, 128))
        for causal in FULL_THEN_CAUSAL
    ]
    halves = [replace(dense(4, 4096, 16, 128, causal=causal), dtype="float16") for causal in FULL_THEN_CAUSAL]
    # Each holds 256 MiB or more of keys and values, so that L2 cannot serve them.
    long_keys = [(8, 1, 8192), (1, 16, 131072), (1, 128, 65536), (2, 512, 32768)]
    return [*odd_dims, *halves, *(short_queries(*sizes) for sizes in long_keys)]


def paged(*parts: tuple[int, int, int], heads: tuple[int, int] = (32, 8), head_dim: int = 128, page: int = 16) -> Case:
    """Each part is (sequences, queries, keys)."""
    counts, q_lens, kv_lens = zip(*parts, strict=True)
    whole = dense(sum(counts), max(kv_lens), heads[0], head_dim, causal=True, kv_heads=heads[1])
    return replace(whole, q_len=max(q_lens), page_size=page, mix=parts if len(parts) > 1 else ())


def in_int8(case: Case) -> Case:
    return replace(case, cache_scales="dynamic", int8_cache=True)


def decode_cases() -> list[Case]:
    short, long, many = paged((1, 1, 4096)), paged((1, 1, 131072)), paged((64, 1, 4096))
    uneven = paged((1, 1, 65536), (63, 1, 1024))
    recorded = [
        *(short, long, paged((8, 1, 8192)), many, paged((256, 1, 1024))),
        *(replace(many, page_size=page) for page in (1, 256)),
        *(paged((64, 4, 4096)), paged((16, 1, 4096), heads=(32, 32)), uneven),
    ]
    # These caches hold about 200 MiB, so little that launch and the split-KV combine are a large share of the time.
    groups = [
        paged((13, 1, 4096), heads=(64, 8)),
        paged((25, 1, 4096), heads=(28, 4)),
        paged((50, 1, 4096), heads=(32, 2)),
        paged((50, 1, 8192), heads=(8, 1)),
        *(paged((100, 1, 4096), heads=(heads, 1)) for heads in (32, 64)),
    ]
    groups += [paged((70, 1, 5800), heads=(64, 1)), paged((64, 4, 4096), heads=(64, 8))]
    odd_batches = [paged(sizes) for sizes in ((3, 1, 17777), (17, 1, 3100), (133, 1, 400), (67, 1, 4001))]
    return [
        *recorded,
        *groups,
        *odd_batches,
        paged((128, 1, 4096), head_dim=64),
        paged((32, 1, 4096), heads=(16, 8), head_dim=256),
        *(replace(many, cache_scales=scales) for scales in SCALES),
        *(replace(in_int8(many), k_offset=k_offset) for k_offset in (False, True)),
        *(replace(case, deterministic=True) for case in (short, long, many, uneven)),
        replace(paged((64, 1, 32768 + 512)), shared_keys=32768),
    ]


def serving_cases() -> list[Case]:
    prefill, step = paged((2, 8192, 8192)), paged((256, 1, 1024))
    prefills = [
        *(prefill, paged((16, 1024, 1024)), paged((4, 512, 16384))),
        *(replace(prefill, page_size=page) for page in (1, 256)),
        *(replace(prefill, cache_scales=scales) for scales in SCALES),
    ]
    prefills += [replace(prefills[2], cache_scales="static"), in_int8(prefill)]
    trees = [replace(paged((batch, 16, 4096), heads=(heads, 8)), tree=True) for heads in (32, 64) for batch in (4, 32)]
    mixed = [
        paged((64, 1, 4096), (1, 2048, 8192)),
        paged((4, 512, 512), (128, 1, 1024)),
        paged((8, 1, 8192), (1, 128, 4096)),
        paged((32, 4, 4096), (2, 1024, 4096)),
    ]
    appends = [replace(case, cache_scales=scales) for scales in (None, "dynamic") for case in (step, prefill)]
    appends += [in_int8(step), in_int8(prefill)]
    return [*prefills, *trees, *mixed, *measuring("append", appends)]


def mla_cases() -> list[Case]:
    def latent(*parts: tuple[int, int, int], heads: int, page: int = 64) -> Case:
        return replace(paged(*parts, heads=(heads, 1), head_dim=576, page=page), v_head_dim=512, absorbed=True)

    sizes = [(16, 1), (64, 1), (128, 1), (128, 2)]
    decode = [*(latent((128, q_len, 4096), heads=heads) for heads, q_len in sizes), latent((4, 1, 32768), heads=16)]
    prefill = [replace(latent((1, 4096, 32768), heads=heads, page=0), causal=False) for heads in (64, 128)]
    fp8 = [replace(latent((128, 2, 16384), heads=heads), cache_scales="latent") for heads in (64, 128)]
    others = [
        *(latent((1, 1, 65536), (63, 1, 4000), heads=heads) for heads in (16, 128)),
        latent((128, 1, 4096), heads=16, page=1),
        replace(decode[0], deterministic=True),
        replace(latent((128, 1, 4096), heads=32), head_dim=320, v_head_dim=256),
        latent((1, 512, 8192), heads=128),
    ]
    return [*decode, *(replace(case, top_k=2048) for case in (*prefill, *fp8)), *others]


# What Hopper, too, runs on `mma.sync`.
WIDE_HEADS = [dense(1, 8192, 32, 512, causal=True, kv_heads=4), dense(1, 8192, 8, 512, causal=False)]
SPARSE_LATENT = replace(
    dense(1, 8192, 128, 576, causal=False, kv_heads=1), v_head_dim=512, absorbed=True, q_len=512, top_k=2048
)


def layer(batch: int, length: int, heads: int, kv_heads: int, head_dim: int) -> Case:
    return dense(batch, length, heads, head_dim, causal=True, kv_heads=kv_heads)


def model_cases() -> list[Case]:
    layers = {
        "DeepSeek V3": replace(layer(2, 4096, 32, 32, 192), v_head_dim=128),  # a quarter of its heads
        "gpt-oss": replace(layer(2, 8192, 64, 8, 64), window=128),
        "Gemma 3 27B": replace(layer(2, 8192, 32, 16, 128), window=1024),
        "Gemma 3 12B": replace(layer(2, 8192, 16, 8, 256), window=1024),
        "Gemma 2 27B": replace(layer(2, 8192, 32, 16, 128), softcap=50.0),
        "Qwen3.5": layer(1, 8192, 16, 2, 256),
        "Llama 3 70B": layer(1, 4096, 8, 1, 128),  # an eighth of its heads
        "Llama 3 8B": packed(MIXED_LENGTHS),
    }
    cases = [replace(case, model=model) for model, case in layers.items()]
    return [*cases, *measuring("backward", cases)]


def model_variant_cases() -> list[Case]:
    """Two layers of each kind in `model_cases`, in its order."""
    layers = [
        ("Kimi K2", replace(layer(1, 3000, 64, 64, 192), v_head_dim=128)),
        ("DeepSeek V2 Lite", replace(layer(1, 10240, 16, 16, 192), v_head_dim=128)),
        ("gpt-oss", replace(layer(1, 20000, 16, 2, 64), window=128)),  # a quarter of its heads
        ("GPT-Neo 125M", replace(layer(16, 2048, 12, 12, 64), window=256)),
        ("Mistral 7B", replace(layer(1, 12000, 32, 8, 128), window=4096)),
        ("Gemma 3 27B", replace(layer(6, 3072, 16, 8, 128), window=1024)),  # half of its heads
        ("Gemma 3 4B", replace(layer(4, 4096, 8, 4, 256), window=1024)),
        ("Gemma 3 1B", replace(layer(2, 16384, 4, 1, 256), window=512)),
        ("Gemma 2 27B", replace(layer(6, 1500, 32, 16, 128), softcap=50.0)),
        ("Gemma 2 9B", replace(layer(2, 4096, 16, 8, 256), softcap=50.0)),
        ("Qwen3-Next", layer(4, 2048, 16, 2, 256)),
        ("Gemma 3 4B", layer(1, 12000, 8, 4, 256)),
        ("Llama 3 405B", layer(1, 8192, 16, 1, 128)),  # an eighth of its heads
        ("Qwen2.5 7B", layer(2, 3000, 7, 1, 128)),  # a quarter of its heads
        *(("Qwen2.5 7B", replace(packed(x), heads=28, kv_heads=4)) for x in (CHAT_LENGTHS, LONG_LENGTHS)),
    ]
    cases = [replace(case, model=model) for model, case in layers]
    return [*cases, *measuring("backward", cases)]


def mask_cases() -> list[Case]:
    plain = dense(2, 8192, 16, 128, causal=False)
    masks: tuple[Mask, ...] = ("documents", "prefix LM", "neighbourhood")
    others: tuple[Pattern, ...] = ("dense mask", "bias", "learned bias")
    cases = [replace(plain, pattern="prepared mask", mask=mask) for mask in masks]
    cases += [replace(plain, pattern=pattern) for pattern in others]
    return [*cases[:-1], *measuring("backward", cases)]


FUNCTION_CASES = [replace(dense(2, 8192, 16, 128, causal=False), function=name) for name in get_args(Variant)]
RING = replace(dense(1, 131072, 8, 128, causal=True), ranks=8)
CPU_SHAPES = [
    *(dense(1, 2048, 8, 128, causal=causal) for causal in FULL_THEN_CAUSAL),
    dense(8, 197, 12, 64, causal=False),
    dense(1, 1024, 16, 64, causal=True, kv_heads=4),
]
CPU_CASES = [replace(case, dtype="float32") for case in CPU_SHAPES]
# Each length is about 1.64 times the last. None is a multiple of 16, so none fills its last tile.
UNTILED = grid((259, 421, 701, 1131, 1850, 3035, 4990, 8187), head_dims=(64, 80, 96, 128, 192, 256))
SURVEYS = {"lengths": UNTILED, "lengths-backward": measuring("backward", UNTILED)}

GPU_SUITES = {
    "forward": [*grid((512, 1024, 4096, 16384)), grouped(2, 8192)],
    "ragged": grid((197, 1000, 3001, 7777)),
    "sparse": [
        packed(MIXED_LENGTHS),
        packed((32,) * 512),
        *(replace(grouped(1, 16384), window=window) for window in (128, 1024)),
    ],
    "shapes": unusual_shapes(),
    "backward": measuring("backward", [*grid((1024, 4096, 16384)), grouped(2, 8192)]),
    "models": model_cases(),
    "model-variants": model_variant_cases(),
    "host": measuring("host", [dense(1, 128, 8, 128, causal=True), short_queries(1, 1, 4096)]),
    "fp8": [replace(case, fp8=True) for case in grid((4096, 16384), head_dims=(128, 256))],
    "fp8-d64": [replace(case, fp8=True) for case in grid((4096, 16384), head_dims=(64,))],
    "int8": [replace(case, int8=True) for case in grid((4096, 16384), head_dims=(64, 128))],
    "decode": decode_cases(),
    "serving": serving_cases(),
    "mla": mla_cases(),
    "wide": [*WIDE_HEADS, paged((32, 1, 4096), heads=(32, 4), head_dim=512)],
    "wide-backward": measuring("backward", [*WIDE_HEADS, SPARSE_LATENT]),
    "mma": [*grid((1024, 4096, 16384)), paged((64, 1, 4096)), paged((1, 1, 131072))],
    "mma-backward": measuring("backward", grid((1024, 4096, 16384))),
    "masks": mask_cases(),
    "functions": FUNCTION_CASES,
    "functions-backward": measuring("backward", FUNCTION_CASES),
    "ring": [RING, replace(RING, measure="backward")],
    **SURVEYS,
}
CPU_SUITES = {"cpu": CPU_CASES, "cpu-backward": measuring("backward", CPU_CASES)}
SUITES = GPU_SUITES | CPU_SUITES
# The field of a case that each kind of sweep varies.
SWEEP_AXES = {"length": "kv_len", "batch": "batch", "head-dim": "head_dim"}


def axis_of(suite: str) -> str | None:
    """Of a sweep, which is named like "forward by length"; None for any other suite."""
    axis = suite.partition(" by ")[2]
    return axis if axis in SWEEP_AXES else None


def is_survey(suite: str) -> bool:
    """Surveys and sweeps look for slow cases among many, so they time few entrants and record each plan."""
    return suite in SURVEYS or axis_of(suite) is not None
