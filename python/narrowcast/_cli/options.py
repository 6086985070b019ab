"""Types of options that several subcommands have."""

import argparse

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
