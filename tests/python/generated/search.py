"""Runs drawn cases, goes on past those that fail, and then shrinks the first of them for a limited time."""

import contextlib
import time
import traceback

import hypothesis
import torch
from hypothesis import HealthCheck, Phase

from generated import calls

_SHOWN_IN_FULL = 4


class Search:
    """Keeps the running case in `log`, where it outlasts a hang or a crash."""

    def __init__(self, device, log):
        self.device, self._log = device, log
        self.outcomes = {}  # for each case that ran, None or what was wrong
        self._broken = False

    def run(self, case):
        """No case runs twice, so a race that shows only now and then cannot confuse the shrinker."""
        if case not in self.outcomes and not self._broken:
            self._log.write_text(f"{case}\n")
            try:
                calls.check(case, self.device)
                self.outcomes[case] = None
            except AssertionError as error:
                self.outcomes[case] = str(error)
            except Exception as error:
                self.outcomes[case] = _with_place(error)
                self._broken = not is_usable(self.device)
            self._log.unlink()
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
        entries += [f"{case}\n{text.splitlines()[0][:200]}\n" for case, text in failed[_SHOWN_IN_FULL:20]]
        heading = f"{len(failed)} of {len(self.outcomes)} cases failed. ONCHIP_TEST_CASE='Case(...)' reruns one.\n"
        return "\n".join([heading, *entries])

    def _shrink(self, strategy, count, seed, deadline):
        """The same seed leads to the same first failure. After the deadline, every new case seems to pass."""
        failures = [next(case for case, text in self.outcomes.items() if text)]

        def fails(case):
            if outcome := self.run(case) if time.monotonic() < deadline else self.outcomes.get(case):
                failures.append(case)
            return outcome

        with contextlib.suppress(_FoundError):
            _draw(strategy, count, seed, [Phase.generate, Phase.shrink], fails)
        return failures[-1]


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
