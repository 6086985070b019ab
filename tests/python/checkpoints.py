"""Small random models, and edits to their folders."""

import importlib.metadata
import importlib.util
import json

import pytest
import torch
from packaging.version import Version

import narrowcast as nc

transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

# transformers needs it to read what we save, and narrowcast does not.
HAS_COMPRESSED_TENSORS = importlib.util.find_spec("compressed_tensors") is not None
TOKENS = torch.arange(24).view(2, 12)
TEXT = "the cat sat on the mat\nand <s> the dog é sat\non the cat\n" * 30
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


def small_model(kind="llama", dtype=torch.bfloat16, task="CausalLM", **changes):
    config = transformers.AutoConfig.for_model(kind, **(_SIZES | changes))
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=dtype).eval()


def small_t5(dtype=torch.float32):
    config = transformers.T5Config(vocab_size=32, d_model=64, d_ff=128, d_kv=32, num_heads=2, num_layers=1)
    return transformers.AutoModelForSeq2SeqLM.from_config(config, dtype=dtype).eval()


def with_tokenizer(model, folder):
    """Saves it beside one that knows the words of TEXT."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["?", "<s>", *sorted({*TEXT.strip().split(" ")} - {"<s>"})]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    for each in (model, transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")):
        each.save_pretrained(folder)
    return folder


def quantized_on_load(folder, *schemes, task="CausalLM", skip=(), **options):
    from narrowcast.transformers import NarrowcastConfig

    config = NarrowcastConfig(*schemes, skip=skip)
    auto = getattr(transformers, f"AutoModelFor{task}")
    return auto.from_pretrained(folder, quantization_config=config, **options)


@torch.no_grad()
def logits(model):
    tokens = TOKENS.to(model.device)
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **inputs).logits.float().cpu()


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, nc.Linear)}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def misalign(folder):
    """Leaves the header unpadded, as older writers did, so that every tensor starts at an odd address."""
    path = folder / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    tensors = files.load(path.read_bytes()) | changes
    files.save_file(
        {key: value for key, value in tensors.items() if value is not None}, path, {"format": "pt"}
    )


def read_by_transformers(folder):
    """On the CPU, whether or not the machine has a GPU."""
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    blocks = any(
        group["weights"]["strategy"] == "block" for group in settings.get("config_groups", {}).values()
    )
    # vLLM may pin such a release.
    if blocks and Version(importlib.metadata.version("compressed-tensors")) < Version("0.19"):
        pytest.skip("compressed-tensors before 0.19 cannot decompress blocks, even its own")
    options = {}
    if settings["quant_method"] == "fp8":
        # If it sees a GPU, it keeps the codes for a kernel that it must download.
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
