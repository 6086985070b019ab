"""nc.calibrate, and each way of quantizing a model with its result."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import narrowcast as nc
from architectures import tiny_model
from checkpoints import TEXT, TOKENS, contents, small_model, transformers, with_tokenizer
from helpers import assert_same_quantized, randn
from narrowcast._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*(transformers|vLLM)", "ignore:no token reached")

MIXTURES = ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "llama4_text", "nemotron_h", "dbrx"]


def calibrated(model, batches=(TOKENS,)):
    return nc.calibrate(model, batches, progress=False)


def weights_of(model):
    return {name: each.weight for name, each in model.named_modules() if hasattr(each, "weight_codes")}


def assert_same_values(model, expected):
    actual, expected = weights_of(model), weights_of(expected)
    assert actual.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(
            nc.dequantize(actual[name]), nc.dequantize(expected[name]), rtol=1e-6, atol=0
        )


def test_it_gives_each_layers_mean_squares(device, capsys):
    model = nn.Sequential(nn.Linear(8, 4), nn.Dropout(), nn.Linear(4, 2)).to(device)
    batches = [randn(*shape, 8, device=device, dtype=torch.float32) for shape in ((3,), (2, 5), (0,))]
    result = nc.calibrate(model, iter(batches))
    x = torch.cat([each.flatten(0, -2) for each in batches])
    expected = {"0": x.square().mean(0).cpu(), "2": model[0](x).square().mean(0).cpu()}
    torch.testing.assert_close(result, expected)
    assert "Calibrating" in capsys.readouterr().err
    assert all(each.training and not each._forward_pre_hooks for each in model.modules())


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "llama4_text"])
def test_padding_does_not_count(kind):
    model, tokens = tiny_model(kind), TOKENS + 3
    mask = (torch.arange(12) < torch.tensor([[12], [5]])).long()
    padded = calibrated(model, [{"input_ids": tokens, "attention_mask": mask}])
    torch.testing.assert_close(padded, calibrated(model, [tokens[:1], tokens[1:, :5]]), rtol=1e-3, atol=1e-9)


def test_each_expert_gets_its_own_tokens_or_else_the_layers_mean(device):
    model, calls = small_model("mixtral", torch.float32, num_local_experts=6).to(device), []
    experts = model.get_submodule(name := "model.layers.0.mlp.experts")
    experts.register_forward_pre_hook(lambda _, args: calls.append(args))
    with pytest.warns(UserWarning, match=r"no token reached the expert model.layers.0.mlp.experts.\d"):
        one = calibrated(model, [TOKENS[:1, 5:6]])
    torch.testing.assert_close(one[f"{name}.up"], calls[0][0].square().cpu().expand(experts.num_experts, -1))
    unreached = min({*range(experts.num_experts)} - {*calls[0][1][0].tolist()})
    torch.testing.assert_close(
        one[f"{name}.down"][unreached], one[f"{name}.down"][calls[0][1][0].cpu()].mean(0)
    )

    result, (x, ids, _) = calibrated(model), calls[1]
    for index in ids.unique().tolist():
        rows = x[(ids == index).any(1)]
        gate, up = (rows @ experts.gate_up_proj[index].T).chunk(2, 1)
        for role, inputs in {"gate": rows, "up": rows, "down": nn.functional.silu(gate) * up}.items():
            torch.testing.assert_close(
                result[f"{name}.{role}"][index], inputs.square().mean(0).cpu(), rtol=1e-3, atol=0
            )


def test_experts_that_are_layers_of_their_own_share_a_mean_too():
    class Three(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 2)) for _ in range(3))
            self.unused = nn.Linear(32, 2)

        def forward(self, x):
            return self.experts[0](x[:1]), self.experts[1](x[1:])

    with pytest.warns(UserWarning, match="no token reached the expert experts.2.0,"):
        result = calibrated(model := Three(), [x := torch.randn(4, 32)])
    torch.testing.assert_close(result["experts.2.0"], x.square().mean(0))
    plain = nc.quantize(model.unused.weight, "int4_group32")
    with pytest.warns(UserWarning, match="did not reach unused, which get plain rounding"):
        nc.quantize_model(model, "int4_group32", importance=result)
    assert_same_quantized(model.unused.weight, plain)


def test_an_offloaded_model_gives_the_same():
    model = tiny_model("qwen3_moe")
    expected = calibrated(model)
    torch.testing.assert_close(
        calibrated(pytest.importorskip("accelerate").cpu_offload(model, "cpu")), expected
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", *MIXTURES])
def test_every_way_gives_the_same_weights(tmp_path, device, kind):
    from narrowcast.transformers import NarrowcastConfig

    model, of = tiny_model(kind), "int4_group32_zp"
    model.save_pretrained(tmp_path / "float")
    importance = calibrated(model)
    expected = nc.quantize_model(copy.deepcopy(model).to(device), of, importance=importance).cpu()
    plain = weights_of(nc.quantize_model(model, of))
    assert not any(torch.equal(q.scale, plain[name].scale) for name, q in weights_of(expected).items())

    config = NarrowcastConfig(of, importance=importance)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
    assert_same_values(loaded, expected)
    loaded.save_pretrained(tmp_path / "saved")
    assert "importance" not in (tmp_path / "saved/config.json").read_text()
    nc.convert(tmp_path / "float", tmp_path / "out", of, importance=importance, device=device, progress=False)
    assert_same_values(nc.load(tmp_path / "out"), expected)


def test_gpt_oss_gets_each_experts_own_in_its_format(tmp_path):
    model = tiny_model("gpt_oss").bfloat16()
    model.save_pretrained(tmp_path / "float")
    importance = calibrated(model)
    nc.convert(
        tmp_path / "float", tmp_path / "out", "mxfp4", format="mxfp4", importance=importance, progress=False
    )
    nc.quantize_model(
        model, nc.scheme("mxfp4", pow2="even"), skip=["lm_head", "self_attn"], importance=importance
    )
    assert_same_values(nc.load(tmp_path / "out"), model)


@pytest.fixture
def folder(tmp_path):
    return with_tokenizer(small_model(max_position_embeddings=100), tmp_path / "float")


def test_a_text_gives_the_same_however_it_was_saved(tmp_path, folder):
    results = []
    for index, text in enumerate([TEXT, "\ufeff" + TEXT.replace("\n", "\r\n"), TEXT.strip(), None]):
        (path := tmp_path / "text").write_bytes((text or "").encode())
        options = ["--calibration", str(path)] if text else []
        assert main(["convert", str(folder), str(tmp_path / str(index)), "--scheme", "nvfp4", *options]) == 0
        results.append(contents(tmp_path / str(index)))
    *searched, plain = results
    assert all(each == searched[0] for each in searched)
    assert [name for name in plain if plain[name] != searched[0][name]] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("data", "scheme", "message"),
    [
        (TEXT.encode("utf-16"), "nvfp4", "is not UTF-8"),
        (b"t\0h\0e\0", "nvfp4", "is not UTF-8"),
        (TEXT.encode("cp1252"), "nvfp4", "is not UTF-8"),
        (b" \n", "nvfp4", "is empty"),
        (None, "nvfp4", "over 10 MB"),
        (b"the", "fp8_block128", "cannot be searched"),
    ],
)
def test_convert_refuses_before_it_writes(tmp_path, folder, data, scheme, message):
    (tmp_path / "text").write_bytes(b"the " * 2_500_001 if data is None else data)
    with pytest.raises(ValueError, match=message):
        nc.convert(folder, tmp_path / "out", scheme, calibration=tmp_path / "text")
    assert {each.name for each in tmp_path.iterdir()} == {"float", "text"}


def test_refusals_leave_the_model_alone(tmp_path):
    model = small_model()
    importance = calibrated(model)
    cut = importance | {"model.layers.1.mlp.down_proj": torch.ones(3)}
    for scheme, given, message in [
        ("fp8_tensor", importance, "cannot be searched"),
        ("nvfp4", {"other": torch.ones(3)}, "none of the layers"),
        ("nvfp4", cut, r"layers.1.mlp.down_proj has shape \[3\]; it must have \[256\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            nc.quantize_model(model, scheme, importance=given)
    assert not weights_of(model)
    for batches, error, message in [
        (TOKENS, TypeError, "put this in a list"),
        (["text"], TypeError, "tokenizer"),
        ([], ValueError, "no token reached"),
    ]:
        with pytest.raises(error, match=message):
            calibrated(model, batches)
    with pytest.raises(ValueError, match="the input of 0 is not finite"):
        calibrated(nn.Sequential(nn.Linear(2, 2)), [torch.tensor([[1, torch.inf]])])
    model.save_pretrained(tmp_path / "float")
    (tmp_path / "text").write_text("the")
    with pytest.raises(ValueError, match="has no tokenizer"):
        nc.convert(tmp_path / "float", tmp_path / "out", "nvfp4", calibration=tmp_path / "text")


@pytest.mark.download
@pytest.mark.parametrize(("preset", "limit"), [("int4_group128", 0.55), ("nvfp4", 0.60)])
@torch.no_grad()
def test_it_halves_a_real_models_divergence(real_model, preset, limit):
    licences = Path("/usr/share/common-licenses")
    if not licences.is_dir():
        pytest.skip("needs Debian's licence texts")
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    seen, unseen = (
        tokenizer((licences / name).read_text(), return_tensors="pt").input_ids[0].unfold(0, 512, 512)[:count]
        for name, count in (("Apache-2.0", 3), ("GPL-3", 4))
    )
    exact = model(unseen).logits.log_softmax(-1)

    def divergence(importance):
        quantized = nc.quantize_model(copy.deepcopy(model), preset, importance=importance)
        return nn.functional.kl_div(
            quantized(unseen).logits.log_softmax(-1), exact, reduction="sum", log_target=True
        )

    assert divergence(calibrated(model, [seen])) < limit * divergence(None)
