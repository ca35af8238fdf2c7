"""Compares all the results of a case with one wait for the device, and says where the wrong ones are wrong."""

import torch

from checks import _where

_SIDES = {
    "d_bias": ("batch", "head", "row", "key"),
    "d_sinks": ("head",),
    "lse": ("batch", "token", "head"),
}


class Verdict:
    def __init__(self):
        self._results, self._ratios = {}, {}

    def add(self, name, actual, exact, allowed):
        assert actual.shape == exact.shape, f"{name} has shape {tuple(actual.shape)}, not {tuple(exact.shape)}"
        actual = actual.detach().double()
        ratios = ((actual - exact).abs() / allowed).nan_to_num(torch.inf, torch.inf).masked_fill(actual == exact, 0)
        if ratios.numel():
            self._results[name] = actual, exact, ratios
            self._ratios[name] = ratios.amax()

    def add_mean(self, name, limit):
        """The root mean square of the errors of `name`, each as a share of its bound, must be under `limit`."""
        if name in self._results:
            self._ratios[f"{name} (root mean square)"] = self._results[name][2].square().mean().sqrt() / limit

    def add_count(self, name, count):
        """Of things that must not be."""
        self._ratios[name] = count.double() * 2

    def settle(self):
        """Gives each result's largest error as a share of its bound."""
        ratios = (
            dict(zip(self._ratios, torch.stack(list(self._ratios.values())).tolist(), strict=True))
            if self._ratios
            else {}
        )
        wrong = [self._describe(name, ratio) for name, ratio in ratios.items() if not ratio <= 1]
        right = ", ".join(f"{name} ({ratio:.2f})" for name, ratio in ratios.items() if ratio <= 1)
        if wrong:
            raise AssertionError("\n".join([*wrong, f"within bounds: {right or 'nothing'}"]))
        return ratios

    def _describe(self, name, ratio):
        if name not in self._results:
            return f"{name}: {ratio:.3g} times its bound" if name.endswith(")") else f"{name}: {ratio / 2:.0f}"
        actual, exact, ratios = self._results[name]
        sides = _SIDES.get(name, ("batch", "token", "head", "channel"))[-actual.dim() :]
        worst = tuple(int(index) for index in torch.unravel_index(ratios.argmax().cpu(), ratios.shape))
        finite = actual.isfinite() & exact.isfinite()
        overall = (actual - exact)[finite].norm() / exact[finite].norm()
        return (
            f"{name}: {actual[worst]:.6g} for {exact[worst]:.6g} at {dict(zip(sides, worst, strict=True))}, "
            f"{ratio:.3g} times its bound; {overall:.2%} off overall; {int(actual.isnan().sum())} NaN; "
            f"wrong in {_where(ratios > 1, sides)}"
        )
