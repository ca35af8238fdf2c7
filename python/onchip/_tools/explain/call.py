"""Asks the library's cost model about one call."""

from dataclasses import dataclass
from typing import Any

from onchip import _core
from onchip._arguments import Gradients, Inputs, Options, Pages
from onchip._layout import Layout
from onchip._tools.explain.counts import beyond_cost_model, count
from onchip._tools.explain.gpus import DATASHEETS, Gpu, Rates, rates_of
from onchip._tools.explain.roofline import Roofline, describe_bound, describe_gpu, roofline
from onchip._tools.explain.shape import Shape, Sizes
from onchip._tools.text import aligned, amount, duration

__all__ = ["Explanation", "Plan", "Shape", "Sizes", "explain_call"]

# A smaller loss is not worth a reader's attention.
NOTABLE_WASTE = 0.1
# Below this floor, launch latency takes as long as the work.
SHORT_SECONDS = 5e-6


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The fields are those of onchip_explanation in onchip.h."""

    predicted_seconds: float
    kernel: str
    tile_rows: int
    tile_keys: int
    packed_heads: int
    splits: int
    shared_bytes: int
    registers: int
    tiles: int
    waves: float
    padded_waste: float
    masked_waste: float
    last_wave_waste: float
    streamed_bytes: float
    fits_l2: bool

    @property
    def largest_loss(self) -> tuple[float, str, str]:
        """The largest waste: its share, its description, and what would reduce it."""
        padded, masked, idle = self.padded_waste, self.masked_waste, self.last_wave_waste
        losses = [
            (idle, f"last wave: {idle:.0%} idle", f"more tiles than these {self.tiles:,}, as from a larger batch"),
            (padded, f"padding: {padded:.0%} of products", "lengths and head dims that fill the tiles"),
            (masked, f"masked: {masked:.0%} of products", f"rows that see many more keys than {self.tile_keys}"),
        ]
        # Decode is bound by memory, so only idle SMs cost it time.
        return losses[0] if self.kernel == "decode" else max(losses)

    def fields(self) -> dict[str, str]:
        tile = f"{self.kernel}, {self.tile_rows} rows x {self.tile_keys} keys a step"
        tile += f", {self.packed_heads} heads a tile (GQA packing)" if self.packed_heads > 1 else ""
        splits = f"; each unit of work is split {self.splits} ways" if self.splits > 1 else ""
        streams = "Q, dO and dQ" if self.kernel == "backward" else "K and V"
        fit = "stay in L2" if self.fits_l2 else "do not stay in L2"
        waste = f"{self.masked_waste:.1%} of products masked, {self.padded_waste:.1%} padding"
        return {
            "kernel": tile,
            "on chip": f"{self.shared_bytes // 1024} KiB of shared memory, up to {self.registers} registers a thread",
            "tiles": f"{self.tiles:,} in {self.waves:.2f} waves{splits}",
            "waste": f"{waste}; {self.last_wave_waste:.1%} of the time idle in the last wave",
            "L2": f"{streams} of one KV head, {amount(self.streamed_bytes, 'B')}, {fit}",
            "predicted": duration(self.predicted_seconds),
        }


@dataclass(frozen=True, kw_only=True)
class Explanation(Roofline):
    unfused_hbm_bytes: float
    shape: Shape
    gpu: Gpu
    rates: Rates
    plan: Plan | None  # None unless the GPU is a Hopper and the cost model covers the shape
    advice: str

    def fields(self) -> dict[str, str]:
        traffic = f"{amount(self.hbm_bytes, 'B')} fused"
        if self.hbm_bytes > 1.01 * self.least_hbm_bytes:
            traffic += f" ({amount(self.least_hbm_bytes, 'B')} if each byte moved once)"
        no_plan = {"predicted": "only the floor: the cost model is for Hopper"}
        if self.gpu.is_hopper:
            no_plan = {"predicted": f"only the floor: the cost model does not cover {beyond_cost_model(self.shape)}"}
        return {
            "shape": str(self.shape),
            "GPU": describe_gpu(self.gpu, self.rates),
            "work": amount(self.flops, "FLOP"),
            "HBM": f"{traffic}, {amount(self.unfused_hbm_bytes, 'B')} unfused",
            "intensity": describe_bound(self),
            "floor": duration(self.floor_seconds),
            **(self.plan.fields() if self.plan else no_plan),
        }

    def __str__(self) -> str:
        return f"{aligned(self.fields())}\n\n{self.advice}"


def explain_call(shape: Shape, gpu: Gpu, probed: Gpu | None = None) -> Explanation:
    rates = rates_of(gpu, probed, shape.dtype)
    if beyond_cost_model(shape):
        flops, least, unfused = count(shape)
        moved, plan = least, None
    else:
        found = _ask(shape, gpu if gpu.is_hopper else DATASHEETS["h100"])
        flops, least, moved, unfused = map(found.pop, ("flops", "least_hbm_bytes", "hbm_bytes", "unfused_hbm_bytes"))
        plan = Plan(**found) if gpu.is_hopper else None
    work = roofline(flops, least, moved if plan else least, rates)
    advice = _advise(shape, work, plan, gpu)
    return Explanation(
        **vars(work), unfused_hbm_bytes=unfused, shape=shape, gpu=gpu, rates=rates, plan=plan, advice=advice
    )


def _advise(shape: Shape, work: Roofline, plan: Plan | None, gpu: Gpu) -> str:
    if work.least_hbm_bytes > gpu.memory_bytes:
        size = amount(work.least_hbm_bytes, "B")
        return f"Its tensors, {size}, do not fit in {gpu.memory_gb:.3g} GB: split the batch or the sequence among GPUs."
    if work.floor_seconds < SHORT_SECONDS:
        return "Launch latency limits this shape, which is too small to fill the GPU: a larger batch would help."
    if shape.top_k or shape.absorbed:
        return _advise_on_absorbed_or_sparse(shape, work)
    if work.bound == "memory":
        if shape.q_len * shape.heads >= shape.kv_len * shape.kv_heads:
            return "Memory limits this shape, as rows see few keys: only faster memory or narrower types would help."
        narrower = "" if shape.fp8_cache or shape.dtype == "fp8" else "an FP8 cache, "
        return (
            f"Reading K and V from memory limits this shape: {narrower}fewer KV heads or shared prefixes would help, "
            "and more queries a sequence would cost little."
        )
    if plan and plan.largest_loss[0] > NOTABLE_WASTE:
        _, cause, remedy = plan.largest_loss
        return f"Compute limits this shape, and the plan loses some of it ({cause}): {remedy} would help."
    lacks_fp8 = shape.backward or shape.page_size or beyond_cost_model(shape)
    cheaper = " or FP8" if gpu.fp8_flops and shape.dtype != "fp8" and not lacks_fp8 else ""
    return f"Compute limits this shape, so faster memory would not help: only fewer scores (a window){cheaper} would."


def _advise_on_absorbed_or_sparse(shape: Shape, work: Roofline) -> str:
    fewer = "a smaller top_k" if shape.top_k else "sparse attention"
    if work.bound == "memory":
        remedy = fewer if shape.fp8_cache or shape.backward else f"an FP8 cache or {fewer}"
        return f"Memory limits this shape: {remedy} would help, and more heads a GPU would cost little."
    if shape.absorbed and not shape.top_k and shape.q_len == shape.kv_len:
        return "Compute limits this shape: a whole prompt takes fewer FLOPs on expanded heads."
    return f"Compute limits this shape, so an FP8 cache would not help: only fewer heads a GPU or {fewer} would."


def _tensor(dtype: str, *sides: int) -> Layout:
    return Layout(0, dtype, 0, sides, (0,) * len(sides))


def _ask(shape: Shape, gpu: Gpu) -> dict[str, Any]:
    dtype = shape.io_dtype
    dims = (shape.head_dim, shape.v_head_dim)
    q, out = (_tensor(dtype, shape.batch, shape.q_len, shape.heads, dim) for dim in dims)
    options = Options(causal=shape.causal, window_left=shape.window, chunk=shape.chunk, max_seqlen_k=shape.kv_len)
    if shape.page_size:
        width = -(-shape.kv_len // shape.page_size)
        cache_dtype = "float8_e4m3fn" if shape.fp8_cache else dtype
        k, v = (_tensor(cache_dtype, width, shape.page_size, shape.kv_heads, dim) for dim in dims)
        pages = Pages(_tensor("int32", shape.batch, width), _tensor("int32", shape.batch))
        return _core.explain_paged(Inputs(q, k, v), options, pages, out, gpu)
    k, v = (_tensor(dtype, shape.batch, shape.kv_len, shape.kv_heads, dim) for dim in dims)
    if shape.dtype == "fp8":
        options["quantized_shapes"] = (*q.shape, *k.shape, *v.shape)
    lse = _tensor("float32", shape.batch, shape.heads, shape.q_len) if shape.backward else None
    gradients = Gradients(d_out=out, d_q=q, d_k=k, d_v=v) if shape.backward else None
    return _core.explain(Inputs(q, k, v), options, out, lse, gradients, gpu)
