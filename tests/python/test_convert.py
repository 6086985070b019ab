"""narrowcast convert."""

import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from packaging.version import Version

import narrowcast as nc
from checkpoints import (
    contents,
    edit_json,
    edit_tensors,
    files,
    logits,
    quantized_layers,
    relative_error,
    small_model,
    transformers,
)
from narrowcast._checkpoint import destination
from narrowcast._checkpoint import source as sources
from narrowcast._cli import main

INDEX = "model.safetensors.index.json"
LAST = "model.layers.1.self_attn.v_proj.weight"


@pytest.fixture
def source(tmp_path):
    small_model().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def command(source, *options, scheme="fp8_token", to="out"):
    return main(["convert", str(source), str(source.parent / to), "--scheme", scheme, *options])


def assert_refused(source, capsys, message, *options, **keywords):
    before, neighbours = contents(source), set(source.parent.iterdir())
    capsys.readouterr()
    assert command(source, *options, **keywords) == 1
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("narrowcast")]
    assert len(lines) == 1
    assert message in lines[0]
    assert (contents(source), set(source.parent.iterdir())) == (before, neighbours)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("llama", {"tie_word_embeddings": True}), ("gpt2", {}), ("gpt_neox", {})],
)
@pytest.mark.parametrize(
    ("weights", "activations"), [("int4_group128", None), ("fp8_block128", "fp8_group128")]
)
@pytest.mark.filterwarnings("ignore:this model has Conv1D")
def test_loads_as_the_model_quantized_in_memory(device, tmp_path, kind, options, weights, activations):
    model = small_model(kind, **options)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "float", max_shard_size="200KB")
    nc.convert(tmp_path / "float", tmp_path / "out", weights, progress=False)
    loaded = nc.load(tmp_path / "out", device=device)
    nc.quantize_model(model.to(device), weights, activations)
    assert torch.equal(logits(loaded), logits(model))
    tied = loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    assert (tied, loaded.generation_config.max_new_tokens) == (model.config.tie_word_embeddings, 7)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe"])
@pytest.mark.filterwarnings("ignore:transformers may refuse")
def test_experts_are_quantized_and_routers_are_not(device, tmp_path, kind):
    experts = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 4}
    model = small_model(
        kind, num_hidden_layers=1, moe_intermediate_size=64, shared_expert_intermediate_size=64, **experts
    )
    model.save_pretrained(tmp_path / "float")
    nc.convert(tmp_path / "float", tmp_path / "out", "int8_token", progress=False)
    loaded = nc.load(tmp_path / "out", device=device)
    names = quantized_layers(loaded)
    assert isinstance(loaded.model.layers[0].mlp.experts, nc.Experts)
    assert not any(name.endswith("gate") for name in names)
    assert relative_error(logits(loaded), logits(model)) < 0.02
    assert torch.equal(logits(pickle.loads(pickle.dumps(loaded))), logits(loaded))
    x = torch.randn(1, 9, 128).bfloat16()
    assert relative_error(loaded.model.layers[0].mlp(x.to(device)).cpu(), model.model.layers[0].mlp(x)) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [name for name in nc.PRESETS if name != "hif8_token"])
def test_the_gpu_writes_the_same_bytes(source, scheme):
    assert command(source, scheme=scheme) == command(source, "--device=cuda", scheme=scheme, to="gpu") == 0
    assert contents(source.parent / "gpu") == contents(source.parent / "out")


def test_the_report(source, capsys):
    weight = files.load_file(source / "model.safetensors")[LAST]
    error = relative_error(nc.dequantize(nc.quantize(weight, "int8_token")), weight)
    assert command(source, "--skip", "layers.0", "--skip", "mlp", scheme="int8_token") == 0
    _, *rows, total = capsys.readouterr().out.splitlines()
    assert [row.split() for row in rows][3:] == [
        [LAST[:-7], "128x128", "int8_token", f"{error:.2%}", "15.9kB"]
    ]
    assert total.endswith("610kB from 673kB, which saves 9%")


def test_a_layer_that_no_group_fits_is_left(tmp_path, capsys):
    small_model(intermediate_size=200).save_pretrained(tmp_path / "float")
    assert command(tmp_path / "float", scheme="mxfp4") == 0
    assert "left as it was" in capsys.readouterr().out
    assert len(quantized_layers(nc.load(tmp_path / "out"))) == 12


