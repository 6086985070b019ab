"""A linear layer with a quantized weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast._core.checks import as_tensor, check_values, describe
from narrowcast._core.layouts import FLOAT_DTYPES
from narrowcast._core.prepack import Prepacked, prepack, prepacked_from, refuse_export
from narrowcast._core.quantized import Quantized, assembled
from narrowcast._core.scheme import Scheme, as_scheme, label
from narrowcast._functions.linear import linear
from narrowcast._functions.quantize import quantize
from narrowcast._layers.hosts import enable_saving, is_conv1d
from narrowcast._layers.weight import tensor_like

# In the order of a Quantized's parts. They are also the state dict's keys.
_PARTS = ("weight_codes", "weight_scale", "weight_zero_point", "weight_global_scale", "weight_offset")


class Linear(nn.Module):
    """x @ weight.T + bias, for inference.

    Args:
        weight: [N, K].
        bias: [N] floats.
        activations: how x is quantized on each call. Without it the product is weight-only.
        input_scale: a static scale, for per-tensor `activations`.
        input_order: [K] integers: column k of the weight multiplies x[..., input_order[k]].
    """

    weight_codes: Tensor
    weight_scale: Tensor | None
    weight_zero_point: Tensor | None
    weight_global_scale: Tensor | None
    weight_offset: Tensor | None
    _packed_shape: Tensor | None  # where it is present, `weight_codes` holds all of a prepacked weight
    input_scale: Tensor | None
    input_order: Tensor | None
    bias: nn.Parameter | None

    def __init__(
        self,
        weight: Quantized | Prepacked,
        bias: Tensor | None = None,
        activations: str | Scheme | None = None,
        *,
        input_scale: Tensor | float | None = None,
        input_order: Tensor | None = None,
    ) -> None:
        super().__init__()
        weight = weight.unpack() if isinstance(weight, Prepacked) else weight
        if not isinstance(weight, Quantized):
            raise TypeError(f"weight is {describe(weight)}; it must be a Quantized, or use Linear.from_float")
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}; it must be [N, K]")
        weight = weight.with_layout("row_major")
        self.out_features, self.in_features = weight.shape
        self.scheme, self.dtype = weight.scheme, weight.dtype
        self.activations = None if activations is None else as_scheme(activations)
        check_schemes(self.scheme, self.activations)

        if bias is not None:
            check_values("bias", bias)
            _check_vector("bias", bias, self.out_features, weight.device)
            bias = nn.Parameter(aligned(bias.detach()), requires_grad=False)
        self.register_parameter("bias", bias)
        self.register_buffer("input_scale", self._checked_scale(input_scale, weight))
        self.register_buffer("input_order", self._checked_order(input_order, weight))
        self._hold(weight)
        enable_saving()

    @staticmethod
    def from_float(
        layer: nn.Module, weights: str | Scheme, activations: str | Scheme | None = None
    ) -> "Linear":
        """The quantized form of an `nn.Linear` or of transformers' `Conv1D`."""
        return Linear(quantize(float_weight(layer), weights), getattr(layer, "bias", None), activations)

    @property
    def weight(self) -> Quantized:
        """In the plain layout, which is a copy if the layer holds it prepacked.

        Code that computes with it as with a tensor gets its dequantized values.
        """
        return tensor_like(self._unpacked(), self.input_order)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_meta and torch.is_autocast_enabled(x.device.type) and x.dtype in FLOAT_DTYPES:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        a = x if self.input_order is None else x[..., self.input_order]
        if self.activations is not None:
            y = linear(quantize(a, self.activations, scale=self.input_scale), self._operand(), self.bias)
        else:
            if self._packed_shape is not None:
                refuse_export()
            a = a.bfloat16() if a.dtype == torch.float32 else a
            y = linear(a, self._operand(), self.bias, out_dtype=x.dtype)
        # Else a residual connection would carry a backward pass around this layer, with wrong gradients.
        return y + _no_gradient(x) if x.requires_grad and torch.is_grad_enabled() else y

    def extra_repr(self) -> str:
        activations = None if self.activations is None else label(self.activations)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, weights={label(self.scheme)}, activations={activations}"
        )

    def _checked_scale(self, scale: Tensor | float | None, weight: Quantized) -> Tensor | None:
        if scale is None:
            return None
        of = self.activations
        if of is None or of.block != (-1, -1) or of.scale_format != "fp32" or of.zero_point:
            raise ValueError("input_scale needs per-tensor activations, with an fp32 scale and no zero point")
        tensor = as_tensor("input_scale", scale, FLOAT_DTYPES, weight.data).detach().float().reshape(-1)
        _check_vector("input_scale", tensor, 1, weight.device)
        return tensor

    def _checked_order(self, order: Tensor | None, weight: Quantized) -> Tensor | None:
        if order is None:
            return None
        if not isinstance(order, Tensor) or order.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"input_order is {describe(order)}; it must be an int32 or int64 tensor")
        _check_vector("input_order", order, self.in_features, weight.device)
        if not torch.equal(order.sort().values.cpu().long(), torch.arange(self.in_features)):
            raise ValueError(f"input_order must hold each number from 0 to {self.in_features - 1} once")
        return order.long()

    def _hold(self, weight: Quantized, *, plain: bool = False) -> None:
        self._odd = weight._odd
        contents = weight if plain or self.activations is not None else prepack(weight)._contents
        parts: list[Tensor | None]
        if isinstance(contents, Quantized):
            parts = [*(None if part is None else _own(part) for part in contents._parts()), None]
        else:
            parts = [contents[0], None, None, None, None, contents[1]]
        for name, part in zip((*_PARTS, "_packed_shape"), parts, strict=True):
            self.register_buffer(name, part, persistent=False)

    def _operand(self) -> Quantized | Prepacked:
        if self._packed_shape is not None:
            return prepacked_from((self.weight_codes, self._packed_shape), self.scheme, self.dtype)
        parts = self.weight_codes, self.weight_scale, self.weight_zero_point
        return assembled(
            (*parts, self.weight_global_scale, self.weight_offset), self.scheme, self.dtype, self._odd
        )

    def _unpacked(self) -> Quantized:
        operand = self._operand()
        return operand.unpack() if isinstance(operand, Prepacked) else operand

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        def without_casting(tensor: Tensor) -> Tensor:
            if isinstance(tensor, nn.Parameter):
                return fn(tensor)
            # `to` leaves integers their type, but `type` does not.
            result = fn(tensor.view(torch.uint8))
            return result.view(tensor.dtype) if result.dtype == torch.uint8 else tensor.to(result.device)

        probe = fn(self.weight_codes.new_empty(0, dtype=self.dtype))
        moves = probe.device != self.weight_codes.device
        if moves:
            self._hold(self._unpacked(), plain=True)
        super()._apply(without_casting, recurse)  # type: ignore[no-untyped-call]
        if probe.dtype in FLOAT_DTYPES:
            self.dtype = probe.dtype
        if moves:
            self._hold(self._unpacked())
        return self

    def _plain_parts(self) -> dict[str, Tensor]:
        parts = zip(_PARTS, self._unpacked()._parts(), strict=True)
        return {name: part for name, part in parts if part is not None}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: part for name, part in self._plain_parts().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        parts, given, errors = self._plain_parts(), {}, []
        for name, part in parts.items():
            if (new := state_dict.get(prefix + name)) is None:
                missing_keys.append(prefix + name)
            elif isinstance(new, Tensor) and (new.dtype, new.shape) == (part.dtype, part.shape):
                given[name] = new
            else:
                shape = f" of shape {list(new.shape)}" if isinstance(new, Tensor) else ""
                errors.append(
                    f"{prefix}{name} is {describe(new)}{shape}, and this {label(self.scheme)} layer holds "
                    f"{part.dtype} of shape {list(part.shape)}; quantize the model as the saved one was"
                )
        error_msgs += errors
        if given and not errors:
            self._load(parts, given, assign=local_metadata.get("assign_to_params_buffers", False))
        others = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in parts}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load(self, parts: dict[str, Tensor], given: dict[str, Tensor], *, assign: bool) -> None:
        for name, new in given.items():
            parts[name] = new if assign else _overwrite(parts[name], new)
        weight = assembled([parts.get(name) for name in _PARTS], self.scheme, self.dtype, self._odd)
        if assign:
            self._hold(weight)
        elif self._packed_shape is not None:
            # In place, since a captured graph holds the address.
            _overwrite(self.weight_codes, prepack(weight)._arguments()[0])

    def __getstate__(self) -> dict[str, Any]:
        buffers = self._buffers | dict.fromkeys((*_PARTS, "_packed_shape"))
        return {**self.__dict__, "_buffers": buffers, "weight": self._unpacked()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight = state.pop("weight")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(weight)
        enable_saving()


def aligned(tensor: Tensor) -> Tensor:
    """A tensor that is mapped from a file may start at any address, and kernels need whole elements."""
    in_memory = type(tensor) is Tensor and not torch.compiler.is_compiling()
    return tensor.clone() if in_memory and tensor.data_ptr() % tensor.itemsize else tensor


def float_weight(layer: Any) -> Tensor:
    """As [N, K]."""
    if not isinstance(layer, nn.Linear) and not is_conv1d(layer):
        raise TypeError(f"layer is {describe(layer)}; it must be an nn.Linear or transformers' Conv1D")
    weight: Tensor = aligned(layer.weight.detach())
    return weight.mT if is_conv1d(layer) else weight


def check_schemes(weights: Scheme, activations: Scheme | None) -> None:
    """Lets `linear` judge the pair, on an empty product."""
    if activations is None or torch.compiler.is_compiling():
        return
    a, w = (Quantized.empty((0, 256), of, device="cpu") for of in (activations, weights))
    try:
        linear(a, w)
    except ValueError as error:
        raise ValueError(
            f"{label(activations)} activations cannot multiply {label(weights)} weights: "
            + str(error).rpartition("; ")[2]
        ) from None


def _check_vector(name: str, tensor: Tensor, size: int, device: torch.device) -> None:
    if tensor.shape != (size,) or tensor.device != device:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} on {tensor.device}; "
            f"it must have shape [{size}] on {device}"
        )


def _overwrite(part: Tensor, new: Tensor) -> Tensor:
    """Also where the layer was made under inference_mode."""
    with torch.inference_mode():
        return part.copy_(new)


def _own(part: Tensor) -> Tensor:
    """A slice would keep the whole of its tensor alive. A transposed column cannot be viewed as bytes."""
    whole = part.is_contiguous() and part.stride(-1) == 1 and part.nbytes == part.untyped_storage().nbytes()
    return aligned(part.detach()) if whole else part.detach().clone(memory_format=torch.contiguous_format)


# Operators, so that compiling a forward pass works, and only running the backward one fails.
@torch.library.custom_op("narrowcast::no_gradient", mutates_args=())
def _no_gradient(x: Tensor) -> Tensor:
    return x.new_full((), -0.0)


@torch.library.custom_op("narrowcast::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor) -> Tensor:
    raise RuntimeError("narrowcast.Linear is for inference, and has no backward pass; train the float model")


_no_gradient.register_fake(lambda x: x.new_empty(()))
_refuse_backward.register_fake(torch.empty_like)
_no_gradient.register_autograd(
    lambda context, gradient: _refuse_backward(gradient).expand(context.shape),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "shape", inputs[0].shape),
)
