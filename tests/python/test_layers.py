"""nc.Linear and nc.quantize_model."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import narrowcast as nc
from helpers import assert_same_bytes, assert_same_quantized, randn

pytestmark = pytest.mark.usefixtures("cpu_products")

W8A8 = [
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_token", "fp8_token"),
    ("int8_token", "int8_token"),
    ("int8_token", nc.scheme("int8_token", zero_point=True)),
    ("fp8_block128", "fp8_group128"),
]
PAIRS = [*W8A8, *((name, None) for name in nc.PRESETS), (nc.scheme("int4_group128", zero_point=True), None)]
SOME = [("fp8_token", "fp8_token"), ("int4_group128", None), ("nvfp4", None), ("mxfp8", None)]


def layer_of(weights, activations, device, k=384):
    return nc.Linear.from_float(nn.Linear(k, 200, dtype=torch.bfloat16).to(device), weights, activations)


@pytest.mark.parametrize(("weights", "activations"), PAIRS)
@pytest.mark.parametrize("k", [384, 301])
def test_computes_the_quantized_product(device, weights, activations, k):
    dense = nn.Linear(k, 200, dtype=torch.bfloat16).to(device)
    layer, x = nc.Linear.from_float(dense, weights, activations), randn(2, 5, k, device=device)
    w = nc.quantize(dense.weight, weights)
    assert_same_quantized(layer.weight, w)
    operands = (x, nc.prepack(w)) if activations is None else (nc.quantize(x, activations), w)
    assert_same_bytes(layer(x), nc.linear(*operands, dense.bias))
    assert layer(x[:0]).shape == (0, 5, 200)


def test_float32_input_gives_float32(device):
    layer, x = layer_of("int8_token", None, device), randn(3, 384, device=device)
    assert layer(x.float()).dtype == torch.float32
    torch.testing.assert_close(layer(x.float()).bfloat16(), layer(x))


@pytest.mark.parametrize(("weights", "activations"), SOME)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_its_type(device, weights, activations, dtype):
    dense, x = nn.Linear(384, 200).to(device), randn(3, 384, device=device).float()
    layer = nc.Linear.from_float(dense, weights, activations)
    with torch.autocast(device.type, dtype):
        y = layer(x)
        assert y.dtype == dense(x).dtype
    assert_same_bytes(y, layer(x.to(dtype)))


def test_the_weight_computes_as_its_values_and_cannot_be_changed(device):
    order, x = torch.randperm(128, device=device), randn(3, 128, device=device)
    layer = nc.Linear(nc.quantize(randn(16, 128, device=device), "int8_token"), input_order=order)
    weight, y = layer.weight, layer(x)
    for product in (
        nn.functional.linear(x, weight),
        x @ weight.T,
        (weight @ x.T).T,
        x @ torch.cat([weight]).t(),
    ):
        torch.testing.assert_close(product, y, atol=0.3, rtol=0.02)
    assert (weight[:2].shape, weight.to(torch.float32).dtype) == ((2, 128), torch.float32)
    for change in (
        lambda: weight.mul_(2),
        lambda: nn.init.zeros_(weight),
        lambda: setattr(weight, "data", x),
    ):
        with pytest.raises((AttributeError, RuntimeError), match="cannot be changed"):
            change()
    torch.save(weight, file := io.BytesIO())
    for copied in (pickle.loads(pickle.dumps(weight)), torch.load(io.BytesIO(file.getvalue()))):
        assert type(copied) is nc.Quantized
        assert_same_quantized(copied, weight)


def test_static_scale_and_order(device):
    w, x = nc.quantize(randn(16, 128, device=device), "fp8_tensor"), randn(3, 128, device=device)
    order = torch.randperm(128, device=device)
    layer = nc.Linear(w, None, "fp8_tensor", input_scale=0.004, input_order=order)
    assert_same_bytes(layer(x), nc.linear(nc.quantize(x[:, order], "fp8_tensor", scale=0.004), w))
    assert set(layer.state_dict()) == {"weight_codes", "weight_scale", "input_scale", "input_order"}


@pytest.mark.parametrize(("weights", "activations"), PAIRS)
def test_state_dict_is_plain_and_loads_in_place(device, weights, activations):
    saved, loaded = (layer_of(weights, activations, device) for _ in range(2))
    state = saved.state_dict()
    assert_same_bytes(state["weight_codes"], saved.weight.data)
    assert_same_bytes(state["weight_scale"], saved.weight.scale)
    file = io.BytesIO()
    torch.save(state, file)
    addresses = [tensor.data_ptr() for tensor in (*loaded.buffers(), loaded.bias)]
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    assert [tensor.data_ptr() for tensor in (*loaded.buffers(), loaded.bias)] == addresses
    x = randn(3, 384, device=device)
    assert_same_bytes(loaded(x), saved(x))


def test_a_layer_made_under_inference_mode_loads(device):
    saved, dense = layer_of("int4_group128", None, device), nn.Linear(384, 200).to(device, torch.bfloat16)
    with torch.inference_mode():
        loaded = nc.Linear.from_float(dense, "int4_group128")
    loaded.load_state_dict(saved.state_dict())
    assert_same_quantized(loaded.weight, saved.weight)


def test_a_meta_layer_can_be_filled(device):
    saved, x = layer_of("int4_group128", None, device), randn(3, 384, device=device)
    assigned, emptied = (layer_of("int4_group128", None, device).to("meta") for _ in range(2))
    assigned.load_state_dict(saved.state_dict(), assign=True)
    emptied.to_empty(device=device).load_state_dict(saved.state_dict())
    assert_same_bytes(assigned(x), saved(x))
    assert_same_bytes(emptied(x), saved(x))


def test_another_scheme_is_refused_and_changes_nothing(device):
    layer = layer_of("int8_token", None, device)
    before = copy.deepcopy(layer.weight)
    with pytest.raises(RuntimeError, match=r"weight_codes is a torch.float8_e4m3fn tensor.*int8_token layer"):
        layer.load_state_dict(layer_of("fp8_token", None, device).state_dict())
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"weight_codes".*Unexpected.*"weight"'):
        layer.load_state_dict(nn.Linear(384, 200).state_dict())
    assert_same_quantized(layer.weight, before)


@pytest.mark.parametrize(("weights", "activations"), SOME)
def test_changing_the_type_casts_only_the_bias(device, weights, activations):
    layer = layer_of(weights, activations, device)
    before = copy.deepcopy(layer.state_dict())
    for change, dtype in ((layer.float, torch.float32), (lambda: layer.type(torch.half), torch.half)):
        assert change().bias.dtype == layer.weight.dtype == dtype
        assert layer(randn(2, 384, device=device, dtype=dtype)).dtype == dtype
    for name, tensor in layer.to(torch.bfloat16).state_dict().items():
        if name != "bias":
            assert_same_bytes(tensor, before[name])


@pytest.mark.parametrize(("weights", "activations"), SOME)
def test_copies_and_pickles(device, weights, activations):
    layer, x = layer_of(weights, activations, device), randn(3, 384, device=device)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same_bytes(other(x), layer(x))
        assert other.weight_codes.data_ptr() != layer.weight_codes.data_ptr()


@pytest.mark.gpu
@pytest.mark.parametrize(("weights", "activations"), SOME)
def test_moves_between_devices(weights, activations):
    dense, x = nn.Linear(384, 200, dtype=torch.bfloat16), randn(3, 384, device="cuda")
    moved = nc.Linear.from_float(dense, weights, activations).cuda()
    assert_same_bytes(moved(x), nc.Linear.from_float(dense.cuda(), weights, activations)(x))
    assert_same_quantized(moved.cpu().weight, nc.quantize(dense.weight.cpu(), weights))
    assert {tensor.device.type for tensor in moved.buffers()} == {"cpu"}


@pytest.mark.gpu
@pytest.mark.parametrize(("weights", "activations"), SOME)
def test_a_graph_follows_reloaded_weights(weights, activations):
    dense, x = nn.Linear(384, 200, False, "cuda", torch.bfloat16), randn(3, 384, device="cuda")
    layer = nc.Linear.from_float(dense, weights, activations)
    before = layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    dense.weight.data *= 2
    layer.load_state_dict(nc.Linear.from_float(dense, weights, activations).state_dict())
    graph.replay()
    assert torch.equal(y, 2 * before)


@pytest.mark.parametrize(("weights", "activations"), SOME)
def test_compiles_whole_with_any_number_of_rows(device, weights, activations):
    torch.compiler.reset()
    layer = layer_of(weights, activations, device)
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for m in (5, 129):
        x = randn(m, 384, device=device)
        assert_same_bytes(compiled(x), layer(x))


def test_code_that_reads_the_weight_compiles_whole(device):
    layer, x = layer_of("fp8_token", "fp8_token", device), randn(3, 384, device=device)

    def product(x, weight):
        return nc.linear(x.to(layer.weight.dtype), layer.weight) + nc.linear(x, weight)

    compiled = torch.compile(product, fullgraph=True, backend="aot_eager")
    assert_same_bytes(compiled(x, layer.weight), product(x, layer.weight))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_no_prepacked_weight(device, strict):
    model, x = nn.Sequential(layer_of("int4_group128", None, device)), randn(3, 384, device=device)
    if model[0]._packed_shape is None:
        assert_same_bytes(torch.export.export(model, (x,), strict=strict).module()(x), model(x))
    else:
        with pytest.raises(RuntimeError, match="cannot be exported"):
            torch.export.export(model, (x,), strict=strict)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_is_refused(device, compiled):
    layer, x = layer_of("int8_token", None, device), randn(3, 384, device=device).requires_grad_()
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    assert_same_bytes(y.detach(), layer(x.detach()))
    with pytest.raises(RuntimeError, match="are for inference"):
        (y + x[:, :200]).sum().backward()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weight": torch.ones(4, 32)}, TypeError, "from_float"),
        ({"weight": nc.quantize(torch.ones(2, 4, 32), "fp8_token")}, ValueError, r"must be \[N, K\]"),
        ({"bias": torch.ones(5)}, ValueError, r"bias has shape \[5\]"),
        ({"batch_invariant": 1}, TypeError, "True or False"),
        ({"input_scale": 1.0}, ValueError, "per-tensor activations"),
        ({"input_order": torch.zeros(32, dtype=torch.int32)}, ValueError, "each number from 0 to 31"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        nc.Linear(**({"weight": nc.quantize(torch.ones(4, 32), "fp8_token")} | options))


def mixed_model():
    shared = nn.Linear(32, 32)
    mixture = {"gate": nn.Linear(32, 2), "experts": nn.ModuleList([nn.Linear(32, 32)])}
    parts = {"a": shared, "b": shared, "gate": nn.Linear(32, 32), "lm_head": nn.Linear(32, 8)}
    return nn.ModuleDict({**parts, "attention": nn.MultiheadAttention(32, 1), "moe": nn.ModuleDict(mixture)})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"a", "gate", "moe.experts.0"}),
        ({"skip": "moe"}, {"a", "gate", "lm_head"}),
        ({"skip": ["experts.*", "g?te", "head"]}, {"a", "lm_head"}),
    ],
)
@pytest.mark.filterwarnings("ignore:skip holds .head.", "ignore:only", "ignore:lm_head is")
def test_which_layers_are_replaced(options, expected):
    model = mixed_model()
    assert nc.quantize_model(model, "int8_token", **options) is model
    assert {name for name, module in model.named_modules() if isinstance(module, nc.Linear)} == expected
    assert model.a is model.b


def test_a_refusal_leaves_the_model_whole():
    model = mixed_model()
    with pytest.raises(ValueError, match="tokens share"):
        nc.quantize_model(model, "int4_group128", "fp8_tensor", batch_invariant=True)
    with pytest.raises(ValueError, match=r"Linear\.from_float"):
        nc.quantize_model(model.a, "fp8_token")
    model.moe.experts[0].weight.data[3, 4] = torch.nan
    with pytest.raises(ValueError, match=r"moe\.experts\.0\.weight holds NaN"):
        nc.quantize_model(model, "fp8_token")
    assert not any(isinstance(module, nc.Linear) for module in model.modules())


def test_layers_made_of_one_weights_pieces_reload_apart():
    scale = torch.ones(1)
    pieces = nc.quantize(torch.randn(32, 32), "fp8_tensor").chunk(2)
    first, second = (nc.Linear(piece, None, "fp8_tensor", input_scale=scale) for piece in pieces)
    x = torch.randn(3, 32)
    before = second(x)
    other = nc.Linear(
        nc.quantize(9 * torch.randn(16, 32), "fp8_tensor"), None, "fp8_tensor", input_scale=1e-3
    )
    first.load_state_dict(other.state_dict())
    assert torch.equal(first(x), other(x))
    assert torch.equal(second(x), before)
