"""The options of `onchip run`, which come from flags or from a file's metadata, and are spelled alike in both."""

import argparse
from collections.abc import Callable, Mapping
from typing import Any

from onchip._tools.run.names import normalised, suggested_by
from onchip._tools.run.tensor_files import Arrays
from onchip.cli import arguments


def _or_none(parse: Callable[[str], Any]) -> Callable[[str], Any]:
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
# Other libraries' names that mean just what one of our options does.
ALIASES = {
    "is_causal": "causal",
    "attention_chunk_size": "chunk",
    **dict.fromkeys(("softmax_scale", "sm_scale", "scaling"), "scale"),
    **dict.fromkeys(("soft_cap", "logits_soft_cap", "attn_logit_softcapping"), "softcap"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "Each defaults to the entry of its name in the file's metadata; `none` overrides that."
    add = parser.add_argument_group("attention options", about, argument_default=argparse.SUPPRESS).add_argument
    add("--causal", action=argparse.BooleanOptionalAction, help="hide later keys")
    add("--window", type=PARSERS["window"], metavar="LEFT,RIGHT", help="keys seen on each side; none is open")
    add("--chunk", type=PARSERS["chunk"], metavar="N", help="a row sees only its own chunk of N keys")
    add("--scale", type=PARSERS["scale"], metavar="X", help="the factor on q.k (default: dim ** -0.5)")
    add("--softcap", type=PARSERS["softcap"], metavar="X", help="cap scores by X * tanh(score / X)")
    add("--layout", type=PARSERS["layout"], help="bshd: [batch, seq, heads, dim] (default); bhsd: as in PyTorch")


def resolve(args: argparse.Namespace, metadata: Mapping[str, str], arrays: Arrays) -> tuple[dict[str, Any], list[str]]:
    """The options that are set, by name, and the keys of the metadata that were not read."""
    options = {name: getattr(args, name) for name in PARSERS if name in args}
    sources: dict[str, str] = {}
    unread = []
    for key, text in sorted(metadata.items()):
        name = ALIASES.get(normalised(key), normalised(key))
        if name not in PARSERS or name in args or key in args.ignore:
            unread.append(key)
            continue
        try:
            value = PARSERS[name](text)
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"'{key}' in the file's metadata: {error}; --{name} overrides it") from None
        if options.setdefault(name, value) != value:
            raise ValueError(f"'{sources[name]}' and '{key}' in the file's metadata disagree; --{name} overrides both")
        sources[name] = key
    for key in unread:
        meant, text = suggested_by(key), metadata[key].strip()
        if meant and meant not in (*options, *arrays) and key not in args.ignore and not _is_off(meant, text):
            raise ValueError(_not_understood(key, text, meant))
    return {name: value for name, value in options.items() if value is not None and value is not False}, unread


def refuse_unaligned_causal(args: argparse.Namespace, metadata: Mapping[str, str], arrays: Arrays) -> None:
    """PyTorch's `is_causal` is our `causal` only where there are as many queries as keys."""
    keys = {normalised(key): key for key in metadata if key not in args.ignore}
    if "causal" in args or "causal" in keys or arrays["q"].shape[:-2] == arrays["k"].shape[:-2]:
        return
    if (key := keys.get("is_causal")) and PARSERS["causal"](metadata[key]):
        raise ValueError(
            f"'{key}' in the file's metadata is ambiguous, since q and k differ in length: PyTorch aligns the "
            "first query with the first key, and onchip the last with the last. Pass --causal for the latter"
        )


def _is_off(option: str, text: str) -> bool:
    zeros = () if option in ("window", "scale") else ("0", "0.0")
    return text.lower() in ("", "none", "null", "false", "(-1, -1)", "[-1, -1]", *zeros)


def _not_understood(key: str, text: str, meant: str) -> str:
    remedy = f"say what it means with --{meant}, or " if meant in PARSERS else ""
    if meant == "window" and text.isdecimal() and int(text):  # libraries differ on whether a row's own key counts
        remedy = f"pass --window {int(text) - 1},0 if that counts a row's own key, as in transformers, or "
    return f"'{key}': '{text}' in the file's metadata may change the result; {remedy}pass --ignore {key}"
