"""A user's text file, as a model's inputs."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from narrowcast._core.checks import PathLike

MAX_TEXT_BYTES = 10**7
CALIBRATION_WINDOW = 512  # tokens


def read_text(path: PathLike) -> str:
    """The same whatever its line ends, its byte-order mark, and the white space around it."""
    with Path(path).open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is over {MAX_TEXT_BYTES // 10**6} MB, and far less is enough; shorten it")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    # UTF-16 without a byte-order mark may decode too.
    if text is None or "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text; save it as that")
    if not text.strip():
        raise ValueError(f"{path} is empty; it should have a few thousand words")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def windows_of(text: str, folder: Path, config: Any, window: int) -> list[Tensor]:
    """[1, at most `window`] token ids. Each has the special tokens of a sequence, and the text adds none."""
    if not any(folder.glob("tokenizer*")):
        raise ValueError(f"{folder} has no tokenizer, which a text needs")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, split_special_tokens=True
    )
    window = min(
        window,
        tokenizer.model_max_length,
        getattr(config.get_text_config(), "max_position_embeddings", window),
    )
    # Asked for overflowing windows, tokenizers 0.23.2 drops most of the text.
    whole = tokenizer(text, return_special_tokens_mask=True, return_tensors="pt", verbose=False)
    tokens, plain = whole.input_ids[0], torch.where(whole.special_tokens_mask[0] == 0)[0]
    if len(plain) == 0:
        raise ValueError(f"the tokenizer of {folder} finds no token in the text")
    before, body, after = tokens.tensor_split([int(plain[0]), int(plain[-1]) + 1])
    parts = body.split(max(window - len(before) - len(after), 1))
    return [torch.cat([before, part, after])[None] for part in parts]


def calibration_batches(path: PathLike, folder: Path, model: Any) -> list[dict[str, Tensor]]:
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"{type(model).__name__} takes no text; run `calibrate`, and pass its result as importance"
        )
    names = ["input_ids", *["decoder_input_ids"] * model.config.is_encoder_decoder]
    windows = windows_of(read_text(path), folder, model.config, CALIBRATION_WINDOW)
    return [dict.fromkeys(names, each) for each in windows]
