"""Show how narrowcast was built, and which GPUs it can use."""

import argparse
import platform
from collections.abc import Iterator

import torch

from narrowcast._core import tuning_table
from narrowcast._core.library import mismatch, native


def add_arguments(_: argparse.ArgumentParser) -> None:
    pass


def faster_target(card: str, built: list[str]) -> str | None:
    """What to rebuild for, if a card such as sm_89 runs PTX or misses instructions of its own."""
    number = card.removeprefix("sm_")
    if int(number) < 89:
        return None if "sm_80" in built or card in built else number
    wanted = number if number == "89" else f"{number}a"
    family = (f"{card[:-1]}{minor}f" for minor in range(int(number[-1]) + 1))
    return None if {f"sm_{wanted}", *family} & set(built) else wanted


def _gpu(index: int) -> str:
    try:
        facts = native.gpu_facts(index)
        families = ", ".join(native.matmul_families(index))
    except (RuntimeError, ValueError) as error:
        return str(error)
    target = native.backend == "cuda" and faster_target(facts["architecture"], native.architectures.split())
    advice = f"; a build with NARROWCAST_ARCHITECTURES={target} would be faster" if target else ""
    return (
        f"{facts['name']} ({facts['architecture']}), {facts['multiprocessors']} multiprocessors, "
        f"waves of {facts['wave_size']}, FP8 as {facts['native_fp8']}, "
        f"{'dependent' if facts['dependent_launch'] else 'plain'} launches, "
        f"matmul families: {families}{advice}"
    )


def _tuning() -> str:
    path = tuning_table.default_path()
    try:
        return f"{len(tuning_table.read(path)['entries'])} entries in {path}"
    except ValueError as error:
        return str(error)


def _lines() -> Iterator[tuple[str, str]]:
    yield "narrowcast", native.version
    gpu = f", and {native.backend} {native.runtime_major} for {native.architectures}"
    yield "back ends", "cpu" + ("" if native.backend == "none" else gpu)
    yield "torch", f"{torch.__version__}, on Python {platform.python_version()}"
    yield "CPU", f"{platform.machine()}, {torch.get_num_threads()} threads"
    for index in range(native.gpu_count()):
        yield f"GPU {index}", _gpu(index)
    if native.gpu_count() == 0:
        yield "GPU", _gpu(0)
    yield "tuning", _tuning()
    if problem := mismatch():
        yield "problem", problem


def run(_: argparse.Namespace) -> None:
    for title, text in _lines():
        print(f"{title:12}{text}")
