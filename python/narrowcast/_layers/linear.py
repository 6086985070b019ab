"""A linear layer with a quantized weight."""

from typing import Any

import torch
from torch import Tensor, nn

from narrowcast._core import ops, tuning_table
from narrowcast._core.checks import as_tensor, check_values, describe
from narrowcast._core.layouts import FLOAT_DTYPES, OUT_DTYPES, PACKED_FORMATS
from narrowcast._core.pairs import check_batch_invariant
from narrowcast._core.prepack import Prepacked, refuse_export
from narrowcast._core.quantized import Quantized, from_parts
from narrowcast._core.scheme import Scheme, as_scheme, label
from narrowcast._core.vendor import wants_plain
from narrowcast._functions import linear as products
from narrowcast._functions.linear import linear
from narrowcast._functions.quantize import quantize
from narrowcast._layers import fnuz
from narrowcast._layers.calls import autocast, without_backward
from narrowcast._layers.holder import WeightHolder, aligned, own_copy
from narrowcast._layers.hosts import enable_saving, is_conv1d
from narrowcast._layers.sharing import SharedInput
from narrowcast._layers.tuned import family_of
from narrowcast._layers.weight import tensor_like

_HALVES = (torch.bfloat16, torch.float16)


class Linear(WeightHolder):
    """x @ weight.T + bias, for inference.

    Args:
        weight: [N, K].
        bias: [N] floats.
        activations: how x is quantized on each call. Without it the product is weight-only.
        input_scale: a static scale, for per-tensor `activations`.
        input_order: [K] integers: column k of the weight multiplies x[..., input_order[k]].
        batch_invariant: as in `linear`.
    """

    input_scale: Tensor | None
    input_order: Tensor | None
    batch_invariant = False  # for layers that were pickled without it
    _shared: SharedInput | None = None

    def __init__(
        self,
        weight: Quantized | Prepacked,
        bias: Tensor | None = None,
        activations: str | Scheme | None = None,
        *,
        input_scale: Tensor | float | None = None,
        input_order: Tensor | None = None,
        batch_invariant: bool = False,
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
        check_batch_invariant(batch_invariant, self.activations, static=input_scale is not None)
        self.batch_invariant = batch_invariant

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
        layer: nn.Module,
        weights: str | Scheme,
        activations: str | Scheme | None = None,
        *,
        batch_invariant: bool = False,
        importance: Tensor | None = None,
    ) -> "Linear":
        """The quantized form of an `nn.Linear` or of transformers' `Conv1D`."""
        weight = quantize_weight(float_weight(layer), as_scheme(weights), importance)
        return Linear(weight, getattr(layer, "bias", None), activations, batch_invariant=batch_invariant)

    @property
    def weight(self) -> Quantized:
        """In the plain layout, which is a copy if the layer holds it prepacked.

        Code that computes with it as with a tensor gets its dequantized values.
        """
        return tensor_like(self._unpacked(), self.input_order)

    @property
    def matmul_family(self) -> str:
        """The family of kernels that takes this layer on its device. The slowest is "general"."""
        return family_of([self._operand()], self._held_activations())

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`bias` stands in for the layer's own."""
        # Each attribute that is read here costs an eager call time, and a compiled one a guard. The tables of
        # tensors are read directly, since a module looks there last.
        x = autocast(x)
        order, parameters, of = self._buffers["input_order"], self._parameters, self.activations
        a = x if order is None else x[..., order]
        if bias is None and "bias" in parameters:
            bias = parameters["bias"]
        elif bias is None:
            bias = self.bias  # it is parametrized
        return without_backward(
            self._weight_only(a, bias) if of is None else self._quantizing(a, bias, of), x
        )

    def _goes_to_library(self, activations: Scheme, weight: Quantized | Prepacked) -> bool:
        return not self.batch_invariant and wants_plain(activations, weight)

    def _weight_only(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._buffers["weight_scale"] is None:
            refuse_export()
            if self._brief and x.dtype in _HALVES and not self.batch_invariant:
                tuning_table.check_device(x)
                codes, code = self._buffers["weight_codes"], self.scheme._code
                y: Tensor = ops.multiply_prepacked(x, codes, self.out_features, self.in_features, code, bias)
                return y
        a = x.bfloat16() if x.dtype == torch.float32 else x
        return linear(a, self._operand_for(x), bias, out_dtype=x.dtype, batch_invariant=self.batch_invariant)

    def _quantizing(self, x: Tensor, bias: Tensor | None, of: Scheme) -> Any:
        buffers: dict[str, Any] = self._buffers
        scale, code = buffers["input_scale"], of._code
        brief = self._brief and _is_brief(of, x) and not self.batch_invariant
        if not brief or products._runs_in_torch(x):
            if buffers["weight_scale"] is None:
                refuse_export()
            weight = self._operand_for(x)
            if weight.scheme.format != self.scheme.format:
                of, scale = fnuz.scheme_for(of), fnuz.scale_for(scale)
            return linear(self._quantized(x, of, scale), weight, bias, batch_invariant=self.batch_invariant)
        w, w_scale, w_code = buffers["weight_codes"], buffers["weight_scale"], self.scheme._code
        if torch.compiler.is_compiling():
            # Two calls, so that a pass can merge the first with what comes before it.
            codes, scales = (
                ops.quantize_once(x, code) if scale is None else ops.quantize_plain(x, code, scale)
            )
            return ops.linear_plain(codes, scales, code, w, w_scale, w_code, OUT_DTYPES[x.dtype], bias)
        tuning_table.check_device(x)
        if scale is not None or (shared := self._shared) is None:
            return ops.quantize_and_multiply(x, code, scale, w, w_scale, w_code, bias)
        if (quantized := shared.find(self, x, code)) is not None:
            return ops.multiply_quantized(x, code, quantized, w, w_scale, w_code, bias)
        y, quantized = ops.quantize_for_several(x, code, None, w, w_scale, w_code, bias)
        shared.keep(self, x, code, quantized)
        return y

    def _quantized(self, x: Tensor, of: Scheme, scale: Tensor | None) -> Quantized:
        if scale is None and torch.compiler.is_compiling():
            if _is_brief(of, x):
                return from_parts(ops.quantize_once(x, of._code), of, x.dtype, False)
        elif scale is None and (shared := self._shared) is not None:
            q: Quantized | None = shared.find(self, x, of)
            if q is None:
                shared.keep(self, x, of, q := quantize(x, of))
            return q
        return quantize(x, of, scale=scale)

    @property
    def _can_share_input(self) -> bool:
        return self.activations is not None and self.input_scale is None and self.input_order is None

    def extra_repr(self) -> str:
        activations = None if self.activations is None else label(self.activations)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, weights={label(self.scheme)}, activations={activations}"
            f"{', batch_invariant=True' if self.batch_invariant else ''}"
        )

    def _checked_scale(self, scale: Tensor | float | None, weight: Quantized) -> Tensor | None:
        if scale is None:
            return None
        of = self.activations
        if of is None or of.block != (-1, -1) or of.scale_format != "fp32" or of.zero_point:
            raise ValueError("input_scale needs per-tensor activations, with an fp32 scale and no zero point")
        tensor = as_tensor("input_scale", scale, FLOAT_DTYPES, weight.data).float().reshape(-1)
        _check_vector("input_scale", tensor, 1, weight.device)
        return own_copy(tensor)

    def _checked_order(self, order: Tensor | None, weight: Quantized) -> Tensor | None:
        if order is None:
            return None
        if not isinstance(order, Tensor) or order.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"input_order is {describe(order)}; it must be an int32 or int64 tensor")
        _check_vector("input_order", order, self.in_features, weight.device)
        if not order.is_meta and order.sort().values.tolist() != list(range(self.in_features)):
            raise ValueError(f"input_order must hold each number from 0 to {self.in_features - 1} once")
        return order.long()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        enable_saving()


def quantize_weight(weight: Tensor, of: Scheme, importance: Tensor | None) -> Quantized:
    """`importance` may be on any device."""
    if isinstance(importance, Tensor):
        importance = importance.to(weight.device)
    return quantize(weight, of, importance=importance)


def float_weight(layer: Any) -> Tensor:
    """As [N, K]."""
    if not isinstance(layer, nn.Linear) and not is_conv1d(layer):
        raise TypeError(f"layer is {describe(layer)}; it must be an nn.Linear or transformers' Conv1D")
    weight: Tensor = aligned(layer.weight.detach())
    return weight.mT if is_conv1d(layer) else weight


def _is_brief(of: Scheme, x: Tensor) -> bool:
    """Whether the quantized x is just a code for each value, and scales."""
    return of._brief and not of._two_level and of.format not in PACKED_FORMATS and x.dtype in FLOAT_DTYPES


def _check_vector(name: str, tensor: Tensor, size: int, device: torch.device) -> None:
    if tensor.shape != (size,) or tensor.device != device:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} on {tensor.device}; "
            f"it must have shape [{size}] on {device}"
        )
