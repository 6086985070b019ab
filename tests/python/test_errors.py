"""Bad input gets an error that names the cause and the remedy."""

import pytest
import torch

import narrowcast as nc
from helpers import poison, randn, raw

TYPE_ERRORS = {
    "x is a torch.float64 tensor; it must be a float32": lambda x: nc.quantize(x.double(), "fp8_token"),
    "x is of type list": lambda x: nc.quantize([1.0], "fp8_token"),
    "x is a torch.int32 tensor": lambda x: nc.cast(x.int(), "e4m3"),
    "scheme is 8; it must be a preset": lambda x: nc.quantize(x, 8),
    "no field 'layout'": lambda x: nc.scheme("nvfp4", layout="row_major"),
    "block is 128; it must be two integers": lambda x: nc.Scheme("e4m3", 128),
    "min_scale is '1'": lambda x: nc.scheme("fp8_token", min_scale="1"),
    "scale is a torch.bfloat16 tensor; it must be a torch.float32": lambda x: nc.quantize(
        x, "fp8_tensor", scale=x[0, 0]
    ),
    "num_rows is a torch.int64 tensor": lambda x: nc.quantize(x, "fp8_token", num_rows=torch.tensor([1])),
    "num_rows is of type float": lambda x: nc.quantize(x, "fp8_token", num_rows=1.5),
    "out is a torch.bfloat16 tensor; it must be a Quantized": lambda x: nc.quantize(x, "fp8_token", out=x),
    "q is a torch.bfloat16 tensor": lambda x: nc.dequantize(x),
    "dtype is torch.int8": lambda x: nc.dequantize(nc.quantize(x, "mxfp4"), torch.int8),
    "saturate is None": lambda x: nc.cast(x, "e4m3", saturate=None),
    "make them agree": lambda x: nc.dequantize(nc.quantize(x, "mxfp4"), torch.float16, out=x),
    "e4m3 codes must be a torch.float8_e4m3fn": lambda x: nc.Quantized(x, 1.0, "fp8_tensor"),
    "only moves a Quantized": lambda x: nc.quantize(x, "mxfp4").to(torch.float16),
}
VALUE_ERRORS = {
    "no preset 'fp8'; use one of fp8_tensor, ": lambda x: nc.quantize(x, "fp8"),
    "format is 'fp8'; it must be one of 'e4m3'": lambda x: nc.cast(x, "fp8"),
    r"block is \(1, 48\)": lambda x: nc.amax(x, (1, 48)),
    "zero_point needs an integer format": lambda x: nc.scheme("fp8_token", zero_point=True),
    "e8m0 holds only powers of two; set pow2": lambda x: nc.scheme("mxfp4", pow2=None),
    "has no dimensions": lambda x: nc.quantize(x[0, 0], "fp8_tensor"),
    "more than 8 dimensions": lambda x: nc.quantize(x.view([1] * 8 + [-1]), "fp8_token"),
    "needs two dimensions": lambda x: nc.quantize(x[0], "fp8_block128"),
    r"scale has shape \[1\]; it must have shape \[4, 1\]": lambda x: nc.quantize(x, "fp8_token", scale=1.0),
    r"channel_scale has shape \[63\]": lambda x: nc.quantize(x, "fp8_token", channel_scale=x[0, 1:]),
    "amax needs a per-tensor": lambda x: nc.quantize(x, "mxfp4", amax=1.0),
    "global_scale was given, but the scheme has none": lambda x: nc.quantize(x, "mxfp4", global_scale=1.0),
    "on .* and meta; move them": lambda x: nc.quantize(x, "fp8_tensor", scale=torch.ones(1, device="meta")),
    "which torch.float32 cannot hold": lambda x: nc.quantize(x, "fp8_tensor", scale=1e39),
    "which torch.float16 cannot hold": lambda x: nc.quantize(
        x, nc.scheme("fp8_tensor", scale_format="fp16"), scale=1e-9
    ),
    "scale is 3.0; .* only powers of two": lambda x: nc.Quantized(x.byte()[:1, :32], 3.0, "mxfp8"),
    "it must fit in int32": lambda x: nc.quantize(x, "mxfp4", num_rows=2**31),
    "dequantize it first": lambda x: nc.quantize(nc.quantize(x, "fp8_token"), "nvfp4"),
    "no infinity or NaN to overflow to": lambda x: nc.cast(x, "e2m1", saturate=False),
    "must have the scheme asked for": lambda x: nc.quantize(x, "fp8_token", out=nc.quantize(x, "int8_token")),
    r"out has shape \[4, 63\]": lambda x: nc.quantize(x, "mxfp4", out=nc.quantize(x[:, 1:], "mxfp4")),
    r"out has shape \[3, 64\]": lambda x: nc.dequantize(nc.quantize(x, "mxfp4"), out=x[1:]),
    "out is expanded": lambda x: nc.dequantize(nc.quantize(x, "mxfp4"), out=x[:, :1].expand(4, 64)),
    "the scheme has a global_scale": lambda x: nc.Quantized(x.byte(), x.byte()[:, :8], "nvfp4"),
    r"it must have shape \[4, 4\]": lambda x: nc.Quantized(x.byte(), x.byte()[:, :8], "mxfp4"),
    "columns is 100": lambda x: nc.Quantized(x.byte(), x.byte()[:, :4], "mxfp4", columns=100),
    "tiled_128x4 needs a scale_format": lambda x: nc.quantize(x, "fp8_token").with_layout("tiled_128x4"),
    "to_fnuz takes e4m3": lambda x: nc.quantize(x, "int8_token").to_fnuz(),
}


@pytest.mark.parametrize("message", TYPE_ERRORS)
def test_type_errors(device, message):
    with pytest.raises(TypeError, match=message):
        TYPE_ERRORS[message](randn(4, 64, device=device))


@pytest.mark.parametrize("message", VALUE_ERRORS)
def test_value_errors(device, message):
    with pytest.raises(ValueError, match=message):
        VALUE_ERRORS[message](randn(4, 64, device=device))


def test_an_output_that_overlaps_the_input_is_refused_and_nothing_is_written(device):
    x = randn(4, 64, device=device)
    before = raw(x)
    out = poison(nc.Quantized.empty(x.shape, "int8_token", device=device))
    out.data = x.view(torch.int8)[:, :64]
    with pytest.raises(ValueError, match=r"out\.data overlaps x"):
        nc.quantize(x, "int8_token", out=out)
    assert torch.equal(raw(x), before)
    assert (raw(out.scale) == 0x7F).all()


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    x = randn(4, 64, device="cuda")
    with pytest.raises(ValueError, match="scale is on cpu, and the input on cuda:0; move them"):
        nc.quantize(x, "fp8_tensor", scale=torch.ones(1))
    with pytest.raises(ValueError, match=r"out\.data is on cuda:0, and the input on cpu"):
        nc.quantize(x.cpu(), "fp8_token", out=nc.quantize(x, "fp8_token"))


@pytest.mark.gpu
def test_running_out_of_memory_leaves_the_library_usable():
    x = randn(1, 4096, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="could not allocate 274877906944 bytes on cuda"):
        nc.quantize(x.expand(2**26, 4096), "fp8_token")
    assert torch.equal(raw(nc.quantize(x, "fp8_token").data), raw(nc.quantize(x.cpu(), "fp8_token").data))
