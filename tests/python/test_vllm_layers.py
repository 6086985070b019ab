"""vLLM's loader and layers, with the plug-in on. They need no engine, so every release runs them on a CPU."""

import os
import warnings

import pytest
import torch

import narrowcast as nc
from checkpoints import edit_tensors, files, quantized_layers, relative_error
from engine_checkpoints import FORMATS, checkpoint
from engines import DEVICE, IS_OLDEST, ON, OPTIONS, float_model, in_process, reports

X = torch.randn(40, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
LATENT = {
    **{
        "kv_lora_rank": 128,
        "q_lora_rank": 128,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
    },
    **{
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
    },
    **{"moe_intermediate_size": 128, "first_k_dense_replace": 1, "num_key_value_heads": 4},
}
NOT_FOR_EXPERTS = ("fp8 weights", "gptq reordered", "gpt-oss")


def load(folder, options):
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.model_loader import get_model

    config = EngineArgs(str(folder), **OPTIONS | options).create_engine_config()
    with set_current_vllm_config(config):
        backend = "nccl" if DEVICE == "cuda" else "gloo"
        init_distributed_environment(1, 0, f"file://{folder}/ranks{os.getpid()}", 0, backend)
        initialize_model_parallel()
        return get_model(vllm_config=config), config


def first(result):
    return result[0] if isinstance(result, tuple) else result


@torch.no_grad()
def outputs(model, config):
    """Of the first layer's projections, and of its MLP or experts."""
    from vllm.forward_context import set_forward_context

    layer, x = model.model.layers[0], X.to(DEVICE)
    attention = getattr(layer, "self_attn", None) or layer.attn
    with set_forward_context(None, config):
        results = attention.qkv_proj(x), attention.o_proj(x), layer.mlp(x.clone())
    return [first(each).float().tolist() for each in results]


def memory_of(model):
    """The size of each allocation, by its address."""
    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    modules = [model, *(layer for method in methods for layer in getattr(method, "layers", ()))]
    storages = (
        each.untyped_storage() for module in modules for each in (*module.parameters(), *module.buffers())
    )
    return {each.data_ptr(): each.nbytes() for each in storages}


def held_bytes(model):
    return sum(memory_of(model).values())


def loaded(folder, options):
    model, config = load(folder, options)
    return outputs(model, config), held_bytes(model.model.layers[0].mlp)


@torch.no_grad()
def assert_close(results, model, limit=0.01):
    """By the median token, since vLLM's router may round a choice the other way."""
    layer, x = model.model.layers[0], X.to(DEVICE)
    joined = torch.cat([getattr(layer.self_attn, f"{name}_proj")(x) for name in "qkv"], 1)
    mixed = first(layer.mlp(x[None]))
    for actual, exact in zip(results, (joined, layer.self_attn.o_proj(x), mixed[0]), strict=True):
        errors = [
            relative_error(*pair) for pair in zip(torch.tensor(actual), exact.float().cpu(), strict=True)
        ]
        assert torch.tensor(errors).median() < limit


def reference(folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no 8-bit kernel multiplies")
        model = nc.load(folder, device=DEVICE)
    # An engine gives each token its own scale, so that one request cannot change another's result.
    for layer in quantized_layers(model).values():
        if layer.activations == nc.PRESETS["fp8_tensor"] and layer.input_scale is None:
            layer.activations = nc.PRESETS["fp8_token"]
    return model


def limit_for(format):
    """vLLM rounds a gate's factors before it multiplies them, which moves some of the codes that follow."""
    return 0.03 if "fp8" in format or format == "int8" else 0.01


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        *((format, "llama") for format in FORMATS if format != "gpt-oss"),
        *((format, "qwen3_moe") for format in FORMATS if format not in NOT_FOR_EXPERTS),
        ("gpt-oss", "gpt_oss"),
    ],
)
def test_it_takes_a_checkpoints_layers_and_holds_them_once(tmp_path, capsys, format, kind):
    if format == "gptq reordered" and not IS_OLDEST:
        pytest.skip("this release refuses such a checkpoint")
    if format == "fp8 by int4" and not (DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0)):
        pytest.skip("vLLM accepts such a checkpoint only on Hopper")
    folder = checkpoint(tmp_path, format, kind, num_hidden_layers=1)
    results, size = in_process(loaded, folder, {}, environment=ON)
    taken = reports(capsys)[0].partition(";")[0]
    assert ("4 linear layers" if kind == "llama" else "1 expert layer") in taken
    assert_close(results, model := reference(folder), limit_for(format))
    assert size < 1.2 * held_bytes(model.model.layers[0].mlp)


def quantized_floats(folder, choice, kind):
    model = float_model(kind, num_hidden_layers=1)
    model.save_pretrained(folder)
    return nc.quantize_model(model.to(DEVICE), *choice.split(":"))


@pytest.mark.parametrize(
    ("choice", "kind"),
    [
        *((each, "qwen3_moe") for each in nc.PRESETS),
        *((each, "llama") for each in ("int4_group128", "fp8_token:fp8_token")),
        *((each, "qwen3_moe") for each in ("fp8_block128:fp8_group128", "int8_token:int8_token")),
        ("mxfp4", "gpt_oss"),
    ],
)
def test_it_quantizes_while_loading(tmp_path, capsys, choice, kind):
    model = quantized_floats(tmp_path, choice, kind)
    results, size = in_process(loaded, tmp_path, {"quantization": f"narrowcast:{choice}"}, environment=ON)
    assert reports(capsys)[0].startswith("runs 4 linear" if kind == "llama" else "runs 2 linear")
    # q, k and v share one such scale here, and have one each there.
    limit = {"fp8_tensor": 0.05, "int8_tensor": 0.02, "nvfp4": 0.15}.get(
        choice, 0.03 if ":" in choice else 0.01
    )
    assert_close(results, model, limit)
    assert size < 1.05 * held_bytes(model.model.layers[0].mlp)


