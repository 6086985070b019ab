"""Swaps a model's linear layers for quantized ones."""

import fnmatch
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from torch import Tensor, nn

from narrowcast._api import amax
from narrowcast._checks import check_values, describe
from narrowcast._module import Linear, check_schemes, float_weight, is_conv1d
from narrowcast._scheme import Scheme, as_scheme

Model = TypeVar("Model", bound=nn.Module)
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def quantize_model(
    model: Model,
    weights: str | Scheme,
    activations: str | Scheme | None = None,
    skip: str | Iterable[str] = ("lm_head",),
) -> Model:
    """Replaces each `nn.Linear` and `Conv1D` in `model` by a `narrowcast.Linear`, and returns `model`.

    Args:
        activations: how each layer quantizes its input. Without it the layers are weight-only.
        skip: modules to leave, with all inside them: whole parts of their dotted names, with * and ?.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {describe(model)}; it must be an nn.Module")
    check_schemes(as_scheme(weights), None if activations is None else as_scheme(activations))
    # A layer that has several names stays one layer.
    aliases: dict[int, list[str]] = {}
    for name in layers_to_quantize(model, skip):
        aliases.setdefault(id(model.get_submodule(name)), []).append(name)
    if not aliases:
        raise ValueError(
            "the model holds no nn.Linear or Conv1D that is not skipped and has the usual forward; "
            "for a lone layer or a subclass use Linear.from_float"
        )
    # All of them first, so that a refusal leaves the model as it was.
    for name, *_ in aliases.values():
        finite_amax(f"{name}.weight", float_weight(model.get_submodule(name)))
    for names in aliases.values():
        layer = Linear.from_float(model.get_submodule(names[0]), weights, activations)
        for name in names:
            model.set_submodule(name, layer.train(model.training))
    return model


def linear_layers(model: nn.Module) -> Iterator[str]:
    for name, module in model.named_modules(remove_duplicate=False):
        if name and (isinstance(module, nn.Linear) or is_conv1d(module)):
            yield name


def layers_to_quantize(
    model: nn.Module, skip: str | Iterable[str], other_names: Mapping[str, str] | None = None
) -> Iterator[str]:
    """A pattern may also match a layer's other name."""
    names = {name: (name, (other_names or {}).get(name, name)) for name in linear_layers(model)}
    skipped: set[str] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matched = [
            name
            for name, both in names.items()
            if any(fnmatch.fnmatchcase(f".{each}.", f"*.{pattern}.*") for each in both)
        ]
        # The default, which many models lack.
        if not matched and pattern != "lm_head":
            warnings.warn(f"skip holds {pattern!r}, which matches no linear layer", stacklevel=3)
        skipped.update(matched)
    for name in names:
        layer = model.get_submodule(name)
        parent = model.get_submodule(name.rpartition(".")[0])
        # Attention reads its projection's weight itself, and a subclass may compute anything.
        plain = is_conv1d(layer) or type(layer).forward is nn.Linear.forward
        if plain and not (
            name in skipped or isinstance(parent, nn.MultiheadAttention) or _routes(model, name)
        ):
            yield name


def _routes(model: nn.Module, name: str) -> bool:
    """Whether the layer chooses among experts, where a small error changes the choice."""
    parts = name.split(".")
    return any(
        part in _ROUTERS and hasattr(model.get_submodule(".".join(parts[:index])), "experts")
        for index, part in enumerate(parts)
    )


def finite_amax(name: str, weight: Tensor) -> Tensor:
    """Refuses a weight that cannot be quantized."""
    check_values(name, weight)
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device; load the weights first, with no offloading")
    if not (largest := amax(weight)).isfinite():
        held = "NaN" if largest.isnan() else "infinity"
        raise ValueError(f"{name} holds {held}, and cannot be quantized; repair or skip that layer")
    return largest
