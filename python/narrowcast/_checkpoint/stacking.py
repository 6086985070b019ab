"""Makes one module of experts from the parts of their projections."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast._checkpoint.layer import LayerParts
from narrowcast._core import blocks
from narrowcast._core.layouts import FLOAT_DTYPES
from narrowcast._core.quantized import Quantized, assembled, stacked
from narrowcast._core.scheme import Scheme, scheme
from narrowcast._layers.blueprint import Blueprint, Role
from narrowcast._layers.mixture import Mixture, SeparateExperts, mixture_of

# A projection that is left in floats is its weight and its bias.
Part = LayerParts | tuple[Tensor, Tensor | None]


def _rows(weight: Quantized, chosen: slice | Tensor) -> Quantized:
    """Tiles become groups, unless the rows are whole tiles."""
    of, (n, _) = weight.scheme, weight.shape
    tile = of.block[0]
    finer = (1, of.block[1])
    scales = chosen
    if tile > 1 and isinstance(chosen, slice) and chosen.step is None and n % (2 * tile) == 0:
        finer, scales = of.block, slice(chosen.start // tile, chosen.stop // tile)

    def share(part: Tensor | None, index: Any) -> Tensor | None:
        if part is None or part.dim() == 1:
            return part
        # torch cannot index every one-byte float.
        return (part.view(torch.uint8) if part.itemsize == 1 else part)[index].view(part.dtype)

    data, *others = weight._parts()
    if tile > 1 and finer != of.block:
        others = [
            part if part is None or part.dim() == 1 else blocks.refined(part, weight.shape, of.block, finer)
            for part in others
        ]
        of = scheme(of, block=finer)
    parts = [share(data, chosen), *(share(part, scales) for part in others)]
    return assembled(parts, of, weight.dtype, weight._odd)


def _with_rows(part: Any, chosen: slice | Tensor) -> Any:
    weight, bias, *_ = part
    bias = None if bias is None else bias[chosen]
    if isinstance(part, LayerParts):
        return part._replace(weight=_rows(weight, chosen), bias=bias)
    return weight[chosen], bias


def by_role(part: Part, roles: tuple[Role, ...], interleaved: bool) -> dict[Role, Any]:
    """A layer may join the gate and up projections."""
    if len(roles) == 1:
        return {roles[0]: part}
    n = part[0].shape[0]
    chosen = (slice(0, n, 2), slice(1, n, 2)) if interleaved else (slice(0, n // 2), slice(n // 2, n))
    return {role: _with_rows(part, each) for role, each in zip(roles, chosen, strict=True)}


def _common_scheme(parts: Sequence[LayerParts]) -> Scheme | None:
    """One that holds each weight exactly. A reader leaves out zero points that are all 0."""
    schemes = {each.weight.scheme for each in parts}
    if len(schemes) > 1 and {each.weight.scale.dtype for each in parts} <= {*FLOAT_DTYPES}:
        formats = {each.scale_format for each in schemes}
        changes = {
            "zero_point": any(each.zero_point for each in schemes),
            "scale_format": formats.pop() if len(formats) == 1 else "fp32",
        }
        schemes = {scheme(each, **changes) for each in schemes}
    offsets = {getattr(each.weight.offset, "dtype", None) for each in parts}
    return schemes.pop() if len(schemes) == len(offsets) == 1 else None


def _in_scheme(weight: Quantized, of: Scheme) -> Quantized:
    if weight.scheme == of:
        return weight
    data, scale, zero_point, *others = weight._parts()
    if of.zero_point and zero_point is None:
        zero_point = torch.zeros_like(weight.scale, dtype=torch.int32)
    scale = weight.scale.float() if of.scale_format == "fp32" else scale
    return assembled([data, scale, zero_point, *others], of, weight.dtype, weight._odd)


def _stacked(tensors: Sequence[Tensor | None], absent: Any = None) -> Tensor | None:
    """`absent` makes what stands for None, from another of the tensors."""
    if (like := next((each for each in tensors if each is not None), None)) is None:
        return None
    return torch.stack([absent(like) if each is None else each for each in tensors])


def _orders(parts: Sequence[LayerParts]) -> Tensor | None:
    orders = [each.input_order for each in parts]
    return _stacked(orders, lambda like: torch.arange(len(like), device=like.device))


def _static_scales(parts: Sequence[LayerParts], count: int) -> Tensor | None:
    """Gate and up share their input. Where their scales differ, the larger one clips neither's."""
    if any(each.input_scale is None for each in parts):
        return None
    scales: Any = _stacked([each.input_scale for each in parts])
    scales = scales.float().view(-1, count).amax(0)
    # With one scale, a token is quantized once and not for each of its experts.
    result: Tensor = scales[:1] if (scales == scales[0]).all() else scales
    return result


