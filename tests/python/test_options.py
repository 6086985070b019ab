"""The options of quantize, and strides."""

import numpy as np
import pytest
import torch

import narrowcast as nc
import oracle
from helpers import assert_same_bytes, assert_same_quantized, poison, randn, raw

SCHEMES = [
    *nc.PRESETS.values(),
    nc.scheme("int8_tensor", zero_point=True),
    nc.scheme("int4_group128", zero_point=True, scale_format="fp16", scale_layout="column_major"),
    nc.scheme("fp8_group128", scale_layout="column_major_aligned"),
    nc.scheme("nvfp4", scale_layout="tiled_128x4"),
]
VIEWS = {
    "column slice": lambda x: x[..., 32:200],
    "transposed": lambda x: x.transpose(-1, -2),
    "every other column": lambda x: x[..., ::2],
    "ragged batch": lambda x: x[:, :3],
    "expanded": lambda x: x[:1, :1].expand(2, 5, -1),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("preset", nc.PRESETS)
def test_any_strides(device, preset, view):
    x = VIEWS[view](randn(2, 6, 260, device=device))
    assert_same_quantized(nc.quantize(x, preset), nc.quantize(x.contiguous().cpu(), preset))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dynamic_scales_given_back_as_static_ones_change_nothing(device, scheme):
    x = randn(2, 5, 301, device=device)
    q = nc.quantize(x, scheme)
    given = {"scale": q.scale.contiguous(), "zero_point": q.zero_point, "global_scale": q.global_scale}
    assert_same_quantized(nc.quantize(x, scheme, **given), q)

    expected = q.data.clone()
    q.data.view(torch.uint8).zero_()
    nc.quantize(x, scheme, **{**given, "scale": q.scale}, out=q)
    assert_same_bytes(q.data, expected)


@pytest.mark.parametrize("scale", [0.013, -2.0, 0.0, 1e-42, 1e38, float("inf"), float("nan"), 3])
def test_a_static_scale_may_be_any_number(device, scale):
    x = torch.cat([randn(61), torch.tensor([0, float("inf"), float("nan")]).bfloat16()])
    with np.errstate(all="ignore"):
        expected = oracle.encode("e4m3", x.float().numpy() / np.float32(scale))
    for given in (scale, torch.tensor(float(scale), device=device)):
        q = nc.quantize(x.to(device), "fp8_tensor", scale=given)
        np.testing.assert_array_equal(raw(q.data), expected)
        np.testing.assert_array_equal(q.scale.cpu(), np.float32([scale]))


@pytest.mark.parametrize("block", [(-1, -1), (1, -1), (1, 16), (128, 128)])
def test_a_given_global_scale_is_used(device, block):
    x = torch.full((1, 16), 3.0, device=device)
    q = nc.quantize(x, nc.scheme("nvfp4", block=block), global_scale=0.25)
    assert (q.global_scale.item(), q.scale.float().item()) == (0.25, 2)


@pytest.mark.parametrize(
    ("preset", "block"), [("fp8_tensor", (-1, -1)), ("int8_token", (1, -1)), ("nvfp4", (-1, -1))]
)
def test_a_shard_with_the_whole_amax_gets_the_wholes_codes(device, preset, block):
    x = randn(7, 256, device=device)
    shard = nc.quantize(x[:, :64], preset, amax=nc.amax(x, block))
    assert_same_bytes(shard.data, nc.quantize(x, preset).data[:, : shard.data.shape[1]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("preset", nc.PRESETS)
def test_channel_scale_multiplies_in_fp32(device, preset, dtype):
    x, factors = randn(5, 300, device=device), randn(600, device=device, dtype=dtype)[::2]
    expected = nc.quantize(x.float() * factors.float(), preset)
    expected.dtype = x.dtype
    assert_same_quantized(nc.quantize(x, preset, channel_scale=factors), expected)


@pytest.mark.parametrize(("count", "live"), [(-3, 0), (0, 0), (4, 4), (99, 6)])
@pytest.mark.parametrize("preset", ["fp8_tensor", "int8_token", "fp8_group128", "nvfp4"])
def test_num_rows(device, preset, count, live):
    x = randn(6, 256, device=device)
    x[live:] = float("nan")
    out = poison(nc.Quantized.empty(x.shape, preset, device=device))
    nc.quantize(x, preset, num_rows=torch.tensor([count], dtype=torch.int32, device=device), out=out)
    expected = nc.quantize(x[:live], preset)
    assert_same_bytes(out.data[:live], expected.data)
    assert_same_bytes(out.scale[: len(expected.scale)], expected.scale)
    assert (raw(out.data[live:]) == 0x7F).all()
    assert (raw(out.scale[len(expected.scale) :]) == 0x7F).all()


@pytest.mark.parametrize("format", ["e4m3", "e4m3fnuz", "e5m2"])
@pytest.mark.parametrize("preset", ["nvfp4", "mxfp4", "int8_token"])
def test_an_fp8_input_means_its_fp32_values(device, preset, format):
    fp8 = nc.quantize(
        randn(5, 100, device=device, dtype=torch.float32), nc.scheme("fp8_tensor", format=format)
    )
    assert_same_quantized(nc.quantize(fp8, preset), nc.quantize(nc.dequantize(fp8), preset))


def test_outputs_may_be_transposed_views(device):
    x = randn(6, 40, device=device)
    expected = nc.quantize(x, "int8_token")
    codes = torch.zeros(40, 6, dtype=torch.int8, device=device)
    out = nc.Quantized(codes.T, torch.zeros(6, device=device), "int8_token")
    assert nc.quantize(x, "int8_token", out=out) is out
    assert torch.equal(codes.T, expected.data)

    values = torch.zeros(40, 6, dtype=torch.float16, device=device)
    nc.dequantize(out, out=values.T)
    assert torch.equal(values.T, nc.dequantize(expected, torch.float16))


def test_flushing_subnormals_changes_no_byte():
    x = randn(64, 4096, dtype=torch.float32) * 2.0**-125
    expected = nc.quantize(x, "mxfp8")
    torch.set_flush_denormal(True)
    try:
        actual = nc.quantize(x, "mxfp8")
    finally:
        torch.set_flush_denormal(False)
    assert_same_quantized(actual, expected)


@pytest.mark.parametrize("preset", nc.PRESETS)
def test_the_number_of_threads_changes_no_byte(preset):
    x = randn(300, 1024)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = nc.quantize(x, preset)
        torch.set_num_threads(3)
        assert_same_quantized(nc.quantize(x, preset), expected)
    finally:
        torch.set_num_threads(threads)
