"""Scheme and Quantized as objects."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from torch.utils import _pytree

import narrowcast as nc
from helpers import assert_same_quantized, randn


def test_a_scheme_is_a_frozen_value():
    scheme = nc.scheme("fp8_group128", scale_layout="column_major")
    assert {scheme: 1}[nc.Scheme("e4m3", [1, 128], scale_layout="column_major")] == 1
    assert dataclasses.replace(scheme, scale_layout="row_major") == nc.PRESETS["fp8_group128"]
    assert [name for name, of in nc.PRESETS.items() if of.zero_point] == [
        "int4_group128_zp",
        "int4_group32_zp",
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        scheme.format = "int8"


def test_packed_codes_keep_an_odd_width(device):
    q = nc.quantize(randn(3, 33, device=device), "int4_group128")
    assert (q.shape, q.data.shape, q.dtype) == ((3, 33), (3, 17), torch.bfloat16)
    assert nc.Quantized(q.data, q.scale, q.scheme).shape == (3, 34)
    assert_same_quantized(nc.Quantized(q.data, q.scale, q.scheme, columns=33), q)


def test_wrapping_takes_bytes_and_copies_nothing_that_fits(device):
    q = nc.quantize(randn(4, 64, device=device), "mxfp4")
    wrapped = nc.Quantized(q.data.view(torch.float4_e2m1fn_x2), q.scale.view(torch.uint8), "mxfp4")
    assert_same_quantized(wrapped, q)
    assert (wrapped.data.data_ptr(), wrapped.scale.data_ptr()) == (q.data.data_ptr(), q.scale.data_ptr())


def test_an_offset_follows_the_scales_into_another_layout(device):
    q = nc.quantize(randn(5, 256, device=device), "int8_group128")
    offset = randn(5, 2, device=device, dtype=torch.float16)
    shifted = nc.Quantized(q.data, q.scale, q.scheme, offset=offset).with_layout("column_major")
    expected = (q.data.float().view(5, 2, 128) + offset.float()[..., None]) * q.scale[..., None]
    assert shifted.offset.stride() == (1, 5)
    assert torch.equal(nc.dequantize(shifted), expected.view(5, 256))


def test_moving_keeps_the_layout(device):
    q = nc.quantize(
        randn(5, 256), nc.scheme("int8_group128", scale_layout="column_major_aligned", zero_point=True)
    )
    moved = q.to(device)
    assert moved.device.type == device.type
    assert moved.scale.stride() == moved.zero_point.stride() == q.to("meta").scale.stride() == (1, 8)
    assert_same_quantized(moved, q)


@pytest.mark.parametrize(
    "scheme",
    [
        nc.scheme("fp8_token"),
        nc.scheme("fp8_block128", scale_format="bf16", code_max=448),
        nc.scheme("mxfp8", scale_layout="tiled_amd"),
        nc.scheme("nvfp4", format="e4m3"),
    ],
)
def test_fnuz_means_the_same_values(device, scheme):
    q = nc.quantize(randn(130, 200, device=device), scheme)
    fnuz = q.to_fnuz()
    assert fnuz.data.dtype == torch.float8_e4m3fnuz
    assert torch.equal(nc.dequantize(fnuz), nc.dequantize(q))


def test_a_scale_too_large_to_double_becomes_nan(device):
    scheme = nc.scheme("fp8_token", scale_format="fp16")
    scales = torch.tensor([32752, 32768], dtype=torch.float16, device=device)
    fnuz = nc.Quantized(torch.zeros(2, 4, dtype=torch.uint8, device=device), scales, scheme).to_fnuz()
    assert fnuz.scale[0].item() == 65504
    assert fnuz.scale[1].isnan()


def test_it_is_a_pytree_of_tensors():
    q = nc.quantize(randn(3, 33), "nvfp4")
    assert [leaf.shape for leaf in _pytree.tree_leaves(q)] == [(3, 17), (3, 3), (1,)]
    assert_same_quantized(_pytree.tree_map(torch.clone, q), q)


@pytest.mark.parametrize(
    "scheme", ["nvfp4", "mxfp8", nc.scheme("int4_group128", scale_layout="column_major", min_scale=0.5)]
)
def test_it_survives_saving_and_copying(scheme):
    q = nc.quantize(randn(3, 133, dtype=torch.float16), scheme)
    file = io.BytesIO()
    torch.save(q, file)
    file.seek(0)
    assert_same_quantized(torch.load(file, weights_only=True), q)
    assert_same_quantized(copy.deepcopy(q), q)
    assert_same_quantized(pickle.loads(pickle.dumps(q)), q)


def test_native_fp8_is_fnuz_on_gfx942_alone(device):
    fnuz = (
        device.type == "cuda"
        and torch.version.hip
        and "gfx942" in torch.cuda.get_device_properties(0).gcnArchName
    )
    assert nc.native_fp8(device) == ("e4m3fnuz" if fnuz else "e4m3")