def _fault(parts: Mapping[Role, list[Any]]) -> str | None:
    """Why the experts cannot be stacked."""
    everything = [each for experts in parts.values() for each in experts]
    if not all(isinstance(each, LayerParts) for each in everything):
        return "some are left in floats"
    if any(getattr(each, "input_factors", None) is not None for each in everything):
        return "their inputs have factors of their own"
    if None in (_common_scheme([*parts.get("gate", ()), *parts["up"]]), _common_scheme(parts["down"])):
        return "their schemes differ"
    if "gate" in parts:
        orders = _orders([*parts["gate"], *parts["up"]])
        if orders is not None and not torch.equal(*orders.chunk(2)):
            return "their gate and up projections have their columns in different orders"
    return None


def _mixture(blueprint: Blueprint, parts: dict[Role, list[LayerParts]]) -> Mixture:
    # The down projection's columns are in order once the rows before it have the same one.
    for index, down in enumerate(parts["down"]):
        if down.input_order is not None:
            for role in parts.keys() - {"down"}:
                parts[role][index] = _with_rows(parts[role][index], down.input_order)
    first = [*parts.get("gate", ()), *parts["up"]]
    schemes = dict.fromkeys(parts, _common_scheme(first)) | {"down": _common_scheme(parts["down"])}
    inputs = {each.activations for each in (*first, *parts["down"])}
    if len(inputs) > 1:
        warnings.warn(
            "the activations of some experts' projections have different schemes, so they stay in 16 bits",
            stacklevel=1,
        )
    activations = inputs.pop() if len(inputs) == 1 else None
    scales = [_static_scales(each, blueprint.count) for each in (first, parts["down"])]
    if activations is None or any(each is None for each in scales):
        scales = [None, None]
    order = _orders(parts["up"])
    weights, biases = {}, {}
    for role, experts in parts.items():
        of: Any = schemes[role]
        weights[role] = stacked([_in_scheme(each.weight, of) for each in experts], "row_major")
        if (bias := _stacked([each.bias for each in experts], torch.zeros_like)) is not None:
            biases[role] = bias
    return mixture_of(
        blueprint,
        weights,
        biases,
        activations,
        input_scale=scales[0],
        down_input_scale=scales[1],
        input_order=order,
    )


def _layer(part: Part) -> nn.Module:
    if isinstance(part, LayerParts):
        return part.layer()
    weight, bias = part
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, "meta")
    state = {"weight": weight} | ({} if bias is None else {"bias": bias})
    layer.load_state_dict({name: each.contiguous() for name, each in state.items()}, assign=True)
    return layer.requires_grad_(False)


def module_of(
    name: str,
    blueprint: Blueprint,
    names: Mapping[Role, str],
    parts: dict[Role, list[Any]],
) -> nn.Module:
    if (fault := _fault(parts)) is None:
        return _mixture(blueprint, parts)
    warnings.warn(
        # One warning for all the layers.
        f"{re.sub(r'[0-9]+', '*', name)} has experts that run one by one, since {fault}; "
        "that is slow, and cannot be captured in a graph",
        stacklevel=1,
    )
    layers = {role: [_layer(each) for each in experts] for role, experts in parts.items()}
    return SeparateExperts(blueprint, names, layers)
