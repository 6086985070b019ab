"""Measure what quantizing costs a language model on a text."""

import argparse
import dataclasses
import json
import math
from pathlib import Path

import torch
from tqdm import tqdm

from narrowcast._checkpoint import needing_the_extra
from narrowcast._cli.options import default_device, device
from narrowcast._core.scheme import as_scheme
from narrowcast._tools.accuracy import Score


def _schemes(text: str) -> str:
    try:
        for name in text.split(":", 1):
            as_scheme(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removesuffix(", or a narrowcast.Scheme")) from None
    return text


def _window(text: str) -> int:
    if not text.isdecimal() or int(text) < 8:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens from 8 up")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder of safetensors files, or a model's name on the Hub")
    add("--text", required=True, type=Path, metavar="FILE", help="in UTF-8")
    add(
        "--scheme",
        nargs="+",
        action="extend",
        default=[],
        type=_schemes,
        metavar="NAME",
        help="presets to quantize MODEL with: WEIGHTS, or WEIGHTS:ACTIVATIONS",
    )
    add(
        "--checkpoint",
        nargs="+",
        action="extend",
        default=[],
        metavar="FOLDER",
        help="quantized forms of MODEL",
    )
    add(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="another text; each scheme is also tried calibrated on it",
    )
    add("--window", type=_window, default=1024, help="the most tokens in a sequence (default: 1024)")
    add("--device", type=device, help="(default: cuda if there is a GPU, else cpu)")
    add("--json", action="store_true", help="print JSON in the place of the table")


def _row(score: Score, width: int) -> str:
    compared = "" if score.agreement is None else f"{score.divergence:12.4f}{score.agreement:16.1%}"
    return f"{score.name:{width}}{tqdm.format_sizeof(score.bytes, 'B'):>8}{score.perplexity:12.2f}{compared}"


def run(arguments: argparse.Namespace) -> None:
    with needing_the_extra():
        from narrowcast._tools.evaluation import Evaluation
    names = [*arguments.scheme, *arguments.checkpoint]
    evaluation = Evaluation(
        arguments.model,
        arguments.text,
        arguments.window,
        arguments.scheme,
        arguments.checkpoint,
        arguments.calibration,
    )
    scores = evaluation.scores(arguments.device or torch.device(default_device()))
    if arguments.json:
        # JSON has no NaN or infinity.
        rows = [
            {
                key: None if isinstance(value, float) and not math.isfinite(value) else value
                for key, value in dataclasses.asdict(each).items()
            }
            for each in scores
        ]
        print(json.dumps({"model": arguments.model, "tokens": evaluation.tokens, "results": rows}, indent=1))
        return
    width = max(map(len, names or [arguments.model])) + len(", calibrated ")
    print(f"{arguments.model} predicts {evaluation.tokens} tokens of {arguments.text}\n")
    print(
        f"{'weights':{width}}{'size':>8}{'perplexity':>12}{'divergence':>12}{'same top token':>16}",
        flush=True,
    )
    for each in scores:
        print(_row(each, width), flush=True)