def test_fused_layers_share_a_global_scale_across_files(tmp_path):
    model = small_model()
    model.model.layers[0].self_attn.v_proj.weight.data[0, 0] = 21
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = -42
    model.model.layers[0].mlp.down_proj.weight.data.zero_()
    model.save_pretrained(tmp_path / "float", max_shard_size="40KB")
    nc.convert(tmp_path / "float", tmp_path / "out", "nvfp4", progress=False)
    stored = files.load_file(tmp_path / "out" / "model.safetensors")
    first = {
        key.split(".")[4]: value.item() for key, value in stored.items() if ".0." in key and "global" in key
    }
    assert first.pop("o_proj") > 1000
    assert first == {
        "q_proj": 128,
        "k_proj": 128,
        "v_proj": 128,
        "gate_proj": 64,
        "up_proj": 64,
        "down_proj": 1,
    }


def test_companions_are_copied_and_code_is_not(source):
    for name in ("tokenizer.json", "chat_template.jinja", "modeling.py", "pytorch_model.bin"):
        (source / name).write_text("ü {}", encoding="utf-8")
    assert command(source) == 0
    written = contents(source.parent / "out")
    expected = {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "chat_template.jinja",
    }
    assert (set(written), written["tokenizer.json"]) == (expected, "ü {}".encode())


def write_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_what_the_model_needs_is_kept_and_the_rest_is_listed(source):
    kept = [
        "1_Pooling/config.json",
        "2_Dense/pytorch_model.bin",
        "additional_chat_templates/a.jinja",
        "a.spm",
    ]
    write_files(source, [*kept, "modeling.py", "optimizer.pt", "onnx/model.onnx", ".git/HEAD"])
    small_model().save_pretrained(source / "earlier")
    (source / "1_Pooling" / "up").symlink_to(source)
    for _ in range(2):
        with pytest.warns(UserWarning, match="are left out: .git/, 1_Pooling/up/, earlier/, modeling.py"):
            result = nc.convert(source, source / "out", "fp8_token", overwrite=True, progress=False)
    assert result.left_out[-2:] == ("onnx/", "optimizer.pt")
    assert {*contents(source / "out")} == {
        *kept,
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }


@pytest.mark.parametrize(
    "name", ["optimizer.pt", "notes.txt", "README.md", "adapter.safetensors", ".env", "a/b"]
)
def test_overwriting_deletes_nothing_of_the_users(source, capsys, name):
    (source / "README.md").write_text("the source's")
    assert command(source) == 0
    write_files(source.parent / "out", [name])
    before = contents(source.parent / "out")
    assert_refused(source, capsys, f"(it holds {name.partition('/')[0]})", "--overwrite")
    assert contents(source.parent / "out") == before


def test_a_stale_index_is_ignored_as_transformers_does(source):
    assert command(source, to="expected") == 0
    small_model().save_pretrained(source.parent / "old", max_shard_size="200KB")
    for path in source.parent.glob("old/model*"):
        path.rename(source / path.name)
    assert command(source) == 0
    assert contents(source.parent / "out") == contents(source.parent / "expected")


def test_a_lone_file_does_not_stand_in_for_the_pickle_that_transformers_reads(source, capsys):
    (source / "model.safetensors").rename(source / "ema.safetensors")
    (source / "pytorch_model.bin").touch()
    assert_refused(source, capsys, "only safetensors")


def test_an_adapter_beside_the_weights_is_named_and_left_out_whole(source):
    adapter = ("adapter_config.json", "adapter_model.safetensors")
    write_files(source, adapter)
    with pytest.warns(UserWarning, match="adapter") as caught:
        result = nc.convert(source, source.parent / "out", "fp8_token", progress=False)
    assert "merge it into the float model" in str(caught[0].message)
    assert result.left_out == adapter


