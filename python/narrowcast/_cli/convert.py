"""Quantize a Hugging Face checkpoint into a new folder."""

import argparse
import json
import re
from typing import get_args

from tqdm import tqdm

from narrowcast._checkpoint import FileFormat, convert
from narrowcast._cli.options import device
from narrowcast._core.scheme import PRESETS, Scheme, as_scheme, label


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]?)B?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500MB or 2GB")
    return int(float(match[1]) * 1000 ** ["", "K", "M", "G"].index(match[2]))


class _Schemes(list[str]):
    """It lists the presets, and admits any Scheme."""

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Scheme)


def _scheme(text: str) -> Scheme:
    try:
        return Scheme(**json.loads(text)) if text.lstrip().startswith("{") else as_scheme(text)
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a folder of safetensors files, or a model's name on the Hub")
    add("destination", metavar="DST", help="the folder to make")
    add(
        "--scheme",
        required=True,
        type=_scheme,
        choices=_Schemes(PRESETS),
        metavar="NAME",
        help=f"of the weights: {', '.join(PRESETS)}, or a Scheme's fields in JSON",
    )
    add(
        "--activations",
        type=_scheme,
        choices=_Schemes(PRESETS),
        metavar="NAME",
        help="likewise (default: 16 bits, but fp8_group128 for fp8_block128 weights)",
    )
    add(
        "--format",
        choices=get_args(FileFormat),
        help="(default: fp8 for fp8_block128, else compressed-tensors)",
    )
    add(
        "--skip",
        action="append",
        default=[],
        metavar="MODULE",
        help="leave it, as in mlp.down_proj or layers.0",
    )
    add(
        "--calibration",
        metavar="TEXT",
        help="a UTF-8 file to run the model on, so that scales are searched; it halves the error of 4 bits",
    )
    add("--device", type=device, default="cpu", help="as in cuda (default: cpu)")
    add("--shard-size", type=_size, default="2GB", metavar="SIZE", help="(default: 2GB)")
    add("--overwrite", action="store_true", help="replace a checkpoint at DST, once the new one is complete")


def run(arguments: argparse.Namespace) -> None:
    result = convert(
        arguments.source,
        arguments.destination,
        arguments.scheme,
        activations=arguments.activations,
        format=arguments.format,
        skip=arguments.skip,
        device=arguments.device,
        shard_bytes=arguments.shard_size,
        overwrite=arguments.overwrite,
        calibration=arguments.calibration,
    )

    def size(count: int) -> str:
        return tqdm.format_sizeof(count, "B")

    width = max(len(layer.name) for layer in result.layers) + 2
    print(f"{'layer':{width}}{'shape':14}{'scheme':16}{'error':>8}{'saved':>9}")
    for layer in result.layers:
        start = f"{layer.name:{width}}{'{}x{}'.format(*layer.shape):14}"
        if layer.scheme is None:
            print(f"{start}left as it was: it, or a layer that engines join with it, does not fit the blocks")
        else:
            saved = size(layer.bytes_before - layer.bytes_after)
            print(f"{start}{label(layer.scheme):15} {layer.error:8.2%}{saved:>9}")
    before, after = result.bytes_before, result.bytes_after
    print(f"Wrote {result.folder}: {size(after)} from {size(before)}, which saves {1 - after / before:.0%}")
