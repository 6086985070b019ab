"""A layer's random operands, and the other libraries' matmuls on them."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._tools import timing
from narrowcast._tools.bench.vllm_weights import for_marlin, marlin_type, utilities, vllm
from narrowcast._tools.product_reference import ProductReference


class Contender(NamedTuple):
    call: Callable[[int], Tensor]
    reference: ProductReference  # of the operands as this contender quantized them


class Layer:
    def __init__(self, m: int, n: int, k: int, device: torch.device | str = "cuda") -> None:
        self.shape = m, n, k
        self.x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
        self.w, self.up = torch.randn(2, n, k, dtype=torch.bfloat16, device=device) * k**-0.5
        self.bias = torch.randn(n, dtype=torch.bfloat16, device=device)
        self.out_scale = torch.tensor([1 / 16], device=device)

    def activations(self, scheme: str | nc.Scheme | None) -> timing.Rotation:
        return timing.Rotation(self.x if scheme is None else nc.quantize(self.x, scheme))

    def weights(self, scheme: str, *, up: bool = False, prepacked: bool = False) -> timing.Rotation:
        w = nc.quantize(self.up if up else self.w, scheme)
        return timing.Rotation(nc.prepack(w) if prepacked else w)

    def outputs(self, dtype: torch.dtype, width: int = 1) -> timing.Rotation:
        return timing.Rotation(self.x.new_empty(self.shape[0], width * self.shape[1], dtype=dtype))

    def gated_reference(
        self, a: nc.Quantized, weights: Sequence[nc.Quantized], rounded_to: torch.dtype | None = None
    ) -> ProductReference:
        out_scale = self.out_scale.item()
        return ProductReference(a, weights, activation="silu", out_scale=out_scale, rounded_to=rounded_to)


def _scaled_mm_call(a: timing.Rotation, w: timing.Rotation, out: timing.Rotation) -> Callable[[int], Tensor]:
    return lambda i: torch._scaled_mm(
        a[i].data, w[i].data.T, a[i].scale, w[i].scale, out_dtype=torch.bfloat16, out=out[i]
    )


def _scaled_mm(layer: Layer) -> Contender:
    a, w = layer.activations("fp8_tensor"), layer.weights("fp8_tensor")
    call = _scaled_mm_call(a, w, layer.outputs(torch.bfloat16))
    return Contender(call, ProductReference(a[0], [w[0]], rounded_to=torch.bfloat16))


def _gate(both: Tensor, scale: Tensor) -> Tensor:
    gate, up = both.float().chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def _scaled_mm_and_gate(layer: Layer) -> Contender:
    a, both = layer.activations("fp8_tensor"), nc.quantize(torch.cat([layer.w, layer.up]), "fp8_tensor")
    product = _scaled_mm_call(a, timing.Rotation(both), layer.outputs(torch.bfloat16, 2))
    torch.compiler.reset()
    gate = torch.compile(_gate, fullgraph=True, dynamic=False)
    reference = layer.gated_reference(a[0], both.chunk(2), torch.bfloat16)
    return Contender(lambda i: gate(product(i), layer.out_scale), reference)


def _bf16(layer: Layer) -> Contender:
    x, w, out = layer.activations(None), timing.Rotation(layer.w), layer.outputs(torch.bfloat16)
    return Contender(lambda i: torch.mm(x[i], w[i].T, out=out[i]), ProductReference(layer.x, [layer.w]))


YARDSTICKS: dict[str, Callable[[Layer], Contender]] = {
    "bf16": _bf16,
    "_scaled_mm": _scaled_mm,
    "_scaled_mm and gate": _scaled_mm_and_gate,
}


def _deep_gemm(layer: Layer) -> Contender:
    library: Any = importlib.import_module("deep_gemm")
    a = layer.activations(nc.scheme("fp8_group128", scale_layout="column_major_aligned"))
    w, out = layer.weights("fp8_block128"), layer.outputs(torch.bfloat16)

    def call(i: int) -> Tensor:
        result: Tensor = out[i]
        library.fp8_gemm_nt((a[i].data, a[i].scale), (w[i].data, w[i].scale), result)
        return result

    return Contender(call, ProductReference(a[0], [w[0]]))


def _int4pack(layer: Layer) -> Contender:
    q = nc.quantize(layer.w, "int4_group128")
    # It takes code + 8, with the first of two in the high nibble.
    codes = torch._convert_weight_to_int4pack((q.data << 4 | q.data >> 4) ^ 0x88, 8)
    terms = torch.stack([q.scale.T, torch.zeros_like(q.scale.T)], -1).bfloat16().contiguous()
    x, w = layer.activations(None), timing.Rotation((codes, terms))
    return Contender(
        lambda i: torch._weight_int4pack_mm(x[i], w[i][0], 128, w[i][1]), ProductReference(layer.x, [q])
    )


def _marlin(of: str, layer: Layer) -> Contender:
    q, multiply = nc.quantize(layer.w, of), vllm("_custom_ops").marlin_gemm
    locks, kind = utilities("marlin_utils").marlin_make_workspace_new(q.device), marlin_type(q.scheme)
    x, w = layer.activations(None), timing.Rotation(for_marlin(q))

    def call(i: int) -> Tensor:
        codes, scales, *more = w[i]
        global_scale = more[0].flatten() if more else None
        result: Tensor = multiply(
            x[i],
            None,
            codes,
            None,
            scales,
            global_scale,
            None,
            locks,
            kind,
            *layer.shape,
            use_fp32_reduce=True,
        )
        return result

    return Contender(call, ProductReference(layer.x, [q]))


def installed(operation: str, layer: Layer) -> dict[str, Contender]:
    peers: list[tuple[str, str, str, Callable[[Layer], Contender]]] = [
        ("fp8_block128", "DeepGEMM", "deep_gemm", _deep_gemm),
        *(
            (f"weights_{of}", "Marlin", "vllm", functools.partial(_marlin, of))
            for of in ("int4_group128", "nvfp4", "mxfp4", "int8_token")
        ),
    ]
    # Its time grows with M: at 1024 rows, one call takes milliseconds.
    if layer.shape[0] <= 128:
        peers.append(("weights_int4_group128", "int4pack", "torch", _int4pack))
    return {
        f"{operation} by {name}": make(layer)
        for of, name, module, make in peers
        if of == operation and importlib.util.find_spec(module)
    }
