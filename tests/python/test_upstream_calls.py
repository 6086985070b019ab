"""The compat modules take calls as their originals' users write them."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import narrowcast as nc
from helpers import assert_close_to_float64, assert_same_bytes, assert_within_weight_only_bound, randn, values
from narrowcast.compat import aiter, fastdeploy, npu, trtllm
from narrowcast.compat.aiter import QuantType, dtypes

matmul = npu.npu_weight_quant_batchmatmul


def assert_same_results(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bytes(*pair)


def assert_is(result, q):
    assert_same_results((result[0].view(q.data.dtype), result[1]), (q.data, q.scale))


@pytest.mark.parametrize("library", [trtllm, torch.ops.tensorrt_llm], ids=["module", "operators"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float4_e2m1fn_x2])
@pytest.mark.parametrize("shape", [(4, 16), (8, 2048)])
def test_trtllm_decodes_codes_of_any_byte_type(device, library, dtype, shape):
    x = randn(*shape, device=device, dtype=torch.float32)
    packed, scales, exact = library.float_to_e2m1_and_ufp8sf_scale(x, 16, 1)
    assert torch.equal(library.e2m1_and_ufp8sf_scale_to_float(packed.view(dtype), scales, 16, 1), exact)

    global_scale = (448 * 6 / x.abs().max()).reshape(1)
    fp8, _ = library.quantize_e4m3_per_tensor(input=x)
    packed, scales = trtllm.quantize_to_fp4_tensor(input=fp8, sf_scale=global_scale)
    y = library.e2m1_and_ufp8sf_scale_to_float_v2(
        packed.view(dtype), scales.view(torch.int8), globalScale=1 / global_scale, sfVecSize=16, sfType=1
    )
    assert torch.cosine_similarity(y, x).min() > 0.97
    assert y.abs().max().item() == pytest.approx(x.abs().max().item())


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize(("size", "e8m0"), [(16, False), (32, True)])
def test_trtllm_operators_invert_each_other(device, size, e8m0, swizzled):
    x = randn(13, 64, device=device)
    global_scale = 448 * 6 / x.float().abs().max()
    options = {"sfVecSize": size, "sfUseUE8M0": e8m0, "isSfSwizzledLayout": swizzled}
    result = torch.ops.trtllm.fp4_quantize(x, global_scale, **options)
    assert_same_results(trtllm.fp4_quantize(input=x, globalScale=global_scale, **options), result)
    y = torch.ops.tensorrt_llm.e2m1_and_ufp8sf_scale_to_float_v2(
        *result, 1 / global_scale, size, 0 if e8m0 else 1, swizzled
    )
    q = nc.quantize(x, "mxfp4") if e8m0 else nc.quantize(x, "nvfp4", global_scale=1 / global_scale)
    assert torch.equal(y, nc.dequantize(q))


def test_trtllm_encodes_row_major_scales(device):
    x = torch.tensor([[4.0], [8.0], [16.0], [32.0]], device=device).expand(4, 32).reshape(2, 64)
    packed, scales, exact = trtllm.float_to_e2m1_and_ufp8sf_scale(x, 32, 0, False)
    assert scales.tolist() == [127, 128, 129, 130]
    for stored in (scales, functional.pad(scales, (0, 508))):
        assert torch.equal(
            trtllm.e2m1_and_ufp8sf_scale_to_float_v2(packed, stored, None, 32, 0, False), exact
        )
    assert len(trtllm.float_to_e2m1_and_ufp8sf_scale(x, 32, 0, None)[1]) == 512
    with pytest.raises(TypeError, match=r"packed is a torch\.float32 tensor"):
        trtllm.e2m1_and_ufp8sf_scale_to_float(x, scales, 32)
    with pytest.raises(TypeError, match="sf_vec_size was given 2 times"):
        trtllm.fp4_quantize(x, 1.0, sf_vec_size=16, sfVecSize=16)


def test_trtllm_leaves_the_operators_to_an_installed_original(tmp_path):
    (tmp_path / "tensorrt_llm.py").write_text(
        "import torch; torch.library.define('trtllm::fp4_quantize', '(Tensor input) -> Tensor')"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    code = "import narrowcast.compat.trtllm, tensorrt_llm"
    assert (
        subprocess.run([sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": path}).returncode == 0
    )


@pytest.mark.parametrize(
    ("act", "formula"),
    [("", torch.clone), ("noact", torch.clone), ("relu", torch.relu), ("leaky_relu", functional.leaky_relu)],
)
def test_fastdeploy_activations(device, act, formula):
    x, y = (torch.randn(rows, 128).to(torch.float8_e4m3fn).to(device) for rows in (5, 64))
    bias, half = randn(64, device=device), torch.full((1, 5), 0.5, device=device)
    expected = formula(0.5 * values(x) @ values(y).T + values(bias))
    block, scales = fastdeploy.cutlass_fp8_fp8_half_block_gemm_fused, (half, 2 * half[:, :1])
    for result in (
        fastdeploy.cutlass_fp8_fp8_half_gemm_fused(x, y, bias, scale=0.5, output_type="float16", act=act),
        block(x, y, *scales, bias, trans_x=False, trans_y=True, output_dtype="float16", act=act),
        block(x, y, *scales, bias, False, True, "float16", act),
    ):
        assert result.dtype == torch.float16
        assert_close_to_float64(result, expected)


def test_fastdeploy_gates_with_swiglu_by_default(device):
    operands = [torch.randn(rows, 128).to(torch.float8_e4m3fn).to(device) for rows in (5, 64, 64)]
    dual = fastdeploy.cutlass_fp8_fp8_fp8_dual_gemm_fused
    assert_same_bytes(dual(*operands, act=""), dual(*operands, activation_type="swiglu"))


def test_npu_takes_both_orders_of_its_last_arguments(device):
    x, scale = randn(3, 64, device=device), randn(1, 16, device=device)
    weight = npu.npu_dtype_cast(randn(64, 16, device=device), 290)
    first = (x, weight, scale, None, None, None, None, 0)
    expected = matmul(*first, npu.hifloat8)
    decoded = npu.npu_dtype_cast(weight, torch.float32, npu.hifloat8)
    assert_within_weight_only_bound(expected, values(x), (values(decoded) * values(scale)).T)
    assert torch.equal(matmul(*first, 1, npu.hifloat8), expected)
    assert torch.equal(matmul(*first, 0, weight_dtype=290), expected)
    assert torch.equal(matmul(*first, 290, inner_precise=1), expected)
    with pytest.raises(ValueError, match="inner_precise is 2"):
        matmul(*first, 2, npu.hifloat8)


@pytest.mark.parametrize("along_k", [False, True])
@pytest.mark.parametrize(("k", "group"), [(200, 96), (320, 160), (640, 384), (1088, 512), (8, 0)])
def test_npu_int4_in_any_group_and_either_direction(device, k, group, along_k):
    x, (scale, offset) = randn(2, k, device=device), randn(2, -(-k // (group or k)), 24, device=device)
    codes = torch.randint(-8, 8, (k, 24), dtype=torch.int32, device=device)
    stored = npu.npu_format_cast(codes.T.contiguous() if along_k else codes, 29, customize_dtype=x.dtype)
    packed = npu.npu_convert_weight_to_int4pack(stored)
    y = matmul(x, packed.T if along_k else packed, scale, offset, antiquant_group_size=group)
    scale, offset = (values(each).repeat_interleave(group or k, 0)[:k] for each in (scale, offset))
    assert_within_weight_only_bound(y, values(x), ((values(codes) + offset) * scale).T)


def test_npu_fp4_and_fp8_weights(device):
    x, weight = randn(4, 64, device=device), torch.randint(-4, 5, (64, 32), device=device).float()
    exponents = torch.randint(124, 130, (2, 32), dtype=torch.uint8, device=device)
    meant = values(weight) * torch.exp2(values(exponents) - 127).repeat_interleave(32, 0)
    for codes in (npu.npu_convert_weight_to_int4pack(weight), weight.to(torch.float8_e4m3fn)):
        y = matmul(x, codes, exponents, antiquant_group_size=32)
        assert_within_weight_only_bound(y, values(x), meant.T)


def test_npu_scales_packed_in_int64(device):
    scale = torch.tensor([1 + 3 * 2**-12, -0.5], device=device)
    words = npu.npu_trans_quant_param(scale, torch.tensor([2.6, -300], device=device))
    assert words.tolist() == [1 << 46 | 3 << 37 | 0x3F800000, 1 << 46 | 256 << 37 | 0xBF000000]
    assert npu.npu_trans_quant_param(scale, round_mode=1).tolist() == [0x40003F802000, 0x4000BF000000]

    x = torch.tensor([[40.0, -300]], device=device).half()
    identity = torch.eye(2, dtype=torch.int8, device=device)
    assert matmul(x, identity, x.new_ones(1), None, words).tolist() == [[43, -106]]
    offset = torch.tensor([[1, 2]], dtype=torch.int32, device=device)
    assert matmul(x, identity, npu.npu_trans_quant_param(scale), offset).tolist() == [[-220, 410]]


def test_npu_casts_from_and_to_its_own_types(device):
    x = torch.tensor([1, 2, -3, 4], dtype=torch.int32, device=device)
    packed = npu.npu_dtype_cast(input=x, dtype=npu.int4, input_dtype=torch.int32)
    assert packed.tolist() == [0x21, 0x4D]
    assert torch.equal(npu.npu_dtype_cast(packed, torch.int32, npu.int4), x)
    codes = torch.tensor([0x09, 0x6E, 0xEF], dtype=torch.uint8, device=device)
    assert npu.npu_dtype_cast(codes, torch.float16, input_dtype=npu.hifloat8).tolist() == [
        1.125,
        32768,
        -torch.inf,
    ]
    with pytest.raises(TypeError, match=r"input_dtype is torch\.float16"):
        npu.npu_dtype_cast(x, torch.float32, torch.float16)


def test_aiter_torch_quantizers_take_both_orders(device):
    x, fp8 = randn(2, 3, 64, device=device), dtypes.fp8
    per_expert = torch.rand(2, 1, 64, device=device)
    smoothed = (x.float() * per_expert).cpu()
    scale = smoothed.abs().amax(-1, keepdim=True) / 100
    for quantize in (aiter.pertoken_quant, aiter.get_torch_quant(QuantType.per_Token)):
        result = quantize(x, None, per_expert, dtypes.bf16, fp8, 100)
        assert_same_results(result, ((smoothed / scale).to(fp8), scale.bfloat16()))

    scale = x.cpu().float().abs().max().reshape(1) / 100
    for quantize in (aiter.per_tensor_quant, aiter.get_torch_quant(QuantType.per_Tensor)):
        result = quantize(x, None, dtypes.fp16, dtypes.i8, 100)
        assert_same_results(result, ((x.cpu().float() / scale).to(torch.int8), scale.half()))
    for kind in (QuantType.per_Tensor, QuantType.per_Token):
        quantize = aiter.get_torch_quant(qType=kind)
        assert_same_results(quantize(x, None, fp8), aiter.get_hip_quant(kind)(x, quant_dtype=fp8))
    with pytest.raises(TypeError, match="pass anything else by keyword"):
        aiter.get_hip_quant(QuantType.per_1x128)(x, None, fp8, 64)


def test_aiter_scale_types_and_rounding(device):
    x, e4m3 = randn(40, 256, device=device), torch.float8_e4m3fn
    plain, e8m0 = nc.Scheme("e4m3", (1, 32)), dtypes.fp8_e8m0
    by_32 = aiter.get_hip_quant(QuantType.per_1x32)
    assert_is(by_32(x, quant_dtype=e4m3), nc.quantize(x, "mxfp8"))
    assert_is(by_32(x, quant_dtype=e4m3, scale_type=dtypes.fp32), nc.quantize(x, plain))
    assert_is(aiter.per_1x32_mx_quant_hip(x, quant_dtype=e4m3), nc.quantize(x, plain))
    assert_is(aiter.per_1x32_mx_quant_hip(x), nc.quantize(x, "mxfp4"))
    shuffled = nc.quantize(x, nc.scheme("mxfp8", scale_layout="tiled_amd"))
    assert_is(by_32(x, None, e4m3, True, None, 1, e8m0), shuffled)
    assert_is(aiter.per_group_quant_hip(x, None, e4m3, 32, True, scale_type=e8m0), shuffled)
    assert_is(aiter.per_group_quant_hip(x, None, e4m3), nc.quantize(x, "fp8_group128"))
    for mode, pow2 in enumerate(("floor", "up", "even")):
        codes, scales = aiter.per_1x32_f4_quant(x.T, pack_dim=0, round_mode=mode)
        assert_is((codes.view(torch.uint8).T, scales.T), nc.quantize(x, nc.scheme("mxfp4", pow2=pow2)))
    assert_is(aiter.per_1x32_f4_quant_hip(x), nc.quantize(x, "mxfp4"))
    assert aiter.per_1x32_f4_quant(x.view(2, 20, 256))[1].shape == (40, 8)
    with pytest.raises(ValueError, match="round_mode is 3"):
        aiter.per_1x32_f4_quant(x, round_mode=3)
    with pytest.raises(ValueError, match="with e8m0 scales"):
        aiter.per_1x32_mx_quant_hip(x, quant_dtype=e4m3, shuffle=True)


@pytest.mark.parametrize(("width", "transposed"), [(256, False), (256, True), (64, False), (64, True)])
def test_aiter_writes_the_counted_rows_of_its_buffers(device, width, transposed):
    x, two = randn(6, 256, device=device), torch.tensor([2], dtype=dtypes.i32, device=device)
    out, scales = torch.zeros_like(x, dtype=dtypes.i8), torch.zeros(6, 256 // width, device=device)
    aiter.dynamic_per_token_scaled_quant(out, x.view(-1, width), scales, None, transposed, two, 2)
    codes, expected = aiter.per_group_quant_hip(x, group_size=width)
    codes[4:], expected[4:] = 0, 0
    assert_same_results((out, scales.view(-1, 6).T if transposed else scales), (codes, expected))
    assert torch.equal(aiter.per_token_quant_hip(x, None, dtypes.i8, two, 3)[0], aiter.pertoken_quant(x)[0])
    with pytest.raises(ValueError, match="must be contiguous"):
        aiter.dynamic_per_token_scaled_quant(out, x, torch.zeros(12, device=device)[::2])
    with pytest.raises(ValueError, match="must fill those of out"):
        aiter.dynamic_per_token_scaled_quant(out, x[:3], scales)


def test_aiter_writes_per_tensor_buffers(device):
    x, scale = randn(4, 64, device=device), torch.zeros(1, device=device)
    out = torch.zeros_like(x, dtype=dtypes.fp8)
    aiter.dynamic_per_tensor_quant(out, x, scale)
    assert_same_results((out, scale), aiter.per_tensor_quant_hip(x, quant_dtype=dtypes.fp8))
    aiter.static_per_tensor_quant(out, x, scale.fill_(0.25))
    assert_same_bytes(out, (4 * x).to(dtypes.fp8))


def test_other_spellings_compile_in_one_graph():
    def run(x, weight, scale):
        packed, _ = torch.ops.trtllm.fp4_quantize(x, scale, 16)
        again, _ = trtllm.fp4_quantize(x, globalScale=scale)
        codes, _ = aiter.per_token_quant_hip(x, None, dtypes.i8)
        return packed, again, codes, matmul(x, weight, scale, None, None, None, None, 0, 1)

    inputs = randn(2, 64), torch.ones(64, 8, dtype=torch.int8), torch.ones(1)
    assert_same_results(torch.compile(run, fullgraph=True, backend="aot_eager")(*inputs), run(*inputs))
