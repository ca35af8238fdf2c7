"""Prefill and decode of a whole model on one GPU."""

from dataclasses import dataclass, replace

from onchip._tools.explain.call import Explanation, Shape, explain_call
from onchip._tools.explain.config import Model
from onchip._tools.explain.counts import count, scores_of_a_head, token_bytes
from onchip._tools.explain.gpus import Gpu, Rates, rates_of
from onchip._tools.explain.layers import Layers, expansion_parameters
from onchip._tools.explain.roofline import Roofline, describe_bound, describe_gpu, roofline
from onchip._tools.text import aligned, amount, duration, figure

PAGE_SIZE = 16
# The cost model limits the size of a call. Tokens a second have levelled off long before this batch size.
MOST_SEQUENCES = 16384


@dataclass(frozen=True, kw_only=True)
class Workload:
    batch: int
    q_len: int  # of prefill
    kv_len: int
    dtype: str  # of the weights
    fp8_cache: bool


@dataclass(frozen=True, kw_only=True)
class Phase(Roofline):
    """One pass through all layers."""

    tokens_per_second: float  # at the floor time
    weight_bytes: float  # of the weights that the pass reads
    attention_flops: float
    attention_bytes: float
    indexer_flops: float  # of the scores by which sparse layers choose their keys
    indexer_bytes: float
    attention: tuple[Explanation, ...]  # of one layer of each kind, in the order of the model's `layers`

    def fields(self, title: str, what: str, layers: tuple[Layers, ...]) -> dict[str, str]:
        work = f"{amount(self.flops, 'FLOP')} and {amount(self.least_hbm_bytes, 'B')}"
        shares = f"{self.attention_flops / self.flops:.1%} and {self.attention_bytes / self.least_hbm_bytes:.1%}"
        ceiling = f"at most {figure(self.tokens_per_second)} tokens a second"
        fields = {
            title: what,
            f"{title} work": f"{work}, of which attention has {shares}",
            f"{title} intensity": describe_bound(self),
            f"{title} floor": f"{duration(self.floor_seconds)}: {ceiling}",
        }
        if self.indexer_flops:
            fields[f"{title} indexer"] = f"{amount(self.indexer_flops, 'FLOP')} and {amount(self.indexer_bytes, 'B')}"
        kinds = list(zip(layers, self.attention, strict=True))
        predicted = [f"{kind.count} x {duration(call.plan.predicted_seconds)}" for kind, call in kinds if call.plan]
        floors = [f"{kind.count} x {_floor_of(call)}" for kind, call in kinds if not call.plan]
        times = [f"{' + '.join(predicted)} predicted"] if predicted else []
        return fields | {f"{title} attention": " + ".join([*times, *floors])}


def _floor_of(call: Explanation) -> str:
    return f"{duration(call.floor_seconds)} at least (bound by {call.bound})"


@dataclass(frozen=True, kw_only=True)
class ModelExplanation(Roofline):
    """The inherited figures are those of a step of decode."""

    model: Model
    workload: Workload
    gpu: Gpu
    rates: Rates
    weight_bytes: int
    kv_bytes_per_token: int
    kv_bytes_per_sequence: int  # a layer with a window or chunk keeps only the keys that it can see
    fits: bool  # whether the weights fit in memory
    max_batch: int
    max_tokens_per_second: float  # in decode at that batch, at the floor time
    prefill: Phase
    decode: Phase
    advice: str

    def fields(self) -> dict[str, str]:
        model, load = self.model, self.workload
        depth = sum(kind.count for kind in model.layers)
        sizes = f"{depth} layers, {' and '.join(dict.fromkeys(_describe_heads(model, kind) for kind in model.layers))}"
        sizes += f", {model.active_experts} of {model.experts} experts a token" if model.experts else ""
        weights = f"{figure(model.parameters / 1e9)} billion, {amount(self.weight_bytes, 'B')} in {load.dtype}"
        weights += f" (the checkpoint is {model.stored_as})" if model.stored_as else ""
        cache = f"{amount(self.kv_bytes_per_token, 'B')} a token, {amount(self.kv_bytes_per_sequence, 'B')}"
        fitting = f"{self.max_batch:,}: at most {figure(self.max_tokens_per_second)} tokens a second in decode"
        return {
            "model": f"{model.name}, {sizes}",
            **({"unchecked": model.unchecked} if model.unchecked else {}),
            "weights": weights,
            "GPU": describe_gpu(self.gpu, self.rates),
            "KV cache": f"{cache} for a sequence of {load.kv_len:,}",
            "batch that fits": fitting if self.max_batch else "none",
            **self.prefill.fields("prefill", f"batch {load.batch:,}, {load.q_len:,} new tokens each", model.layers),
            **self.decode.fields("decode", f"batch {load.batch:,}, one token each after {load.kv_len:,}", model.layers),
        }

    def __str__(self) -> str:
        return f"{aligned(self.fields())}\n\n{self.advice}"


