"""Loads published checkpoints' configs, shrunk and with made-up weights, and compares with what those mean.

python tests/python/published.py NAME_config.json ...

ModelOpt's settings are taken from NAME_hf_quant_config.json, where that exists.
"""

import collections
import fnmatch
import functools
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import makers
import narrowcast as nc
from architectures import SMALL
from checkpoints import transformers

_LAYERS = 6
_SIZES = SMALL | {"hidden_size": 256, "moe_intermediate_size": 128, "intermediate_size": 384}
_SIZES |= {"num_experts_per_tok": 2, "top_k_experts": 2, "num_hidden_layers": _LAYERS, "depth": 1}
_SIZES |= {"o_groups": 2, "o_lora_rank": 64, "moe_latent_size": 128, "num_global_key_value_heads": 1}
_SIZES |= {"mamba_num_heads": 8, "share_expert_dim": 128, "vt_num_hidden_layers": 1, "text_hidden_size": 256}
_SIZES |= {
    "vt_hidden_size": 64,
    "vt_intermediate_size": 64,
    "vt_num_attention_heads": 2,
    "mm_hidden_size": 64,
}
_SIZES |= {
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "swa_v_head_dim": 32,
    "sparse_num_index_heads": 2,
}
_CHANGES = {
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "step3p7": {"n_routed_experts": 4},
    # One config has 1e308 here, on which transformers' own float model fails.
    "nemotron_h": {"time_step_limit": [0.0, 1e30]},
}
_SETTINGS = "quantization_config"
_MODELOPT = {
    "FP8": makers.static_fp8,
    "MXFP8": makers.mxfp8,
    "NVFP4": makers.nvfp4,
    "W4A16_NVFP4": functools.partial(makers.nvfp4, static=False),
}
_NEVER = re.compile(r"embed|vision|visual|projector|\.gate$|router|expert_gate$|weights_proj|compressor")


def shrunk(config, count=0):
    """The first few layers, narrow and with few experts."""
    count = config.get("num_hidden_layers") or len(config.get("layers_block_type") or ()) or count
    result = {}
    for key, value in config.items():
        if isinstance(value, dict) and key != _SETTINGS:
            value = shrunk(value, count)
        elif type(value) is int and key in _SIZES and value:
            value = min(value, _SIZES[key])
        elif type(value) is int and "token" in key:
            value = min(value, 2)
        elif isinstance(value, list | str) and count > _LAYERS and count <= len(value) <= count + 3:
            value = value[:_LAYERS] if isinstance(value, list) or "pattern" in key else value
        result[key] = value
    if "qk_rope_head_dim" in config and "qk_nope_head_dim" in config:
        result |= {key: 32 for key in ("qk_head_dim",) if key in config}
        result |= {key: 16 for key in ("head_dim",) if key in config}
    return result | _CHANGES.get(config.get("model_type"), {})


def _without_settings(config):
    return {
        key: _without_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (_SETTINGS, "auto_map")
    }


def float_model(config):
    named = getattr(transformers, config["architectures"][0], None)
    kind = named.config_class if named else transformers.CONFIG_MAPPING[config["model_type"]]
    built = kind.from_dict(_without_settings(config) | {"model_type": kind.model_type})
    named = named or transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    torch.manual_seed(0)
    return named._from_config(built, dtype=torch.float32).eval()


def maker_of(config, modelopt, name):
    """How the maker stores this layer."""
    settings = config.get(_SETTINGS) or config.get("text_config", {}).get(_SETTINGS) or {}
    is_head, is_expert = name.endswith("head"), re.search(r"\.experts\.|\.moe\.\w+_proj", name)
    modelopt = (modelopt or {}).get("quantization", settings if "quant_algo" in settings else None)
    if modelopt and modelopt["quant_algo"] == "MIXED_PRECISION":
        for each in (name, name.rsplit(".", 2)[0], name.removeprefix("model.").rsplit(".", 2)[0]):
            if each in modelopt["quantized_layers"]:
                return _MODELOPT[modelopt["quantized_layers"][each]["quant_algo"]]
    if is_head or _NEVER.search(name):
        return None
    if modelopt and modelopt["quant_algo"] != "MIXED_PRECISION":
        left = modelopt.get("exclude_modules") or modelopt.get("ignore") or ()
        return (
            None if any(fnmatch.fnmatch(name, each) for each in left) else _MODELOPT[modelopt["quant_algo"]]
        )
    if settings.get("quant_method") == "compressed-tensors":
        return makers.packed_integers if is_expert else None
    if settings.get("quant_method") == "mxfp4":
        return functools.partial(makers.mxfp4, leaves=("blocks", "scales")) if is_expert else None
    if "V4" in config["architectures"][0]:
        return (
            makers.deepseek_v4_fp4
            if is_expert and config.get("expert_dtype") == "fp4"
            else makers.deepseek_v4_fp8
        )
    return makers.fp8 if settings.get("quant_method") == "fp8" else None


def outcome(path, folder):
    config = shrunk(json.loads(path.read_text()))
    if config["model_type"] == "step3p7" and "text_config" not in config:  # else its sizes are ignored
        vision = {
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
        }
        config |= {"text_config": _without_settings(config), "vision_config": vision}
    beside = path.with_name(path.name.replace("_config", "_hf_quant_config"))
    modelopt = json.loads(beside.read_text()) if beside.exists() else None
    if config["model_type"] not in transformers.CONFIG_MAPPING and not hasattr(
        transformers, config["architectures"][0]
    ):
        return "not in transformers", config["architectures"][0]
    stacks = config["model_type"] in ("gpt_oss", "step3p7")
    choose = functools.partial(maker_of, config, modelopt)
    expected = makers.write(folder, float_model(config), choose, stacks=stacks)
    (folder / "config.json").write_text(json.dumps(config))
    if modelopt:
        (folder / "hf_quant_config.json").write_text(json.dumps(modelopt))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model = nc.load(folder, dtype=torch.float32)
    for module in model.modules():
        if getattr(module, "activations", None) is not None:  # their rounding would hide a small fault
            module.activations = module.input_scale = module.down_input_scale = None
    count, error = makers.assert_means(model, expected), makers.logits_error(model, expected)
    notes = {
        str(each.message)[:160] for each in caught if not re.search("in 16 bits|as floats", str(each.message))
    }
    experts = sum(isinstance(each, nc.Experts) for each in model.modules())
    verdict = "agrees" if count and error < 0.02 and not notes else "differs"
    return verdict, f"{count} modules, {experts} of experts; logits {error:.1%} off {notes or ''}"


def main(paths):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for path in (Path(each) for each in paths if "hf_quant_config" not in each):
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, details = outcome(path, Path(folder))
            except Exception as error:
                verdict, details = "raised", repr(error)
        counts[verdict] += 1
        print(f"{path.name.removesuffix('_config.json')}: {verdict}: {details[:400]}", flush=True)
    print(dict(counts))
    return int(counts["differs"] + counts["raised"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
