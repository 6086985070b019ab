"""What a quantizer's codes and scales must be before its time counts."""

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._tools.product_reference import sample

# The operations that are not named for their scheme.
_SCHEMES = {
    "fp8_static": "fp8_tensor",
    "rms_norm_fp8_token": "fp8_token",
    "silu_fp8_group128": "fp8_group128",
}


def _fused_values(operation: str, x: Tensor, weight: Tensor) -> Tensor | None:
    if operation == "rms_norm_fp8_token":
        return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)
    if operation == "silu_fp8_group128":
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up
    return None


def _outside(actual: Tensor, ends: list[Tensor]) -> int:
    actual, first, second = actual.float(), ends[0].float(), ends[1].float()
    return int((~((torch.minimum(first, second) <= actual) & (actual <= torch.maximum(first, second)))).sum())


class QuantizerReference:
    """Brackets a sample of rows by what the CPU reference makes of slightly smaller and larger values.

    That admits the other side of a tie, which a reciprocal can give, and no other code or scale.
    """

    def __init__(self, operation: str, x: Tensor, given: Tensor, weight: Tensor) -> None:
        self._scheme = nc.scheme(_SCHEMES.get(operation, operation))
        self._height = len(x)
        # The row with the largest value sets a per-tensor scale.
        self._rows = torch.cat([sample(len(x), x.device), x.abs().amax(1).argmax(0, keepdim=True)])
        values = x[self._rows].cpu().float()
        fused = _fused_values(operation, values, weight.cpu().float())
        # A fused operation may round its values to bfloat16, and be a unit in the last place off.
        y, slack = (values, 2**-20) if fused is None else (fused, 2**-6)
        self._ends = [y * (1 - slack), y * (1 + slack)]
        self._global_scale = given.cpu() if self._scheme.two_level else None
        static = given.cpu() if operation == "fp8_static" else None
        self._expected = self._quantized(static)

    def _quantized(self, scale: Tensor | None) -> list[nc.Quantized]:
        return [
            nc.quantize(y, self._scheme, scale=scale, global_scale=self._global_scale) for y in self._ends
        ]

    def _sampled(self, tensor: Tensor, like: Tensor) -> Tensor:
        """Peers shape their results as they please, and some keep one-byte floats as bytes."""
        if like.dim() == 1:
            return tensor.cpu().reshape(1)
        rows = tensor.flatten().view(torch.uint8).view(self._height, -1)[self._rows]
        return rows.cpu().view(like.dtype)

    def fault(self, codes: Tensor, scales: Tensor) -> str | None:
        """What is wrong with a result, if anything."""
        like = self._expected[0]
        codes, scales = self._sampled(codes, like.data), self._sampled(scales, like.scale)
        if (codes.shape, scales.shape) != (like.data.shape, like.scale.shape):
            return "its codes or scales have another size"
        if wrong := _outside(scales, [q.scale for q in self._expected]):
            return f"{wrong} of {scales.numel()} sampled scales are not the reference's"
        values = nc.dequantize(nc.Quantized(codes, scales, self._scheme, global_scale=self._global_scale))
        if wrong := _outside(values, [nc.dequantize(q) for q in self._quantized(scales)]):
            return f"{wrong} of {values.numel()} sampled codes are not the reference's"
        return None
