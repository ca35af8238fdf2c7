"""Where a command computes."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec

from onchip._info import OLDEST_CAPABILITY
from onchip._tools.extras import require


def supported_gpus() -> list[str]:
    """The GPUs that PyTorch sees and onchip runs on."""
    if not find_spec("torch"):
        return []
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"cuda:{index}" for index in range(count) if torch.cuda.get_device_capability(index) >= OLDEST_CAPABILITY]


def choose_device(wanted: str | None = None) -> str:
    """Checks `wanted`. Without it, takes the first supported GPU, or else the CPU."""
    if wanted == "cpu":
        return wanted
    gpus = supported_gpus()
    if wanted is None:
        return gpus[0] if gpus else "cpu"
    require("torch", extra="torch", purpose=f"--device {wanted}")
    for gpu in gpus:
        if wanted in (gpu, "cuda"):
            return gpu
    seen = ", ".join(gpus) or "none"
    raise ValueError(f"--device {wanted}: the GPUs of compute capability 8.0 or later that PyTorch sees are: {seen}")


def made_current(device: str) -> AbstractContextManager[object]:
    """CUDA events and streams belong to the current GPU, so timing needs this."""
    import torch

    return nullcontext() if device == "cpu" else torch.cuda.device(device)