def test_transformers_makes_up_no_weights_for_packed_conv1d_layers(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = small_model("gpt2")
    model.save_pretrained(tmp_path / "float")
    assert command(tmp_path / "float", scheme="int8_token") == 0
    # transformers 5.17 checks no shapes in a quantized model, so there the first call fails.
    older = Version(transformers.__version__) < Version("5.27")
    with pytest.raises(RuntimeError, match=r"mismatched|mat2 must be a matrix" if older else "mismatched"):
        logits(type(model).from_pretrained(tmp_path / "out"))


@pytest.mark.filterwarnings("ignore:transformers may refuse")
def test_a_model_whose_initialisation_reads_its_joined_experts(tmp_path, monkeypatch):
    model = small_model("mixtral", num_hidden_layers=1, num_experts_per_tok=8)
    model.save_pretrained(tmp_path / "float")
    nc.convert(tmp_path / "float", tmp_path / "out", "int8_token", progress=False)
    usual = type(model.model)._init_weights

    def initialise(self, module):  # as Qwen3-Omni's does
        usual(self, module)
        if hasattr(module, "experts"):
            torch.nn.init.zeros_(module.experts.gate_up_proj)

    monkeypatch.setattr(type(model.model), "_init_weights", initialise)
    assert relative_error(logits(nc.load(tmp_path / "out")), logits(model)) < 0.02


def test_a_config_is_read_as_transformers_reads_it(tmp_path):
    model = small_model("mamba2", num_heads=4, n_groups=1, chunk_size=16)
    model.save_pretrained(tmp_path / "float")
    assert "__float__" in (tmp_path / "float" / "config.json").read_text()
    edit_json(tmp_path / "float" / "config.json", model_type="a_makers_own_name")
    assert command(tmp_path / "float") == 0
    assert torch.equal(logits(nc.load(tmp_path / "out")), logits(nc.quantize_model(model, "fp8_token")))


def test_an_unreadable_shard_is_not_called_damaged(source, capsys, monkeypatch):
    def denied(path, *arguments, opened=Path.open, **options):
        if path.suffix == ".safetensors":
            raise PermissionError(13, "Permission denied")
        return opened(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", denied)  # root may read any file
        assert command(source) == 1
    assert "model.safetensors cannot be read: Permission denied" in capsys.readouterr().err


def test_each_header_is_parsed_once(source, monkeypatch):
    opened, safe_open = [], sources.safe_open
    monkeypatch.setattr(
        sources, "safe_open", lambda path, *a, **k: opened.append(path) or safe_open(path, *a, **k)
    )
    assert command(source, "--shard-size=100KB") == 0
    nc.load(source.parent / "out")
    assert sorted(opened) == sorted(source.parent.glob("*/*.safetensors"))


def test_nothing_is_overwritten_unasked(source, capsys):
    out = source.parent / "out"
    assert command(source, "--shard-size=100KB") == 0
    first = contents(out)
    assert_refused(source, capsys, "exists; choose another", scheme="nvfp4")
    assert_refused(out, capsys, "already quantized", to="twice")
    for name in ("source", "."):
        assert_refused(source, capsys, "holds the source", "--overwrite", to=name)
    (source.parent / "notes").mkdir()
    (source.parent / "notes" / "mine.txt").touch()
    assert_refused(source, capsys, "is not a checkpoint", "--overwrite", to="notes")
    (source.parent / "notes" / "config.json").write_text("{}")
    assert_refused(source, capsys, "is not a checkpoint", "--overwrite", to="notes")
    (out / "step-100").mkdir()
    assert_refused(source, capsys, "is not a checkpoint alone", "--overwrite")
    (out / "step-100").rmdir()
    assert contents(out) == first
    assert command(source, "--overwrite", scheme="nvfp4") == 0
    assert set(contents(out)) == {"config.json", "generation_config.json", "model.safetensors"}
    assert {path.name for path in source.parent.iterdir()} == {"source", "out", "notes"}


def test_the_current_folder_is_not_replaced(source, capsys, monkeypatch):
    (source.parent / "out").mkdir()
    monkeypatch.chdir(source.parent / "out")
    assert_refused(source, capsys, "is the current folder")


@pytest.mark.parametrize(
    ("kind", "sizes", "message"),
    [
        ("llama", {"hidden_size": 192}, "14 weights end in a partial block"),
        ("mixtral", {}, "may refuse or misread quantized experts"),
        ("granitemoe", {}, "some releases of vLLM cannot serve"),
    ],
)
def test_caveats_are_warned_of(tmp_path, capsys, kind, sizes, message):
    small_model(kind, **sizes).save_pretrained(tmp_path / "float")
    assert command(tmp_path / "float", scheme="fp8_block128") == 0
    assert message in capsys.readouterr().err


def test_skip_takes_the_reports_names_and_a_typo_is_named(tmp_path, capsys):
    small_model("mixtral").save_pretrained(tmp_path / "float")
    assert command(tmp_path / "float", "--skip=block_sparse_moe", "--skip=o_prj") == 0
    out, err = capsys.readouterr()
    assert ("experts" in out, "o_proj" in out, err.count("matches no")) == (False, True, 1)
    assert "'o_prj'" in err


def test_a_routers_bias_stays_in_float32(tmp_path):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 64}
    model = small_model("glm4_moe", **sizes)
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias = 5 + torch.arange(4) / 1000
    model.save_pretrained(tmp_path / "float")
    assert command(tmp_path / "float") == 0
    loaded = nc.load(tmp_path / "out")
    assert torch.equal(loaded.model.layers[1].mlp.gate.e_score_correction_bias, bias)
    assert logits(loaded).isfinite().all()


def test_loading_names_what_is_wrong_with_a_result(source):
    assert command(source) == 0
    out = source.parent / "out"
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        nc.load(out).save_pretrained(source.parent / "saved")
    assert torch.equal(logits(nc.load(source.parent / "saved")), logits(nc.load(out)))
    edit_json(out / "config.json", num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"no place for 9 weights.*layers\.1\."):
        nc.load(out)
    edit_json(out / "config.json", num_hidden_layers=2)
    edit_tensors(out, {f"{LAST}_scale": torch.full((128, 1), torch.inf)})
    with pytest.raises(ValueError, match="weight_scale holds infinity"):
        nc.load(out)


def truncate(source):
    os.truncate(source / "model.safetensors", (source / "model.safetensors").stat().st_size - 1)


def with_index(**changes):
    def write(source):
        listed = dict.fromkeys(files.load_file(source / "model.safetensors"), "model.safetensors")
        (source / INDEX).write_text(json.dumps({"weight_map": listed | changes}))

    return write


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "model.safetensors is truncated or damaged"),
        (lambda source: edit_tensors(source, {LAST: None}), f"{LAST} is missing"),
        (
            lambda source: edit_tensors(source, {LAST: torch.full((128, 128), torch.nan)}),
            f"model.safetensors: {LAST} holds NaN",
        ),
        (lambda source: edit_tensors(source, {LAST: torch.full((128, 128), torch.inf)}), "holds infinity"),
        (lambda source: edit_tensors(source, {LAST: torch.ones(128, 64)}), "config.json needs [128, 128]"),
        (with_index(other="model.safetensors"), "the tensor other is missing"),
        (with_index(other="gone.safetensors"), "gone.safetensors is missing"),
        (with_index(other="../source/model.safetensors"), "points outside its folder"),
        (
            lambda source: with_index(other=str(source / "model.safetensors"))(source),
            "points outside its folder",
        ),
        (
            lambda source: (source / "model.safetensors").rename(source / "pytorch_model.bin"),
            "only safetensors",
        ),
        (lambda source: (source / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda source: edit_json(source / "config.json", hidden_size="wide"), "cannot build the model"),
        (lambda source: edit_json(source / "config.json", hidden_act="SILU"), "does not know 'SILU'"),
        (lambda source: edit_json(source / "config.json", num_hidden_layers=10**6), "limit is 10000 layers"),
        (lambda source: edit_json(source / "config.json", num_hidden_layers=9999), "the limit for 21 stored"),
        (
            lambda source: (source / "model.safetensors").write_text("version https://git-lfs.github.com"),
            "is a Git LFS pointer",
        ),
    ],
)
def test_a_damaged_source(source, capsys, damage, message):
    damage(source)
    assert_refused(source, capsys, message)


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("hif8_token", [], "no checkpoint format holds HiFloat8"),
        ("fp8_token", ["--format=fp8"], "the fp8 format holds fp8_block128"),
        ("fp8_token", ["--skip=layers"], "has no layer"),
    ],
)
def test_bad_options(source, capsys, scheme, options, message):
    assert_refused(source, capsys, message, *options, scheme=scheme)


