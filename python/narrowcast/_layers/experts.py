"""A mixture of experts with quantized weights."""

from typing import Any

import torch
from torch import Tensor, nn

from narrowcast._core import ops, tuning_table
from narrowcast._core.activation import Gate, activation_code, all_swiglu_numbers
from narrowcast._core.checks import as_tensor, check_values, describe, mark_written
from narrowcast._core.layouts import FLOAT_DTYPES
from narrowcast._core.pairs import check_batch_invariant
from narrowcast._core.prepack import Prepacked, refuse_export
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import Scheme, as_scheme, label
from narrowcast._core.scheme import scheme as changed_scheme
from narrowcast._functions.operands import ABSENT, Operand, operand_of
from narrowcast._functions.routing import check_routing
from narrowcast._layers import fnuz
from narrowcast._layers.calls import autocast, without_backward
from narrowcast._layers.holder import WeightHolder, own_copy
from narrowcast._layers.tuned import FAMILIES, family_of


class Projection(WeightHolder):
    """One of the experts' weights, [E, N, K], with its bias."""

    def __init__(
        self,
        name: str,
        weight: Quantized,
        bias: Tensor | None,
        activations: Scheme | None,
        *,
        joined: bool = False,
    ) -> None:
        super().__init__()
        self.scheme, self.dtype, self.activations = weight.scheme, weight.dtype, activations
        if bias is not None:
            check_values(f"bias_{name}", bias)
            bias = nn.Parameter(own_copy(bias), requires_grad=False)
        self.register_parameter("bias", bias)
        self._hold(weight, joined=joined)

    @property
    def weight(self) -> Quantized:
        """In the plain layout, which is a copy if the layer holds it prepacked."""
        return self._unpacked()

    def _arguments(self, x: Tensor) -> Operand:
        if self._buffers["weight_scale"] is None:
            refuse_export()
        return operand_of("w", self._operand_for(x))

    def _input_scale(self, scale: Tensor | None) -> Tensor | None:
        return fnuz.scale_for(scale) if fnuz.holds(self._buffers["weight_codes"], self.scheme) else scale

    def _bias(self) -> Tensor | None:
        """accelerate's hook fetches none, since this module is never called."""
        return self.bias if self._offload is None else self._offload.fetch("bias")


