"""The second level of drawing: all that kernels take at run time. The first of each choice is the simplest."""

import functools

from hypothesis import strategies as st

import layouts
import masks
from generated.cases import Cache, Case, Pattern, Rotary
from generated.inputs import HAZARDS, PATTERNS

# The most scores, and the most elements of one tensor, that a case may have.
_ROOM = {"cpu": (100_000, 250_000), "cuda": (3_000_000, 4_000_000)}
_BLOCKS = (16, 32, 48, 64, 80, 96, 128, 192)  # the rows and keys that tiles have


@functools.cache
def _one_of(*choices):
    return st.sampled_from(choices)


@functools.cache
def _between(low, high):
    """Hypothesis favours the low end of a long range, so that is drawn as an eighth and a place in it."""
    numbers = range(low, high + 1)
    if len(numbers) <= 80:
        return st.sampled_from(numbers)
    eighth = len(numbers) // 8
    places = _between(0, 7), st.integers(0, eighth)
    return st.builds(lambda part, place: min(low + part * eighth + place, high), *places)


def _sometimes(draw, one_in):
    return draw(_between(1, one_in)) == one_in


_TINY = _one_of(1, 2, 3, 0, 4, 5, 7, 8, 15, 16, 17)
_EDGE = st.builds(lambda block, count, over: block * count + over, _one_of(*_BLOCKS), _between(1, 4), _one_of(0, 1, -1))
_MEDIUM = st.one_of(_between(1, 700), _EDGE)
_ANY = st.one_of(_TINY, _between(1, 700), _EDGE)

# KV heads, and the query heads of each.
_HEADS = _one_of(1, 2, 3, 4, 8), _one_of(1, 2, 4, 1, 3, 5, 7, 8, 16, 40, 71)
_LATENT_HEADS = _one_of(1, 1, 1, 2, 3), _one_of(16, 128, 64, 1, 5, 20, 65, 96)

# The sequences of a batch, their queries and their keys.
_REGIMES = {
    "any": (_between(1, 5), _ANY, _ANY),
    "several tiles": (_between(1, 3), _MEDIUM, _MEDIUM),
    "many steps": (_between(1, 2), _between(200, 700), _between(260, 900)),
    "long rows": (_between(1, 2), _between(150, 600), _between(1600, 2700)),
    "split keys": (_between(1, 3), st.one_of(_TINY, _between(1, 140)), _between(1000, 9000)),
    "split queries": (_between(1, 2), _between(800, 3000), st.one_of(_TINY, _between(1, 260))),
    "many sequences": (_between(33, 70), _between(0, 40), _between(0, 150)),
}
_SERVING = _REGIMES | {
    "decode": (_between(1, 9), st.just(1), st.one_of(_ANY, _between(1, 3000))),
    "speculate": (_between(1, 9), _between(1, 9), st.one_of(_ANY, _between(1, 3000))),
    "mixed": (_between(2, 6), st.one_of(_TINY, _TINY, _MEDIUM), _between(600, 2000)),
    "many decode": (_between(30, 70), _between(1, 2), _between(0, 700)),
}


