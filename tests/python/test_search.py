"""quantize(importance=...)."""

import numpy as np
import pytest
import torch

import narrowcast as nc
import oracle
from helpers import assert_same_quantized, randn, raw, values

SCHEMES = [
    *(of for of in nc.PRESETS.values() if of.block[0] == 1),
    nc.scheme("int8_token", zero_point=True),
    nc.Scheme("int4", (1, -1), "bf16"),
    nc.Scheme("int4", (1, 256), "fp16", code_max=7.5),
    nc.Scheme("int4", (1, 64), rounding="toward_zero", amax_limit=1.5),
    nc.scheme("mxfp4", pow2="even"),
    nc.scheme("fp8_token", format="e5m2"),
]


def importance(*shape, device="cpu"):
    return torch.randn(shape).mul(2).exp().to(device)


def assert_as_the_oracle(x, of, h):
    q = nc.quantize(x, of, importance=h)
    codes, scales, zeros, global_scale, _ = oracle.quantize(
        x.float().cpu().numpy(), of, h.float().cpu().numpy()
    )
    np.testing.assert_array_equal(q.scale.cpu().float().numpy(), scales)
    np.testing.assert_array_equal(raw(q.data).numpy(), oracle.pack(of.format, codes).ravel())
    assert not of.zero_point or (q.zero_point.cpu().numpy() == zeros).all()
    assert not of.two_level or q.global_scale.item() == global_scale


@pytest.mark.parametrize("of", SCHEMES)
def test_it_follows_the_contract(device, of):
    assert_as_the_oracle(randn(2, 601, device=device), of, importance(601, device=device))
    stack = randn(3, 2, 40, device=device, dtype=torch.float32)
    assert_as_the_oracle(stack, of, importance(3, 40, device=device).bfloat16())


@pytest.mark.parametrize("k", [16, 128, 1000])
def test_the_order_of_the_sum_settles_near_ties(device, k):
    """Each candidate clips one value to the same code or better, and those errors drown all the others."""
    x, h = randn(48, k, device=device, dtype=torch.float32), torch.ones(k, device=device)
    x[:, 0], x[:, k // 2], h[0], h[k // 2] = 64, 2.0**-3, 0, 2.0**31 * k / 16
    x[:, 1 : k // 2] *= 4
    assert_as_the_oracle(x, nc.Scheme("int4", (1, -1)), h)


@pytest.mark.parametrize("of", SCHEMES)
def test_no_block_is_worse_than_plain_rounding(device, of):
    x, h = randn(32, 512, device=device), importance(512, device=device)
    searched = nc.quantize(x, of, importance=h)
    plain = nc.quantize(x, of, global_scale=searched.global_scale)
    errors = [
        ((values(q) - values(x)) ** 2 * values(h)).view(32, -1, max(of.block[1], 0) or 512).sum(-1)
        for q in (searched, plain)
    ]
    assert (errors[0] <= errors[1] * (1 + 1e-5)).all()
    # Powers of two only shift FP8's values.
    assert errors[0].sum() < errors[1].sum() or of == nc.PRESETS["mxfp8"]


@pytest.mark.parametrize("bad", [-1.0, -torch.inf, torch.inf, torch.nan])
@pytest.mark.parametrize("preset", ["int4_group32_zp", "mxfp4"])
def test_a_bad_weight_gives_its_blocks_plain_rounding(device, preset, bad):
    x, h = randn(64, 96, device=device), importance(96, device=device)
    good, plain = nc.quantize(x, preset, importance=h).chunk(3, 1), nc.quantize(x, preset).chunk(3, 1)
    h[40] = bad
    pieces = nc.quantize(x, preset, importance=h).chunk(3, 1)
    for actual, expected in zip(pieces, (good[0], plain[1], good[2]), strict=True):
        assert_same_quantized(actual, expected)
    assert not torch.equal(raw(good[1].scale), raw(plain[1].scale))


def test_ties_and_nan_blocks_are_as_in_plain_rounding(device):
    x = randn(4, 64, device=device)
    x[1, 3], x[2] = torch.nan, 0
    for preset in ("int4_group32", "fp8_token"):
        assert_same_quantized(nc.quantize(x, preset, importance=x.new_zeros(64)), nc.quantize(x, preset))


def test_it_takes_out_strides_and_the_compiler(device):
    x, h = randn(128, 16, device=device).T, importance(256, device=device)[::2]
    expected = nc.quantize(x.contiguous(), "int4_group32_zp", importance=h.contiguous())

    def both(x, h, out):
        return nc.quantize(x, out.scheme, importance=h), nc.quantize(x, out.scheme, importance=h, out=out)

    for function in (both, torch.compile(both, fullgraph=True, backend="aot_eager")):
        for q in function(x, h, nc.Quantized.empty(x.shape, "int4_group32_zp", device=device)):
            assert_same_quantized(q, expected)


@pytest.mark.parametrize(
    ("shape", "preset", "options", "message"),
    [
        ((63,), "nvfp4", {}, r"importance has shape \[63\]; it must have shape \[64\] or \[3, 64\]"),
        ((2, 64), "nvfp4", {}, "importance has shape"),
        ((3, 2, 64), "nvfp4", {}, "importance has shape"),
        ((), "nvfp4", {}, "importance has shape"),
        ((64,), "fp8_tensor", {}, "a scale for each row or group"),
        ((64,), "fp8_block128", {}, "a scale for each row or group"),
        ((64,), "fp8_token", {"scale": torch.ones(3, 2, 1)}, "takes no scale or amax"),
        ((64,), "fp8_token", {"amax": torch.ones(3, 2, 1)}, "takes no scale or amax"),
    ],
)
def test_refusals(shape, preset, options, message):
    with pytest.raises(ValueError, match=message):
        nc.quantize(randn(3, 2, 64), preset, importance=torch.ones(shape), **options)
