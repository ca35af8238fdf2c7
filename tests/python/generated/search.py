"""Runs drawn cases, goes on past those that fail, and then shrinks the first of them for a limited time."""

import contextlib
import time
import traceback
from dataclasses import replace

import hypothesis
import torch
from hypothesis import HealthCheck, Phase

from generated import calls
from generated.cases import Case

_SHOWN_IN_FULL = 4


class Search:
    """Keeps the running case in `log`, where it outlasts a hang or a crash."""

    def __init__(self, device, log):
        self.device, self._log = device, log
        self.outcomes = {}  # for each case that ran, None or what was wrong
        self.count = 0  # leaves out those that only explain or shrink a failure
        self.failures = []  # a few words for each, to be tallied over all tests
        self._broken = self._shrinking = False

    def run(self, case):
        """No case runs twice, so a race that shows only now and then cannot confuse the shrinker."""
        if case not in self.outcomes and not self._broken:
            self.outcomes[case] = text = self._outcome(case)
            if text and not self._shrinking:
                cause = next((name for name, plainer in _plainer(case) if self._passes(plainer)), None)
                heading = f"{case.kind.call}, {text.split(':')[0]}" + (f"; passes without {cause}" if cause else "")
                self.failures.append(heading)
                self.outcomes[case] = f"{text}\n{heading}"
            self.count += not self._shrinking
        return self.outcomes.get(case)

    def explore(self, strategy, count, seed, shrink_seconds):
        _draw(strategy, count, seed, [Phase.generate], self.run)
        report = self.report()
        if report and shrink_seconds > 0 and not self._broken:
            smallest = self._shrink(strategy, count, seed, time.monotonic() + shrink_seconds)
            report = f"The smallest failing case found:\n{smallest}\n{self.outcomes[smallest]}\n\n{report}"
        return report

    def report(self):
        """Nothing if all cases passed."""
        failed = [(case, text) for case, text in self.outcomes.items() if text]
        if not failed:
            return None
        entries = [f"{case}\n{text}\n" for case, text in failed[:_SHOWN_IN_FULL]]
        entries += [
            f"{case}\n{text.splitlines()[0][:300]}\n{text.splitlines()[-1]}\n"
            for case, text in failed[_SHOWN_IN_FULL:20]
        ]
        heading = f"{len(failed)} of {len(self.outcomes)} cases failed. ONCHIP_TEST_CASE='Case(...)' reruns one.\n"
        return "\n".join([heading, *entries])

    def _outcome(self, case):
        self._log.write_text(f"{case}\n")
        try:
            calls.check(case, self.device)
        except AssertionError as error:
            return str(error) or _with_place(error)
        except Exception as error:
            self._broken = not is_usable(self.device)
            return _with_place(error)
        finally:
            self._log.unlink()
        return None

    def _passes(self, case):
        return not self._broken and self._outcome(case) is None

    def _shrink(self, strategy, count, seed, deadline):
        """The same seed leads to the same first failure. After the deadline, every new case seems to pass."""
        self._shrinking = True
        failures = [next(case for case, text in self.outcomes.items() if text)]

        def fails(case):
            if outcome := self.run(case) if time.monotonic() < deadline else self.outcomes.get(case):
                failures.append(case)
            return outcome

        with contextlib.suppress(_FoundError):
            _draw(strategy, count, seed, [Phase.generate, Phase.shrink], fails)
        return failures[-1]


def _plainer(case):
    """The same call without one of the things that most often matter, on the same kernels."""
    if case.bias and case.bias.lowest:
        yield "bias.lowest", replace(case, bias=replace(case.bias, lowest=False))
    if case.cache and case.cache.share_prefixes:
        yield "share_prefixes", replace(case, cache=replace(case.cache, share_prefixes=False))
    for name in ("poison", "hazards", "loss_scale", "sinks", "layouts", "deterministic", "max_multiprocessors"):
        if getattr(case, name) != getattr(Case, name):
            words = f"poison={case.poison!r}" if name == "poison" else name
            yield words, replace(case, **{name: getattr(Case, name)})


class _FoundError(Exception):
    pass


def is_usable(device):
    """After a fault such as an illegal address, every CUDA call of the process fails."""
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError:
        return False
    return True


def _draw(strategy, count, seed, phases, visit):
    """Hypothesis follows a case with variants of it. With so few cases to a kind, unrelated ones find more."""
    seen, shrinking = set(), False

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=phases,
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def each(case):
        nonlocal shrinking
        marks = {case.seed, (case.kind, case.q_lens, case.kv_lens)}
        hypothesis.assume(shrinking or seen.isdisjoint(marks))
        seen.update(marks)
        if visit(case) and Phase.shrink in phases:
            shrinking = True
            raise _FoundError

    each()


def _with_place(error):
    frames = traceback.format_tb(error.__traceback__)[-4:]
    return f"{type(error).__name__}: {error}\n{''.join(frames)}"
