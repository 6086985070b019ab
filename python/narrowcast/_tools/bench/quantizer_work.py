"""One quantizer on one shape: its operands, our call, its check and its floor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._core.library import native
from narrowcast._tools import timing
from narrowcast._tools.bench.operations import Quantizer
from narrowcast._tools.bench.quantizer_reference import QuantizerReference, exact_fault

# A static scale puts this many deviations at the largest code.
_REACH = 5
_CODE_MAX = {"e4m3": 448, "int8": 127, "e2m1": 6}


class Work:
    """`shape` is that of the values. `gap` counts the unused values between two rows."""

    def __init__(
        self,
        operation: Quantizer,
        shape: tuple[int, int],
        device: torch.device,
        dtype: torch.dtype = torch.bfloat16,
        gap: int = 0,
    ) -> None:
        m, k = shape
        if operation.prefix == "silu" and k % 2 != 0:
            raise ValueError(f"{operation.name} takes a gate and its values side by side, so K must be even")
        self.operation, self.shape = operation, shape
        like: Any = {"dtype": dtype, "device": device}
        transposed = operation.prefix == "transposed"
        self.x = torch.randn(k, m, **like).T if transposed else torch.randn(m, k + gap, **like)[:, :k]
        self.weight = torch.randn(k, **like)
        self.options = self._options()
        out = nc.Quantized.empty((m, k // 2 if operation.prefix == "silu" else k), operation.scheme, **like)
        if operation.given == "scale":
            out.scale.copy_(self.options["scale"])
        if operation.prefix == "dequantize":
            nc.quantize(self.x, operation.scheme, out=out, **self.options)
        operands = self.x.clone() if operation.prefix == "dequantize" else self.x, out
        self.operands = timing.Rotation(operands)

    def _options(self) -> dict[str, Any]:
        (m, k), device, options = self.shape, self.x.device, {}
        _, scheme, given, prefix = self.operation
        if given != "-":
            largest = _CODE_MAX[scheme.format] * (_CODE_MAX["e4m3"] if given == "global_scale" else 1)
            options[given] = torch.tensor([_REACH / largest], device=device)
        if keyword := {"smoothed": "channel_scale", "searched": "importance"}.get(prefix):
            options[keyword] = 0.25 + 1.5 * torch.rand(k, device=device)
        if prefix == "scattered":
            options["rows"] = torch.arange(m, dtype=torch.int32, device=device)
        return options

    def call(self, index: int) -> None:
        (x, out), scheme, prefix = self.operands[index], self.operation.scheme, self.operation.prefix
        # Peers only read a static scale. Ours would also copy it, unless it lies in the result already.
        options = self.options | ({"scale": out.scale} if "scale" in self.options else {})
        if prefix == "dequantize":
            nc.dequantize(out, out=x)
        elif prefix == "rms_norm":
            nc.rms_norm_quantize(x, self.weight, scheme, out=out, **options)
        elif prefix == "silu":
            nc.gated_quantize(x, scheme, out=out, **options)
        else:
            nc.quantize(x, scheme, out=out, **options)

    @functools.cached_property
    def reference(self) -> QuantizerReference:
        return QuantizerReference(self.operation, self.x, self.weight, self.options)

    def poison(self) -> None:
        """Contenders share their outputs, so an earlier, right result could lie where one writes nothing."""
        x, out = self.operands[0]
        if self.operation.prefix == "dequantize":
            x.fill_(torch.nan)
            return
        for part in (out.data,) if self.operation.given == "scale" else (out.data, out.scale):
            part.view(torch.uint8 if part.itemsize == 1 else part.dtype).fill_(0x55)

    def fault(self) -> str | None:
        """What is wrong with our result, if anything."""
        self.poison()
        self.call(0)
        x, out = self.operands[0]
        q = out.with_layout("row_major")
        if self.operation.fused:
            return self.reference.fault(q.data, q.scale, q.zero_point)
        return exact_fault(self.x, q, self.options, x if self.operation.prefix == "dequantize" else None)

    def floor(self) -> Callable[[int], None]:
        """It moves the values, and a code for each, in units of 16 bytes of values."""
        units = -(-self.x.nbytes // 16)
        code_bytes = 2 * native.formats[self.operation.scheme.format]["bits"] // self.x.itemsize

        def noise(width: int) -> Tensor:
            return self.x.new_empty(units, width // 2, dtype=torch.bfloat16).normal_().view(torch.uint8)

        pairs = timing.Rotation((noise(16), noise(code_bytes)))
        writes_values = self.operation.prefix == "dequantize"
        return lambda index: torch.ops.narrowcast.move_bytes(*pairs[index], writes_values)

    def chain(self, call: Callable[[int], Any]) -> timing.Timed:
        if not self.x.is_cuda:
            return timing.HostChain(call, 1)
        return timing.Chain(call, min(max(2**32 // self.x.nbytes, 4), 128))
