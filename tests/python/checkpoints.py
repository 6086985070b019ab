"""Small random models, and edits to their folders."""

import json

import pytest
import torch

import narrowcast as nc

transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

TOKENS = torch.arange(24).view(2, 12)
_SIZES = {
    "vocab_size": 32,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}


def small_model(kind="llama", dtype=torch.bfloat16, **changes):
    config = transformers.AutoConfig.for_model(kind, **(_SIZES | changes))
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, nc.Linear)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    tensors = files.load(path.read_bytes()) | changes
    files.save_file(
        {key: value for key, value in tensors.items() if value is not None}, path, {"format": "pt"}
    )
