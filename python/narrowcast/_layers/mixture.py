"""The modules that take the place of a model's float experts, and its arguments."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast._core.quantized import Quantized, stacked
from narrowcast._core.scheme import Scheme, scheme
from narrowcast._functions.grouped import grouped_linear
from narrowcast._functions.quantize import quantize
from narrowcast._functions.routing import Segments, combine, sort_by_expert
from narrowcast._layers.blueprint import Blueprint, Role
from narrowcast._layers.calls import autocast, without_backward
from narrowcast._layers.experts import Experts
from narrowcast._layers.holder import aligned
from narrowcast._layers.hosts import enable_saving
from narrowcast._layers.linear import Linear, quantize_weight


class Mixture(Experts):
    """Experts that a model calls with tokens, ids and weights. `mixture_of` makes one."""

    input_order: Tensor | None  # [E, H]: as a Linear's, for each expert's gate and up

    def __init__(
        self, blueprint: Blueprint, weights: Mapping[Role, Quantized], order: Tensor | None, **options: Any
    ) -> None:
        super().__init__(
            weights.get("gate"),
            weights["up"],
            weights["down"],
            nonlinearity=blueprint.nonlinearity,
            **options,
        )
        self.blueprint = blueprint
        self.register_buffer("input_order", order)
        _keep_children(self, blueprint)
        enable_saving()

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any
    ) -> Tensor:
        return Experts.forward(self, hidden_states, top_k_index, top_k_weights, **options)

    def layers(self) -> Iterator[tuple[int, Role, Linear]]:
        """Each expert's projections, on the CPU."""
        for role in self.blueprint.roles:
            projection = getattr(self, role)
            scales = self.down_input_scale if role == "down" else self.input_scale
            scales = None if scales is None else scales.cpu().expand(self.num_experts)
            orders = None if role == "down" or self.input_order is None else self.input_order.cpu()
            biases = None if projection.bias is None else projection.bias.cpu()
            for index, matrix in enumerate(projection.weight.to("cpu")._matrices()):
                bias, scale, order = (
                    None if each is None else each[index].clone() for each in (biases, scales, orders)
                )
                yield (
                    index,
                    role,
                    Linear(matrix, bias, projection.activations, input_scale=scale, input_order=order),
                )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        enable_saving()