def is_invariant(folder, options):
    model, _ = load(folder, options)
    return [layer.batch_invariant for layer in model.model.layers[0].mlp.down_proj.quant_method.layers]


def test_it_follows_vllms_switch_for_batch_invariance(tmp_path):
    folder = checkpoint(tmp_path, "int8", "llama", num_hidden_layers=1)
    assert in_process(is_invariant, folder, {}, environment=ON | {"VLLM_BATCH_INVARIANT": "1"}) == [True]


def reloaded(folder, other, options):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import reload

    model, config = load(folder, options)
    before = memory_of(model)
    with set_current_vllm_config(config), torch.no_grad():
        getattr(reload, "start_reload", reload.initialize_layerwise_reload)(model)
        model.load_weights(files.load_file(other / "model.safetensors").items())
        reload.finalize_layerwise_reload(model, config.model_config)
    return outputs(model, config), memory_of(model) == before


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        *((each, "qwen3_moe") for each in ("fp8 blocks", "fp8 static", "int4", "awq", "modelopt nvfp4")),
        ("fp8 per row", "llama"),
        ("gpt-oss", "gpt_oss"),
    ],
)
def test_weights_reload_in_place(tmp_path, format, kind):
    first, second = (checkpoint(tmp_path / name, format, kind, num_hidden_layers=1) for name in "ab")
    results, in_place = in_process(reloaded, first, second, {}, environment=ON)
    assert_close(results, reference(second), limit_for(format))
    assert in_place


def test_floats_reload_in_place(tmp_path):
    _, model = (quantized_floats(tmp_path / name, "int4_group128", "qwen3_moe") for name in "ab")
    options = {"quantization": "narrowcast:int4_group128"}
    results, in_place = in_process(reloaded, tmp_path / "a", tmp_path / "b", options, environment=ON)
    assert_close(results, model)
    assert in_place


def just_load(folder, options):
    load(folder, options)


def test_a_layer_that_gets_no_floats_is_refused(tmp_path):
    float_model("llama").save_pretrained(tmp_path)
    edit_tensors(tmp_path, {"model.layers.1.mlp.down_proj.weight": None})
    with pytest.raises(RuntimeError, match=r"layers\.1\.mlp\.down_proj got no weights"):
        in_process(just_load, tmp_path, {"quantization": "narrowcast:int4_group128"}, environment=ON)


def test_the_report_says_what_is_left_and_why(tmp_path, capsys):
    float_model("deepseek_v3", **LATENT).save_pretrained(tmp_path)
    environment = ON | {"VLLM_MLA_DISABLE": "1"}  # a CPU has no such attention
    in_process(just_load, tmp_path, {"quantization": "narrowcast:int4_group128"}, environment=environment)
    (report,) = reports(capsys)
    taken, left = report.split("; vLLM keeps ")
    assert taken == "runs 8 linear layers (int4 1x128 weights), 1 expert layer (int4 1x128 weights)"
    assert left.endswith("layers (they are not quantized), 2 linear layers (attention reads their weights)")


def compile_keys(folder):
    from vllm import envs

    config = load(folder, {"compilation_config": {"cache_dir": "named"}})[1]
    return str(envs.compile_factors()), config.compilation_config.cache_dir


def test_the_compile_cache_has_a_key_for_each_choice_of_layers(tmp_path):
    float_model("llama").save_pretrained(floats := tmp_path / "floats")
    folders = [
        floats,
        *(checkpoint(tmp_path / each, each) for each in ("modelopt nvfp4", "modelopt nvfp4 apart")),
    ]
    keys = [in_process(compile_keys, each, environment=ON) for each in (*folders, folders[-1])]
    keys.append(in_process(compile_keys, floats))
    assert keys[2] == keys[3]
    assert [len(set(each)) for each in zip(*keys, strict=True)] == [4, 4]


@pytest.mark.gpu
def test_layers_with_no_faster_kernel_stay_with_vllm(tmp_path, capsys):
    folder, disabled = checkpoint(tmp_path, "fp8 per row"), {"NARROWCAST_DISABLE": "sm90"}
    for value, expected in (
        ("1", "runs no layers; vLLM keeps 8 linear layers (narrowcast has no"),
        ("all", "runs 8"),
    ):
        in_process(loaded, folder, {}, environment=disabled | {"NARROWCAST_VLLM": value})
        assert reports(capsys)[-1].startswith(expected)


def load_after_a_move(folder):
    from vllm.model_executor import model_loader

    del model_loader.get_model_architecture
    return type(load(folder, {})[0].model.layers[0].mlp.down_proj.quant_method).__name__


def test_it_steps_aside_where_a_name_has_moved(tmp_path, capsys):
    float_model("llama").save_pretrained(tmp_path)
    assert in_process(load_after_a_move, tmp_path, environment=ON) == "UnquantizedLinearMethod"
    log = capsys.readouterr().out
    assert "narrowcast steps aside" in log
    assert "narrowcast runs" not in log
