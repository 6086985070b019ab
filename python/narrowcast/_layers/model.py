"""Swaps a model's linear layers and experts for quantized ones."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from narrowcast._core.checks import check_values, describe
from narrowcast._core.pairs import check_batch_invariant
from narrowcast._core.scheme import Scheme, as_scheme
from narrowcast._functions.quantize import amax
from narrowcast._layers.choice import Choice, choose, warn_if_little
from narrowcast._layers.following import follow_state_dicts
from narrowcast._layers.holder import aligned
from narrowcast._layers.importance import Importance, checked_importance, input_shapes
from narrowcast._layers.linear import Linear, float_weight
from narrowcast._layers.mixture import quantize_experts
from narrowcast._layers.sharing import share_inputs
from narrowcast._layers.swap import accept_older_state_dicts, swap_named

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    weights: str | Scheme,
    activations: str | Scheme | None = None,
    skip: str | Iterable[str] = ("lm_head",),
    *,
    batch_invariant: bool = False,
    importance: Importance | None = None,
) -> Model:
    """Replaces each `nn.Linear` and `Conv1D` in `model` by a `narrowcast.Linear`, and returns `model`.

    Experts that are stacked in 3-D parameters become a `narrowcast.Experts`. Layers that the model needs as
    floats stay so; docs/models.md lists them.

    Args:
        activations: how each layer quantizes its input. Without it the layers are weight-only.
        skip: modules to leave, with all inside them: whole parts of their dotted names, with * and ?.
            It replaces the default, so name `lm_head` in it too.
        batch_invariant: as in `linear`, for each layer that is replaced.
        importance: what `calibrate` returned for this model. With it, each block's scale is searched.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {describe(model)}; it must be an nn.Module")
    of, inputs = as_scheme(weights), None if activations is None else as_scheme(activations)
    check_batch_invariant(batch_invariant, inputs)
    choice = choose(model, skip)
    if not choice.quantized and not choice.spared and not choice.experts:
        raise ValueError(
            "the model holds no nn.Linear or Conv1D that is not skipped and has the usual forward; "
            "for a lone layer or a subclass use Linear.from_float"
        )
    # A layer that has several names stays one layer.
    aliases: dict[int, list[str]] = {}
    for name in (*choice.quantized, *choice.experts):
        aliases.setdefault(id(model.get_submodule(name)), []).append(name)
    # All of them first, so that a refusal leaves the model as it was.
    _check_weights(model, choice, [names[0] for names in aliases.values()])
    importance = checked_importance(importance, of, input_shapes(choice))
    warn_if_little(model, choice.modules(model), choice.exempt.values())
    accept_older_state_dicts(model, choice, of, inputs)
    for name, blueprint in choice.experts.items():
        follow_state_dicts(model, name, blueprint, dict.fromkeys(blueprint.roles, (of, inputs)))
    # Each float layer is freed as soon as it is replaced.
    choice.quantized.clear()
    for names in aliases.values():
        layer: Any = model.get_submodule(names[0])
        if (experts := choice.experts.get(names[0])) is not None:
            by_role = {role: importance.get(f"{names[0]}.{role}") for role in experts.roles}
            layer = quantize_experts(layer, experts, of, inputs, by_role, batch_invariant=batch_invariant)
        else:
            layer = Linear.from_float(
                layer, of, inputs, batch_invariant=batch_invariant, importance=importance.get(names[0])
            )
        for name in names:
            swap_named(model, name, layer)
    share_inputs(model)
    return model


def _check_weights(model: nn.Module, choice: Choice, names: list[str]) -> None:
    """A weight on the meta device is to be filled later, unless accelerate holds its values elsewhere."""
    offloads = any(hasattr(each, "_hf_hook") for each in model.modules())
    for name in names:
        layer = model.get_submodule(name)
        if name in choice.experts:
            stacks = [stack.name for stack in choice.experts[name].stacks]
            weights = {each: aligned(layer.get_parameter(each).detach()) for each in stacks}
        else:
            weights = {"weight": float_weight(layer)}
        for leaf, weight in weights.items():
            if weight.is_meta and not offloads:
                check_values(f"{name}.{leaf}", weight)
            else:
                finite_amax(f"{name}.{leaf}", weight)


def finite_amax(name: str, weight: Tensor) -> Tensor:
    """Refuses a weight that cannot be quantized."""
    check_values(name, weight)
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device; load the weights first, with no offloading")
    if not (largest := amax(weight)).isfinite():
        held = "NaN" if largest.isnan() else "infinity"
        raise ValueError(f"{name} holds {held}, and cannot be quantized; repair or skip that layer")
    return largest
