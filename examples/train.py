"""Train a small transformer twice from one seed, with onchip's attention and with PyTorch's, and compare the losses.

It learns to predict the next byte of the Python language reference that comes with Python (the text behind `help()`,
copyright Python Software Foundation). The exit status is 1 if the two loss curves part.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

import onchip

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

BYTE_VALUES = 256
WARM_UP_STEPS = 20
CURVE_POINTS = 10
# Rounding differs between the two, and training amplifies that a little.
TOLERANCE = 0.02


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    head_dim: int
    context: int
    batch: int
    learning_rate: float


SIZES = {
    "cuda": Size(layers=3, heads=4, head_dim=64, context=512, batch=16, learning_rate=1e-3),
    "cpu": Size(layers=2, heads=2, head_dim=32, context=128, batch=8, learning_rate=2e-3),
}


def onchip_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return onchip.attention(q, k, v, causal=True)


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, size: Size, attention: Attention) -> None:
        super().__init__()
        width = size.heads * size.head_dim
        self.attention = attention
        self.to_qkv = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Unflatten(-1, (3, size.heads, size.head_dim))
        )
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = self.to_qkv(x).unbind(2)  # each [batch, seq, heads, dim]
        x = x + self.from_heads(self.attention(rotate(q, turns), rotate(k, turns), v).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


def rotary_turns(size: Size, device: str) -> Tensor:
    frequencies = 1000.0 ** -torch.linspace(0, 1, size.head_dim // 2, device=device)
    angles = torch.arange(size.context, device=device)[:, None, None] * frequencies
    return torch.polar(torch.ones_like(angles), angles)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


class Transformer(nn.Module):
    def __init__(self, size: Size, attention: Attention) -> None:
        super().__init__()
        width = size.heads * size.head_dim
        self.embed = nn.Embedding(BYTE_VALUES, width)
        self.blocks = nn.ModuleList(Block(size, attention) for _ in range(size.layers))
        self.to_logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES))

    def forward(self, tokens: Tensor, turns: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, turns)
        logits: Tensor = self.to_logits(x)
        return logits


def train(attention: Attention, text: Tensor, size: Size, steps: int, device: str) -> Tensor:
    """The loss at each step."""
    torch.manual_seed(0)
    model = Transformer(size, attention).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), size.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, math.cos(math.pi / 2 * step / steps))
    )
    turns = rotary_turns(size, device)
    passages = text.to(device).unfold(0, size.context + 1, 1)
    losses = []
    for picks in torch.randint(len(passages), (steps, size.batch)).to(device):
        batch = passages[picks]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = functional.cross_entropy(model(batch[:, :-1], turns).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def compare(ours: Tensor, theirs: Tensor) -> bool:
    """Prints both curves, as means over stretches of steps, and says whether they stay together."""
    print(f"\n{'steps':>9}{'onchip':>9}{'PyTorch':>9}{'gap':>9}")
    together = True
    for steps in torch.arange(len(ours)).tensor_split(min(CURVE_POINTS, len(ours))):
        our_loss, their_loss = float(ours[steps].mean()), float(theirs[steps].mean())
        gap = our_loss / their_loss - 1
        together &= abs(gap) <= TOLERANCE
        print(f"{f'{steps[0] + 1}-{steps[-1] + 1}':>9}{our_loss:>9.4f}{their_loss:>9.4f}{gap:>+9.2%}")
    return together


def main() -> None:
    has_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cuda" if has_hopper else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--text", type=Path, help="a file to learn in place of Python's reference")
    args = parser.parse_args()
    size = SIZES[args.device]
    if args.device == "cuda" and not has_hopper:
        parser.error("--device cuda: PyTorch sees no supported GPU")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.text and not (args.text.is_file() and args.text.stat().st_size > size.context):
        parser.error(f"--text must be a file of more than {size.context} bytes")
    text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()

    print(f"{size} on {args.device}, {len(text):,} bytes of text")
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
    curves = []
    for name, attention in (("onchip", onchip_attention), ("PyTorch", pytorch_attention)):
        curves.append(train(attention, tokens, size, args.steps, args.device))
        print(f"trained with {name}'s attention", flush=True)
    if not compare(*curves):
        raise SystemExit(f"The curves part by more than {TOLERANCE:.0%}.")
    print(f"\nThe curves stay within {TOLERANCE:.0%} of each other.")


if __name__ == "__main__":
    main()
