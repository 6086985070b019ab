"""Other libraries' layers of experts, on our codes and scales. The calls are those of vLLM 0.36."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._tools.bench.expert_weights import Forward, Weights
from narrowcast._tools.bench.operations import EXPERT_LAYERS
from narrowcast._tools.bench.vllm_weights import (
    for_marlin,
    humming_schemas,
    marlin_type,
    utilities,
    vllm,
    words,
)


def _moe(name: str) -> Any:
    return vllm(f"model_executor.layers.fused_moe.{name}")


def _codes_and_scales(q: nc.Quantized) -> tuple[Tensor, Tensor]:
    return q.data, q.scale


def _torch(w: Weights) -> Forward:
    """torch has only the products, so the steps around them are ours."""
    first, second = w.stacks(lambda q: (q.data, q.scale.flatten()))

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        segments: Any = nc.sort_by_expert(ids, w.experts)
        ends = segments.starts + segments.counts

        def product(codes: Tensor, scales: Tensor, weight: list[Tensor]) -> Tensor:
            return torch._scaled_grouped_mm(
                codes, weight[0].mT, scales.flatten(), weight[1], ends, out_dtype=torch.bfloat16
            )

        a = nc.quantize(x, "fp8_token")
        rows = a.data.view(torch.int64).index_select(0, segments.sources).view(a.data.dtype)
        hidden = nc.gated_quantize(
            product(rows, a.scale.index_select(0, segments.sources), first), "fp8_token"
        )
        return nc.combine(product(hidden.data, hidden.scale, second), segments, weights)

    return forward


def _layer_config(w: Weights) -> Any:
    config = _moe("config")
    return config.FusedMoEConfig(
        **dict.fromkeys(("num_experts", "num_local_experts", "num_logical_experts"), w.experts),
        experts_per_token=w.k,
        hidden_dim=w.hidden,
        intermediate_size=w.intermediate,
        activation=_moe("activation").MoEActivation.SILU,
        device=w.device,
        routing_method=config.RoutingMethodType.TopK,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
    )


def _on_one_rank(w: Weights, experts: Any, first: Tensor, second: Tensor) -> Forward:
    """Puts vLLM's steps before and after the experts."""
    workspaces = vllm("v1.worker.workspace")
    if not workspaces.is_workspace_manager_initialized():
        workspaces.init_workspace_manager(w.device)
    steps = _moe("prepare_finalize").MoEPrepareAndFinalizeNoDPEPModular()
    apply: Callable[..., Tensor] = functools.partial(
        _moe("modular_kernel").FusedMoEKernel(steps, experts).apply,
        w1=first,
        w2=second,
        activation=experts.moe_config.activation,
        global_num_experts=w.experts,
        expert_map=None,
        apply_router_weight_on_input=False,
    )
    return lambda x, ids, weights: apply(x, topk_ids=ids, topk_weights=weights)


def _eight_bit(module: str, name: str, w: Weights) -> Forward:
    (first, first_scales), (second, second_scales) = w.stacks(_codes_and_scales)
    config = _moe("config")
    make = (
        config.int8_w8a8_moe_quant_config if first.dtype == torch.int8 else config.fp8_w8a8_moe_quant_config
    )
    blocks: dict[str, Any] = {"per_act_token_quant": True, "per_out_ch_quant": True}
    if w.operation == "fp8_block128":
        blocks = {"block_shape": [128, 128]}
    scales = make(first_scales, second_scales, a1_scale=None, a2_scale=None, **blocks)
    return _on_one_rank(w, getattr(_moe(f"experts.{module}"), name)(_layer_config(w), scales), first, second)


def _marlin(w: Weights) -> Forward:
    first, second = w.stacks(for_marlin)
    options = {
        "quant_type_id": marlin_type(w.distinct[0].up.scheme).id,
        "workspace": utilities("marlin_utils").marlin_make_workspace_new(w.device, 4),
    }
    if w.operation == "weights_nvfp4":
        options |= {"global_scale1": first[2].flatten(), "global_scale2": second[2].flatten()}
    layer, add_slots = _moe("experts.marlin_moe").fused_marlin_moe, vllm("_custom_ops").moe_sum

    def add(slots: Tensor, out: Tensor, *_: Any) -> Tensor:
        """vLLM's own layer uses this kernel, where the bare function would use torch's sum."""
        add_slots(slots, out)
        return out

    apply: Callable[..., Tensor] = functools.partial(layer, moe_sum=add, **options)
    return lambda x, ids, weights: apply(
        x, first[0], second[0], None, None, first[1], second[1], weights, ids
    )