def explain_model(model: Model, load: Workload, gpu: Gpu, probed: Gpu | None) -> ModelExplanation:
    rates = rates_of(gpu, probed, load.dtype)
    parameter_bytes = 1 if load.dtype == "fp8" else 2

    def phase(batch: int, q_len: int) -> Phase:
        calls = [explain_call(_shape(model, kind, load, batch, q_len), gpu, probed) for kind in model.layers]

        def total(field: str) -> float:
            return float(sum(kind.count * getattr(call, field) for kind, call in zip(model.layers, calls, strict=True)))

        tokens = batch * q_len
        chosen = model.active_experts / model.experts if model.experts else 0
        # Only a sequence's last token goes through the output head. Tokens choose their experts evenly.
        active = tokens * (model.common_parameters + chosen * model.expert_parameters)
        touched = model.common_parameters + (1 - (1 - chosen) ** tokens) * model.expert_parameters
        weights = parameter_bytes * (touched + model.embedding_parameters)
        shapes = [(kind, call.shape) for kind, call in zip(model.layers, calls, strict=True)]
        expansion = sum(kind.count * _expansion_flops(kind, shape) for kind, shape in shapes)
        indexer_flops = sum(kind.count * _indexer_flops(kind, shape) for kind, shape in shapes)
        indexer_bytes = batch * load.kv_len * sum(kind.count * _indexer_key_bytes(kind, load) for kind in model.layers)
        flops = 2 * (active + batch * model.embedding_parameters) + total("flops") + expansion + indexer_flops
        others = weights + indexer_bytes
        work = roofline(flops, others + total("least_hbm_bytes"), others + total("hbm_bytes"), rates)
        return Phase(
            **vars(work),
            tokens_per_second=tokens / work.floor_seconds,
            weight_bytes=weights,
            attention_flops=total("flops"),
            attention_bytes=total("least_hbm_bytes"),
            indexer_flops=indexer_flops,
            indexer_bytes=indexer_bytes,
            attention=tuple(calls),
        )

    prefill, decode = phase(load.batch, load.q_len), phase(load.batch, 1)
    weight_bytes = parameter_bytes * model.parameters
    cached = {kind: kind.count * cached_bytes(model, kind, load) for kind in model.layers}
    kept = sum(size * min(load.kv_len, kind.window or kind.chunk or load.kv_len) for kind, size in cached.items())
    max_batch = max(gpu.memory_bytes - weight_bytes, 0) // kept
    caution = "These figures are unchecked. " if model.unchecked else ""
    return ModelExplanation(
        **vars(roofline(decode.flops, decode.least_hbm_bytes, decode.hbm_bytes, rates)),
        model=model,
        workload=load,
        gpu=gpu,
        rates=rates,
        weight_bytes=weight_bytes,
        kv_bytes_per_token=sum(cached.values()),
        kv_bytes_per_sequence=kept,
        fits=weight_bytes <= gpu.memory_bytes,
        max_batch=max_batch,
        max_tokens_per_second=phase(min(max_batch, MOST_SEQUENCES), 1).tokens_per_second if max_batch else 0,
        prefill=prefill,
        decode=decode,
        advice=caution + _remark_on_fit(load, gpu, weight_bytes, max_batch) + _advise(load, prefill, decode),
    )


