"""nc.rms_norm_quantize and nc.gated_quantize against float64."""

import pytest
import torch
from torch.nn import functional

import narrowcast as nc
from helpers import assert_same_bytes, assert_same_quantized, poison, randn, swiglu, values
from narrowcast._core.activation import FORMULAS
from narrowcast._tools.verify.check import last_place

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
CALLS = [
    *((name, {}) for name, scheme in nc.PRESETS.items() if scheme.block[0] == 1 and name != "nvfp4"),
    ("fp8_tensor", {"scale": 0.02}),
    (nc.scheme("nvfp4", scale_layout="tiled_128x4"), {"global_scale": 0.01}),
    (nc.scheme("int8_token", zero_point=True), {}),
    (nc.scheme("fp8_group128", scale_layout="column_major", amax_limit=2.0), {}),
]


@pytest.mark.parametrize("k", [1, 333, 4096])
@pytest.mark.parametrize(("scheme", "options"), CALLS)
def test_the_bytes_are_those_of_y(device, scheme, options, k):
    x, y = randn(2, 3, 2 * k, device=device), randn(2, 3, k, device=device)
    q = nc.gated_quantize(x, scheme, y_out=y, **options)
    assert_same_quantized(q, nc.quantize(y, scheme, **options))
    assert_same_quantized(nc.gated_quantize(x, scheme, **options), q)
    q = nc.rms_norm_quantize(x[..., k:], x[0, 0, :k], scheme, y_out=y, **options)
    assert_same_quantized(q, nc.quantize(y, scheme, **options))


@pytest.mark.parametrize("k", [77, 7168, 131072])
@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_norm_is_within_its_bound(device, dtype, offset, k):
    x, residual, y = (randn(9, k, device=device, dtype=dtype) for _ in range(3))
    weight, total = randn(k, device=device, dtype=torch.float32 if offset else dtype), x + residual
    nc.rms_norm_quantize(x, weight, "fp8_token", eps=1e-5, weight_offset=offset, residual=residual, y_out=y)
    assert_same_bytes(residual, total)
    exact = functional.rms_norm(values(total), [k], values(weight) + offset, 1e-5)
    assert (
        (values(y) - exact).abs() <= last_place(exact, dtype) * (8 if dtype == torch.float32 else 1)
    ).all()


@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gate_is_within_its_bound(device, dtype, activation):
    x = (torch.randn(64, 8192) * torch.logspace(-3, 1.5, 64)[:, None]).to(device, dtype)
    y = x.new_empty(64, 4096)
    nc.gated_quantize(x, "fp8_group128", activation=activation, y_out=y)
    gate, up = values(x).chunk(2, -1)
    exact = FORMULAS[activation](gate) * up
    bound = last_place(exact, dtype) + 2**-21 * torch.maximum((gate * up).abs(), exact.abs())
    assert (((values(y) - exact).abs() <= bound) | (y.cpu() == exact.to(dtype))).all()  # which may overflow


@pytest.mark.parametrize("scheme", ["fp8_group128", "mxfp4"])
@pytest.mark.parametrize("compiled", [False, True])
def test_swiglu(device, compiled, scheme):
    def function(x, y):
        return nc.gated_quantize(x, scheme, activation=nc.SwiGLU(1.702, 7.0, 1.0), y_out=y)

    x = (torch.randn(64, 512) * torch.logspace(-3, 2, 64)[:, None]).to(device, torch.bfloat16)
    y = x.new_empty(64, 256)
    q = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(x, y)
    gate, up = values(x).chunk(2, -1)
    exact = swiglu(gate, up, 1.702, 7.0, 1.0)
    assert ((values(y) - exact).abs() <= last_place(exact, x.dtype) + 2**-21 * 8 * gate.abs()).all()
    assert_same_quantized(q, nc.quantize(y, scheme))


def test_the_norm_does_not_depend_on_the_batch(device):
    x, weight = randn(4096, 4096, device=device), randn(4096, device=device)
    whole, pieces = torch.empty_like(x), torch.empty_like(x)
    nc.rms_norm_quantize(x, weight, "fp8_token", y_out=whole)
    for rows, y in zip(x.split(255), pieces.split(255), strict=True):
        nc.rms_norm_quantize(rows, weight, "fp8_token", y_out=y)
    assert torch.equal(whole, pieces)


