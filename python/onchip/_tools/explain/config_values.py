"""Checked values of a config.json, with the defaults of the model's class."""

from typing import Any

from onchip._tools.explain.model_types import DEFAULTS

MOST = 1 << 28


class Config:
    def __init__(self, source: str, values: dict[str, Any]) -> None:
        self.kind = str(values.get("model_type") or "").strip().lower()
        self.source, self.values = source, values
        self.defaults = DEFAULTS.get(self.kind, {})

    def optional(self, *names: str, least: int = 1, most: int = MOST) -> int | None:
        """The first of these that is set. The class's default counts only if the file has none of them."""
        values = self.values if self.values.keys() & names else self.defaults
        for name in names:
            value = values.get(name)
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most or value % 1:
                raise ValueError(f"{self.source}: {name} is {value!r}; expected a whole number from {least} to {most}")
            return int(value)
        return None

    def required(self, *names: str, most: int = MOST) -> int:
        if value := self.optional(*names, most=most):
            return value
        raise ValueError(f"{self.source} has no {names[0]}; if the model's class supplies it, add it to the file")

    def flag(self, name: str, *, default: bool = False) -> bool:
        value = self.values.get(name, self.defaults.get(name))
        if value not in (None, True, False):
            raise ValueError(f"{self.source}: {name} is {value!r}; expected true or false")
        return default if value is None else bool(value)

    def entries(self, name: str) -> list[Any] | None:
        value = self.values.get(name)
        if value is not None and not isinstance(value, list):
            raise ValueError(f"{self.source}: {name} is {value!r}; expected a list")
        return value
