"""The first level of drawing: few kinds, since each costs a GPU seconds of compiling, spread over the head dims."""

import itertools
import random

from generated.cases import Kind
from onchip._layout import LATENT_DIMS

USUAL_DIMS = (32, 64, 80, 96, 128, 160, 192, 256)

# A kind takes at most one option of each group, with this chance.
_SCORES = {("float16",): 0.5, ("window",): 0.4, ("chunk",): 0.2, ("softcap",): 0.3, ("alibi",): 0.25}
_SCORES |= {("odd_scale",): 0.12}
_ODD_OUT = {("odd_out",): 0.15}
_CHANCES = {
    "attention": _SCORES | {("dropout",): 0.25, ("mask",): 0.35, ("bias", "float32_bias"): 0.35},
    "fp8": _SCORES | _ODD_OUT | {("mask",): 0.25},
    "int8": _SCORES | _ODD_OUT | {("mask",): 0.25},
    "paged": _SCORES | _ODD_OUT | {("small_pages",): 0.3, ("static_fp8", "dynamic_fp8"): 0.55},
}
CALLS = (*_CHANCES, "append", "merge")


def gpu_kinds(seed):
    """Every pair of the usual head dims, and others with options. Append and merge are not specialised on dims."""
    pairs = [Kind("attention", dim, v_dim) for dim, v_dim in itertools.product(USUAL_DIMS, repeat=2)]
    counts = {"attention": 48, "fp8": 16, "int8": 16, "paged": 20, "append": 12, "merge": 4}
    drawn = [kind for call, count in counts.items() for kind in drawn_kinds(call, count, seed, "cuda")]
    drawn += int8_cache_kinds(8, seed)
    return pairs + drawn + latent_kinds(seed) + halved_kinds(seed) + unusual_kinds(10, seed, "cuda")


def int8_cache_kinds(count, seed):
    rng = random.Random(f"int8 cache {seed}")
    columns = [_dealt(rng, count, group, chance) for group, chance in (_SCORES | _ODD_OUT).items()]
    return [
        Kind("paged", *dims, (*(option for option in dealt if option), "int8_cache"))
        for dims, *dealt in zip(_padded_dims(rng), *columns, strict=False)
    ]


def latent_kinds(seed):
    """Absorbed MLA from each source of keys: plain at the usual dims, and with options at each of its dims."""
    rng, kinds = random.Random(f"latent {seed}"), []
    sources = [("attention",), ("paged",), ("paged", "small_pages"), ("attention", "indices"), ("paged", "indices")]
    columns = [_dealt(rng, 3 * len(sources), group, chance) for group, chance in (_SCORES | _ODD_OUT).items()]
    for (call, *source), dims, *dealt in zip(sources * 3, LATENT_DIMS * len(sources), *columns, strict=True):
        options = [option for option in dealt if option and not (option == "alibi" and "indices" in source)]
        kinds.append(Kind(call, *dims, (*options, *source, "v_in_k")))
    plain = [Kind(call, *LATENT_DIMS[0], (*source, "v_in_k")) for call, *source in sources]
    return list(dict.fromkeys(plain + kinds))


def halved_kinds(seed):
    """The wide heads that Hopper runs on clusters of two CTAs: plain, and with the options that those have."""
    rng, calls = random.Random(f"halved {seed}"), ("attention", "attention", "paged")
    chances = _SCORES | {("dropout", "mask"): 0.8}
    columns = [_dealt(rng, 6, group, chance) for group, chance in chances.items()]
    kinds = [Kind(call, dim, dim) for call in calls for dim in (384, 512)]
    for call, dim, *dealt in zip(calls * 2, (512, 384) * 3, *columns, strict=True):
        allowed = [option for group in _CHANCES[call] for option in group]
        kinds.append(Kind(call, dim, dim, tuple(option for option in dealt if option in allowed)))
    return list(dict.fromkeys(kinds))


def drawn_kinds(call, count, seed, device):
    rng = random.Random(f"{call} {seed}")
    columns = [_dealt(rng, count, group, chance) for group, chance in _chances(call).items()]
    kinds = []
    for padded_dims, *dealt in zip(_padded_dims(rng), *columns, strict=False):
        options = [option for option in dealt if option]
        if device == "cpu" and rng.random() < 0.4:
            options = ["float32", *(option for option in options if option != "float16")]
        step = 1
        if device == "cuda" and call in ("paged", "append"):
            step = 16 if any(option.endswith("_fp8") for option in options) else 8
        dims = (padded - rng.choice([0, rng.randrange(0, 16, step)]) for padded in padded_dims)
        kinds.append(Kind(call, *dims, tuple(options)))
    return list(dict.fromkeys(kinds))


def unusual_kinds(count, seed, device):
    """With wide heads, absorbed MLA, indices or a tree mask: `count` each of attention and of paged attention."""
    rng, kinds = random.Random(f"unusual {seed}"), []
    beside_indices = ("alibi", "dropout", "mask", "bias", "float32_bias")
    for kind in (kind for call in ("attention", "paged") for kind in drawn_kinds(call, count, seed, device)):
        sparsity = rng.choice([(), ("indices",), ("tree",) if kind.call == "paged" else ("indices",)])
        options = [option for option in kind.options if "indices" not in sparsity or option not in beside_indices]
        step = 16 if device == "cuda" and kind.call == "paged" else 1
        wide = [*LATENT_DIMS, (512, 512), (rng.randrange(576, 256, -step), rng.randrange(576, 0, -step))]
        dim, v_dim = rng.choice(wide + [(kind.dim, kind.v_dim)] * 4 * len(sparsity))
        absorbed = ("v_in_k",) if v_dim <= dim and rng.random() < 0.5 else ()
        kinds.append(Kind(kind.call, dim, v_dim, (*options, *sparsity, *absorbed)))
    return kinds


def _chances(call):
    if call == "append":
        return {("float16",): 0.5, ("static_fp8", "dynamic_fp8"): 0.67}
    return _CHANCES.get(call, {("float16",): 0.5})


def _dealt(rng, count, group, chance):
    """Exactly that share of the kinds get an option, so that no seed leaves one out."""
    column = [group[index % len(group)] if index < round(chance * count) else None for index in range(count)]
    rng.shuffle(column)
    return column


def _padded_dims(rng):
    """The rows of a shuffled Latin square: 16 pairs hold every padded dim on both sides, and 256 hold all pairs."""
    dims, v_dims = (rng.sample(range(16, 257, 16), 16) for _ in range(2))
    for shift in itertools.cycle(range(16)):
        yield from zip(dims, v_dims[shift:] + v_dims[:shift], strict=True)
