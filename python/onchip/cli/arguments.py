"""Parsers for option values that several commands share."""

import argparse
import re
from collections.abc import Callable, Collection
from typing import TypeVar

from onchip._layout import INT32_MAX, LARGEST_HEAD_DIM
from onchip._tools.text import DTYPE_NAMES

Item = TypeVar("Item")


def at_least(minimum: int, maximum: int = INT32_MAX) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"expected a whole number from {minimum} to {maximum}, got {text!r}")
        return int(text)

    return parse


positive = at_least(1)


def one_of(names: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in names:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(names)}, got {text!r}")
        return text.lower()

    return parse


def dtype(text: str) -> str:
    """The full name of an element type, given either of its names."""
    full_names = {name: name for name in DTYPE_NAMES} | {short: name for name, short in DTYPE_NAMES.items()}
    return full_names[one_of(full_names)(text)]


def head_dims(text: str) -> tuple[int, int]:
    """`128`, or `192/128` where V has a head dimension of its own."""
    head_dim, slash, v_head_dim = text.partition("/")
    parse = at_least(1, LARGEST_HEAD_DIM)
    return parse(head_dim), parse(v_head_dim if slash else head_dim)


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"expected a regular expression, got {text!r}: {error}") from error


def list_of(parse_item: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    return lambda text: [parse_item(item.strip()) for item in text.split(",")]


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, got {text!r}")
    return text


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_attention_flags(add: Callable[..., object]) -> None:
    """Those that `bench` and `explain` share. Each is None unless given."""
    add("--heads", type=positive, metavar="N", help="default: 16")
    add("--kv-heads", type=positive, metavar="N", help="default: --heads")
    add("--head-dim", type=head_dims, metavar="D[/DV]", help="default: 128")
    add("--causal", action="store_true", default=None, help="hide later keys")
    add("--window", type=at_least(0), metavar="N", help="causal, and a row sees only N keys before its own")
    add("--backward", action="store_true", default=None, help="the backward pass alone")
