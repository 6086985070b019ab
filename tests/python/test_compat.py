"""The interfaces of other libraries, against their formulas in plain torch."""

import pytest
import torch

import narrowcast as nc
from helpers import assert_same_bytes, randn, raw
from narrowcast.compat import aiter, tokenspeed, trtllm
from narrowcast.compat.aiter import QuantType, dtypes

GETTERS = [aiter.get_hip_quant, aiter.get_triton_quant, aiter.get_torch_quant]


def formula(x, width, code_max, min_scale=0.0):
    """Quotients and scales for blocks of `width` neighbours, on the CPU, where `/` is a true division."""
    blocks = x.cpu().float().reshape(-1, width)
    scale = (blocks.abs().amax(1, keepdim=True) / code_max).clamp(min=min_scale)
    return (blocks / scale).reshape(x.shape), scale


@pytest.mark.parametrize("getter", GETTERS)
@pytest.mark.parametrize(
    ("kind", "width", "shape"),
    [
        (QuantType.per_Tensor, 2048, (1,)),
        (QuantType.per_Token, 256, (8, 1)),
        (QuantType.per_1x128, 128, (8, 2)),
    ],
)
def test_aiter_matches_its_formulas(device, getter, kind, width, shape):
    x = randn(8, 256, device=device)
    for dtype, code_max in ((dtypes.i8, 127), (dtypes.fp8, torch.finfo(dtypes.fp8).max)):
        codes, scale = getter(kind)(x, quant_dtype=dtype)
        quotients, expected_scale = formula(x, width, code_max)
        assert codes.device == scale.device == x.device
        assert_same_bytes(codes, quotients.to(dtype))  # which truncates to int8
        assert_same_bytes(scale, expected_scale.reshape(shape))


@pytest.mark.parametrize("getter", GETTERS)
def test_aiter_options(device, getter):
    x, factors = randn(6, 256, device=device), randn(1, 256, device=device, dtype=torch.float32)
    assert getter(QuantType.No)(x) == (x, None)

    codes, _ = getter(QuantType.per_Tensor)(x, torch.tensor([0.0625], device=device))
    assert torch.equal(codes, (x.float() * 16).to(torch.int8))
    codes, _ = getter(QuantType.per_Token)(
        x, x_scale=factors, num_rows=torch.tensor([4], dtype=torch.int32, device=device)
    )
    assert torch.equal(codes[:4].cpu(), formula(x.float() * factors, 256, 127)[0].to(torch.int8)[:4])

    codes, scale = getter(QuantType.per_1x128)(x, group_size=64, transpose_scale=True)
    assert (scale.shape, scale.is_contiguous()) == ((6, 4), True)
    assert torch.equal(scale.cpu().view(4, 6).T, formula(x, 64, 127)[1].view(6, 4))
    assert torch.equal(getter(QuantType.per_1x128)(x, scale, group_size=64, transpose_scale=True)[0], codes)


@pytest.mark.parametrize("getter", GETTERS)
def test_aiter_mx_and_tiles(device, getter):
    x = randn(130, 256, device=device)
    for shuffle, layout in ((False, "row_major"), (True, "tiled_amd")):
        codes, scale = getter(QuantType.per_1x32)(x, quant_dtype=dtypes.fp4x2, shuffle=shuffle)
        expected = nc.quantize(x, nc.scheme("mxfp4", scale_layout=layout))
        assert codes.dtype == dtypes.fp4x2
        assert_same_bytes(codes.view(torch.uint8), expected.data)
        assert_same_bytes(scale, expected.scale)

    codes, scale = getter(QuantType.per_128x128)(x, quant_dtype=torch.float8_e4m3fn)
    quotients, expected_scale = formula(x[128:, :128], 256, 448)
    assert (scale.shape, scale[1, 0].item()) == ((2, 2), expected_scale.item())
    assert_same_bytes(codes[128:, :128], quotients.to(torch.float8_e4m3fn))


def test_aiter_refuses_what_has_no_meaning():
    with pytest.raises(ValueError, match="shuffle needs"):
        aiter.get_hip_quant(QuantType.per_Token)(randn(2, 32), shuffle=True)
    with pytest.raises(TypeError, match=r"quant_dtype is torch\.float16"):
        aiter.get_hip_quant(QuantType.per_Token)(randn(2, 32), quant_dtype=dtypes.fp16)


