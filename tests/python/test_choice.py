"""Which layers stay in floats, and what a quantized layer takes over from the one that it replaces."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import narrowcast as nc
from checkpoints import (
    logits,
    quantized_layers,
    quantized_on_load,
    relative_error,
    small_model,
    small_t5,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*transformers", "ignore:.*weight_norm. is deprecated")
CLASSIFY = "SequenceClassification"


def float_layers(model):
    return {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}


@pytest.mark.parametrize(
    ("make", "task", "expected"),
    [
        (
            small_t5,
            "Seq2SeqLM",
            {
                "lm_head",
                "encoder.block.0.layer.1.DenseReluDense.wo",
                "decoder.block.0.layer.2.DenseReluDense.wo",
            },
        ),
        (lambda: small_model(task=CLASSIFY), CLASSIFY, {"score"}),
        (
            lambda: small_model("roberta", task=CLASSIFY),
            CLASSIFY,
            {"classifier.dense", "classifier.out_proj"},
        ),
        (
            lambda: small_model("bert", task="MaskedLM"),
            "MaskedLM",
            {"cls.predictions.transform.dense", "cls.predictions.decoder"},
        ),
        (
            lambda: small_model("mamba", num_hidden_layers=1),
            "CausalLM",
            {"lm_head", "backbone.layers.0.mixer.dt_proj"},
        ),
        (lambda: small_model("bloom", pretraining_tp=2, slow_but_exact=True), "CausalLM", {"lm_head"}),
        (lambda: small_model("falcon"), "CausalLM", {"lm_head"}),
    ],
)
def test_every_way_asks_the_model(tmp_path, make, task, expected):
    model = make()
    model.save_pretrained(tmp_path / "float")
    nc.convert(tmp_path / "float", tmp_path / "out", "int8_token", progress=False)
    exact = logits(model)
    ways = (
        nc.quantize_model(model, "int8_token"),
        nc.load(tmp_path / "out"),
        quantized_on_load(tmp_path / "float", "int8_token", task=task),
    )
    for each in ways:
        assert float_layers(each) == expected
        assert relative_error(logits(each), exact) < 0.05


def test_tied_weights_stay():
    model = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    model[2].weight = model[0].weight
    assert float_layers(nc.quantize_model(model, "int8_token")) == {"2"}


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.direct, self.typed, self.trained = (nn.Linear(32, 32) for _ in range(3))
        self.listed = nn.ModuleList([nn.Linear(32, 32)])

    def forward(self, x):
        x = self.typed(x.to(self.typed.weight.dtype)) @ self.direct.weight.T
        if self.training:
            return x @ self.trained.weight
        for layer in self.listed:
            x = nn.functional.linear(x, layer.weight)
        return x


@pytest.mark.parametrize(
    ("make", "floats"),
    [
        (Reader, {"direct"}),
        (lambda: nn.TransformerEncoderLayer(32, 2, 128, batch_first=True), {"self_attn.out_proj"}),
    ],
)
@torch.no_grad()
def test_a_parent_that_reads_a_weight_runs(device, make, floats):
    model, x = make().eval().to(device), torch.randn(2, 5, 32, device=device)
    exact = model(x)
    assert float_layers(nc.quantize_model(model, "int8_token")) == floats
    assert relative_error(model(x), exact) < 0.02


class Plain(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-1e4, 1e4)


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


def subclasses():
    return nn.Sequential(*(kind(32, 32) for kind in (nn.Linear, Plain, Clamped, Shifted)))


def test_a_subclass_is_quantized_only_if_it_only_multiplies():
    assert float_layers(nc.quantize_model(subclasses(), "int8_token")) == {"2", "3"}


def test_hooks_are_kept_and_can_be_removed():
    model, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(3, 32)
    plain = nc.Linear.from_float(model[0], "int8_token")
    handles = [
        model[0].register_forward_pre_hook(lambda _, args, kwargs: ((-args[0],), kwargs), with_kwargs=True),
        model[0].register_forward_hook(lambda _, args, y: 2 * y),
    ]
    assert torch.equal(nc.quantize_model(model, "int8_token")(x), 2 * plain(-x))
    for handle in handles:
        handle.remove()
    assert torch.equal(model(x), plain(x))


def test_a_hook_still_finds_what_was_set_on_its_layer():
    model, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(3, 32)
    plain, model[0].gain = nc.Linear.from_float(model[0], "int8_token"), 3
    model[0].register_forward_hook(lambda layer, _, y: layer.gain * y)
    assert torch.equal(nc.quantize_model(model, "int8_token")(x), 3 * plain(x))


class Doubled(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


def smooth(layer):
    layer.register_buffer("smoothing", torch.rand(32))
    layer.register_forward_pre_hook(lambda module, args: args[0] * module.smoothing)


@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: setattr(layer, "forward", torch.neg),
        lambda layer: setattr(layer, "__class__", Doubled),
        smooth,
    ],
)
@torch.no_grad()
def test_a_layer_whose_behaviour_would_be_lost_is_left(change):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 64)), torch.randn(3, 32)
    change(model[0])
    exact = model(x)
    with pytest.warns(UserWarning, match="0 stays in floats, since"):
        assert float_layers(nc.quantize_model(model, "int8_token")) == {"0"}
    assert relative_error(model(x), exact) < 0.02


@pytest.mark.parametrize("safe", [False, True])
def test_adapters_stay_floats_and_are_not_merged_into_codes(safe):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=32, lora_alpha=32, target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(small_model(), config).eval()
    exact = logits(model)
    names = quantized_layers(nc.quantize_model(model, "fp8_token"))
    assert (len(names), [name for name in names if "lora_" in name]) == (14, [])
    before = logits(model)
    assert relative_error(before, exact) < 0.08
    with pytest.raises(RuntimeError, match="merge first"):
        model.merge_and_unload(safe_merge=safe)
    assert torch.equal(logits(model), before)


def test_adapters_of_other_kinds_stay_floats():
    by_hand = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("base", "lora_A", "lora_up", "lora_base")})
    assert float_layers(nc.quantize_model(by_hand, "int8_token")) == {"lora_A", "lora_up"}
    peft = pytest.importorskip("peft")
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, prefix_projection=True)
    model = nc.quantize_model(peft.get_peft_model(small_model(), config), "int8_token")
    assert (len(quantized_layers(model)), len(float_layers(model.prompt_encoder))) == (14, 2)


def test_a_skip_that_drops_the_default_warns():
    with pytest.warns(UserWarning, match="lm_head is quantized too"):
        model = nc.quantize_model(small_model(), "int8_token", skip=["layers.0"])
    assert isinstance(model.lm_head, nc.Linear)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        nc.quantize_model(small_model(vocab_size=10_000), "int8_token", skip=["layers.0", "lm_head"])


def test_a_small_share_is_warned_of(tmp_path):
    model = small_model("jetmoe", kv_channels=64)  # its experts are no module of their own
    model.save_pretrained(tmp_path / "float")
    share = 2 * 256 * 128 / model.num_parameters()
    for way in (
        lambda: nc.quantize_model(model, "fp8_token"),
        lambda: quantized_on_load(tmp_path / "float", "fp8_token"),
        lambda: nc.convert(tmp_path / "float", tmp_path / "out", "fp8_token", progress=False),
    ):
        with pytest.warns(UserWarning, match="only") as caught:
            way()
        assert f"only {share:.0%} of the parameters" in str(caught[0].message)


def as_first_released(model):
    """Release 0.1 quantized every layer with the usual forward, but lm_head."""
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and name != "lm_head":
            model.set_submodule(name, nc.Linear.from_float(layer, "int4_group128"))
    return model


@pytest.mark.parametrize("make", [small_t5, lambda: small_model("bert", task="MaskedLM"), subclasses])
@torch.no_grad()
def test_a_state_dict_of_the_first_release_gives_its_logits(make):
    old, new, x = as_first_released(make()), nc.quantize_model(make(), "int4_group128"), torch.randn(3, 32)
    assert old.state_dict().keys() != new.state_dict().keys()
    for model in (copy.deepcopy(new), pickle.loads(pickle.dumps(new)), new):
        model.load_state_dict(old.state_dict())
        assert torch.equal(*(each(x) if make is subclasses else logits(each) for each in (model, old)))