def test_rows_past_num_rows_are_left_alone(device):
    x, weight = randn(5, 256, device=device), randn(256, device=device)
    residual, y = torch.ones_like(x), torch.ones(256, 5, dtype=x.dtype, device=device).T
    out = poison(nc.Quantized.empty(x.shape, "fp8_group128", device=device))
    assert (
        nc.rms_norm_quantize(x, weight, "fp8_group128", residual=residual, y_out=y, num_rows=3, out=out)
        is out
    )
    assert_same_bytes(out.data[:3], nc.rms_norm_quantize(x[:3] + 1, weight, "fp8_group128").data)
    assert (out.data[3:].view(torch.uint8) == 0x7F).all()
    assert (torch.stack([residual[3:], y[3:]]) == 1).all()


def test_bad_arguments_change_nothing(device):
    x, weight = randn(4, 64, device=device), randn(64, device=device)
    residual = torch.ones_like(x)
    for scheme, options, message in [
        ("fp8_tensor", {}, "pass scale"),
        ("nvfp4", {}, "pass global_scale"),
        ("fp8_token", {"y_out": x}, "y_out overlaps x|x overlaps y_out"),
        ("fp8_token", {"y_out": x.float()}, "y_out is fp32"),
        ("fp8_token", {"eps": "small"}, "eps"),
        ("fp8_token", {"out": nc.Quantized.empty([4, 32], "fp8_token", device=device)}, "out.data has shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            nc.rms_norm_quantize(x, weight, scheme, residual=residual, **options)
    assert (residual == 1).all()
    with pytest.raises(ValueError, match=r"weight has shape \[63\]"):
        nc.rms_norm_quantize(x, weight[1:], "fp8_token")
    with pytest.raises(ValueError, match="must be even"):
        nc.gated_quantize(x[:, 1:], "fp8_token")
    with pytest.raises(ValueError, match="activation is 'swish'"):
        nc.gated_quantize(x, "fp8_token", activation="swish")


def test_opcheck(device):
    x, q = randn(5, 2880, device=device), nc.quantize(randn(5, 2880, device=device), "int8_token")
    norm = (x, q.scheme._code, x[0].clone(), 1e-6, 0.0, 0, x.clone(), x.clone(), *[None] * 8)
    gate = (x, q.scheme._code, None, 0.0, 0.0, 4, *[None] * 10)
    ops = torch.ops.narrowcast
    for operator, arguments in [
        (ops.fused, norm),
        (ops.fused, gate),
        (ops.fused_out, (q.data, q.scale, None, None, *norm)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_both_compile(device, backend):
    def function(x, weight, residual):
        return nc.rms_norm_quantize(x, weight, "fp8_token", residual=residual), nc.gated_quantize(x, "mxfp4")

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    weight = randn(2880, device=device)
    for m in (1, 5, 129):
        x, residual = randn(m, 2880, device=device), randn(m, 2880, device=device)
        expected = function(x, weight, total := residual.clone())
        for actual, wanted in zip(compiled(x, weight, residual), expected, strict=True):
            assert_same_quantized(actual, wanted)
        assert_same_bytes(residual, total)


@pytest.mark.gpu
def test_a_graph_sees_inputs_that_the_kernel_before_it_wrote():
    sources = [
        nc.quantize(randn(*shape, device="cuda"), "int8_token")
        for shape in ((512, 4096), (4096,), (512, 4096))
    ]
    x, weight, residual = inputs = [nc.dequantize(source, torch.bfloat16) for source in sources]
    for last in range(3):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for index in (last + 1, last + 2, last):
                nc.dequantize(sources[index % 3], out=inputs[index % 3])
            q = nc.rms_norm_quantize(x, weight, "fp8_token", residual=residual)
        for source in sources:
            source.data.neg_()
        graph.replay()
        before = nc.dequantize(sources[2], torch.bfloat16)
        assert_same_quantized(q, nc.rms_norm_quantize(x, weight, "fp8_token", residual=before))


@pytest.mark.gpu
def test_the_last_row_of_a_huge_tensor():
    if torch.cuda.get_device_properties(0).total_memory < 24e9:
        pytest.skip("needs 24 GB")
    x = torch.randn(61696, 34816, dtype=torch.bfloat16, device="cuda")
    narrow = x.view(-1, 2176)
    for run, tensor in [
        (lambda rows: nc.gated_quantize(rows, "fp8_group128"), x),
        (lambda rows: nc.rms_norm_quantize(rows, x[0], "int8_token"), x),
        (lambda rows: nc.rms_norm_quantize(rows, narrow[0], "int8_token"), narrow),
    ]:
        assert_same_bytes(run(tensor).data[-1:], run(tensor[-1:]).data)
