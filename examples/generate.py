"""Answer several questions about one story with continuous batching over a paged cache.

The story is cached once, and its pages begin every request. Requests join the batch as others leave it, so one step
mixes chunks of prompts with single decoded tokens. On the CPU the model runs in float32, and the exit status is 1
unless transformers generates the same greedy tokens; on a GPU it runs in bfloat16.

Needs `pip install transformers`, and downloads the model (270 MB) from Hugging Face.
"""

# mypy: disable-error-code="import-not-found"

import argparse
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import onchip

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = Path(__file__).parent / "data" / "prompt.txt"
QUESTIONS = [
    "Who is the story about?",
    "Where does it take place?",
    "Suggest a title for the story, of no more than five words.",
    "Is the story sad?",
    "Summarise the story in one sentence.",
]

PAGE_SIZE = 16
MOST_REQUESTS = 3  # in a batch
MOST_TOKENS = 256  # of one request in one step


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    limit: int  # the length at which it ends
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of its tokens those pages hold


class Engine:
    """Runs the layers of a Llama model of transformers, with onchip in place of its attention and its cache."""

    def __init__(self, model: Any, pages: int, positions: int) -> None:
        self.model = model
        config = model.config
        shape = (config.num_hidden_layers, 2, pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
        self.caches = torch.empty(shape, dtype=model.dtype, device=model.device)
        self.free_pages = list(range(pages))
        places = torch.arange(positions, dtype=torch.float32, device=model.device)[None]
        # transformers lists each angle twice.
        self.cos, self.sin = (table[0, :, : config.head_dim // 2] for table in model.model.rotary_emb(places, places))

    def step(self, batch: list[Request]) -> Tensor:
        """Caches the next tokens of each request, and gives the logits that follow the last of them."""
        chunks = [request.tokens[request.cached : request.cached + MOST_TOKENS] for request in batch]
        for request, chunk in zip(batch, chunks, strict=True):
            request.cached += len(chunk)
            while len(request.pages) * PAGE_SIZE < request.cached:
                request.pages.append(self.free_pages.pop())
        width = max(len(request.pages) for request in batch)
        page_table = self._indices([request.pages + [-1] * (width - len(request.pages)) for request in batch])
        kv_lens = self._indices([request.cached for request in batch])
        offsets = self._indices(list(accumulate(map(len, chunks), initial=0)))

        decoder = self.model.model
        x = decoder.embed_tokens(self._indices([token for chunk in chunks for token in chunk]))
        for layer, (k_cache, v_cache) in zip(decoder.layers, self.caches, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                project(normed).unflatten(1, (-1, attention.head_dim))
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            cache = (k_cache, v_cache, page_table, kv_lens)
            q = onchip.append_kv(k, v, *cache, cu_seqlens=offsets, q=q, rotary_cos=self.cos, rotary_sin=self.sin)
            out = onchip.paged_attention(q, *cache, cu_seqlens_q=offsets, share_prefixes=True)
            x = x + attention.o_proj(out.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits: Tensor = self.model.lm_head(decoder.norm(x[offsets[1:] - 1]))
        return logits

    def _indices(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)


@torch.no_grad()
def generate(model: Any, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    """The greedy continuation of each prompt."""
    # Only whole pages can be shared, and each request needs a token of its own to start from.
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    shared_pages = len(list(takewhile(lambda column: len(set(column)) == 1, columns))) // PAGE_SIZE
    longest = max(map(len, prompts)) + new_tokens
    own_pages = longest // PAGE_SIZE + 1 - shared_pages
    engine = Engine(model, shared_pages + MOST_REQUESTS * own_pages, longest)

    prefix = Request(prompts[0][: shared_pages * PAGE_SIZE], limit=0)
    while prefix.cached < len(prefix.tokens):
        engine.step([prefix])
    print(f"The first {prefix.cached} tokens of every prompt are cached once.")

    requests = [
        Request(list(prompt), len(prompt) + new_tokens, list(prefix.pages), prefix.cached) for prompt in prompts
    ]
    waiting = deque(requests)
    batch: list[Request] = []
    while waiting or batch:
        if waiting and len(batch) < MOST_REQUESTS:
            batch.append(waiting.popleft())
        staying = []
        for request, token in zip(batch, engine.step(batch).argmax(-1).tolist(), strict=True):
            prompt_is_read = request.cached == len(request.tokens)
            if prompt_is_read:
                request.tokens.append(token)
            if prompt_is_read and (token == model.config.eos_token_id or len(request.tokens) == request.limit):
                engine.free_pages += request.pages[shared_pages:]
            else:
                staying.append(request)
        batch = staying
    return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]


def generate_with_transformers(model: Any, prompt: list[int], new_tokens: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False)
    return list(tokens[0, len(prompt) :].tolist())


def main() -> None:
    has_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if has_hopper else "cpu")
    parser.add_argument("--model", default=MODEL, help="the name or folder of a Llama model with a chat template")
    parser.add_argument("--words", type=int, default=450, help="how much of the story to read")
    parser.add_argument("--new-tokens", type=int, default=40)
    args = parser.parse_args()
    if args.device == "cuda" and not has_hopper:
        parser.error("--device cuda: PyTorch sees no supported GPU")
    if args.new_tokens < 1 or args.words < 0:
        parser.error("--new-tokens must be at least 1, and --words at least 0")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
    if model.config.model_type != "llama":
        parser.error(f"--model {args.model} is of type {model.config.model_type}; expected llama")
    story = " ".join(STORY.read_text(encoding="utf-8").split()[: args.words])
    chats = [[{"role": "user", "content": f"{story}\n\n{question}"}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    answers = generate(model, prompts, args.new_tokens)
    for question, answer in zip(QUESTIONS, answers, strict=True):
        print(f"\n{question}\n  {tokenizer.decode(answer, skip_special_tokens=True)}", flush=True)
    if args.device == "cpu":
        for question, prompt, answer in zip(QUESTIONS, prompts, answers, strict=True):
            if answer != generate_with_transformers(model, prompt, args.new_tokens):
                raise SystemExit(f"transformers generates other tokens for: {question}")
        print("\ntransformers generates the same tokens.")


if __name__ == "__main__":
    main()
