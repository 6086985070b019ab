"""Calibrates a float checkpoint on a text, and finds the importance of each matrix that is converted."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from narrowcast._checkpoint.selection import Matrix
from narrowcast._core.checks import PathLike
from narrowcast._core.scheme import Scheme
from narrowcast._layers.blueprint import Blueprint, projection_names
from narrowcast._layers.importance import checked_importance

WINDOW = 512  # tokens
MAX_TEXT_BYTES = 10**7


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(
            f"{path} is over {MAX_TEXT_BYTES // 10**6} MB; calibration needs far less, so shorten it"
        )
    try:
        text = "\n".join(data.decode("utf-8-sig").splitlines()).strip()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text; save it as that")
    if not text:
        raise ValueError(f"{path} is empty; calibration needs a few thousand words")
    return text


def batches_of(text: PathLike, folder: Path, model: Any) -> list[dict[str, Tensor]]:
    """Windows of a text file's tokens, each with the special tokens that begin a sequence."""
    content = _read_text(Path(text))
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"{type(model).__name__} takes no text; run `calibrate`, and pass its result as importance"
        )
    if not any(folder.glob("tokenizer*")):
        raise ValueError(f"{folder} has no tokenizer, which calibration on a text needs")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, split_special_tokens=True
    )
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", WINDOW)
    window = min(WINDOW, tokenizer.model_max_length, positions)
    windows = tokenizer(content, truncation=True, max_length=window, return_overflowing_tokens=True).input_ids
    names = ("input_ids", "decoder_input_ids")[: 1 + model.config.is_encoder_decoder]
    return [dict.fromkeys(names, torch.tensor([each])) for each in windows]


def importance_by_matrix(
    importance: Any, of: Scheme, matrices: Mapping[str, Matrix], blueprints: Mapping[str, Blueprint]
) -> dict[str, Tensor]:
    """Under the keys of `matrices`. One may be a linear layer, one expert's projection, or a whole stack."""
    places: dict[str, tuple[str, int | slice]] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for key, matrix in matrices.items():
        name, k = matrix.name, matrix.shape[1]
        part = re.fullmatch(r"(.*)\.(\d+)\.(\w+)", name)
        if part and (blueprint := blueprints.get(part[1])):
            roles = {leaf: role for each in projection_names(blueprint) for role, leaf in each.items()}
            places[key] = f"{part[1]}.{roles[part[3]]}", int(part[2])
        elif blueprint := blueprints.get(matrix.module):
            stack = next(each for each in blueprint.stacks if name.endswith(f".{each.name}"))
            places[key] = f"{matrix.module}.{stack.roles[0]}", slice(None)
        else:
            places[key] = name, slice(None)
        shapes[places[key][0]] = (blueprint.count, k) if blueprint else (k,)
    found = checked_importance(importance, of, shapes)
    return {key: found[name][index] for key, (name, index) in places.items() if name in found}
