"""A layer's random operands, and the other libraries' matmuls on them."""

import functools
import importlib
import importlib.util
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._tools import timing
from narrowcast._tools.bench.operations import PRODUCTS
from narrowcast._tools.bench.quantizer_peers import compiled
from narrowcast._tools.bench.vllm_weights import (
    for_marlin,
    humming_schemas,
    marlin_type,
    utilities,
    vllm,
    words,
)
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
        # Contenders share these. With many tokens, copies for each would not fit on a card.
        self._inputs: dict[str | nc.Scheme | None, timing.Rotation] = {}
        self._outputs: dict[tuple[torch.dtype, int], timing.Rotation] = {}

    def activations(self, scheme: str | nc.Scheme | None) -> timing.Rotation:
        if scheme not in self._inputs:
            self._inputs[scheme] = timing.Rotation(self.x if scheme is None else nc.quantize(self.x, scheme))
        return self._inputs[scheme]

    def weights(
        self, scheme: str | nc.Scheme, *, up: bool = False, prepacked: bool = False
    ) -> timing.Rotation:
        w = nc.quantize(self.up if up else self.w, scheme)
        return timing.Rotation(nc.prepack(w) if prepacked else w)

    def outputs(self, dtype: torch.dtype, width: int = 1) -> timing.Rotation:
        if (dtype, width) not in self._outputs:
            out = self.x.new_empty(self.shape[0], width * self.shape[1], dtype=dtype)
            self._outputs[dtype, width] = timing.Rotation(out)
        return self._outputs[dtype, width]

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
    gate = compiled(_gate)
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


def _deep_gemm(module: str, layer: Layer) -> Contender:
    library: Any = importlib.import_module(module)
    library.set_pdl(True)
    a = layer.activations(nc.scheme("fp8_group128", scale_layout="column_major_aligned"))
    w, out = layer.weights("fp8_block128"), layer.outputs(torch.bfloat16)

    def call(i: int) -> Tensor:
        result: Tensor = out[i]
        library.fp8_gemm_nt((a[i].data, a[i].scale), (w[i].data, w[i].scale), result)
        return result

    return Contender(call, ProductReference(a[0], [w[0]]))


def _cutlass(operation: str, layer: Layer) -> Contender:
    _, activations, weights, _ = PRODUCTS[operation]
    assert activations is not None
    if activations.block[1] > 0:
        activations = nc.scheme(activations, scale_layout="column_major")
    vllm("_custom_ops")  # registers the operator
    a, w, out = layer.activations(activations), layer.weights(weights), layer.outputs(torch.bfloat16)

    def call(i: int) -> Tensor:
        result: Tensor = out[i]
        torch.ops._C.cutlass_scaled_mm(result, a[i].data, w[i].data.T, a[i].scale, w[i].scale.T, None)
        return result

    # With a scale for each token, it leaves sums of FP8 products in the tensor cores.
    return Contender(call, ProductReference(a[0], [w[0]], fast_accum=operation == "fp8_token"))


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
    x, w, out = layer.activations(None), timing.Rotation(for_marlin(q)), layer.outputs(torch.bfloat16)

    def call(i: int) -> Tensor:
        codes, scales, *more = w[i]
        global_scale = more[0].flatten() if more else None
        result: Tensor = multiply(
            x[i],
            out[i],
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


def _machete(layer: Layer) -> Contender:
    q, ops = nc.quantize(layer.w, "int4_group128"), vllm("_custom_ops")
    kind = marlin_type(q.scheme)
    codes = ops.machete_prepack_B(words(q).T, torch.bfloat16, kind, torch.bfloat16)
    x, w = layer.activations(None), timing.Rotation((codes, q.scale.T.bfloat16().contiguous()))
    return Contender(
        lambda i: ops.machete_mm(x[i], w[i][0], kind, b_group_scales=w[i][1], b_group_size=128),
        ProductReference(layer.x, [q]),
    )


def _humming(operation: str, layer: Layer) -> Contender:
    (m, n, k), (_, activations, weights, _) = layer.shape, PRODUCTS[operation]
    # Its scales have 16 bits at most.
    q = nc.quantize(layer.w, nc.scheme(weights, scale_format="bf16") if weights.format == "int4" else weights)
    forward, layers, tune = (
        importlib.import_module(f"humming.{name}") for name in ("forward", "layer", "tune")
    )
    inputs, schema = humming_schemas(activations, q.scheme)
    with torch.device(q.device):
        held = layers.HummingLayer(n, k, schema, inputs if activations else None, torch_dtype=torch.bfloat16)
    second = {} if q.global_scale is None else {"weight_scale_2": q.global_scale.flatten()}
    held.load_from_tensors({"weight": words(q), "weight_scale": q.scale, **second})
    held.transform()
    # Humming would compile every kernel in its table, so it gets only the one that it would choose.
    table = tune.get_heuristics_config(held.humming_config)
    options = {
        "locks": held.locks,
        "compute_config": json.dumps({"gemm_type": "dense"}),
        "tuning_config": json.dumps([[0, 2**30, config] for low, high, config in table if low < m <= high]),
    }
    x, out = layer.activations(activations), layer.outputs(torch.bfloat16)
    w = timing.Rotation({name: each.data for name, each in held.named_parameters() if "weight" in name})

    def call(i: int) -> Tensor:
        a = {"inputs": x[i].data, "input_scale": x[i].scale} if activations else {"inputs": x[i]}
        result: Tensor = forward.humming_forward(held.humming_config, **a, **w[i], outputs=out[i], **options)
        return result

    # It may leave sums of FP8 products in the tensor cores.
    return Contender(call, ProductReference(x[0], [q], fast_accum=activations is not None))


class Peer(NamedTuple):
    operation: str
    name: str
    package: str
    make: Callable[[Layer], Contender]
    most_rows: float = math.inf


HUMMING = (
    "weights_int4_group128",
    "weights_nvfp4",
    "weights_mxfp4",
    "fp8_mxfp4",
    "fp8_mxfp4_fast",
    "fp8_int4",
)

PEERS = [
    Peer("fp8_block128", "deepgemm", "deep_gemm", functools.partial(_deep_gemm, "deep_gemm")),
    Peer(
        "fp8_block128", "vllm_deepgemm", "vllm", functools.partial(_deep_gemm, "vllm.third_party.deep_gemm")
    ),
    *(
        Peer(name, "cutlass", "vllm", functools.partial(_cutlass, name))
        for name in ("fp8_token", "int8_token", "fp8_block128")
    ),
    Peer("weights_int4_group128", "machete", "vllm", _machete),
    *(Peer(name, "humming", "humming", functools.partial(_humming, name)) for name in HUMMING),
    *(
        Peer(f"weights_{of}", "marlin", "vllm", functools.partial(_marlin, of))
        for of in ("int4_group128", "nvfp4", "mxfp4", "int8_token")
    ),
    # Its time grows with M: at 1024 rows, one call takes milliseconds.
    Peer("weights_int4_group128", "int4pack", "torch", _int4pack, 128),
]
NAMES = list(dict.fromkeys(peer.name for peer in PEERS))


def installed(operation: str, layer: Layer, wanted: Sequence[str]) -> dict[str, Callable[[Layer], Contender]]:
    """Peers take only whole tiles of a weight."""
    m, n, k = layer.shape
    return {
        peer.name: peer.make
        for peer in (PEERS if n % 128 == k % 128 == 0 else [])
        if peer.operation == operation and peer.name in wanted and m <= peer.most_rows
        if importlib.util.find_spec(peer.package)
    }