def test_a_disk_that_takes_no_more_keeps_the_old_result(source, capsys):
    assert command(source, scheme="nvfp4") == 0
    before, limits = contents(source.parent / "out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        assert_refused(source, capsys, "could not be written, and is as it was", "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(source.parent / "out") == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_never_looks_complete(source, monkeypatch, number):
    def interrupt(draft, config):
        # What a kill would leave.
        assert [path.name for path in source.parent.glob("[!.]*")] == ["source"]
        assert list(draft.folder.glob("*.part"))
        assert not [*draft.folder.glob("config.json"), *draft.folder.glob("*.safetensors")]
        signal.raise_signal(number)

    monkeypatch.setattr(destination.Draft, "finish", interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert command(source, "--shard-size=100KB") == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert list(source.parent.iterdir()) == [source]


MEASURE = """
import pathlib, re, sys, narrowcast as nc
def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
small, large, shard = sys.argv[1:]
for scheme in "int4_group128", "nvfp4", "fp8_block128":
    nc.convert(small, small + scheme, scheme, progress=False)
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
for scheme in "int4_group128", "nvfp4", "fp8_block128":
    nc.convert(large, large + "out", scheme, shard_bytes=int(shard), overwrite=True, progress=False)
print(status("VmHWM") - before)
"""


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak memory counter")
def test_memory_follows_the_largest_tensor_and_one_shard(source):
    with torch.device("meta"):
        model = small_model(hidden_size=1024, intermediate_size=8192, num_hidden_layers=3)
    large, values = source.parent / "large", torch.randn(8192 * 1024).bfloat16()
    model.config.save_pretrained(large)
    tensors = {
        name: values[: each.numel()].view(each.shape).clone() for name, each in model.state_dict().items()
    }
    files.save_file(tensors, large / "model.safetensors")
    shard = 20 * 10**6
    run = subprocess.run(
        [sys.executable, "-c", MEASURE, source, large, str(shard)], check=True, capture_output=True
    )
    assert int(run.stdout) < 3 * values.nbytes + shard
