"""The options of `onchip run`, which come from flags or from a file's metadata, and are spelled alike in both."""

import argparse
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from onchip._tools.errors import CommandError
from onchip.cli import arguments

Value = TypeVar("Value")


def _or_none(parse: Callable[[str], Value]) -> Callable[[str], Value | None]:
    return lambda text: None if text.strip().lower() in ("", "none", "null") else parse(text.strip())


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number such as 0.125, got {text!r}") from None


def _boolean(text: str) -> bool:
    return arguments.one_of(("true", "false", "1", "0"))(text) in ("true", "1")


def _window(text: str) -> tuple[int | None, ...]:
    sides = text.strip("()[]").split(",")
    if len(sides) != 2:
        raise argparse.ArgumentTypeError(f"expected LEFT,RIGHT such as 128,0 or 128,none, got {text!r}")
    return tuple(_or_none(arguments.at_least(0))(side) for side in sides)


PARSERS: dict[str, Callable[[str], Any]] = {
    "causal": _or_none(_boolean),
    "window": _or_none(_window),
    "chunk": _or_none(arguments.positive),
    "scale": _or_none(_number),
    "softcap": _or_none(_number),
    "layout": _or_none(arguments.one_of(("bshd", "bhsd"))),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "Each defaults to the entry of its name in the file's metadata; `none` overrides that."
    add = parser.add_argument_group("attention options", about, argument_default=argparse.SUPPRESS).add_argument
    add("--causal", action=argparse.BooleanOptionalAction, help="hide later keys")
    add("--window", type=PARSERS["window"], metavar="LEFT,RIGHT", help="keys seen on each side; none is open")
    add("--chunk", type=PARSERS["chunk"], metavar="N", help="a row sees only its own block of N keys")
    add("--scale", type=PARSERS["scale"], metavar="X", help="the factor on q.k (default: dim ** -0.5)")
    add("--softcap", type=PARSERS["softcap"], metavar="X", help="cap scores by X * tanh(score / X)")
    add("--layout", type=PARSERS["layout"], help="bshd: [batch, seq, heads, dim] (default); bhsd: as in PyTorch")


def resolve(args: argparse.Namespace, metadata: Mapping[str, str]) -> dict[str, Any]:
    """The options that are set, by name."""
    options = {}
    for name, parse in PARSERS.items():
        try:
            options[name] = getattr(args, name) if name in args else parse(metadata.get(name, ""))
        except argparse.ArgumentTypeError as error:
            raise CommandError(f"'{name}' in the file's metadata: {error}; --{name} overrides it") from None
    return {name: value for name, value in options.items() if value is not None and value is not False}
