"""gpu_engine.py MODEL[+CACHE_DTYPE] BACKEND CUDAGRAPH_MODE FOLDER: serves a small random model.

It writes FOLDER/report.json. Weights, prompts and new tokens are seeded, so every backend gives log-probabilities of
the same tokens.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from vllm import SamplingParams

from engine import engine
from random_models import LATENT
from small_models import VOCABULARY, build, class_of, small_config

SHAPE = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2, "tie_word_embeddings": False}
SHAPE |= {"max_position_embeddings": 4096}
GQA = {"num_attention_heads": 8, "num_key_value_heads": 2}
WINDOWS = {"sliding_window": 100, "layer_types": ["full_attention", "sliding_attention"], "attention_multiplier": 1 / 8}
MLA = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 256, "qk_nope_head_dim": 128}
MODELS = {
    "llama": ("llama", GQA | {"head_dim": 128}),
    "sinks": ("granite_swa", GQA | WINDOWS | {"head_dim": 64}),
    "mla": ("deepseek_v3", LATENT | MLA | {"v_head_dim": 128, "head_dim": 64}),
}
SETTINGS = {
    "dtype": "bfloat16",
    "enforce_eager": False,
    "skip_tokenizer_init": True,
    "enable_trace_replay": True,
    "enable_prefix_caching": True,
    "max_model_len": 2048,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "gpu_memory_utilization": 0.01,
    # vLLM's warm-up requests would hide a kernel that the plugin had failed to compile.
    "kernel_config": {"enable_jit_warmup": False},
}
# So few that most steps are padded.
GRAPH_SIZES = [1, 4, 8, 64, 512]


@torch.no_grad()
def random_model(name):
    """Its attention is sharp, so that single keys matter, and its sinks are as large as the largest scores."""
    model_type, changes = MODELS[name]
    model = build(class_of(model_type), small_config(model_type, **SHAPE | changes), "eager")
    for path, weight in model.named_parameters():
        if path.endswith(("q_proj.weight", "q_b_proj.weight")):
            weight.mul_(2)
        elif path.endswith("sinks"):
            weight.copy_(torch.linspace(3, 8, len(weight)))
        weight.copy_(weight.bfloat16())
    return model


def batches():
    """Two lists of (prompt, new tokens). Each prompt of the second begins with one of the first."""
    generator = torch.Generator().manual_seed(0)

    def tokens(count):
        return torch.randint(5, VOCABULARY, (count,), generator=generator).tolist()

    prompts = [tokens(length) for length in (5, 40, 100, 1300, 300, 700, 17)]
    sequels = [prompts[3] + tokens(200), prompts[5] + tokens(30), prompts[4]]
    return [[(prompt, tokens(24 - 2 * index)) for index, prompt in enumerate(batch)] for batch in (prompts, sequels)]


def generate(llm, batch, sampling):
    return llm.generate([{"prompt_token_ids": prompt} for prompt, _ in batch], sampling, use_tqdm=False)


def force_new_tokens(llm, batch):
    options = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "detokenize": False}
    sampling = [SamplingParams(max_tokens=len(new), trace_decode_token_ids=new, **options) for _, new in batch]
    results = generate(llm, batch, sampling)
    assert [list(result.outputs[0].token_ids) for result in results] == [new for _, new in batch]
    return results


def of_prompts(results):
    pairs = (zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True) for result in results)
    return [place[token].logprob for request in pairs for place, token in request]


def of_new_tokens(results):
    pairs = (zip(result.outputs[0].logprobs, result.outputs[0].token_ids, strict=True) for result in results)
    return [place[token].logprob for request in pairs for place, token in request]


@torch.no_grad()
def in_transformers(model, batch):
    """The log-probabilities of the prompts and of the new tokens, in float32."""
    of_prompt, of_new = [], []
    for prompt, new in batch:
        tokens = torch.tensor(prompt + new)
        found = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None]).flatten().tolist()
        of_prompt += found[: -len(new)]
        of_new += found[-len(new) :]
    return of_prompt, of_new


def cached_kernels():
    return sorted(path.name for path in Path(os.environ["ONCHIP_CACHE_DIR"]).glob("*"))


def serve(llm, first, second):
    scheduler, steps = llm.llm_engine.engine_core.engine_core.scheduler, []
    schedule, replay = scheduler.schedule, torch.cuda.CUDAGraph.replay
    report = {"steps": steps, "replays": 0, "kernels at start-up": cached_kernels()}

    def recording_schedule(*arguments, **keywords):
        step = schedule(*arguments, **keywords)
        if step.num_scheduled_tokens:
            steps.append(list(step.num_scheduled_tokens.values()))
        return step

    def counting_replay(graph):
        report["replays"] += 1
        replay(graph)

    with (
        mock.patch.object(scheduler, "schedule", recording_schedule),
        mock.patch.object(torch.cuda.CUDAGraph, "replay", counting_replay),
    ):
        results, hits = force_new_tokens(llm, first), force_new_tokens(llm, second)
        # vLLM gives these only without forced tokens. It computes the whole prompts again for them.
        prompts = generate(llm, first, SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False))
    return report | {
        "found": {"prompts": of_prompts(prompts), "new": of_new_tokens(results), "after a hit": of_new_tokens(hits)},
        "cached tokens": [result.num_cached_tokens for result in hits],
        "kernels at the end": cached_kernels(),
    }


def main(name, backend, graphs, folder):
    name, _, cache_dtype = name.partition("+")
    model, (first, second) = random_model(name), batches()
    model.save_pretrained(folder / "model")
    exact = dict(zip(("prompts", "new"), in_transformers(model, first), strict=True))
    exact["after a hit"] = in_transformers(model, second)[1]
    compilation = {"cudagraph_mode": graphs, "cudagraph_capture_sizes": GRAPH_SIZES}
    if "PIECEWISE" not in graphs:  # which need torch.compile
        compilation["mode"] = 0
    settings = SETTINGS | {"compilation_config": compilation, "kv_cache_dtype": cache_dtype or "auto"}
    with (
        # It compiles the kernels of random sampling, which no request here needs.
        mock.patch("vllm.v1.worker.gpu.model_runner.GPUModelRunner._dummy_sampler_run"),
        engine(folder / "model", attention_backend=backend, **settings) as llm,
    ):
        (folder / "report.json").write_text(json.dumps(serve(llm, first, second) | {"exact": exact}))


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]))
