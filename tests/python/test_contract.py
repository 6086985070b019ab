"""Seeded schemes, shapes and values against the NumPy oracle."""

import random

import numpy as np
import pytest
import torch

import narrowcast as nc
import oracle
from helpers import raw

BLOCKS = [(-1, -1), (1, -1), (1, 16), (1, 32), (1, 64), (1, 128), (1, 256), (128, 128)]
EXTREMES = [0.0, 2.0**-149, 2.0**-126, 65504.0, 3.4e38, float("inf"), float("nan")]


def random_scheme(rng, format):
    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.25 else None

    while True:
        try:
            return nc.Scheme(
                format,
                rng.choice(BLOCKS),
                scale_format=rng.choice(list(oracle.SCALES)),
                pow2=sometimes("up", "floor", "even"),
                code_max=sometimes(2, 5.3, 7.5, 224),
                min_scale=sometimes(1e-10, 2.0**-6, 3),
                amax_limit=sometimes(0.7, 1200),
                rounding=sometimes("toward_zero") or "nearest_even",
                zero_point=rng.random() < 0.5,
            )
        except ValueError:
            continue


def random_values(rng, block):
    rows = rng.choice([1, 129]) if block[0] > 1 else rng.randint(0, 5)
    shape = (*rng.choice([(rows,), (2, rows)]), rng.choice([0, 1, 33, 130, 256, 600]))
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    reach = rng.choice([3, 3, 14 if dtype == torch.float16 else 126])
    x = torch.randn(shape) * 2.0 ** torch.randint(-reach - 8, reach, (*shape[:-1], 1))
    while x.numel() and rng.random() < 0.3:
        x.view(-1)[rng.randrange(x.numel())] = rng.choice(EXTREMES) * rng.choice([1, -1])
    return x.to(dtype)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_quantize_and_dequantize_follow_the_formulas(device, format):
    rng = random.Random(format)
    for _ in range(250):
        scheme = random_scheme(rng, format)
        x = random_values(rng, scheme.block)
        codes, scales, zeros, global_scale, values = oracle.quantize(x.float().numpy(), scheme)
        q = nc.quantize(x.to(device), scheme)
        context = f"{x.dtype} {list(x.shape)} {scheme}"
        np.testing.assert_array_equal(q.scale.cpu().float().numpy(), scales, context, strict=True)
        np.testing.assert_array_equal(raw(q.data), oracle.pack(format, codes).ravel(), context)
        np.testing.assert_array_equal(nc.dequantize(q).cpu().numpy(), values, context, strict=True)
        if scheme.zero_point:
            np.testing.assert_array_equal(q.zero_point.cpu(), zeros, context)
        if scheme.two_level:
            np.testing.assert_array_equal(q.global_scale.cpu(), [global_scale], context)


@pytest.mark.parametrize("block", BLOCKS)
def test_amax_is_the_largest_magnitude(device, block):
    rng = random.Random(1)
    for _ in range(20):
        x = random_values(rng, block)
        grid, indices = oracle.blocks(x.shape, block)
        magnitudes = x.float().abs().numpy()
        expected = np.array([magnitudes[index].max(initial=0) for index in indices], np.float32).reshape(grid)
        np.testing.assert_array_equal(nc.amax(x.to(device), block).cpu().numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("scale_format", "nan"),
    [("fp32", 0x7FC00000), ("bf16", 0x7FC0), ("fp16", 0x7E00), ("e4m3", 0x7F), ("e8m0", 0xFF)],
)
def test_a_nan_scale_has_fixed_bits(device, scale_format, nan):
    q = nc.quantize(
        torch.tensor([1, -float("nan")], device=device), nc.scheme("mxfp8", scale_format=scale_format)
    )
    assert int.from_bytes(bytes(raw(q.scale).tolist()), "little") == nan
