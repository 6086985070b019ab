"""Measures each scheme's loss as `narrowcast eval` does, on a CPU, for the manual's guide to choosing one."""

import argparse
import dataclasses
from pathlib import Path

import torch

from narrowcast._tools.bench.record import recording
from narrowcast._tools.evaluation import Evaluation

SCHEMES = (
    "int8_token",
    "int8_token:int8_token",
    "fp8_token:fp8_token",
    "fp8_block128:fp8_group128",
    "int4_group128",
    "int4_group128_zp",
    "int4_group32",
    "int4_group32_zp",
    "nvfp4",
    "mxfp4",
    "int4_group128:fp8_token",
)
WINDOW = 1024
_LICENCES = Path("/usr/share/common-licenses")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name on the Hub")
    add("--text", type=Path, default=_LICENCES / "GPL-3", metavar="FILE")
    add("--calibration", type=Path, default=_LICENCES / "Apache-2.0", metavar="FILE")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()
    evaluation = Evaluation(arguments.model, arguments.text, WINDOW, SCHEMES, [], arguments.calibration)
    with recording(arguments.json, torch.device("cpu")) as record:
        for score in evaluation.scores(record.device):
            record.add(score.name, [WINDOW], {}, score=dataclasses.asdict(score))
            print(
                f"{score.name}: perplexity {score.perplexity:.2f}, divergence {score.divergence:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
