"""Sets the times of a saved `onchip bench --json` run beside those that `onchip explain` predicts.

It fails if a prediction is off by more than the tolerance. Cases that the cost model does not cover are left out.
"""

import argparse
import sys
from pathlib import Path

from onchip._tools.bench import saved
from onchip._tools.bench.plans import predicted_over_measured
from onchip._tools.bench.results import OURS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--tolerance", type=float, default=0.15)
    args = parser.parse_args()
    report = saved.load(args.run)
    errors: list[float] = []
    print(f"{'case':<50} {'measured us':>11} {'predicted':>10}  ratio")
    for suite, results in report.suites.items():
        ratios = {}
        for result in results:
            if ratio := predicted_over_measured(result, report.machine):
                ratios[result.case.label], measured = ratio, result.seconds[OURS] * 1e6
                print(f"{result.case.label:<50} {measured:>11.1f} {measured * ratio:>10.1f}  {ratio:.3f}")
        if ratios:
            label, ratio = max(ratios.items(), key=lambda entry: abs(entry[1] - 1))
            print(f"{suite}: the worst of {len(ratios)} ratios is {ratio:.3f}, in {label}\n")
            errors.append(abs(ratio - 1))
    if not errors:
        parser.error(f"{args.run} has no case that the cost model covers on {report.machine.name}")
    return int(max(errors) > args.tolerance)


if __name__ == "__main__":
    sys.exit(main())
