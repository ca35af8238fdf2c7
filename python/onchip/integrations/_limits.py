"""What the GPU's kernels take, for the engines, which must refuse a model before they run it."""

from onchip._layout import LARGEST_HEAD_DIM, LATENT_DIMS


def head_dim_problem(dim: int, fp8: bool) -> str | None:
    """Why a cache of this head dim cannot be served, or None. Its rows must be multiples of 16 bytes."""
    step = 16 if fp8 else 8
    if dim % step == 0 and dim <= LARGEST_HEAD_DIM:
        return None
    cache = "an FP8 cache" if fp8 else "a cache"
    return f"the head dim is {dim}; onchip serves {cache} with multiples of {step} up to {LARGEST_HEAD_DIM}"


def latent_problem(dim: int, value_dim: int) -> str | None:
    """Why absorbed MLA cannot be served with these channels of a token and of its value, or None."""
    if (dim, value_dim) in LATENT_DIMS:
        return None
    served = ", ".join(f"{value} + {whole - value}" for whole, value in LATENT_DIMS)
    return f"kv_lora_rank + qk_rope_head_dim is {value_dim} + {dim - value_dim}; onchip serves MLA with {served}"
