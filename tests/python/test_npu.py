"""compat.npu against its formula in float64."""

import pytest
import torch

import narrowcast as nc
from helpers import assert_within_weight_only_bound, randn, values
from narrowcast.compat import npu

pytestmark = pytest.mark.usefixtures("cpu_products")

matmul = npu.npu_weight_quant_batchmatmul


def halves(device, *shape):
    return randn(*shape, device=device, dtype=torch.float16)


def test_batched_int8_with_an_offset(device):
    x, scale, offset = halves(device, 4, 32, 1024, 128), halves(device, 1024) / 100, halves(device, 1024)
    weight = torch.randint(-128, 128, (4, 32, 128, 1024), dtype=torch.int8, device=device)
    y = matmul(x, weight, scale, offset)
    for i in range(4):
        assert_within_weight_only_bound(
            y[i], values(x[i]), ((values(weight[i]) + values(offset)) * values(scale)).mT
        )


def test_hifloat8(device):
    table = values(nc.Quantized(torch.arange(256).to(torch.uint8), 1.0, "hif8_token"))
    codes = table.isfinite().nonzero()[torch.randint(253, (320, 256)), 0]
    x, scale = halves(device, 96, 320), halves(device, 1, 256) / 1000
    y = matmul(x, codes.to(device, torch.uint8), scale, weight_dtype=npu.hifloat8)
    assert_within_weight_only_bound(y, values(x), (table[codes] * values(scale)).T)


@pytest.mark.parametrize(
    ("k", "group", "scale_shape"), [(128, 0, (256,)), (128, 0, (1,)), (128, 32, (4, 256)), (77, 64, (2, 256))]
)
def test_int4(device, k, group, scale_shape):
    x, scale, offset = halves(device, 1, k), halves(device, *scale_shape), halves(device, *scale_shape)
    codes = torch.randint(-8, 8, (k, 256), dtype=torch.int32, device=device)
    weight = npu.npu_format_cast(npu.npu_convert_weight_to_int4pack(codes), 29)
    y = matmul(x, weight, scale, offset, antiquant_group_size=group)
    if group:
        scale, offset = (each.repeat_interleave(group, 0)[:k] for each in (scale, offset))
    assert_within_weight_only_bound(y, values(x), ((values(codes) + values(offset)) * values(scale)).T)


def test_the_order_of_nibbles():
    codes = torch.tensor([[1, 2, 3, 4, 5, 6, -1, -8]], dtype=torch.int32)
    assert npu.npu_convert_weight_to_int4pack(codes).tolist() == [[0x8F654321 - 2**32]]


def test_bias_and_int8_output(device):
    x = torch.randint(-4, 5, (2, 5, 64), device=device).half()
    weight = torch.randint(-8, 8, (64, 24), dtype=torch.int8, device=device)
    bias, quant_offset = torch.randint(-9, 9, (2, 1, 24), device=device).half()
    scale = torch.full((1,), 0.5, device=device).half()
    y = matmul(x, weight, scale, None, scale.float(), quant_offset.float(), bias)
    expected = (values(x) @ values(weight) / 2 + values(bias)) / 2 + values(quant_offset)
    assert torch.equal(y.cpu(), expected.round().clamp(-128, 127).to(torch.int8))


def test_the_cast_does_not_saturate():
    x = torch.tensor([1.0625, 40959, 40960, -1e9])
    assert npu.npu_dtype_cast(x, npu.hifloat8).tolist() == [0x09, 0x6E, 0x6F, 0xEF]


def test_what_does_not_fit_is_refused_by_name():
    x, weight, scale = halves("cpu", 2, 128), torch.zeros(128, 16, dtype=torch.int8), halves("cpu", 16)
    with pytest.raises(ValueError, match="antiquant_group_size is 48"):
        matmul(x, weight, scale, antiquant_group_size=48)
    with pytest.raises(ValueError, match=r"antiquant_scale has shape \[2, 16\].*\[4, 16\]"):
        matmul(x, weight, scale.expand(2, 16), antiquant_group_size=32)
    with pytest.raises(TypeError, match="weight_dtype=hifloat8"):
        matmul(x, weight.view(torch.uint8), scale)
    with pytest.raises(ValueError, match="multiple of 8"):
        npu.npu_convert_weight_to_int4pack(torch.zeros(4, 12, dtype=torch.int32))
    with pytest.raises(ValueError, match="outside -8 to 7"):
        npu.npu_convert_weight_to_int4pack(torch.full((4, 8), 8, dtype=torch.int32))
