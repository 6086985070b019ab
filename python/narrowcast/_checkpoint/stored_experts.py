"""Presents each stored expert's projections to a reader, as the linear layers that they are."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowcast._checkpoint.expert_keys import ExpertKeys, StoredStack
from narrowcast._checkpoint.layer import LayerParts, StoredLayer
from narrowcast._checkpoint.source import Source, Stored, naming
from narrowcast._checkpoint.stacking import by_role, module_of
from narrowcast._core.layouts import FLOAT_DTYPES
from narrowcast._layers.blueprint import Role
from narrowcast._layers.following import Schemes

# What a native checkpoint, and the loader, put in the place of a stack.
GUARD_SHAPE = (1, 1, 1)
_CPU = torch.device("cpu")


@dataclasses.dataclass
class _Slices:
    """A source of one expert's share of each of a stack's tensors."""

    source: Source
    keys: list[str]
    index: int
    count: int
    transposed: bool
    half: int | None  # of the rows, where gate and up were quantized apart and then joined
    whole: dict[str, Tensor]  # safetensors reads all of a tensor for any slice, so the experts share these

    def __post_init__(self) -> None:
        self.folder = self.source.folder
        self.stored = {key: self._header(self.source.stored[key]) for key in self.keys}

    def _header(self, stored: Stored) -> Stored:
        shape = stored.shape[1:] if stored.shape[:1] == (self.count,) else stored.shape
        shape = shape[::-1] if self.transposed and len(shape) == 2 else shape
        if self.half is not None and shape and shape[0] % 2 == 0:
            shape = (shape[0] // 2, *shape[1:])
        return stored._replace(shape=shape)

    def tensor(self, key: str) -> Tensor:
        if key not in self.whole:
            self.whole[key] = self.source.tensor(key)
        tensor = self.whole[key]
        # A tensor with no dimension for the experts serves them all.
        tensor = tensor[self.index] if tensor.shape[:1] == (self.count,) else tensor
        tensor = tensor.T if self.transposed and tensor.dim() == 2 else tensor
        return tensor if tensor.shape == self.stored[key].shape else tensor.chunk(2)[self.half or 0]


class _Piece(NamedTuple):
    expert: int
    roles: tuple[Role, ...]
    layer: StoredLayer
    interleaved: bool


def is_quantized(keys: ExpertKeys, source: Source) -> bool:
    groups = (*keys.singles.values(), *keys.stacks.values())
    return any(StoredLayer(source, keys.name, each, (0, 0), torch.float32).is_quantized() for each in groups)


class StoredExperts:
    """One module's. What is missing is refused at once."""

    def __init__(self, keys: ExpertKeys, source: Source, dtype: torch.dtype) -> None:
        self.blueprint, self.quantized = keys.blueprint, is_quantized(keys, source)
        self._keys, self._source, self._dtype = keys, source, dtype
        self._whole: dict[str, Tensor] = {}
        self._guards: set[str] = set()
        self._transposed: dict[StoredStack, bool] = {}
        self._groups = list(self._singles() if keys.singles else self._stacks())
        for piece in self._pieces():
            stacks = [each for each in self.blueprint.stacks if piece.roles[0] in each.roles]
            if stacks[0].bias and not piece.layer.has("bias"):
                raise ValueError(f"the bias of {piece.layer.names[0]} is missing from {source.folder}")

    def _pieces(self) -> Iterator[_Piece]:
        return (piece for group in self._groups for piece in group)

    def _shape(self, roles: tuple[Role, ...]) -> tuple[int, int]:
        n, k = self.blueprint.shape(roles[0])
        return len(roles) * n, k

    def _singles(self) -> Iterator[list[_Piece]]:
        for group in self._keys.stacks.values():
            for key in group.values():
                if self._source.stored[key].shape != GUARD_SHAPE:
                    raise ValueError(f"{self._source.folder} has {key}, and the same experts one by one")
                self._guards.add(key)
        for name, roles in self._keys.roles_by_name().items():
            yield [self._single(index, name, roles) for index in range(self.blueprint.count)]

    def _single(self, index: int, name: str, roles: tuple[Role, ...]) -> _Piece:
        full = f"{self._keys.name}.{index}.{name}"
        if (group := self._keys.singles.get((index, name))) is None:
            raise ValueError(
                f"config.json needs the expert {full}, which is missing from {self._source.folder}"
            )
        layer = StoredLayer(self._source, full, group, self._shape(roles), self._dtype)
        return _Piece(index, roles, layer, self.blueprint.interleaved)

    def _stacks(self) -> Iterator[list[_Piece]]:
        stacks = self._keys.stacks
        roles = [role for stack in stacks for role in stack.roles]
        for role in self.blueprint.roles:
            if roles.count(role) != 1:
                fault = "is stored twice in" if role in roles else "is missing from"
                raise ValueError(f"the {role} projection of {self._keys.name} {fault} {self._source.folder}")
        # A square matrix fits either way, so all the stacks decide together.
        flipped = not self._fit(flipped=False) and self._fit(flipped=True)
        for stack in stacks:
            self._transposed[stack] = stack.transposed != flipped and self._codes(stack) is not None
            yield self._sliced(stack)

    def _codes(self, stack: StoredStack) -> tuple[int, ...] | None:
        """Their shape, unless the format lays them out in its own way whatever the model does."""
        group = self._keys.stacks[stack]
        key = group.get("weight_packed", group.get("weight"))
        return None if key is None else self._source.stored[key].shape

    def _fit(self, *, flipped: bool) -> bool:
        for stack in self._keys.stacks:
            shape = self._codes(stack) or ()
            if len(shape) == 3 and shape[1 + (stack.transposed != flipped)] != self._shape(stack.roles)[0]:
                return False
        return True

    def _sliced(self, stack: StoredStack, half: int | None = None) -> list[_Piece]:
        group, count, transposed = self._keys.stacks[stack], self.blueprint.count, self._transposed[stack]
        for leaf in group.keys() & {"weight", "weight_packed", "blocks", "qweight"}:
            if len(shape := self._source.stored[group[leaf]].shape) < 3 or shape[0] != count:
                raise ValueError(
                    f"{group[leaf]} in {self._source.folder} has shape {list(shape)}, "
                    f"and config.json needs a matrix for each of {count} experts"
                )
        roles = stack.roles if half is None else stack.roles[half : half + 1]
        name, pieces = f"{self._keys.name}.{stack.name}", []
        for index in range(count):
            source: Any = _Slices(
                self._source, [*group.values()], index, count, transposed, half, self._whole
            )
            layer = StoredLayer(source, name, group, self._shape(roles), self._dtype)
            pieces.append(_Piece(index, roles, layer, stack.interleaved))
        return pieces

    def check(self, check: Callable[[StoredLayer], None]) -> None:
        """With the reader's function, which refuses a layer that it could not read."""
        stacks = list(self._transposed)
        for number, group in enumerate(self._groups):
            try:
                self._check(group, check)
            except ValueError as error:
                if not stacks or len(group[0].roles) == 1 or group[0].interleaved:
                    raise
                # Gate and up may have been quantized apart, and their scales joined as their codes were.
                apart = [self._sliced(stacks[number], half) for half in (0, 1)]
                try:
                    self._check(apart[0], check)
                except ValueError:
                    raise error from None
                self._groups[number] = apart[0] + apart[1]
            self._whole.clear()

    def _check(self, group: list[_Piece], check: Callable[[StoredLayer], None]) -> None:
        for piece in group:
            if piece.layer.is_quantized():
                check(piece.layer)

    def bytes_per_value(self) -> float:
        sizes = [(each.layer.n * each.layer.k, each.layer) for each in self._pieces()]
        return sum(size * layer.bytes_per_value() for size, layer in sizes) / sum(size for size, _ in sizes)

    def used_keys(self) -> set[str]:
        return self._guards.union(*(piece.layer.used_keys() for piece in self._pieces()))

    def read(
        self, read: Callable[[StoredLayer], LayerParts], device: torch.device
    ) -> tuple[nn.Module, Schemes]:
        """The module, and the schemes that its projections are stored with."""
        count = self.blueprint.count
        parts: dict[Role, list[Any]] = {role: [None] * count for role in self.blueprint.roles}
        for group in self._groups:
            for index, roles, layer, interleaved in group:
                layer.device = device
                try:
                    whole = read(layer) if layer.is_quantized() else self._float_layer(layer)
                except ValueError:
                    with naming(layer.place()):
                        raise
                for role, each in by_role(whole, roles, interleaved).items():
                    parts[role][index] = each
            self._whole.clear()
        schemes = {
            role: (each.weight.scheme, each.activations)
            for role, experts in parts.items()
            for each in experts
            if isinstance(each, LayerParts)
        }
        return module_of(self._keys.name, self.blueprint, self._keys.names(), parts), schemes

    def _float_layer(self, layer: StoredLayer) -> tuple[Tensor, Tensor | None]:
        weight = layer.read("weight", (layer.n, layer.k), *FLOAT_DTYPES).to(self._dtype)
        return weight, layer.read("bias", (layer.n,), *FLOAT_DTYPES).to(self._dtype) if layer.has(
            "bias"
        ) else None

    def floats(self, name: str) -> Tensor:
        """One of the float module's parameters, where no expert is quantized."""
        empty = self.blueprint.module.get_parameter(name)
        result = torch.zeros_like(empty, dtype=self._dtype, device=_CPU)
        views = self.blueprint.split(name, result)
        stack = next(each for each in self.blueprint.stacks if name in (each.name, each.bias))
        for index, roles, layer, interleaved in self._pieces():
            if roles[0] in views:
                layer.device = _CPU
                with naming(layer.place()):
                    whole = self._float_layer(layer)
                for role, each in by_role(whole, roles, interleaved).items():
                    views[role][index] = each[name == stack.bias]
        return result
