"""Check every operation on a device against the CPU reference."""

import argparse

import torch
from tqdm import tqdm

from narrowcast._cli.options import default_device, device
from narrowcast._core.library import native
from narrowcast._tools.verify import experts, grouped, products, quantizers, routing
from narrowcast._tools.verify.check import Check, Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", type=device, help="(default: cuda if there is a GPU, else cpu)")
    add("--quick", action="store_true", help="only the awkward shapes; on the CPU this is always so")
    add("--only", default="", metavar="TEXT", help="the rows whose operation or scheme holds this text")


def _row(check: Check, outcome: Outcome) -> str:
    verdict = f"FAILED {len(outcome.failures)}, first at {outcome.failures[0]}" if outcome.failures else "ok"
    skipped = f"; {outcome.skipped} more did not fit in memory" if outcome.skipped else ""
    return f"{check.operation:22}{check.scheme:43}{check.held_to:7}{outcome.ran:6}  {verdict}{skipped}"


def run(arguments: argparse.Namespace) -> int:
    where = arguments.device or torch.device(default_device())
    on_gpu = where.type == "cuda"
    standard = on_gpu and not arguments.quick
    parts = quantizers, products, routing, grouped, experts
    checks = [check for part in parts for check in part.checks(where, standard)]
    checks = [check for check in checks if arguments.only in f"{check.operation} {check.scheme}"]
    if not checks:
        raise ValueError(f"no operation or scheme holds {arguments.only!r}")
    if on_gpu:
        facts = native.gpu_facts(where.index or 0)
        print(f"narrowcast {native.version} on {facts['name']} ({facts['architecture']})\n")
    else:
        print(
            f"narrowcast {native.version} on the CPU, which runs the reference itself. No GPU is checked.\n"
        )

    print(f"{'operation':22}{'scheme':43}{'to':7}{'cases':>6}  result")
    outcomes = []
    for check in tqdm(checks, leave=False, disable=None):
        outcomes.append(check.run())
        tqdm.write(_row(check, outcomes[-1]))
    failed, ran = sum(len(each.failures) for each in outcomes), sum(each.ran for each in outcomes)
    skipped = sum(each.skipped for each in outcomes)
    print(f"\n{failed} of {ran} cases failed" + (f", and {skipped} did not fit in memory" if skipped else ""))
    return int(failed > 0 or not all(each.ran for each in outcomes))
