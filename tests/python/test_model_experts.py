"""transformers' mixtures of experts, quantized in each way."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import narrowcast as nc
from architectures import TOKENS, tiny_model
from checkpoints import files, quantized_on_load, relative_error, small_model, transformers
from helpers import randn

pytestmark = pytest.mark.filterwarnings("ignore:transformers may refuse", "ignore:.*vLLM")

# Stored one by one, or in stacks; transposed; with biases and a clamp; ungated; and with other arguments.
KINDS = ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "llama4_text", "nemotron_h", "dbrx"]


def model_of(kind):
    model = tiny_model(kind)
    for name, parameter in model.named_parameters():
        if "experts" in name and name.endswith("bias"):
            parameter.data.normal_(std=0.02)
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS.to(model.device), use_cache=False).logits.float().cpu()


def experts_in(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, nc.Experts)}


def calls_of_experts(model):
    """The arguments and the result of each module of experts."""
    calls, modules = {}, {name: each for name, each in model.named_modules() if name.endswith(".experts")}
    handles = [
        module.register_forward_hook(lambda _, *call, name=name: calls.update({name: call}))
        for name, module in modules.items()
    ]
    logits(model)
    for handle in handles:
        handle.remove()
    return calls


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("schemes", "bound"), [(("int8_token",), 0.02), (("fp8_token", "fp8_token"), 0.1)])
def test_they_compute_what_the_float_ones_do(device, kind, schemes, bound):
    model = model_of(kind).to(device)
    calls = calls_of_experts(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        experts = experts_in(nc.quantize_model(model, *schemes))
    assert calls
    assert experts.keys() == calls.keys()
    for name, (arguments, expected) in calls.items():
        assert relative_error(experts[name](*arguments), expected) < bound


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("schemes", [("int4_group128",), ("fp8_token", "fp8_token")])
def test_every_way_gives_the_same_model(device, tmp_path, kind, schemes):
    weights, activations = (
        nc.scheme(schemes[0], **{"block": (1, 32)} if len(schemes) == 1 else {}),
        schemes[1:],
    )
    model = model_of(kind)
    model.save_pretrained(tmp_path / "float")
    nc.quantize_model(model.to(device), weights, *activations).save_pretrained(tmp_path / "saved")
    inputs = activations[0] if activations else None
    nc.convert(tmp_path / "float", tmp_path / "out", weights, activations=inputs, progress=False)
    for other in (
        quantized_on_load(tmp_path / "float", weights, *activations, device_map=device),
        nc.load(tmp_path / "saved", device=device),
        nc.load(tmp_path / "out", device=device),
        copy.deepcopy(model),
    ):
        assert experts_in(other).keys() == experts_in(model).keys()
        assert torch.equal(logits(other), logits(model))


def test_stacks_that_transformers_transposes(tmp_path):
    text = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    text |= {
        "num_key_value_heads": 2,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path / "float")
    stored = files.load_file(tmp_path / "float" / "model.safetensors")
    for key, tensor in model.state_dict().items():
        if ".experts." in key:
            stored[key] = tensor.mT.contiguous()  # as Qwen publishes them
    files.save_file(stored, tmp_path / "float" / "new", {"format": "pt"})
    (tmp_path / "float" / "new").replace(tmp_path / "float" / "model.safetensors")
    nc.convert(tmp_path / "float", tmp_path / "out", "int8_token", progress=False)
    assert len(experts_in(loaded := nc.load(tmp_path / "out"))) == 1
    assert torch.equal(logits(loaded), logits(nc.quantize_model(model, "int8_token")))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("schemes", [("int4_group128",), ("fp8_token", "fp8_token")])
def test_a_model_compiles_to_one_graph(device, kind, schemes):
    torch.compiler.reset()
    model = nc.quantize_model(model_of(kind).to(device, torch.bfloat16), *schemes)
    # SDPA's result may change in its last bits when the model is traced.
    model.set_attn_implementation("eager")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(logits(compiled), logits(model))


@pytest.mark.gpu
@pytest.mark.parametrize("schemes", [("int4_group128",), ("fp8_token", "fp8_token")])
@torch.no_grad()
def test_one_captured_graph_serves_every_routing(schemes):
    block = nc.quantize_model(model_of("mixtral").to("cuda", torch.bfloat16), *schemes).model.layers[0].mlp
    block.gate.top_k, x = 2, randn(1, 5, 64, device="cuda")
    block(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = block(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, block(x))


@pytest.mark.parametrize(("weights", "share"), [("fp8_token", 0.54), ("int4_group128", 0.31)])
def test_nearly_all_of_a_large_mixture_shrinks(weights, share):
    sizes = {"num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128}  # of Qwen3-30B-A3B
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model("qwen3_moe", **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    before = sum(each.nbytes for each in model.state_dict().values())
    assert (
        sum(each.nbytes for each in nc.quantize_model(model, weights).state_dict().values()) < share * before
    )


def test_skip_leaves_whole_modules():
    model = model_of("qwen3_moe")
    with pytest.warns(UserWarning, match="skip names a part of it"):
        nc.quantize_model(model, "int8_token", skip=["lm_head", "layers.0", "layers.1.*.down_proj"])
    assert [name.split(".")[2] for name in experts_in(model)] == ["2", "3"]


def test_experts_that_compute_otherwise_stay_in_floats():
    model = small_model("mixtral")
    usual = type(model.model.layers[0].mlp.experts)
    model.model.layers[0].mlp.experts.__class__ = type(
        "Doubled",
        (usual,),
        {"forward": lambda self, x, ids, weights: 2 * usual.forward(self, x, ids, weights)},
    )
    with pytest.warns(UserWarning, match="cannot reproduce what its experts compute"):
        assert list(experts_in(nc.quantize_model(model, "int8_token"))) == ["model.layers.1.mlp.experts"]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_our_own_format_holds_them(tmp_path, kind):
    model = nc.quantize_model(model_of(kind), "hif8_token")
    with pytest.warns(UserWarning, match="saved in narrowcast's own"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(nc.load(tmp_path)), logits(model))
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


class OneByOne(nn.ModuleList):
    """Experts as release 0.1 loaded them."""

    def __init__(self, joined):
        def layer(weight):
            return nc.Linear(nc.quantize(weight.detach(), "int4_group128"))

        weights = zip(*joined.gate_up_proj.chunk(2, 1), joined.down_proj, strict=True)
        super().__init__(
            nn.ModuleDict(zip(("w1", "w3", "w2"), map(layer, each), strict=True)) for each in weights
        )

    def forward(self, x, ids, weights):
        result = torch.zeros_like(x)
        for index in ids.unique().tolist():
            (tokens, ranks), expert = torch.where(ids == index), self[index]
            y = expert.w2(nn.functional.silu(expert.w1(x[tokens])) * expert.w3(x[tokens]))
            result.index_add_(0, tokens, (y * weights[tokens, ranks, None]).to(x.dtype))
        return result


@pytest.mark.parametrize("form", ["floats", "one by one"])
def test_a_state_dict_of_the_first_release_gives_its_logits(device, tmp_path, form):
    old = small_model("mixtral", vocab_size=64).to(device)
    old.save_pretrained(tmp_path / "float")
    nc.quantize_model(old, "int4_group128", skip=["lm_head", "experts"])
    for layer in old.model.layers if form == "one by one" else ():
        layer.mlp.experts = OneByOne(layer.mlp.experts)
    nc.convert(tmp_path / "float", tmp_path / "out", "int4_group128", progress=False)
    new = nc.quantize_model(small_model("mixtral", vocab_size=64).to(device), "int4_group128")
    own, own_logits = copy.deepcopy(new.state_dict()), logits(new)
    for model in (nc.load(tmp_path / "out", device=device), pickle.loads(pickle.dumps(new)), new):
        model.load_state_dict(old.state_dict())
        assert torch.equal(logits(model), logits(old))
        model.load_state_dict(own)
        assert torch.equal(logits(model), own_logits)


def test_experts_stay_batch_invariant_when_a_state_dict_changes_their_form():
    old = nc.quantize_model(small_model("mixtral"), "int4_group128", skip=["lm_head", "experts"])
    for layer in old.model.layers:
        layer.mlp.experts = OneByOne(layer.mlp.experts)
    model = nc.quantize_model(small_model("mixtral"), "int4_group128", batch_invariant=True)
    for state, kind in ((old.state_dict(), nc.Linear), (copy.deepcopy(model.state_dict()), nc.Experts)):
        model.load_state_dict(state)
        layers = model.model.layers[0].mlp.experts.modules()
        assert {each.batch_invariant for each in layers if isinstance(each, kind)} == {True}
