"""The operators under autograd and torch.compile."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import narrowcast as nc
from helpers import assert_same_bytes, assert_same_quantized, randn
from narrowcast.compat import aiter

OPS = torch.ops.narrowcast
NO_OPTIONS = (*[None] * 10, 0, None, None)
SCHEMES = [
    *nc.PRESETS.values(),
    nc.scheme("int4_group128", zero_point=True, scale_layout="column_major"),
    nc.scheme("fp8_group128", scale_layout="column_major_aligned", min_scale=1e-4),
    nc.scheme("nvfp4", scale_layout="tiled_128x4"),
    nc.scheme("mxfp4", scale_layout="tiled_amd"),
    nc.scheme("mxfp8", scale_layout="tiled_8x4"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_outputs_do_not_require_grad(device):
    x = randn(4, 64, device=device).requires_grad_()
    q = nc.quantize(x, "fp8_tensor", scale=torch.ones(1, device=device, requires_grad=True))
    assert not any(
        t.requires_grad for t in (q.data, q.scale, nc.dequantize(q), nc.amax(x), nc.cast(x, "e5m2"))
    )


@pytest.mark.parametrize("shape", [(1, 33), (2, 5, 300), (0, 64)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_fake_kernels_agree_on_sizes_and_strides(device, scheme, shape):
    def outputs(x):
        q = nc.quantize(x, scheme)
        others = [q.with_layout("column_major"), q.to_fnuz() if scheme.format == "e4m3" else q]
        tensors = [nc.dequantize(q), nc.amax(x, scheme.block), nc.cast(x, scheme.format), q, others]
        return [(t.shape, t.stride(), t.dtype) for t in torch.utils._pytree.tree_leaves(tensors)]

    assert outputs(randn(*shape, device="meta")) == outputs(randn(*shape, device=device))


# opcheck compares values, which torch cannot do for FP8 types.
@pytest.mark.parametrize("scheme", [nc.scheme("int8_token"), nc.scheme("int4_group128", zero_point=True)])
def test_opcheck(device, scheme):
    x = randn(5, 2880, device=device)
    q = nc.quantize(x, scheme)
    transposed = nc.scheme(scheme, scale_layout="column_major")
    calls = {
        OPS.quantize: (x, scheme._code, *NO_OPTIONS),
        OPS.quantize_plain: (x, nc.PRESETS["int8_group128"]._code, None),
        OPS.quantize_out: (q.data.clone(), q.scale.clone(), q.zero_point, None, x, scheme._code, *NO_OPTIONS),
        OPS.dequantize: (1, *q._arguments()),
        OPS.dequantize_out: (torch.zeros_like(x), *q._arguments()),
        OPS.with_layout: (transposed._code, *q._arguments()),
        OPS.amax: (x, nc.Scheme("e4m3", scheme.block)._code),
        OPS.cast: (x, scheme._code, True),
    }
    for operator, arguments in calls.items():
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_graph_serves_every_m(device, scheme):
    def function(x):
        q = nc.quantize(x, scheme)
        return q, nc.dequantize(q, torch.bfloat16)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for rows in (1, 5, 77, 129, 300):
        x = randn(rows, 2880, device=device)
        (q, values), (expected_q, expected_values) = compiled(x), function(x)
        assert_same_quantized(q, expected_q)
        assert q.scale.stride() == expected_q.scale.stride()
        assert_same_bytes(values, expected_values)
    # torch always specialises a size of 1, be it M or the number of tiles, and whether a tensor has gaps.
    one_more = scheme.block == (128, 128) or scheme.scale_layout == "column_major_aligned"
    assert counter.frame_count <= 2 + one_more


def test_inductor_compiles_every_entry_point(device):
    def function(x, weight, scale, out):
        made_here = nc.scheme("fp8_group128", scale_layout="column_major_aligned", amax_limit=2.0)
        static = nc.quantize(x, "fp8_tensor", scale=scale)
        wrapped = nc.Quantized(static.data, static.scale, "fp8_tensor")
        nc.quantize(x * 2, "fp8_token", out=out)
        return (
            nc.quantize(x + 1, made_here).to_fnuz(),
            nc.quantize(wrapped, "nvfp4", global_scale=0.01).with_layout("tiled_128x4"),
            nc.quantize(x, "mxfp4"),
            nc.quantize(x, "int8_tensor", scale=0.05),
            nc.dequantize(weight) + nc.amax(x),
            nc.cast(x, "hif8"),
        )

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    weight = nc.quantize(randn(8, 64, device=device), "int4_group128")
    scale = torch.tensor([0.02], device=device)
    for rows in (1, 5, 129):
        x = randn(rows, 2880, device=device)
        out, expected_out = (nc.Quantized.empty(x.shape, "fp8_token", device=device) for _ in range(2))
        actual, expected = compiled(x, weight, scale, out), function(x, weight, scale, expected_out)
        for got, wanted in zip((out, *actual), (expected_out, *expected), strict=True):
            (assert_same_quantized if isinstance(wanted, nc.Quantized) else assert_same_bytes)(got, wanted)


def test_autograd_notices_a_saved_tensor_being_overwritten(device):
    values = torch.ones(4, 64, device=device)
    loss = (torch.ones_like(values, requires_grad=True) * values).sum()
    nc.dequantize(nc.quantize(randn(4, 64, device=device), "fp8_token"), out=values)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("preset", ["fp8_token", "mxfp4"])
def test_wrapping_and_out_compile(device, preset, dynamic):
    def function(x, values):
        q = nc.quantize(x, preset, out=nc.Quantized.empty(x.shape, preset, device=x.device))
        nc.dequantize(nc.Quantized(q.data, q.scale, preset), out=values)
        return aiter.get_hip_quant(aiter.QuantType.per_Token)(x)[0]

    x = randn(5, 256, device=device)
    values, expected = torch.zeros_like(x), torch.zeros_like(x)
    assert torch.equal(
        torch.compile(function, fullgraph=True, dynamic=dynamic)(x, values), function(x, expected)
    )
    assert torch.equal(values, expected)


def test_a_changing_number_needs_no_new_graph(device):
    def function(x, number):
        return nc.quantize(x, "fp8_tensor", scale=number), nc.quantize(x, "nvfp4", global_scale=number)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    x = randn(5, 256, device=device)
    for step in range(1, 13):  # more than torch will compile
        for actual, expected in zip(compiled(x, step / 70), function(x, step / 70), strict=True):
            assert_same_quantized(actual, expected)


def test_an_exported_program_survives_saving(device):
    class Module(torch.nn.Module):
        def forward(self, x):
            return nc.quantize(x, nc.scheme("int4_group128", min_scale=0.5), num_rows=x.shape[0])

    x = randn(5, 255, device=device)
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(Module(), (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]), file
    )
    file.seek(0)
    assert_same_quantized(torch.export.load(file).module()(x[:3]), Module()(x[:3]))
