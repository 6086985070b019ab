"""What a quantizer's codes and scales must be before its time counts."""

from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._tools.bench.operations import Quantizer
from narrowcast._tools.product_reference import sample
from narrowcast._tools.verify.check import bits

_BAND = 128  # rows, which is the height of the tallest block
_ZERO_POINT_SLACK = 2  # codes, which is 2^-7 of int8's range


def exact_fault(x: Tensor, q: nc.Quantized, options: dict[str, Any], values: Tensor | None) -> str | None:
    """How the first and last rows of `q`, and of any `values` made from it, differ from the CPU's."""
    every, of = torch.arange(len(x), device=x.device), q.scheme
    rows = every[(every < _BAND) | (every >= (len(x) - 1) // _BAND * _BAND)]
    on_cpu = {name: value.cpu() for name, value in options.items() if name != "rows"}
    if (of.block == (-1, -1) or of.two_level) and not {"scale", "global_scale"} & {*options}:
        on_cpu["amax"] = x.abs().amax().float().cpu().view(1)
    expected = nc.quantize(x[rows].cpu(), of, **on_cpu)
    blocks = (rows // (of.block[0] if of.block[0] > 0 else len(x))).unique()
    parts = {
        "codes": (q.data, rows, expected.data),
        "scales": (q.scale, blocks, expected.scale),
        "zero points": (q.zero_point, blocks, expected.zero_point),
        "global scales": (q.global_scale, rows[:1], expected.global_scale),
        "values": (values, rows, None if values is None else nc.dequantize(expected, values.dtype)),
    }
    for name, (actual, places, right) in parts.items():
        if actual is None or right is None:
            continue
        if wrong := int((bits(actual)[places].cpu() != bits(right)).sum()):
            return f"{wrong} of {right.numel()} sampled {name} are not the reference's"
    return None


def _values(operation: Quantizer, x: Tensor, weight: Tensor) -> Tensor:
    if operation.prefix == "rms_norm":
        return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)
    if operation.prefix == "silu":
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up
    return x


def _outside(actual: Tensor, ends: list[Tensor]) -> int:
    actual, first, second = actual.float(), ends[0].float(), ends[1].float()
    return int((~((torch.minimum(first, second) <= actual) & (actual <= torch.maximum(first, second)))).sum())


class QuantizerReference:
    """Brackets a sample of rows by what the CPU reference makes of slightly smaller and larger values.

    That admits the other side of a tie, which a reciprocal can give, and no other code or scale.
    """

    def __init__(self, operation: Quantizer, x: Tensor, weight: Tensor, options: dict[str, Any]) -> None:
        self._scheme, self._height = nc.scheme(operation.scheme, scale_layout="row_major"), len(x)
        # The row with the largest value sets a per-tensor scale.
        self._rows = torch.cat([sample(len(x), x.device), x.abs().amax(1).argmax(0, keepdim=True)])
        y = _values(operation, x[self._rows].cpu().float(), weight.cpu().float())
        # A fused operation may round its values to bfloat16, and be a unit in the last place off.
        slack = 2**-6 if operation.fused else 2**-20
        self._ends = [y * (1 - slack), y * (1 + slack)]
        self._given = {name: value.cpu() for name, value in options.items()}
        self._expected = self._quantized()

    def _quantized(self, **found: Any) -> list[nc.Quantized]:
        return [nc.quantize(y, self._scheme, **self._given | found) for y in self._ends]

    def _sampled(self, tensor: Tensor, like: Tensor) -> Tensor:
        """Peers shape their results as they please, and some keep one-byte floats as bytes."""
        if like.dim() == 1:
            return tensor.cpu().reshape(1)
        rows = tensor.flatten().view(torch.uint8).view(self._height, -1)[self._rows]
        return rows.cpu().view(like.dtype)

    def fault(self, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> str | None:
        """What is wrong with a result, if anything."""
        like = self._expected[0]
        codes, scales = self._sampled(codes, like.data), self._sampled(scales, like.scale)
        if (codes.shape, scales.shape) != (like.data.shape, like.scale.shape):
            return "its codes or scales have another size"
        if wrong := _outside(scales, [q.scale for q in self._expected]):
            return f"{wrong} of {scales.numel()} sampled scales are not the reference's"
        if zero_points is not None and like.zero_point is not None:
            zero_points = self._sampled(zero_points, like.zero_point)
            if wrong := _outside(
                zero_points, [like.zero_point - _ZERO_POINT_SLACK, like.zero_point + _ZERO_POINT_SLACK]
            ):
                return f"{wrong} of {zero_points.numel()} sampled zero points are not the reference's"
        q = nc.Quantized(
            codes,
            scales,
            self._scheme,
            zero_point=zero_points,
            global_scale=like.global_scale,
            columns=like.shape[1],
        )
        values, ends = nc.dequantize(q), self._quantized(scale=scales, zero_point=zero_points)
        if wrong := _outside(values, [nc.dequantize(each) for each in ends]):
            return f"{wrong} of {values.numel()} sampled codes are not the reference's"
        return None