@st.composite
def cases(draw, kind, device):
    fields = _shape(draw, kind, device)
    fields["seed"] = draw(_between(0, 999_999))
    fields["layouts"] = tuple(draw(_one_of("contiguous", "padded", *layouts.LAYOUTS)) for _ in range(4))
    fields["int64"] = _sometimes(draw, 4)
    if draw(st.booleans()):
        fields["hazards"] = tuple(hazard for hazard in HAZARDS if _sometimes(draw, 4))
    if kind.call in ("paged", "append"):
        fields["cache"] = _cache(draw, kind)
    if kind.call == "append" and kind.dim > 1 and not _sometimes(draw, 4):
        pairs = draw(st.one_of(st.just(kind.dim // 2), _between(1, kind.dim // 2)))
        fields["rotary"] = Rotary(pairs, *(draw(st.booleans()) for _ in range(3)))
    if kind.call in ("attention", "fp8", "int8", "paged"):
        fields |= _scores(draw, kind, max(fields["kv_lens"])) | _running(draw, kind, fields["margins"] is not None)
    if kind.call == "attention" and not fields.get("out"):
        fields |= _gradients(draw)
        if "indices" in kind and device == "cuda" and fields["deterministic"]:
            fields["wanted"] = ()  # the GPU refuses that backward pass
    return Case(kind, **fields)


def _shape(draw, kind, device):
    regimes = _SERVING if kind.call in ("paged", "append") else _REGIMES
    count, queries, keys = regimes[draw(_one_of(*regimes))]
    count = draw(count)
    dense_only = "mask" in kind or "bias" in kind or "float32_bias" in kind
    packed = not dense_only and draw(st.booleans())

    def lengths(each, ragged):
        """A long batch repeats seven lengths, which leaves less to draw and to shrink."""
        few = [draw(each) for _ in range(min(count, 7) if ragged else 1)]
        return [few[index % len(few)] for index in range(count)]

    q_lens, kv_lens = lengths(queries, packed), lengths(keys, packed or regimes is _SERVING)
    if regimes is _SERVING:  # new tokens are in the cache, unless the sequence only pads the batch
        kv_lens = [kv_len and max(kv_len, q_len) for q_len, kv_len in zip(q_lens, kv_lens, strict=True)]
    elif _sometimes(draw, 5):
        kv_lens = q_lens
    heads = _LATENT_HEADS if "v_in_k" in kind and device == "cuda" else _HEADS
    sides = {"kv_heads": draw(heads[0]), "group": draw(heads[1])}
    sides |= {"count": count, "q_len": max(q_lens), "kv_len": max(kv_lens)}
    _fit(sides, max(kind.dim, kind.v_dim), *_ROOM[device])
    q_lens = tuple(min(length, sides["q_len"], sides["kv_len"] if regimes is _SERVING else length) for length in q_lens)
    kv_lens = tuple(min(length, sides["kv_len"]) for length in kv_lens)
    return {
        "q_lens": q_lens[: sides["count"]],
        "kv_lens": kv_lens[: sides["count"]],
        "margins": (draw(_one_of(0, 0, 3, 131)), draw(_one_of(0, 0, 2, 150))) if packed else None,
        "kv_heads": sides["kv_heads"],
        "group": sides["group"],
    }


def _fit(sides, dim, most_scores, most_elements):
    """Cuts heads before sequences, and lengths last."""
    while True:
        kv_heads, group, count, q_len, kv_len = sides.values()
        rows, keys = count * kv_heads * group * q_len, count * kv_heads * kv_len
        if keys * dim > most_elements:
            names = ["kv_heads", "count", "kv_len"]
        elif rows * dim > most_elements or rows * kv_len > most_scores:
            names = [*sorted(["kv_heads", "group"], key=sides.get, reverse=True), "count", "q_len"]
        else:
            return
        name = next(name for name in names if sides[name] > 1)
        sides[name] = sides[name] * 2 // 3


def _scores(draw, kind, keys):
    reach = st.one_of(_TINY, _EDGE, _between(0, max(keys, 1)))
    left, right = draw(reach) if "window" in kind else None, draw(reach) if _sometimes(draw, 5) else None
    fields = {
        "causal": draw(st.booleans()),
        "window": None if left is right is None else (left, right),
        "scale": draw(_one_of(-0.1, 0.0, -0.02) if "odd_scale" in kind else _one_of(None, None, None, 0.03, 0.25)),
        "sinks": _sometimes(draw, 4),
        "poison": draw(_one_of(None, None, None, "bounds", "mask", "all")),
    }
    if "chunk" in kind:
        fields["chunk"] = max(draw(reach), 1)
    if "softcap" in kind:
        fields["softcap"] = draw(_one_of(30.0, 5.0, 1.0, 50.0, 1000.0))
    if "alibi" in kind:
        fields["alibi"] = draw(_one_of("head", "sequence"))
    if "dropout" in kind:
        fields["dropout"] = draw(_one_of(0.1, 0.5, 0.9))
    if "indices" in kind:
        fields["top_k"] = draw(reach)
    if "mask" in kind:
        fields["mask"] = _pattern(draw, prepared=_sometimes(draw, 3))
    if "bias" in kind or "float32_bias" in kind:
        fields["bias"] = _pattern(draw, lowest=_sometimes(draw, 3))
    return fields


def _pattern(draw, **fields):
    sides = draw(_one_of("bhqk", "qk", "bk", "bqk", "hqk", "bhk", "k", "bhq", "h"))
    return Pattern(draw(_one_of(*PATTERNS)), sides, draw(_one_of(None, None, *masks.LAYOUTS)), **fields)


def _running(draw, kind, packed):
    fields = {
        "deterministic": _sometimes(draw, 4),
        "max_multiprocessors": draw(_one_of(None, 1, 2, 3, 7, None, 30)),
        "hint": draw(_one_of(None, 100, 20, 300)) if packed or kind.call == "paged" else None,
        "two_steps": bool(kind.precision) and draw(st.booleans()),
    }
    if "odd_out" in kind or _sometimes(draw, 8 if kind.call == "attention" else 3):
        # Where rows could be aligned, an output that is not would take other kernels; so would float32 in 8 bits.
        usable = layouts.LAYOUTS if kind.v_dim % 8 else layouts.READABLE_ON_GPU
        fields["out"] = draw(_one_of(*(layouts.UNREADABLE_ON_GPU if "odd_out" in kind else usable)))
        fields["float32_out"] = not (kind.precision and "float16" in kind) and draw(st.booleans())
    return fields


def _gradients(draw):
    fields = {"d_lse": _sometimes(draw, 3), "loss_scale": draw(_one_of(0, 0, 0, 10, 16, -10))}
    if _sometimes(draw, 6):
        fields["wanted"] = (draw(_one_of(*"qkv")), *(name for name in ("sinks", "bias") if draw(st.booleans())))
    return fields


def _cache(draw, kind):
    """The GPU gathers the rows of pages whose size is no multiple of 4, with other kernels."""
    small, large = (1, 2, 3, 7, 30), (16, 4, 8, 24, 64, 100, 256, None)
    sizes = (
        small + large if kind.call == "append" or kind.has_scaled_cache else small if "small_pages" in kind else large
    )
    fields = {"page_size": draw(_one_of(*sizes)), "layout": draw(_one_of(*layouts.READABLE_ON_GPU))}
    if kind.has_scaled_cache:
        fields |= {"scales": draw(_one_of("head", "one", "sequence")), "exact_scales": not _sometimes(draw, 3)}
    if kind.call == "paged":
        fields |= {"shared_tokens": draw(_one_of(0, 100, 600, 1100, 2100)), "share_prefixes": draw(st.booleans())}
    return Cache(**fields)
