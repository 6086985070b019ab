"""Any two schemes multiply, in whatever form the operands come."""

import itertools

import pytest
import torch

import narrowcast as nc
from helpers import assert_close_to_float64, assert_same_bytes, randn, values
from narrowcast._core.scheme import PRESETS
from narrowcast._tools.bench import cliffs, product_peers
from narrowcast._tools.experts_reference import Expert, ExpertsReference

FOUR_BITS = ["mxfp4", "int4_group128"]


def assert_within_bf16_bound(actual, a, w):
    """Each operand may be rounded to bf16 once."""
    a, w = values(a), values(w)
    assert ((values(actual) - a @ w.T).abs() <= 2**-7 * (a.abs() @ w.abs().T)).all()


@pytest.mark.usefixtures("cpu_products")
@pytest.mark.parametrize("activations", PRESETS)
def test_every_pair_of_presets(device, activations):
    for (m, n, k), weights in itertools.product([(3, 70, 384), (150, 33, 200)], PRESETS):
        a, w = (
            nc.quantize(randn(m, k, device=device), activations),
            nc.quantize(randn(n, k, device=device), weights),
        )
        for form in (w, nc.prepack(w)):
            assert_within_bf16_bound(nc.linear(a, form, out_dtype=torch.float32), a, w)


@pytest.mark.parametrize("m", [1, 77, 600])
@pytest.mark.parametrize("weights", FOUR_BITS)
def test_a_layer_of_fp8_by_4_bits_rounds_nothing_again(device, weights, m):
    w = nc.quantize(randn(200, 896, device=device) * torch.logspace(-1, 1, 896, device=device), weights)
    x, bias = (
        randn(m, 896, device=device, dtype=torch.float32),
        randn(200, device=device, dtype=torch.float32),
    )
    layer = nc.Linear(w, bias, "fp8_token")
    assert_close_to_float64(layer(x), values(nc.quantize(x, "fp8_token")) @ values(w).T + values(bias))


@pytest.mark.parametrize("fast_accum", [False, True])
def test_mxfp4_scales_too_far_apart_to_fold_lose_nothing(device, fast_accum):
    """Each token reads one column, so that the smallest weight is not hidden by the largest."""
    spread = 2.0 ** torch.arange(-32, 32, 8, device=device).repeat_interleave(32)
    w = nc.quantize(randn(130, 256, device=device, dtype=torch.float32) * spread, "mxfp4")
    a = nc.quantize(torch.eye(256, device=device) * 448, "fp8_token")
    y = nc.linear(a, nc.prepack(w), out_dtype=torch.float32, fast_accum=fast_accum)
    assert torch.equal(values(y), 448 * values(w).T)


@pytest.mark.parametrize("m", [1, 77, 600])
def test_the_weights_zero_points_leave_int8_sums_exact(device, m):
    def integers(*shape, dtype=torch.int8):
        return torch.randint(-20, 100, shape, dtype=dtype, device=device)

    a = nc.Quantized(integers(2, m, 272), torch.ones(2, m, 1, device=device), "int8_token")
    of, zero_point = nc.scheme("int8_token", zero_point=True), integers(2, 200, 1, dtype=torch.int32)
    w = nc.Quantized(integers(2, 200, 272), torch.ones(2, 200, 1, device=device), of, zero_point=zero_point)
    assert torch.equal(values(nc.linear(a, w, out_dtype=torch.float32)), values(a) @ values(w).mT)


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize(
    "pair", [*(("fp8_token", name) for name in FOUR_BITS), ("mxfp4", "nvfp4"), ("mxfp8", "mxfp8")]
)
def test_experts_take_any_pair(device, pair, tokens):
    def matrix(n, k):
        return nc.quantize(randn(n, k, device=device) * k**-0.5, pair[1])

    experts = [Expert(matrix(128, 256), matrix(128, 256), matrix(256, 128)) for _ in range(4)]
    layer = nc.Experts(*map(nc.stack, zip(*experts, strict=True)), activations=pair[0])
    assert layer.down.activations == layer.up.activations == nc.scheme(pair[0])
    shares, ids = torch.rand(tokens, 4, device=device).topk(2)
    inputs = randn(tokens, 256, device=device), ids, shares
    slack = 4 if pair[0] == "mxfp4" else 1  # one rounding can move a 4-bit code by half its value
    assert ExpertsReference(experts, nc.scheme(pair[0]), inputs).fault(lambda: layer(*inputs), slack) is None


@pytest.mark.parametrize("m", [2, 300])
def test_the_benchmark_of_cliffs_gets_right_results(device, monkeypatch, m):
    monkeypatch.setattr("narrowcast._tools.timing.Rotation", lambda tensors: [tensors])
    layer = product_peers.Layer(m, 136, 396, device)
    for case in cliffs.cases([(136, 396)]):
        call, reference = cliffs.contender(case, layer)
        assert reference.fault(lambda call=call: call(0)) is None, case.name


@pytest.mark.gpu
@pytest.mark.parametrize("activations", [None, "fp8_token"])
def test_the_form_of_an_operand_does_not_change_the_bytes(activations):
    x, w = randn(70, 520, device="cuda"), nc.quantize(randn(136, 520, device="cuda"), "fp8_token")
    shifted = torch.empty(70, 523, dtype=x.dtype, device="cuda")[:, 3:].copy_(x)
    transposed = nc.Quantized(w.data.mT.contiguous().mT, w.scale, w.scheme)
    a, other = (each if activations is None else nc.quantize(each, activations) for each in (x, shifted))
    assert_same_bytes(nc.linear(other, transposed), nc.linear(a, w if activations else nc.prepack(w)))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(1280, 3420), (3420, 1280)])
def test_no_preset_falls_to_the_general_kernel_on_an_odd_layer(size):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has only the general kernel")
    for case in (each for each in cliffs.cases([size]) if each.size == size):
        w = nc.quantize(randn(*size, device="cuda"), case.weights)
        assert nc.Linear(w, None, case.activations).matmul_family != "general", case.name
