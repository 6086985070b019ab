"""Compares two benchmark files, and exits with 1 if narrowcast is slower in the second, or lacks a result."""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument(
        "--tolerance", type=float, default=5, metavar="PERCENT", help="for one shape (default: 5)"
    )
    arguments = parser.parse_args()
    old, new = results.read(arguments.old), results.read(arguments.new)
    if old.device != new.device:
        parser.error(
            f"the files are from {old.device} and {new.device}; times of two devices say nothing of the code"
        )
    olds, news = (
        {key: case["us"][results.OURS] for key, case in each.cases.items() if results.OURS in case["us"]}
        for each in (old, new)
    )
    if not olds.keys() & news.keys():
        parser.error("the files have no result in common")

    failed = False
    ratios = defaultdict(list)
    for name, before in olds.items():
        if name not in news:
            print(f"MISSING  {name}")
            failed = True
            continue
        ratio = news[name] / before
        ratios[name.operation].append(ratio)
        if ratio > 1 + arguments.tolerance / 100:
            print(f"SLOWER   {name}: {before:.2f} to {news[name]:.2f} µs ({ratio - 1:+.1%})")
            failed = True
    for operation, each in ratios.items():
        print(f"{operation}: {statistics.geometric_mean(each) - 1:+.1%} over {len(each)} shapes")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
