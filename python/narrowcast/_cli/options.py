"""Types of options that several subcommands have."""

import argparse
from collections.abc import Callable

import torch


def device(text: str) -> torch.device:
    try:
        where = torch.device(text)
    except RuntimeError:
        where = None
    if where is None or where.type not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device, such as cpu, cuda or cuda:1")
    if where.type == "cuda" and (where.index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"there is no {text}; torch finds {torch.cuda.device_count()} GPUs")
    return where


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def two_sizes(
    needed: str, accepts: Callable[[int, int], bool] = lambda *_: True
) -> Callable[[str], tuple[int, int]]:
    def parse(text: str) -> tuple[int, int]:
        rows, _, columns = text.partition("x")
        if not (rows.isdecimal() and columns.isdecimal() and accepts(int(rows), int(columns))):
            raise argparse.ArgumentTypeError(f"{text!r} is not {needed}")
        return int(rows), int(columns)

    return parse