class AdaptedMixture(Mixture):
    """For other arguments, or steps that the layer's one operator lacks. None of them waits for the GPU."""

    def forward(self, *args: Tensor, **named: Tensor) -> Tensor:  # type: ignore[override]
        return self.blueprint.answer(self._routed, *self.blueprint.in_order(args, named))

    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.input_order is None and not self.blueprint.normalises:
            return self._products(x, ids, weights)
        # Each slot becomes a token of its own.
        rows = x.repeat_interleave(ids.shape[1], 0)
        experts = ids.flatten().clamp(0, self.num_experts - 1)
        if self.input_order is not None:
            rows = rows.gather(1, self.input_order[experts])
        rows = self._products(rows, ids.reshape(-1, 1), rows.new_ones(len(rows), 1))
        if self.blueprint.normalises:
            rows = self.blueprint.module._apply_post_expert_norm(rows, experts)
        return (torch.unflatten(rows, 0, ids.shape).float() * weights[..., None]).sum(1).to(x.dtype)

    def _products(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.blueprint.nonlinearity is not None:
            return Experts.forward(self, x, ids, weights)
        x = autocast(x)
        segments = sort_by_expert(ids, self.num_experts)
        a = _input_of(self.up, x.detach())
        options = {"out_dtype": x.dtype, "batch_invariant": self.batch_invariant}
        gate = None if self.gate is None else _project(self.gate, a, segments, options)
        inner = self.blueprint.activate(gate, _project(self.up, a, segments, options))
        rows = _project(self.down, _input_of(self.down, inner), segments.without_sources(), options)
        return without_backward(without_backward(combine(rows, segments, weights.detach()), x), weights)


class SeparateExperts(nn.ModuleList):
    """A layer for each projection, for experts too unlike to be stacked. It reads the routing on the host."""

    def __init__(
        self, blueprint: Blueprint, names: Mapping[Role, str], layers: Mapping[Role, list[nn.Module]]
    ) -> None:
        super().__init__(
            nn.ModuleDict({names[role]: layers[role][index] for role in blueprint.roles})
            for index in range(blueprint.count)
        )
        self.blueprint, self.names = blueprint, dict(names)
        _keep_children(self, blueprint)

    def forward(self, *args: Tensor, **named: Tensor) -> Tensor:
        return self.blueprint.answer(self._routed, *self.blueprint.in_order(args, named))

    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        def project(index: int, role: Role, rows: Tensor) -> Any:
            return self[index].get_submodule(self.names[role])(rows)

        return self.blueprint.one_by_one(project, x, ids, weights)


def mixture_of(
    blueprint: Blueprint,
    weights: Mapping[Role, Quantized],
    biases: Mapping[Role, Tensor],
    activations: Scheme | None,
    *,
    input_scale: Tensor | None = None,
    down_input_scale: Tensor | None = None,
    input_order: Tensor | None = None,
    batch_invariant: bool = False,
) -> Mixture:
    """From weights [E, N, K]. Where the activations cannot be as asked, they get the nearest scheme."""
    if blueprint.nonlinearity is None:
        input_scale = down_input_scale = None
    if activations is not None and activations.block[0] != 1 and input_scale is None:
        # A dynamic scale for several tokens would let one of them change another's result.
        activations = scheme(activations, block=(1, activations.block[1]))
    if activations is not None and activations.two_level:
        activations = scheme(activations, scale_format="bf16")
    usual = blueprint.call == "routed" and blueprint.nonlinearity is not None
    extra = blueprint.normalises or blueprint.identities or input_order is not None
    return (Mixture if usual and not extra else AdaptedMixture)(
        blueprint,
        weights,
        input_order,
        **{f"bias_{role}": bias for role, bias in biases.items()},
        activations=activations,
        input_scale=input_scale,
        down_input_scale=down_input_scale,
        batch_invariant=batch_invariant,
    )


def quantize_stack(weight: Tensor, of: Scheme, importance: Tensor | None = None) -> Quantized:
    """[E, N, K], with the bytes that each matrix would get alone."""
    weight, of = aligned(weight), scheme(of, scale_layout="row_major")
    if of.block == (-1, -1) or of.two_level:
        rows = [None] * len(weight) if importance is None else importance
        return stacked(
            [quantize_weight(matrix, of, row) for matrix, row in zip(weight, rows, strict=True)], "row_major"
        )
    return quantize_weight(weight, of, importance)


def quantize_experts(
    module: nn.Module,
    blueprint: Blueprint,
    weights: Scheme,
    activations: Scheme | None,
    importance: Mapping[Role, Tensor | None],
    *,
    batch_invariant: bool,
) -> Mixture:
    stacks = {
        role: quantize_stack(weight, weights, importance[role])
        for role, weight in blueprint.weights(module).items()
    }
    return mixture_of(
        blueprint, stacks, blueprint.biases(module), activations, batch_invariant=batch_invariant
    )


def _keep_children(module: nn.Module, blueprint: Blueprint) -> None:
    """A norm keeps its place in the state dict. A parent may read the others, such as `act_fn`."""
    for name, child in blueprint.module.named_children():
        if not child.state_dict():
            vars(module)[name] = child
        elif not any(each.startswith(f"{name}.") for each in blueprint.parameters):
            module.add_module(name, child)


def _input_of(projection: Any, x: Tensor) -> Tensor | Quantized:
    if projection.activations is not None:
        return quantize(x, projection._held_activations())
    return x.bfloat16() if x.dtype == torch.float32 else x


def _project(projection: Any, a: Tensor | Quantized, segments: Segments, options: dict[str, Any]) -> Tensor:
    return grouped_linear(a, projection._operand(), segments, projection.bias, **options)
