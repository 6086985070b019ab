"""Gives a model's experts the form that a state dict has: floats, a layer for each projection, or stacks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast._core.layouts import SCALE_DTYPES
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import Scheme, scheme
from narrowcast._layers.blueprint import Blueprint, Role, projection_names, with_parameters
from narrowcast._layers.linear import Linear
from narrowcast._layers.mixture import Mixture, SeparateExperts, mixture_of
from narrowcast._layers.swap import move_hooks

# For each projection: the schemes of its weight and of its input.
Schemes = Mapping[Role, tuple[Scheme, Scheme | None]]
_SCALE_FORMATS = {dtype: name for name, dtype in SCALE_DTYPES.items()}


@dataclasses.dataclass
class FollowExperts:
    """A parent's hook. Release 0.1 left experts in floats or loaded them one by one, and each form rounds
    in its own way. Pickled models name this class.
    """

    child: str
    blueprint: Blueprint
    schemes: Schemes  # empty if the experts were never quantized

    def __call__(self, parent: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        old, start = getattr(parent, self.child, None), f"{prefix}{self.child}."
        if old is None or (like := next(iter((*old.parameters(), *old.buffers())), None)) is None:
            return
        saved = _Saved(
            self,
            {key.removeprefix(start): state[key] for key in state if key.startswith(start)},
            old,
            like.device,
        )
        try:
            new = saved.module()
        except (KeyError, TypeError, ValueError):  # load_state_dict names the tensors that do not fit
            return
        if new is not None:
            move_hooks(old, new)
            parent.add_module(self.child, new.train(old.training))


class _Saved:
    """One module's share of a state dict."""

    def __init__(
        self, hook: FollowExperts, state: dict[str, Tensor], old: nn.Module, device: torch.device
    ) -> None:
        self._blueprint, self._schemes, self._state = hook.blueprint, hook.schemes, state
        self._old, self._device = old, device
        first = next((each for each in old.modules() if hasattr(each, "weight_codes")), None)
        self._dtype: Any = next(old.parameters()).dtype if first is None else first.dtype
        self._invariant = any(getattr(each, "batch_invariant", False) for each in old.modules())

    def module(self) -> nn.Module | None:
        """None if the present one has that form, or if the state dict has none."""
        blueprint, old = self._blueprint, self._old
        if not isinstance(old, SeparateExperts):
            for names in projection_names(blueprint):
                if any(f"0.{names['up']}.{leaf}" in self._state for leaf in ("weight", "weight_codes")):
                    layers = {
                        role: [self._layer(f"{index}.{name}.", role) for index in range(blueprint.count)]
                        for role, name in names.items()
                    }
                    return SeparateExperts(blueprint, names, layers)
        if not isinstance(old, Mixture) and "down.weight_codes" in self._state:
            return self._mixture()
        if isinstance(old, Mixture | SeparateExperts) and self._state.keys() >= {*blueprint.parameters}:
            return with_parameters(blueprint.module, blueprint.parameters, self._room_for)  # type: ignore[no-any-return]
        return None

    def _room_for(self, _: str, empty: Tensor) -> Tensor:
        return torch.empty_like(empty, dtype=self._dtype, device=self._device)

    def _copy(self, key: str, dtype: torch.dtype | None = None) -> Any:
        return self._state[key].to(self._device, dtype, copy=True) if key in self._state else None

    def _weight(self, start: str, role: Role) -> Quantized:
        """Stacking may have changed the type of the scales, and added zero points."""
        data, scale, *rest = (
            self._copy(f"{start}weight_{part}") for part in ("codes", "scale", "zero_point", "global_scale")
        )
        scale_format = _SCALE_FORMATS[self._state[f"{start}weight_scale"].dtype]
        of = scheme(self._schemes[role][0], scale_format=scale_format, zero_point=rest[0] is not None)
        columns = self._blueprint.shape(role)[1]
        return Quantized(
            data, scale, of, zero_point=rest[0], global_scale=rest[1], columns=columns, dtype=self._dtype
        )

    def _layer(self, start: str, role: Role) -> nn.Module:
        if f"{start}weight_codes" not in self._state:
            n, k = self._blueprint.shape(role)
            options: Any = {
                "bias": f"{start}bias" in self._state,
                "device": self._device,
                "dtype": self._dtype,
            }
            layer: nn.Module = nn.utils.skip_init(nn.Linear, k, n, **options)
            return layer.requires_grad_(False)
        return Linear(
            self._weight(start, role),
            self._copy(f"{start}bias", self._dtype),
            self._schemes[role][1],
            input_scale=self._copy(f"{start}input_scale"),
            input_order=self._copy(f"{start}input_order"),
            batch_invariant=self._invariant,
        )

    def _mixture(self) -> Mixture:
        roles = self._blueprint.roles
        biases = {role: self._copy(f"{role}.bias", self._dtype) for role in roles}
        return mixture_of(
            self._blueprint,
            {role: self._weight(f"{role}.", role) for role in roles},
            {role: bias for role, bias in biases.items() if bias is not None},
            self._schemes["up"][1],
            batch_invariant=self._invariant,
            **{name: self._copy(name) for name in ("input_scale", "down_input_scale", "input_order")},
        )


def follow_state_dicts(model: nn.Module, name: str, blueprint: Blueprint, schemes: Schemes) -> None:
    parent, _, child = name.rpartition(".")
    model.get_submodule(parent).register_load_state_dict_pre_hook(FollowExperts(child, blueprint, schemes))