def _humming_layer(w: Weights) -> Any:
    """A module that holds the weights under vLLM's names, in Humming's order."""
    layer: Any = torch.nn.Module()
    layer.moe_config, layer.params_dtype = _layer_config(w), torch.bfloat16
    stacks = w.stacks(lambda q: [words(q), q.scale, *([] if q.global_scale is None else [q.global_scale])])
    for prefix, parts in zip(("w13", "w2"), stacks, strict=True):
        for name, part in zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=False):
            shaped = part.flatten() if name == "weight_scale_2" else part
            setattr(layer, f"{prefix}_{name}", torch.nn.Parameter(shaped, requires_grad=False))
    inputs, weights = humming_schemas(*EXPERT_LAYERS[w.operation][1:3])
    utilities("humming.moe").convert_to_humming_moe_kernel_format(
        layer,
        weight_schema=weights,
        input_schema=inputs,
        allow_input_schema_fallback=False,
    )
    return layer


def _humming_experts(name: str, w: Weights) -> tuple[Any, Forward]:
    layer, contexts = _humming_layer(w), vllm("forward_context")
    scales = utilities("humming.moe").get_humming_moe_quant_config(layer)
    experts = getattr(_moe("experts.fused_humming_moe"), name)(layer.moe_config, scales)
    apply = _on_one_rank(w, experts, layer.w13_weight, layer.w2_weight)
    context = contexts.ForwardContext(no_compile_layers={}, attn_metadata={}, slot_mapping={})

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        # Humming would compile every kernel in its table, so it gets only the one that it would choose.
        for product in ("w13", "w2"):
            table = getattr(experts, f"{product}_tuning_config")
            choice = next(config for low, high, config in table if low < ids.numel() <= high)
            setattr(experts, f"{product}_tuning_config_str", json.dumps([[0, 2**30, choice]]))
        with contexts.override_forward_context(context):
            return apply(x, ids, weights)

    return experts, forward


def _humming(name: str, w: Weights) -> Forward:
    return _humming_experts(name, w)[1]


def _humming_products(w: Weights) -> Forward:
    """Runs the whole layer. In a graph, it only repeats the two products of such a run on the same ids."""
    experts, whole = _humming_experts("HummingIndexedExperts", w)
    multiply, made = experts.humming_forward, {}

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if torch.cuda.is_current_stream_capturing():
            return [product() for product in made[ids.data_ptr()]][-1]
        products = made[ids.data_ptr()] = []

        def noting(name: str, inputs: Tensor, **others: Any) -> Any:
            # The inputs lie in a workspace that other layers overwrite.
            products.append(functools.partial(multiply, name, inputs.clone(), **others))
            return products[-1]()

        experts.humming_forward = noting
        return whole(x, ids, weights)

    return forward


class Peer(NamedTuple):
    packages: tuple[str, ...]
    multiples: dict[str, tuple[int, int]]  # for each operation that it has, what H and I are padded to
    make: Callable[[Weights], Forward]


_BLOCKS = {"fp8_block128": (128, 128)}
_CHANNELS = {"fp8_token": (16, 16)}
_HUMMING = {
    **_BLOCKS,
    "weights_int4_group128": (128, 128),
    "weights_mxfp4": (32, 32),
    "weights_nvfp4": (32, 32),
}
_FP8_BY_4_BITS = dict.fromkeys(("fp8_mxfp4", "fp8_int4"), (128, 128))

# This peer does less than a layer, so it is never the best one.
PRODUCTS_ALONE = "humming_products"

PEERS = {
    "torch": Peer((), _CHANNELS, _torch),
    "triton": Peer(
        ("vllm",),
        {**_BLOCKS, **_CHANNELS, "int8_token": (16, 16)},
        functools.partial(_eight_bit, "triton_moe", "TritonExperts"),
    ),
    "cutlass": Peer(("vllm",), _CHANNELS, functools.partial(_eight_bit, "cutlass_moe", "CutlassExpertsFp8")),
    "deepgemm": Peer(("vllm",), _BLOCKS, functools.partial(_eight_bit, "deep_gemm_moe", "DeepGemmExperts")),
    "marlin": Peer(("vllm",), {name: (256, 128) for name in _HUMMING if name not in _BLOCKS}, _marlin),
    "humming_indexed": Peer(
        ("vllm", "humming"), _HUMMING | _FP8_BY_4_BITS, functools.partial(_humming, "HummingIndexedExperts")
    ),
    "humming_grouped": Peer(
        ("vllm", "humming"), _HUMMING, functools.partial(_humming, "HummingGroupedExperts")
    ),
    PRODUCTS_ALONE: Peer(("vllm", "humming"), {"fp8_mxfp4": (128, 128)}, _humming_products),
}
