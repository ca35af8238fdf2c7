"""onchip.merge on PyTorch tensors."""

from typing import Any

from onchip._torch import launch, ops
from onchip._torch.routing import DIRECT, require_tensor, route


def merge(outs: list[Any], lses: list[Any]) -> tuple[Any, Any]:
    for name, parts in (("outs", outs), ("lses", lses)):
        for index, part in enumerate(parts):
            require_tensor(part, f"{name}[{index}]")
    if route(outs + lses) == DIRECT:
        return launch.merge(outs, lses)
    out, lse = ops.merge(outs, lses)
    return out, lse
