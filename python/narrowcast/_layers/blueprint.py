"""What a float module of experts holds and computes. Its sizes and names are enough, so it may be on meta."""

import copy
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from narrowcast._core.activation import Gate, activated, up_factor

Role = Literal["gate", "up", "down"]
# The module's arguments: tokens, ids and weights; the same with a batch dimension; tokens and the router's
# logits; or a copy of all tokens for each expert, with zeros for those that are not routed to it.
Call = Literal["routed", "batched", "logits", "copies"]
Routed = Callable[[Tensor, Tensor, Tensor], Tensor]

# What accelerate puts on a module that it wraps.
WRAPPING = ("_hf_hook", "_old_forward", "forward")
_GATED_NAMES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("fc1", "fc3", "fc2"),
    ("w1", "v1", "w2"),
)
_UNGATED_NAMES = (("up_proj", "down_proj"), ("w1", "w2"), ("fc1", "fc2"))


class Stack(NamedTuple):
    """A parameter with a matrix for each expert. It may join the gate and up projections."""

    name: str
    roles: tuple[Role, ...]
    transposed: bool
    bias: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    module: Any  # the float one, with its stacks and biases on the meta device
    count: int
    hidden: int
    inner: int
    stacks: tuple[Stack, ...]
    call: Call
    arguments: tuple[str, ...]
    interleaved: bool = False  # gate and up take alternate rows, and not a half each
    nonlinearity: Gate | None = None  # None where only the module's own code computes it
    own_gate: bool = False  # whether that code can be called alone
    normalises: bool = False  # each expert's result, before the router's weight multiplies it
    identities: int = 0  # experts after the last, which give their input

    @property
    def roles(self) -> tuple[Role, ...]:
        return tuple(role for stack in self.stacks for role in stack.roles)

    @property
    def parameters(self) -> list[str]:
        """The names of the stacks and their biases."""
        return [name for stack in self.stacks for name in (stack.name, stack.bias) if name]

    def shape(self, role: Role) -> tuple[int, int]:
        """N and K of one expert's projection."""
        return (self.hidden, self.inner) if role == "down" else (self.inner, self.hidden)

    def split(self, name: str, tensor: Tensor) -> dict[Role, Tensor]:
        """Views of a parameter's values: [E, N, K] for each projection in a stack, and [E, N] in a bias."""
        stack = next(each for each in self.stacks if name in (each.name, each.bias))
        if name == stack.name:
            tensor = tensor.unflatten(0, (self.count, -1)) if tensor.dim() == 2 else tensor
            tensor = tensor.mT if stack.transposed else tensor
        tensor = tensor[: self.count]
        if len(stack.roles) == 1:
            return {stack.roles[0]: tensor}
        halves = (tensor[:, ::2], tensor[:, 1::2]) if self.interleaved else tensor.chunk(2, 1)
        return dict(zip(stack.roles, halves, strict=True))

    def weights(self, module: nn.Module) -> dict[Role, Tensor]:
        return self._views(module, [stack.name for stack in self.stacks])

    def biases(self, module: nn.Module) -> dict[Role, Tensor]:
        return self._views(module, [stack.bias for stack in self.stacks if stack.bias])

    def _views(self, module: nn.Module, names: list[str]) -> dict[Role, Tensor]:
        parts = (self.split(name, module.get_parameter(name).detach()) for name in names)
        return {role: view for each in parts for role, view in each.items()}

    def activate(self, gate: Tensor | None, up: Tensor) -> Tensor:
        """The input of the down projection."""
        if not self.own_gate:
            if gate is None:
                return activated(self.nonlinearity, up)
            return activated(self.nonlinearity, gate) * up_factor(self.nonlinearity, up)
        if gate is not None:
            up = torch.stack([gate, up], -1 if self.interleaved else -2).flatten(-2)
        result: Tensor = self.module.act_fn(up) if gate is None else self.module._apply_gate(up)
        return result

    def in_order(self, args: tuple[Tensor, ...], named: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """A call's arguments, which may be given by the names that the float module has for them."""
        return (*args, *(named[name] for name in self.arguments[len(args) :]))

    def answer(self, routed: Routed, x: Tensor, *routing: Tensor) -> Tensor:
        """What the module gives for these arguments, where `routed` computes as `nc.Experts` does."""
        tokens = x.reshape(-1, self.hidden)
        if self.call == "copies":
            experts = torch.arange(self.count, device=x.device)[:, None]
            used = (tokens != 0).any(-1).view(self.count, tokens.shape[0] // self.count)
            ids = torch.where(used, experts, -1).view(-1, 1)
            return routed(tokens, ids, tokens.new_ones(ids.shape))
        ids, weights = self.module.route_tokens_to_experts(*routing) if self.call == "logits" else routing
        y = routed(tokens, ids, weights)
        if self.identities:
            y = y + (tokens * (weights * (ids >= self.count)).sum(-1, keepdim=True)).to(y.dtype)
        return y.view(x.shape)

    def one_by_one(
        self, project: Callable[[int, Role, Tensor], Tensor], x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        """As `nc.Experts`, from a function for one expert's projection. It reads the routing on the host."""
        result = torch.zeros_like(x)
        for index in ids.unique().tolist():
            if not 0 <= index < self.count:
                continue
            tokens, ranks = torch.where(ids == index)
            rows = x[tokens]
            gate = project(index, "gate", rows) if "gate" in self.roles else None
            y = project(index, "down", self.activate(gate, project(index, "up", rows)))
            if self.normalises:
                y = self.module._apply_post_expert_norm(y, ids[tokens, ranks])
            result.index_add_(0, tokens, (y * weights[tokens, ranks, None]).to(result.dtype))
        return result


def with_parameters(
    module: nn.Module, names: Collection[str], make: Callable[[str, Tensor], Tensor], prefix: str = ""
) -> Any:
    """A copy with new tensors for these parameters. It shares the children that hold none of them."""
    twin = copy.copy(module)
    for name in WRAPPING:
        vars(twin).pop(name, None)
    twin._parameters = {
        name: nn.Parameter(make(prefix + name, each), each.requires_grad)
        if each is not None and prefix + name in names
        else each
        for name, each in module._parameters.items()
    }
    twin._modules = {
        name: with_parameters(child, names, make, f"{prefix}{name}.")
        if child is not None and any(each.startswith(f"{prefix}{name}.") for each in names)
        else child
        for name, child in module._modules.items()
    }
    return twin


def projection_names(blueprint: Blueprint) -> list[dict[Role, str]]:
    """What checkpoints call one expert's projections. The first is the usual way."""
    spellings = _GATED_NAMES if "gate" in blueprint.roles else _UNGATED_NAMES
    return [dict(zip(blueprint.roles, names, strict=True)) for names in spellings]
