"""The methods by which vLLM's layers run narrowcast's."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import narrowcast as nc
from narrowcast._vllm import internals, parameters
from narrowcast._vllm.parameters import Format


def tensors_of(layer: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    named = layer.named_parameters(recurse=False)
    return {name.removeprefix(prefix): each for name, each in named if name.startswith(prefix)}


def read_linear(format: Format, layer: Any) -> list[nc.Linear]:
    """More than one only where the joined projections of an NVFP4 layer differ in their global scales."""
    widths, k = internals.sizes_of(layer)
    rows = [slice(*bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(widths)])]
    joined = parameters.read(tensors_of(layer), format, rows, k)
    if joined.global_scales is None or len(joined.global_scales.unique()) == 1:
        rows = [slice(0, sum(widths))]
    weights = [joined.rows(each, index, layer.params_dtype) for index, each in enumerate(rows)]
    inputs: Any = {"input_scale": joined.input_scale, "input_order": joined.order}
    inputs["batch_invariant"] = internals.is_batch_invariant()
    return [nc.Linear(each, None, joined.activations, **inputs) for each in weights]


def read_experts(format: Format, layer: Any) -> list[nc.Experts]:
    hidden, intermediate = internals.expert_sizes_of(layer)
    rows = _projection_rows(layer)
    first = parameters.read(tensors_of(layer, "w13_"), format, rows, hidden)
    second = parameters.read(tensors_of(layer, "w2_"), format, [slice(0, hidden)], intermediate)
    weights = [first.rows(each, index, layer.params_dtype) for index, each in enumerate(rows)]
    weights.append(second.rows(slice(0, hidden), 0, layer.params_dtype))
    scales = {"input_scale": first.input_scale, "down_input_scale": second.input_scale}
    return [_experts(layer, weights, first.activations, **scales)]


def quantize_linear(weights: str, activations: str | None, layer: Any) -> list[nc.Linear]:
    invariant = internals.is_batch_invariant()
    inputs = _within_a_token(activations) if invariant else activations
    return [nc.Linear(nc.quantize(layer.weight.data, weights), None, inputs, batch_invariant=invariant)]


def quantize_experts(weights: str, activations: str | None, layer: Any) -> list[nc.Experts]:
    floats = [*(layer.w13_weight.data[:, rows] for rows in _projection_rows(layer)), layer.w2_weight.data]
    stacks = [nc.stack([nc.quantize(matrix, weights) for matrix in each]) for each in floats]
    return [_experts(layer, stacks, _within_a_token(activations))]


def _within_a_token(activations: str | None) -> nc.Scheme | None:
    """A scale for several tokens would let one change another's result."""
    if activations is None:
        return None
    of = nc.scheme(activations)
    return nc.scheme(of, block=(1, of.block[1]), scale_format="bf16" if of.two_level else of.scale_format)


def _projection_rows(layer: Any) -> list[slice]:
    """Those of w13 that are the gate's, if there is one, and up's."""
    size = internals.expert_sizes_of(layer)[1]
    _, gated, alternating = internals.nonlinearity_of(layer)
    if alternating:
        return [slice(0, 2 * size, 2), slice(1, 2 * size, 2)]
    return [slice(0, size), slice(size, 2 * size)][: 1 + gated]


def _experts(
    layer: Any, weights: list[nc.Quantized], activations: nc.Scheme | str | None, **options: Any
) -> nc.Experts:
    *gate, up, down = weights
    if (bias := tensors_of(layer).get("w13_bias")) is not None:
        rows = reversed(_projection_rows(layer))
        options |= {name: bias[:, each] for name, each in zip(("bias_up", "bias_gate"), rows, strict=False)}
        options["bias_down"] = layer.w2_bias
    nonlinearity = internals.nonlinearity_of(layer)[0]
    options["batch_invariant"] = internals.is_batch_invariant()
    return nc.Experts(
        gate[0] if gate else None, up, down, nonlinearity=nonlinearity, activations=activations, **options
    )


class Method:
    """It keeps narrowcast's layers out of vLLM's model, whose reloading would take their buffers away."""

    _rank: int  # of a weight

    def __init__(self, make: Callable[[Any], list[Any]]) -> None:
        self._make = make
        self.layers: list[Any] = []

    def _sources(self, layer: nn.Module) -> list[Tensor]:
        """The parameters that narrowcast's layers are made from."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """vLLM calls it again for weights that it has reloaded, and also for some that are done."""
        if all(each.numel() for each in self._sources(layer)):
            self.hold(layer, self._make(layer))

    @torch.inference_mode()
    def hold(self, layer: nn.Module, layers: list[Any]) -> None:
        """Each weight is held once: parameters are emptied unless the layers share their memory."""
        fresh = _held(layers)
        if not self.layers:
            self.layers = layers
        elif [each.shape for each in fresh] != [each.shape for each in _held(self.layers)]:
            raise ValueError(
                "the reloaded q, k and v, or gate and up, must share scales as the first ones did"
            )
        # In place, since captured graphs hold the addresses.
        for old, new in zip(_held(self.layers), fresh, strict=True):
            if old.data_ptr() != new.data_ptr():
                old.copy_(new)
        shared = {each.untyped_storage().data_ptr() for each in fresh}
        sources = self._sources(layer)
        # With all of them emptied, a write to the parameters fails, and cannot reach only part of a weight.
        if any(each.untyped_storage().data_ptr() not in shared for each in sources):
            # vLLM may load a small one again after a reload, as it does `weight_shape` for q, k and v.
            for each in (each for each in sources if each.dim() >= self._rank):
                each.data = each.data.new_empty(0)


def _held(layers: list[nn.Module]) -> list[Tensor]:
    return [each for layer in layers for each in (*layer.parameters(), *layer.buffers())]


class LinearMethod(Method, internals.LinearMethodBase):  # type: ignore[misc]
    _rank = 2

    def _sources(self, layer: nn.Module) -> list[Tensor]:
        return [each for name, each in tensors_of(layer).items() if name != "bias"]

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("vLLM's own method has made the layer's parameters")

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Any:
        if len(self.layers) == 1:
            return self.layers[0].forward(x, bias)
        y = torch.cat([each.forward(x) for each in self.layers], -1)
        return y if bias is None else y + bias


class ExpertsMethod(Method, internals.FusedMoEMethodBase):  # type: ignore[misc]
    _rank = 3

    def __init__(self, make: Callable[[Any], list[Any]], layer: Any) -> None:
        Method.__init__(self, make)
        internals.FusedMoEMethodBase.__init__(self, layer.moe_config)

    def _sources(self, layer: nn.Module) -> list[Tensor]:
        return [*tensors_of(layer, "w13_").values(), *tensors_of(layer, "w2_").values()]

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("vLLM's own method has made the layer's parameters")

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        """Only vLLM's kernels read one."""

    def apply(
        self,
        layer: nn.Module,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        """vLLM runs any shared experts itself."""
        expert_map, weigh_inputs = internals.routing_of(layer)
        if weigh_inputs:  # vLLM allows it only with one slot for each token
            x, topk_weights = (x * topk_weights).to(x.dtype), torch.ones_like(topk_weights)
        return self.layers[0].forward(x, topk_ids, topk_weights, expert_map=expert_map)
