"""The entrants of a case with a score or mask function. onchip and FlexAttention get the same function."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import onchip
from onchip._tools.bench import flex
from onchip._tools.bench.cases import SOFTCAP, WINDOW_KEYS, Case, uneven_documents
from onchip._tools.bench.entrants import Call, Lineup, random_inputs, timed_pass
from onchip._tools.bench.masked import KEEPS
from onchip._tools.bench.results import BUILT_IN, OURS


@dataclass(frozen=True)
class Written:
    """A variant as keywords of `attention`."""

    function: dict[str, flex.Function]
    built_in: dict[str, Any] = field(default_factory=dict)  # the option that does the same, if it is raced
    learned: tuple[Tensor, ...] = ()


def lineup(case: Case, device: str) -> Lineup:
    inputs, variant = random_inputs(case, device), written(case, device)

    def ours(keywords: dict[str, Any]) -> Call:
        forward = partial(onchip.attention, inputs.q, inputs.k, inputs.v, **keywords)
        return timed_pass(forward, inputs, *variant.learned)

    found: Lineup = {OURS: partial(ours, variant.function)}
    if variant.built_in:
        found[BUILT_IN] = partial(ours, variant.built_in)
    return found | {"flex": partial(flex.entrant, inputs, *variant.learned, **variant.function)}


def written(case: Case, device: str) -> Written:
    match case.function:
        case "causal":
            return Written({"mask_mod": lambda _b, _h, row, key: key <= row}, {"causal": True})
        case "documents":
            document = flex.document_numbers(uneven_documents(case.kv_len), device)
            return Written({"mask_mod": lambda _b, _h, row, key: document[row] == document[key]})
        case "prefix LM" | "neighbourhood":
            return Written({"mask_mod": KEEPS[case.function]})
        case "sliding window":
            return Written({"mask_mod": lambda _b, _h, row, key: (key <= row) & (row - key <= WINDOW_KEYS)})
        case "ALiBi":
            slopes = torch.exp2(-8 * torch.arange(1, case.heads + 1, device=device) / case.heads)
            return Written(
                {"score_mod": lambda score, _b, head, row, key: score - slopes[head] * (row - key).abs()},
                {"alibi_slopes": slopes},
            )
        case "softcap":
            return Written({"score_mod": flex.softcap(SOFTCAP)}, {"softcap": SOFTCAP})
        case "relative table":
            generator, centre = torch.Generator(device).manual_seed(1), case.kv_len - 1
            table = torch.randn(case.heads, 2 * centre + 1, generator=generator, device=device, requires_grad=True)
            return Written(
                {"score_mod": lambda score, _b, head, row, key: score + table[head, row - key + centre]},
                learned=(table,),
            )
    raise ValueError(f"{case.label} has no function")