@pytest.mark.parametrize(
    "shape", [(1, 128), (1, 7168), (8, 128), (8, 7168), (32, 1536), (128, 4096), (128, 7168), (512, 4096)]
)
def test_tokenspeed(device, shape):
    x = randn(*shape, device=device)
    x[0, :128] *= 1e-9
    for function, width in (
        (tokenspeed.fp8_token_group_128, 128),
        (tokenspeed.fp8_token, shape[1]),
        (tokenspeed.fp8_tensor, x.numel()),
    ):
        assert_same_bytes(function(x), formula(x, width, 448, 1e-10)[0].to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(("size", "ufp8_type"), [(16, 1), (32, 0), (16, 0)])
@pytest.mark.parametrize("shape", [(4, 16), (8, 16), (4, 2048), (8, 2048)])
def test_trtllm_encoder_and_decoder_agree_exactly(device, shape, size, ufp8_type):
    x = randn(*shape, device=device, dtype=torch.float32)
    packed, scales, values = trtllm.float_to_e2m1_and_ufp8sf_scale(x, size, ufp8_type)
    assert (packed.shape, scales.shape) == ((shape[0], shape[1] // 2), (512 * -(-shape[1] // (4 * size)),))
    assert torch.equal(trtllm.e2m1_and_ufp8sf_scale_to_float(packed, scales, size, ufp8_type), values)
    assert torch.equal(
        trtllm.e2m1_and_ufp8sf_scale_to_float_v2(packed, scales, 0.5, size, ufp8_type), values / 2
    )
    assert torch.cosine_similarity(values, x).min() > 0.97


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("shape", [(4, 16), (8, 16), (4, 2048), (8, 2048)])
def test_trtllm_fp4_quantize_keeps_every_row(device, shape, fp8):
    x = randn(*shape, device=device, dtype=torch.float16)
    global_scale = 448 * 6 / x.float().abs().max()
    source = trtllm.quantize_e4m3_per_tensor(x)[0] if fp8 else x
    packed, scales = trtllm.fp4_quantize(source, global_scale)
    values = trtllm.e2m1_and_ufp8sf_scale_to_float_v2(packed, scales, 1 / global_scale, 16)
    assert torch.cosine_similarity(values, x.float()).min() > 0.97
    assert values.abs().max().item() == pytest.approx(x.abs().max().item(), rel=1e-5)
    for got, wanted in zip(
        trtllm.quantize_to_fp4_tensor(source.cpu(), global_scale.cpu()), (packed, scales), strict=True
    ):
        assert_same_bytes(got, wanted)


def test_trtllm_scales(device):
    x = torch.tensor([[0.0] * 16 + [7.0] * 16], device=device)
    assert trtllm.float_to_e2m1_and_ufp8sf_scale(x, 16, 0)[1][:3].tolist() == [1, 127, 0]
    assert trtllm.float_to_e2m1_and_ufp8sf_scale(x, 16, 1)[1][:3].tolist() == [0x08, 0x38, 0]
    assert trtllm.fp4_quantize(x, None, 32, True, False)[1].tolist() == [128]
    with pytest.raises(ValueError, match="under 1024"):
        trtllm.float_to_e2m1_and_ufp8sf_scale(x + 1024, 16, 1)

    packed = torch.full((1, 8), 0x22, dtype=torch.uint8, device=device)
    with_mantissa = torch.full((512,), 0x3C, dtype=torch.uint8, device=device)
    assert (trtllm.e2m1_and_ufp8sf_scale_to_float(packed, with_mantissa, 16) == 1.5).all()
    with pytest.raises(ValueError, match="scales has 511 bytes"):
        trtllm.e2m1_and_ufp8sf_scale_to_float(packed, with_mantissa[1:], 16)

    codes, scale = trtllm.quantize_e4m3_per_tensor(torch.zeros(2, 3, 4, dtype=torch.bfloat16, device=device))
    assert_same_bytes(scale, torch.full((1, 1, 1), 1 / (448 * 512), dtype=torch.bfloat16))
    assert not raw(codes).any()