class Experts(nn.Module):
    """A mixture of experts, for inference. Expert e gives down_e(f(gate_e(x), up_e(x))).

    Args:
        w_gate, w_up: [E, I, H]. With w_gate=None, expert e gives down_e(f(up_e(x))).
        w_down: [E, H, I].
        bias_gate, bias_up, bias_down: [E, I], [E, I] and [E, H] floats.
        nonlinearity: f. An activation's name, which is applied to the gate, or a SwiGLU.
        activations: how each product's input is quantized. Without it the products are weight-only.
        input_scale, down_input_scale: [1] or [E] static scales, which per-tensor `activations` need.
        batch_invariant: as in `linear`, for each token.
    """

    batch_invariant = False  # for layers that were pickled without it
    input_scale: Tensor | None
    down_input_scale: Tensor | None

    def __init__(
        self,
        w_gate: Quantized | Prepacked | None,
        w_up: Quantized | Prepacked,
        w_down: Quantized | Prepacked,
        *,
        bias_gate: Tensor | None = None,
        bias_up: Tensor | None = None,
        bias_down: Tensor | None = None,
        nonlinearity: Gate | None = "silu",
        activations: str | Scheme | None = None,
        input_scale: Tensor | float | None = None,
        down_input_scale: Tensor | float | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        up, down = _plain("w_up", w_up), _plain("w_down", w_down)
        self.num_experts, self.intermediate_size, self.hidden_size = up.shape
        # The operator checks this too, but not on the meta device.
        if down.shape != (self.num_experts, self.hidden_size, self.intermediate_size):
            raise ValueError(
                f"w_up has shape {list(up.shape)}, and w_down {list(down.shape)}; "
                "they must be [E, I, H] and [E, H, I]"
            )
        if w_gate is None and bias_gate is not None:
            raise ValueError("bias_gate is given without w_gate")
        activation_code(nonlinearity, gated=w_gate is not None, name="nonlinearity")
        self.nonlinearity = nonlinearity
        self.activations = of = None if activations is None else as_scheme(activations)
        check_batch_invariant(batch_invariant, of, static=input_scale is not None)
        self.batch_invariant = batch_invariant
        gate = None if w_gate is None else _plain("w_gate", w_gate)
        joined = gate is not None and _make_up_one_tensor(gate.data, up.data)
        self.gate = None if gate is None else Projection("gate", gate, bias_gate, of, joined=joined)
        self.up = Projection("up", up, bias_up, of, joined=joined)
        self.down = Projection("down", down, bias_down, None if _is_cut_inside_blocks(down, up) else of)
        if of is not None and self.down.activations is None and down_input_scale is not None:
            raise ValueError(
                "w_down was cut inside its blocks, so it is weight-only and takes no down_input_scale"
            )
        for name, scale in (("input_scale", input_scale), ("down_input_scale", down_input_scale)):
            if scale is not None:
                scale = own_copy(as_tensor(name, scale, FLOAT_DTYPES, up.data).float().reshape(-1))
            self.register_buffer(name, scale)
        # A call with no tokens checks all the rest.
        ids = up.data.new_empty((0, 1), dtype=torch.int32)
        Experts.forward(
            self, up.data.new_empty((0, self.hidden_size), dtype=torch.bfloat16), ids, ids.float()
        )

    @property
    def matmul_family(self) -> str:
        """As `Linear.matmul_family`, for the slower of the two products."""
        first = [each._operand() for each in (self.gate, self.up) if each is not None]
        return min(
            family_of(first, self.up._held_activations()),
            family_of([self.down._operand()], self.down._held_activations()),
            key=list(FAMILIES).index,
        )

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        expert_map: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """y[t] is the sum over j of weights[t, j] times expert ids[t, j] of x[t].

        Args:
            x: [T, H]. `out` may be the same tensor.
            ids: [T, k] int32 or int64. One that names no expert adds nothing, and its weight is not read.
            expert_map: int32. For each id, its index among this layer's experts, or -1.
        """
        check_values("x", x)
        check_values("weights", weights)
        check_routing(ids, expert_map)
        x = autocast(x)
        a = x.bfloat16() if x.dtype == torch.float32 and self.down.activations is None else x
        tuning_table.check_device(a)
        arguments = (a, ids, weights, expert_map, *self._layer_arguments(a))
        if out is None:
            return without_backward(without_backward(ops.experts(*arguments).to(x.dtype), x), weights)
        check_values("out", out)
        if out.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("out requires grad, and the layer has no backward pass; use torch.no_grad()")
        ops.experts_out(out, *arguments)
        mark_written(out)
        return out

    def extra_repr(self) -> str:
        activations = None if self.activations is None else label(self.activations)
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, nonlinearity={self.nonlinearity}, "
            f"weights={label(self.up.scheme)}, activations={activations}"
            f"{', batch_invariant=True' if self.batch_invariant else ''}"
        )

    def _layer_arguments(self, x: Tensor) -> tuple[Any, ...]:
        """The weights, and then LayerArguments of csrc/expert_operators.cpp."""
        gate, up, down = self.gate, self.up, self.down
        of, down_of = up._held_activations(), down._held_activations()
        return (
            *(ABSENT if gate is None else gate._arguments(x)),
            *up._arguments(x),
            *down._arguments(x),
            None if gate is None else gate._bias(),
            up._bias(),
            down._bias(),
            -1 if of is None else of._code,
            -1 if down_of is None else down_of._code,
            *((None, None, None) if of is None else (of.code_max, of.min_scale, of.amax_limit)),
            up._input_scale(self.input_scale),
            down._input_scale(self.down_input_scale),
            self.batch_invariant,
            activation_code(self.nonlinearity, gated=gate is not None),
            *all_swiglu_numbers(self.nonlinearity),
        )

    def _apply(self, fn: Any, recurse: bool = True) -> "Experts":
        """A change of type leaves the static scales in float32."""
        scales = dict(self._buffers)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, scale in scales.items():
            if scale is not None and (changed := getattr(self, name)).dtype != scale.dtype:
                self._buffers[name] = scale.to(changed.device)
        return self


def _plain(name: str, weight: Any) -> Quantized:
    weight = weight.unpack() if isinstance(weight, Prepacked) else weight
    if not isinstance(weight, Quantized):
        raise TypeError(f"{name} is {describe(weight)}; it must be a Quantized, such as `stack` gives")
    if len(weight.shape) != 3:
        axes = "[E, H, I]" if name == "w_down" else "[E, I, H]"
        raise ValueError(f"{name} has shape {list(weight.shape)}; it must be {axes}")
    return weight.with_layout("row_major")


def _make_up_one_tensor(gate: Tensor, up: Tensor) -> bool:
    """As the halves or the interleaved rows of a joined weight do."""
    storage = gate.untyped_storage()
    return bool(
        storage is up.untyped_storage()
        and gate.storage_offset() != up.storage_offset()
        and gate.nbytes + up.nbytes == storage.nbytes()
        and gate.stride(-1) == up.stride(-1) == 1
    )


def _is_cut_inside_blocks(down: Quantized, up: Quantized) -> bool:
    """A shard of I that ends inside a block has narrower ones, which only a weight-only product takes."""
    of = down.scheme
    return 0 < of.block[1] < 128 and of != up.scheme and of == changed_scheme(up.scheme, block=of.block)
