"""compat.fastdeploy against its formulas in float64."""

import pytest
import torch
from torch.nn import functional

from helpers import assert_close_to_float64, randn, values
from narrowcast.compat import fastdeploy

FP8_TYPES = [torch.float8_e4m3fn, torch.float8_e5m2]


def codes(device, *shape, dtype=FP8_TYPES[0]):
    return torch.randn(*shape).to(dtype).to(device)


@pytest.mark.parametrize("transpose_x", [False, True])
@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize("dtype", FP8_TYPES)
def test_the_plain_product(device, dtype, transpose_x, transpose_y):
    x, y, bias = (
        codes(device, 2, 5, 96, dtype=dtype),
        codes(device, 2, 40, 96, dtype=dtype),
        randn(40, device=device),
    )
    stored = (x.mT.contiguous() if transpose_x else x), (y if transpose_y else y.mT.contiguous())
    result = fastdeploy.cutlass_fp8_fp8_half_gemm_fused(
        *stored, bias, transpose_x, transpose_y, 0.3, "float16", "gelu"
    )
    assert result.dtype == torch.float16
    assert_close_to_float64(result, functional.gelu(0.3 * values(x) @ values(y).mT + values(bias)))


@pytest.mark.parametrize(("name", "activation"), [("swiglu", functional.silu), ("geglu", functional.gelu)])
@pytest.mark.parametrize("dtype", FP8_TYPES)
def test_the_dual_product(device, dtype, name, activation):
    x, y0, y1 = (codes(device, rows, 128, dtype=dtype) for rows in (5, 64, 64))
    bias0, bias1 = randn(2, 64, device=device)
    result = fastdeploy.cutlass_fp8_fp8_fp8_dual_gemm_fused(
        x, y0, y1, bias0, bias1, scale0=0.1, scale1=0.2, scale_out=3.0, activation_type=name
    )
    gate, up = 0.1 * values(x) @ values(y0).T + values(bias0), 0.2 * values(x) @ values(y1).T + values(bias1)
    assert result.dtype == dtype
    assert_close_to_float64(result, 3 * activation(gate) * up)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_per_channel_product(device, as_tensor):
    x, y = codes(device, 5, 128), codes(device, 2, 40, 128)
    bias, channel_scale = randn(2, 40, device=device)
    scalar = torch.tensor([0.3], device=device) if as_tensor else 0.3
    result = fastdeploy.per_channel_fp8_fp8_half_gemm_fused(x, y, bias, scalar, channel_scale)
    assert_close_to_float64(result, values(x) @ values(y).mT * values(channel_scale) * 0.3 + values(bias))


@pytest.mark.parametrize("spelling", ["scale", "sacle"])
@pytest.mark.parametrize("batch", [(6,), (2, 3)])
def test_the_block_product(device, batch, spelling):
    x, y = codes(device, *batch, 300), codes(device, 130, 300)
    x_scale, y_scale = torch.rand(3, 6), torch.rand(2, 3)
    scales = {f"x_{spelling}": x_scale.to(device), f"y_{spelling}": y_scale.to(device)}
    result = fastdeploy.cutlass_fp8_fp8_half_block_gemm_fused(x, y, **scales)
    a = values(x) * x_scale.T.repeat_interleave(128, 1)[:, :300].view(*batch, 300)
    w = values(y) * y_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :300]
    assert_close_to_float64(result, a @ w.T)


def test_bad_arguments():
    x = codes("cpu", 4, 128)
    with pytest.raises(TypeError, match="all float8_e4m3fn"):
        fastdeploy.cutlass_fp8_fp8_half_gemm_fused(x, codes("cpu", 4, 128, dtype=FP8_TYPES[1]))
    with pytest.raises(ValueError, match="output_dtype is 'float32'"):
        fastdeploy.cutlass_fp8_fp8_half_gemm_fused(x, x, output_dtype="float32")
    with pytest.raises(TypeError, match="y_scale"):
        fastdeploy.cutlass_fp8_fp8_half_block_gemm_fused(x, x, torch.ones(1, 4))
    with pytest.raises(ValueError, match="differ in length"):
        fastdeploy.tune_blockwise_fp8_gemm_fused([128, 256], [128])


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in dir(fastdeploy) if name.startswith("tune_")])
def test_the_tuners(name, tmp_path):
    results = getattr(fastdeploy, name)([128], [256], 32, 64, table=tmp_path / "table.json")
    assert [(one.first_m, one.last_m) for one in results] == [(32, 32), (33, 64)]
    assert all(0 < one.time <= one.untuned_time for one in results)
