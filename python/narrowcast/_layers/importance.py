"""Checks what `calibrate` returned against the layers that are about to be quantized."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from narrowcast._core.checks import check_values, describe
from narrowcast._core.scheme import Scheme, label
from narrowcast._layers.choice import Choice
from narrowcast._layers.linear import float_weight

Importance = Mapping[str, Tensor]


def is_searchable(of: Scheme) -> bool:
    return of.block[0] == 1


def check_searchable(of: Scheme) -> None:
    if not is_searchable(of):
        raise ValueError(
            f"the scales of {label(of)} span rows, and so cannot be searched; "
            "leave the calibration out, or use a scheme with a scale for each row or group"
        )


def input_shapes(choice: Choice) -> dict[str, tuple[int, ...]]:
    """Under the names that `calibrate` gives."""
    shapes: dict[str, tuple[int, ...]] = {
        name: (float_weight(layer).shape[1],) for name, layer in choice.quantized.items()
    }
    for name, blueprint in choice.experts.items():
        shapes |= {f"{name}.{role}": (blueprint.count, blueprint.shape(role)[1]) for role in blueprint.roles}
    return shapes


def checked_importance(importance: Any, of: Scheme, shapes: Mapping[str, tuple[int, ...]]) -> Importance:
    """Empty if `importance` is None."""
    if importance is None:
        return {}
    if not isinstance(importance, Mapping):
        raise TypeError(f"importance is {describe(importance)}; it must be what `calibrate` returns")
    check_searchable(of)
    missing = [name for name in shapes if name not in importance]
    if missing and len(missing) == len(shapes):
        raise ValueError(
            f"importance has none of the layers, such as {missing[0]}; calibrate this very model"
        )
    found = {name: importance[name] for name in shapes if name in importance}
    for name, values in found.items():
        check_values(f"the importance of {name}", values)
        if values.shape != shapes[name]:
            raise ValueError(
                f"the importance of {name} has shape {list(values.shape)}; it must have {list(shapes[name])}"
            )
    if missing:
        others = f" and {len(missing) - 1} more layers" if len(missing) > 1 else ""
        warnings.warn(
            f"calibration did not reach {missing[0]}{others}, which get plain rounding", stacklevel=3
        )
    return found
