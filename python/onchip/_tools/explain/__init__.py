"""Where the time of a shape or a model goes."""

import operator
from typing import Any

from onchip._layout import LATENT_DIMS, MOST_TOKENS
from onchip._tools.explain.call import Explanation, Shape, explain_call
from onchip._tools.explain.config import read_model
from onchip._tools.explain.gpus import choose_gpu
from onchip._tools.explain.model import PAGE_SIZE, ModelExplanation, Workload, explain_model
from onchip._tools.files import FilePath

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp8": "fp8", "bfloat16": "bfloat16", "float16": "float16"}


def explain(
    *,
    model: FilePath | None = None,
    batch: int = 1,
    q_len: int | None = None,
    kv_len: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    v_head_dim: int | None = None,
    dtype: Any = "bfloat16",
    causal: bool = False,
    window: int | None = None,
    backward: bool = False,
    page_size: int | None = None,
    fp8_cache: bool = False,
    absorbed: bool = False,
    top_k: int | None = None,
    device: Any = None,
    probe: FilePath | None = None,
) -> Explanation | ModelExplanation:
    """The FLOPs, bytes, bound and floor time of one attention call, or of prefill and decode of a model.

    It needs no GPU. Print the result, or read its fields.

    Args:
        model: A Hugging Face config.json, or its folder. It replaces the heads, head dims and masks.
        q_len, kv_len: Each defaults to the other, or to 4,096. Of a model: the prompt, and the whole context.
        heads, kv_heads, head_dim, v_head_dim: By default 16, `heads`, 128 and `head_dim`.
        dtype: "bfloat16", "float16", or "fp8" for quantised operands. Of a model: that of its weights.
        window: Causal, and a row sees only this many keys before its own.
        page_size: Explain `paged_attention` with such pages; 16 with `fp8_cache`.
        absorbed: MLA with V as the first channels of K. The heads are then by default 16/1 of 576/512.
        top_k: Each query sees only this many keys, which `indices` lists.
        device: A name such as "h100" or "gh200", or "cuda:N"; by default the GPU that is present, or else an H100.
        probe: A file from `onchip probe --json`, whose rates replace the datasheet's in the roofline.
    """
    type_name = DTYPES.get(str(dtype).lower().removeprefix("torch."))
    if type_name is None:
        raise ValueError(f"dtype is {dtype!r}; expected bf16, fp16 or fp8, the types that onchip takes on a GPU")
    batch = _size("batch", batch, 1)
    kv_len = _size("kv_len", kv_len, _size("q_len", q_len, 4096))
    q_len = _size("q_len", q_len, kv_len)
    gpu, probed = choose_gpu(device, probe)

    if model is not None:
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "v_head_dim": v_head_dim}
        sizes |= {"window": window, "page_size": page_size, "top_k": top_k}
        for name, value in (sizes | {"backward": backward or None, "absorbed": absorbed or None}).items():
            if value is not None:
                raise ValueError(f"{name} describes one attention call; it does not go with a model")
        if q_len > kv_len:
            raise ValueError(f"q_len is {q_len}; a model's prompt must be within its context, kv_len {kv_len}")
        load = Workload(batch=batch, q_len=q_len, kv_len=kv_len, dtype=type_name, fp8_cache=bool(fp8_cache))
        return explain_model(read_model(model), load, gpu, probed)

    if absorbed and head_dim is None:
        head_dim, v_head_dim = LATENT_DIMS[0][0], LATENT_DIMS[0][1] if v_head_dim is None else v_head_dim
    heads, head_dim = _size("heads", heads, 16), _size("head_dim", head_dim, 128)
    shape = Shape(
        batch=batch,
        q_len=q_len,
        kv_len=kv_len,
        heads=heads,
        kv_heads=_size("kv_heads", kv_heads, 1 if absorbed else heads),
        head_dim=head_dim,
        v_head_dim=_size("v_head_dim", v_head_dim, head_dim),
        dtype=type_name,
        causal=bool(causal) or window is not None,
        window=None if window is None else _size("window", window, 0, least=0),
        backward=bool(backward),
        page_size=_size("page_size", page_size, PAGE_SIZE if fp8_cache else 0),
        fp8_cache=bool(fp8_cache),
        absorbed=bool(absorbed),
        top_k=_size("top_k", top_k, 0),
    )
    if shape.page_size and shape.backward:
        raise ValueError("attention over a paged cache has no backward pass")
    if shape.page_size and shape.dtype == "fp8":
        raise ValueError("dtype is fp8, but queries over a paged cache are 16-bit; ask for an FP8 cache instead")
    return explain_call(shape, gpu, probed)


def _size(name: str, value: Any, default: int, least: int = 1) -> int:
    if value is None:
        return default
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if not least <= operator.index(value) <= MOST_TOKENS:
        raise ValueError(f"{name} is {value}; expected {least} to {MOST_TOKENS}")
    return operator.index(value)
