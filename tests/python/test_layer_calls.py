"""How many operators a layer calls, and the quantized input that several layers share."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

import narrowcast as nc
from helpers import assert_same_bytes, randn
from narrowcast._core.library import native


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("narrowcast._functions.linear._runs_in_torch", lambda a: False)
    if not torch.cuda.is_available():
        monkeypatch.setattr("narrowcast._core.prepack._prepacking_helps", lambda w: not w.data.is_meta)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})

    @property
    def quantizations(self):
        return sum(name.startswith("quantize") for name in self.names)


class Attention(nn.Module):
    def __init__(self, writes=False):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(128, 64, dtype=torch.bfloat16) for _ in range(3))
        self.writes = writes

    def forward(self, x):
        x = x + 1
        q, k = self.q(x), self.k(x)
        if self.writes:
            x[0].mul_(3)
        return q, k, self.v(x)


def expected_of(block, x):
    """From the functions alone."""
    inputs = [x + 1 for _ in range(3)]
    if block.writes:
        inputs[2][0] *= 3
    return [
        nc.linear(nc.quantize(each, layer.activations), layer.weight, layer.bias)
        for each, layer in zip(inputs, (block.q, block.k, block.v), strict=True)
    ]


def assert_right(actual, block, x):
    for each, expected in zip(actual, expected_of(block, x), strict=True):
        assert_same_bytes(each, expected)


@pytest.mark.parametrize(
    ("weights", "activations"),
    [("fp8_token", "fp8_token"), ("fp8_block128", "fp8_group128"), ("int4_group128", None), ("nvfp4", None)],
)
def test_a_layer_is_one_operator(device, weights, activations):
    layer = nc.Linear.from_float(nn.Linear(256, 64).to(device, torch.bfloat16), weights, activations)
    if activations is None and layer.weight_scale is not None:
        pytest.skip("this device does not prepack")
    x = randn(2, 3, 256, device=device)
    with Calls() as calls:
        layer(x)
    assert len([name for name in calls.names if not name.startswith("empty")]) == 1


@pytest.mark.parametrize(("writes", "count"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("activations", ["int8_token", nc.scheme("int8_token", zero_point=True)])
def test_a_shared_input_is_quantized_once(device, activations, writes, count):
    block = nc.quantize_model(Attention(writes).to(device), "int8_token", activations)
    for each in (block, block, copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        x = randn(3, 128, device=device)
        with Calls() as calls:
            actual = each(x)
        assert calls.quantizations == count
        assert_right(actual, block, x)


@pytest.mark.parametrize("writes", [False, True])
def test_a_write_under_inference_mode_is_seen(device, writes):
    block, x = nc.quantize_model(Attention(writes).to(device), "fp8_token", "fp8_token"), randn(3, 128)
    with torch.inference_mode():
        assert_right(block(x.to(device)), block, x.to(device))


def test_no_input_is_remembered_between_calls(device):
    block = nc.quantize_model(Attention().to(device), "fp8_token", "fp8_token")
    x = randn(3, 128, device=device)
    block(x)
    block.q(x)
    x.data.mul_(3)  # torch does not count this write
    assert_same_bytes(block.k(x), nc.linear(nc.quantize(x, "fp8_token"), block.k.weight, block.k.bias))


class Steps(nn.Module):
    """It fills one buffer for each step, as a kernel that torch does not know would."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, inputs):
        results, buffer = [], torch.empty_like(inputs[0])
        for block, x in zip(self.blocks, inputs, strict=True):
            buffer.data.copy_(x)
            results.append((block.q(buffer), block.k(buffer)))
        return results


def test_a_buffer_that_is_filled_unseen_between_blocks(device):
    first, second = Attention().to(device), Attention().to(device)
    model = nc.quantize_model(Steps([first, first, second]), "fp8_token", "fp8_token")
    inputs = randn(3, 5, 128, device=device)
    with Calls() as calls:
        results = model(inputs)
    assert calls.quantizations == 3
    for block, x, (q, k) in zip(model.blocks, inputs, results, strict=True):
        assert_same_bytes(q, block.q(x))
        assert_same_bytes(k, block.k(x))


@pytest.mark.parametrize(("writes", "count"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_graph_quantizes_each_input_once(device, writes, count, mode):
    torch.compiler.reset()
    block = nc.quantize_model(Attention(writes).to(device), "fp8_token", "fp8_token")
    targets = []

    def noting(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    x = randn(3, 128, device=device)
    with mode():
        actual = torch.compile(block, fullgraph=True, backend=aot_autograd(fw_compiler=noting))(x)
    assert sum("quantize" in target for target in targets) == count
    assert_right(actual, block, x)


@pytest.mark.parametrize("activations", [None, "fp8_token"])
def test_a_calls_bias_stands_in_for_the_layers(device, cpu_products, activations):
    weight = nc.quantize(torch.randn(64, 128, device=device), "fp8_token")
    x, (own, other) = torch.randn(3, 128, device=device).bfloat16(), torch.randn(2, 64, device=device)
    expected = nc.Linear(weight, other, activations)(x)
    for bias in (None, own):
        assert torch.equal(nc.Linear(weight, bias, activations)(x, other), expected)


@pytest.mark.parametrize(
    ("weights", "activations", "tuned"),
    [
        ("int4_group128", None, {"sm90", "mma"}),
        ("fp8_token", "fp8_token", {"sm90", "mma"}),
        ("fp8_block128", "fp8_group128", {"sm90", "mma"}),
        (nc.Scheme("e5m2", (1, -1)), None, {"mma"}),
        (nc.Scheme("int4", (1, 16)), None, {"sm90"}),
    ],
)
def test_layers_know_their_kernels(device, weights, activations, tuned):
    weight = nc.quantize(torch.randn(256, 256, device=device), weights)
    experts = nc.Experts(*[nc.stack([weight] * 2)] * 3, activations=activations)
    in_use = native.matmul_families(0) if device.type == "cuda" else []
    expected = next((each for each in in_use if each in tuned), "general")
    assert experts.matmul_family == expected
    # Hopper has a dense kernel for each of these.
    assert nc.Linear(weight, None, activations).matmul_family == ("sm90" if "sm90" in in_use else expected)
