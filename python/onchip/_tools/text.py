"""How the tools write numbers, types and shapes."""

DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def head_dims_label(head_dim: int, v_head_dim: int) -> str:
    return f"d{head_dim}" if v_head_dim == head_dim else f"d{head_dim}/{v_head_dim}"


def figure(value: float) -> str:
    """At least three digits, and no exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def amount(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5:
            return f"{figure(value)} {prefix}{unit}"
        value /= 1000
    return f"{figure(value)} P{unit}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{figure(seconds * scale)} {unit}"


def aligned(fields: dict[str, str]) -> str:
    width = max(map(len, fields))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in fields.items())
