"""Builds transformers' causal language models tiny, and takes each through quantizing, saving and loading.

python tests/python/architectures.py [MODEL_TYPE ...]
"""

import collections
import copy
import dataclasses
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import narrowcast as nc
from checkpoints import HAS_COMPRESSED_TENSORS, quantized_layers, relative_error, transformers

NAMES = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
KINDS = sorted(NAMES)
TOKENS = torch.arange(3, 27).view(2, 12)
_MAX_VALUES = 40 * 10**6
_SIZES = {
    64: "hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_dim word_embed_proj_dim "
    "lru_width attention_hidden_size embedding_size input_embedding_size output_embedding_size "
    "hidden_size_global mamba_d_ssm moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size "
    "vocab_size vocab_size_per_layer_input adapter_in_dim adapter_out_dim adapter_input_size",
    128: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff dim_ff d_inner n_inner "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
    32: "head_dim d_head dim_head kv_channels q_lora_rank kv_lora_rank v_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim index_head_dim hidden_size_per_layer_input swa_head_dim",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size "
    "mamba_chunk_size chunk_size",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads attention_heads "
    "linear_num_key_heads linear_num_value_heads index_n_heads",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers depth "
    "num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok moe_k moe_topk "
    "top_k_experts mamba_n_heads n_mamba_heads",
    1: "n_group topk_group num_groups n_groups mamba_n_groups first_k_dense_replace pad_token_id",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# What the sizes above get wrong for a few models.
_DOTS3 = {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
_QWEN4 = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_CHANGES = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "codegen": {"n_head": 4},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
        }
    },
    "cpmant": {"init_std": 0.02},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 64}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"text_config": _DOTS3, "vision_config": {"pyramid_num_routed": [0] * 4}},
    "dots3_note_text": _DOTS3,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    **{kind: {"head_dim": 32} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{kind: {"unpadded_vocab_size": 64} for kind in ("inkling2_text", "inkling2_loop_text")},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    **{
        kind: {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128}
        for kind in ("zamba", "zamba2")
    },
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(default):
    """The arguments that make a config like this one small."""
    changes = {}
    for name in (field.name for field in dataclasses.fields(default)):
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = {"model_type": value.model_type} | _shrunk(value)
        elif name in SMALL and (type(value) is int or (value is None and "expert" in name)):
            changes[name] = SMALL[name]
    if "qk_rope_head_dim" in changes:
        changes.pop("head_dim", None)
    return changes


def tiny_model(kind):
    """In float32. It raises where these sizes do not suit the model."""
    config_class = transformers.CONFIG_MAPPING[kind]
    default = config_class()
    changes = _shrunk(default)
    for name, value in _CHANGES.get(kind, {}).items():
        changes[name] = changes.get(name, {}) | value if isinstance(value, dict) else value
    if hasattr(default, "is_decoder"):
        changes["is_decoder"] = True
    config = config_class(**changes)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MAX_VALUES:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


@torch.no_grad()
def _logits(model):
    torch.manual_seed(0)
    return model(input_ids=TOKENS, use_cache=False).logits.nan_to_num(0, 0, 0).clamp(-1e4, 1e4)


def _loader(model):
    known = type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if known else type(model)


def float_model(kind, folder):
    """As transformers reloads it. It raises where transformers alone cannot build, save, load or run it."""
    model = tiny_model(kind)
    model.save_pretrained(folder / "float")
    loaded = _loader(model).from_pretrained(folder / "float")
    assert relative_error(_logits(loaded), _logits(model)) < 1e-4
    return loaded


def _rounded(model):
    """With int8 weights by torch alone, which shows how much this model makes of such an error."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            step = layer.weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
            layer.weight = torch.nn.Parameter((layer.weight / step).round() * step)
    return model


def errors(model, folder):
    """Of each way's logits, with the most that it may be."""
    from narrowcast.transformers import NarrowcastConfig

    kind, exact = _loader(model), _logits(model)
    bound = 0.02 + 1.5 * relative_error(_logits(_rounded(model)), exact)
    expected = _logits(nc.quantize_model(model, "int8_token"))
    yield "quantize_model", relative_error(expected, exact), bound
    with warnings.catch_warnings(record=True) as caveats:
        warnings.simplefilter("always")
        model.save_pretrained(folder / "saved")
    loaded = nc.load(folder / "saved")
    assert quantized_layers(loaded).keys() == quantized_layers(model).keys()
    yield "nc.load", relative_error(_logits(loaded), expected), 1e-4
    direct = kind.from_pretrained(folder / "float", quantization_config=NarrowcastConfig("int8_token"))
    yield "NarrowcastConfig", relative_error(_logits(direct), expected), 1e-4
    nc.convert(folder / "float", folder / "converted", "int8_token", progress=False)
    yield "convert", relative_error(_logits(nc.load(folder / "converted")), exact), bound
    if HAS_COMPRESSED_TENSORS and not any("transformers" in str(caveat.message) for caveat in caveats):
        yield "transformers", relative_error(_logits(kind.from_pretrained(folder / "saved")), expected), 0.03


def _outcome(kind, folder):
    try:
        model = float_model(kind, folder)
    except Exception as error:
        return "not built", repr(error)
    results = []
    try:
        results.extend(errors(model, folder))
    except Exception as error:
        return "raised", f"after {results[-1][0] if results else 'building'}: {error!r}"
    far = not all(error < bound for _, error, bound in results)
    verdict = "far" if far else "close" if results[-1][0] == "transformers" else "close, with a warning"
    return verdict, ", ".join(f"{way} {error:.2%}" for way, error, _ in results)


def main(kinds):
    if not HAS_COMPRESSED_TENSORS:
        sys.exit("the sweep needs compressed-tensors, with which transformers reads the results")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            verdict, details = _outcome(kind, Path(folder))
        counts[verdict] += 1
        print(f"{kind}: {verdict}: {details[:300]}", flush=True)
    print(dict(counts))
    return int(counts["far"] + counts["raised"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or KINDS))
