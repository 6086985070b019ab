"""docs/numerics.md in NumPy, on ml_dtypes and en_dtypes. It shares nothing with the library."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

F32 = np.float32

# The type, the lowest and highest value, and NaN's code.
FORMATS = {
    "e4m3": (ml_dtypes.float8_e4m3fn, -448, 448, 0x7F),
    "e4m3fnuz": (ml_dtypes.float8_e4m3fnuz, -240, 240, 0x80),
    "e5m2": (ml_dtypes.float8_e5m2, -57344, 57344, 0x7F),
    "int8": (np.int8, -128, 127, 0),
    "int4": (ml_dtypes.int4, -8, 7, 0),
    "e2m1": (ml_dtypes.float4_e2m1fn, -6, 6, 0),
    "hif8": (None, -32768, 32768, 0x80),
}
# The type, and the default min_scale.
SCALES = {
    "fp32": (np.float32, 2.0**-126),
    "bf16": (ml_dtypes.bfloat16, 2.0**-126),
    "fp16": (np.float16, 2.0**-24),
    "e4m3": (ml_dtypes.float8_e4m3fn, 2.0**-9),
    "e8m0": (ml_dtypes.float8_e8m0fnu, 2.0**-127),
}


def dtype_of(format):
    return FORMATS[format][0] or pytest.importorskip("en_dtypes").hifloat8


def encode(format, values):
    """One code to a byte."""
    _, low, high, nan = FORMATS[format]
    bounded = np.clip(np.nan_to_num(values, nan=0), low, high).astype(F32)
    if format.startswith("int"):
        codes = np.rint(bounded).astype(np.int8).view(np.uint8)
    else:
        codes = bounded.astype(dtype_of(format)).view(np.uint8)
    return np.where(np.isnan(values), nan, codes & 0xF if format in ("int4", "e2m1") else codes).astype(
        np.uint8
    )


def decode(format, codes):
    return codes.view(dtype_of(format)).astype(F32)


def pack(format, codes):
    if format not in ("int4", "e2m1"):
        return codes
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return even[..., 0::2] | even[..., 1::2] << 4


def blocks(shape, block):
    """The scales' shape, and an index into x for each scale in row-major order."""
    if block == (-1, -1):
        return (1,), [...]
    steps = [1] * (len(shape) - 1) + [block[1]]
    if block[0] > 1:
        steps[-2] = block[0]
    cuts = [
        [slice(None)] if step == -1 else [slice(i, i + step) for i in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    ]
    return tuple(map(len, cuts)), list(itertools.product(*cuts))


def _floor_log2(value):
    return math.frexp(value)[1] - 1 if value else -1000


def _ceil_log2(value):
    return _floor_log2(value) + (math.frexp(value)[0] > 0.5)


def _power_of_two(scheme, amax, code_max, least, most):
    if scheme.pow2 == "up":
        exponent = _ceil_log2(amax / code_max)
    else:
        if scheme.pow2 == "even" and amax > 0:
            step = 2.0 ** (_floor_log2(amax) - ml_dtypes.finfo(dtype_of(scheme.format)).nmant)
            amax = math.floor(float(amax) / step + 0.5) * step
        exponent = _floor_log2(amax) - _floor_log2(code_max)
    return F32(2.0 ** min(max(exponent, _ceil_log2(least)), _floor_log2(most)))


def _block(part, scheme, global_scale, factor):
    """Its codes, scale, zero point and values, by the scale of its extremes times `factor`. None for NaN."""
    _, low, high, _ = FORMATS[scheme.format]
    scale_type, least = SCALES[scheme.scale_format]
    least, most = F32(scheme.min_scale or least), F32(ml_dtypes.finfo(scale_type).max)
    a, b = part.min(initial=0) * F32(factor), part.max(initial=0) * F32(factor)
    if not np.isfinite([a, b, global_scale, b - a if scheme.zero_point else 0]).all():
        return None
    amax = min(max(-a, b), F32(scheme.amax_limit or np.inf))
    if scheme.zero_point:
        scale = max((b - a) / F32(high - low), least)
    elif scheme.pow2:
        scale = _power_of_two(scheme, abs(amax), _code_max(scheme), least, most)
    else:
        scale = max(amax / _code_max(scheme) / global_scale, least)
    scale = np.asarray(min(scale, most)).astype(scale_type).astype(F32)

    quotients, zero = part / (scale * global_scale), 0
    if scheme.zero_point:
        zero = int(np.clip(np.rint(F32(low) - a / scale), low, high))
        quotients = np.rint(quotients) + F32(zero)
    codes = encode(scheme.format, np.trunc(quotients) if scheme.rounding == "toward_zero" else quotients)
    return codes, scale, zero, (decode(scheme.format, codes) - F32(zero)) * (scale * global_scale)


def _code_max(scheme):
    return F32(scheme.code_max or (15 if scheme.format == "hif8" else FORMATS[scheme.format][2]))


def weighted_error(values, x, importance):
    terms = ((values - x) * (values - x) * importance).ravel()
    sums = np.zeros(32, F32)
    for runs in np.pad(terms, (0, -len(terms) % 256)).reshape(-1, 32, 8):
        for column in runs.T:
            sums += column
    while len(sums) > 1:
        sums = sums[0::2] + sums[1::2]
    return sums[0]


def _searched_block(part, scheme, global_scale, importance):
    best = _block(part, scheme, global_scale, 1)
    if best is None or not (np.isfinite(importance) & (importance >= 0)).all():
        return best
    least = weighted_error(best[3], part, importance)
    for factor in np.arange(31, 8, -1) / 32 if scheme.format.startswith("int") else np.arange(8, 33) / 16:
        tried = _block(part, scheme, global_scale, factor)
        if tried is not None and (error := weighted_error(tried[3], part, importance)) < least:
            best, least = tried, error
    return best


@np.errstate(all="ignore")
def quantize(x, scheme, importance=None):
    """Returns the codes (one to a byte), scales, zero points, global scale, and the values they all mean."""
    global_scale = F32(1)
    if scheme.scale_format == "e4m3" and scheme.pow2 is None:
        tensor_amax = min(np.abs(x).max(initial=0), F32(scheme.amax_limit or np.inf))
        reach = (448 if importance is None else 224) * _code_max(scheme)
        global_scale = max(tensor_amax / reach, F32(2.0**-126)) if np.isfinite(x).all() else F32(np.nan)

    grid, indices = blocks(x.shape, scheme.block)
    codes, values = np.zeros(x.shape, np.uint8), np.full(x.shape, np.nan, F32)
    scales, zeros = np.full(len(indices), np.nan, F32), np.zeros(len(indices), np.int32)
    for i, index in enumerate(indices):
        if importance is None:
            block = _block(x[index], scheme, global_scale, 1)
        else:
            weights = np.broadcast_to(importance[..., None, :], x.shape)[index]
            block = _searched_block(x[index], scheme, global_scale, weights)
        if block is not None:
            codes[index], scales[i], zeros[i], product = block
            values[index] = np.clip(product, np.finfo(F32).min, np.finfo(F32).max)
    return codes, scales.reshape(grid), zeros.reshape(grid), global_scale, values


def _up(a, b):
    return -(-a // b) * b


def offset(layout, r, c, rows, columns):
    return {
        "row_major": r * columns + c,
        "column_major": c * rows + r,
        "column_major_aligned": c * _up(rows, 4) + r,
        "tiled_128x4": r // 128 * 128 * _up(columns, 4)
        + c // 4 * 512
        + r % 32 * 16
        + r % 128 // 32 * 4
        + c % 4,
        "tiled_8x4": r // 8 * 8 * _up(columns, 4) + c // 4 * 32 + r % 8 * 4 + c % 4,
        "tiled_amd": r // 32 * 32 * _up(columns, 8)
        + c // 8 * 256
        + c % 4 * 64
        + r % 16 * 4
        + c % 8 // 4 * 2
        + r % 32 // 16,
    }[layout]
