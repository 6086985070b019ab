"""Finds the importance of each matrix that a conversion quantizes."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from narrowcast._checkpoint.selection import Matrix
from narrowcast._core.scheme import Scheme
from narrowcast._layers.blueprint import Blueprint, projection_names
from narrowcast._layers.importance import checked_importance


def importance_by_matrix(
    importance: Any, of: Scheme, matrices: Mapping[str, Matrix], blueprints: Mapping[str, Blueprint]
) -> dict[str, Tensor]:
    """Under the keys of `matrices`. One may be a linear layer, one expert's projection, or a whole stack."""
    places: dict[str, tuple[str, int | slice]] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for key, matrix in matrices.items():
        name, k = matrix.name, matrix.shape[1]
        part = re.fullmatch(r"(.*)\.(\d+)\.(\w+)", name)
        if part and (blueprint := blueprints.get(part[1])):
            roles = {leaf: role for each in projection_names(blueprint) for role, leaf in each.items()}
            places[key] = f"{part[1]}.{roles[part[3]]}", int(part[2])
        elif blueprint := blueprints.get(matrix.module):
            stack = next(each for each in blueprint.stacks if name.endswith(f".{each.name}"))
            places[key] = f"{matrix.module}.{stack.roles[0]}", slice(None)
        else:
            places[key] = name, slice(None)
        shapes[places[key][0]] = (blueprint.count, k) if blueprint else (k,)
    found = checked_importance(importance, of, shapes)
    return {key: found[name][index] for key, (name, index) in places.items() if name in found}
