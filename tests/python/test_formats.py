"""Codes and layouts against independent implementations."""

import ml_dtypes
import numpy as np
import pytest
import torch

import narrowcast as nc
import oracle
from helpers import assert_same_quantized, poison, randn, raw

LAYOUTS = ["row_major", "column_major", "column_major_aligned", "tiled_128x4", "tiled_8x4", "tiled_amd"]


def every_value(dtype):
    return torch.arange(65536, dtype=torch.int32).to(torch.int16).view(dtype)


def every_code(format):
    return np.arange(16 if format in ("int4", "e2m1") else 256, dtype=np.uint8)


def assert_casts_as_the_oracle(x, format, device):
    expected = oracle.pack(format, oracle.encode(format, x.float().numpy()))
    np.testing.assert_array_equal(raw(nc.cast(x.to(device), format)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_every_16_bit_value(device, format, dtype):
    assert_casts_as_the_oracle(every_value(dtype), format, device)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_neighbours_of_every_midpoint(device, format):
    values = np.unique(oracle.decode(format, every_code(format)))
    values = values[np.isfinite(values)]
    middles = (values[:-1] + values[1:]) / 2
    near = np.concatenate([np.nextafter(middles, -np.inf), middles, np.nextafter(middles, np.inf)])
    assert near.dtype == np.float32
    assert_casts_as_the_oracle(torch.from_numpy(near), format, device)


@pytest.mark.parametrize("format", ["e4m3", "e4m3fnuz", "e5m2", "hif8"])
def test_overflow_without_saturation(device, format):
    x = every_value(torch.bfloat16)
    with np.errstate(all="ignore"):
        expected = x.float().numpy().astype(oracle.dtype_of(format))
    codes = np.where(
        np.isnan(expected.astype(np.float32)), oracle.FORMATS[format][3], expected.view(np.uint8)
    )
    np.testing.assert_array_equal(raw(nc.cast(x.to(device), format, saturate=False)), codes)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_every_code_decodes(device, format):
    data = torch.from_numpy(oracle.pack(format, every_code(format))).to(device)
    q = nc.Quantized(data.view(torch.int8) if format == "int8" else data, 1.0, nc.Scheme(format, (-1, -1)))
    np.testing.assert_array_equal(nc.dequantize(q).cpu(), oracle.decode(format, every_code(format)))


@pytest.mark.parametrize(
    ("dtype", "numpy_type"), [(torch.float16, np.float16), (torch.bfloat16, ml_dtypes.bfloat16)]
)
def test_dequantize_rounds_once_and_saturates(device, dtype, numpy_type):
    codes = np.tile(np.arange(0x7F, dtype=np.uint8), (2000, 1))
    scales = (
        np.random.default_rng(0).uniform(1, 2, (2000, 1))
        * 2.0 ** np.linspace(-140, 126, 2000).round()[:, None]
    ).astype(np.float32)
    q = nc.Quantized(torch.from_numpy(codes).to(device), torch.from_numpy(scales).to(device), "fp8_token")
    with np.errstate(over="ignore"):
        expected = np.minimum(
            oracle.decode("e4m3", codes) * scales, np.float32(ml_dtypes.finfo(numpy_type).max)
        )
    np.testing.assert_array_equal(
        raw(nc.dequantize(q, dtype)), expected.astype(numpy_type).view(np.uint8).ravel()
    )


@pytest.mark.parametrize("shape", [(1, 80), (2, 131, 300), (257, 288)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_scales_lie_where_the_layout_says(device, layout, shape):
    x = randn(*shape, device=device) * 2.0 ** torch.randint(-20, 20, shape).to(device, torch.bfloat16)
    plain = nc.quantize(x, "mxfp4")
    scheme = nc.scheme("mxfp4", scale_layout=layout)
    q = nc.quantize(x, scheme, out=poison(nc.Quantized.empty(shape, scheme, device=device)))

    grid = raw(plain.scale).numpy().reshape(-1, plain.scale.shape[-1])
    memory = np.array(q.scale.untyped_storage().tolist())
    expected = np.full(memory.shape, 0 if layout.startswith("tiled") else 0x7F)
    expected[oracle.offset(layout, *np.indices(grid.shape), *grid.shape)] = grid
    np.testing.assert_array_equal(memory, expected)
    assert q.scale.stride() == nc.quantize(x, scheme).scale.stride()
    assert_same_quantized(plain.with_layout(layout), q)
    assert_same_quantized(q.with_layout("row_major"), plain)
    assert torch.equal(nc.dequantize(q), nc.dequantize(plain))


@pytest.mark.parametrize(("rule", "theirs"), [("floor", "FLOOR"), ("up", "RCEIL"), ("even", "EVEN")])
@pytest.mark.parametrize(
    ("preset", "dtype"), [("mxfp4", torch.float4_e2m1fn_x2), ("mxfp8", torch.float8_e4m3fn)]
)
def test_mx_bytes_equal_torchaos(device, preset, dtype, rule, theirs):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = (torch.randn(256, 512) * 2.0 ** torch.randint(-60, 60, (256, 1))).bfloat16()
    scale, data = mx.to_mx(x, dtype, 32, mx.ScaleCalculationMode[theirs])
    q = nc.quantize(x.to(device), nc.scheme(preset, pow2=rule))
    assert torch.equal(raw(q.scale), raw(scale))
    assert torch.equal(raw(q.data), raw(data))


@pytest.mark.parametrize("shape", [(1, 80), (128, 64), (300, 1040)])
def test_the_128x4_layout_equals_torchaos(device, shape):
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    x = randn(*shape, device=device)
    expected = utils.to_blocked(nc.quantize(x, "nvfp4").scale.cpu())
    assert torch.equal(
        raw(nc.quantize(x, nc.scheme("nvfp4", scale_layout="tiled_128x4")).scale), raw(expected)
    )