def cached_bytes(model: Model, kind: Layers, load: Workload) -> int:
    """What one such layer keeps of a token."""
    return token_bytes(_shape(model, kind, load, 1, 1)) + _indexer_key_bytes(kind, load) if kind.owns_cache else 0


def _shape(model: Model, kind: Layers, load: Workload, batch: int, q_len: int) -> Shape:
    shape = Shape(
        batch=batch,
        q_len=q_len,
        kv_len=load.kv_len,
        heads=model.heads,
        kv_heads=kind.kv_heads,
        head_dim=kind.head_dim,
        v_head_dim=kind.head_dim,
        dtype="bfloat16" if load.dtype == "fp8" else load.dtype,
        causal=True,
        window=kind.window - 1 if kind.window and kind.window < load.kv_len else None,
        chunk=kind.chunk if kind.chunk and kind.chunk < load.kv_len else None,
        page_size=PAGE_SIZE if q_len == 1 or load.fp8_cache else 0,
        fp8_cache=load.fp8_cache,
    )
    if (latent := kind.latent) is None:
        return shape
    top_k, dim = kind.top_k if kind.top_k < load.kv_len else 0, latent.rank + latent.rope_dim
    absorbed = replace(shape, kv_heads=1, head_dim=dim, v_head_dim=latent.rank, absorbed=True, top_k=top_k)
    if q_len == 1 or top_k:
        return absorbed
    expanded = replace(shape, v_head_dim=latent.v_head_dim, page_size=0, fp8_cache=False)
    return min(absorbed, expanded, key=lambda form: count(form)[0] + _expansion_flops(kind, form))


def _expansion_flops(kind: Layers, shape: Shape) -> int:
    """Expanded heads need K and V of the earlier tokens again. Those of the new tokens count among the weights."""
    return 0 if shape.absorbed else 2 * shape.batch * (shape.kv_len - shape.q_len) * expansion_parameters(kind)


def _indexer_flops(kind: Layers, shape: Shape) -> int:
    if kind.indexer is None:
        return 0
    return 2 * shape.batch * scores_of_a_head(replace(shape, top_k=0)) * kind.indexer.heads * kind.indexer.head_dim


def _indexer_key_bytes(kind: Layers, load: Workload) -> int:
    if kind.indexer is None:
        return 0
    return kind.indexer.head_dim + 4 if load.fp8_cache else 2 * kind.indexer.head_dim  # 4 for its scale


def _describe_heads(model: Model, kind: Layers) -> str:
    if (latent := kind.latent) is None:
        return f"{model.heads}/{kind.kv_heads} heads of {kind.head_dim}"
    heads = f"{model.heads} heads of {kind.head_dim}/{latent.v_head_dim}"
    return f"MLA with {heads} from {latent.rank} + {latent.rope_dim}" + (f", top {kind.top_k:,}" if kind.top_k else "")


def _remark_on_fit(load: Workload, gpu: Gpu, weight_bytes: int, max_batch: int) -> str:
    if weight_bytes > gpu.memory_bytes:
        needed = -(-weight_bytes // gpu.memory_bytes)
        size = amount(weight_bytes, "B")
        return f"The model ({size}) does not fit in {gpu.memory_gb:.3g} GB: it needs {needed} such GPUs or more. "
    if load.batch > max_batch:
        return f"The KV cache of batch {load.batch:,} does not fit in {gpu.memory_gb:.3g} GB beside the weights. "
    return ""


def _advise(load: Workload, prefill: Phase, decode: Phase) -> str:
    if decode.bound == "compute":
        limit, remedy = "compute", "only faster products would help"
    elif decode.attention_bytes + decode.indexer_bytes > decode.weight_bytes:
        limit = "reading the KV cache"
        remedy = f"{'a shorter context' if load.fp8_cache else 'an FP8 cache'} or faster memory would help"
    else:
        limit, remedy = "reading the weights", "a larger batch, narrower weights or faster memory would help"
    return f"Prefill is bound by {prefill.bound}, and decode by {limit}, where {remedy}."
