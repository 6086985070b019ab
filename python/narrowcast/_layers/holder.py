"""Holds a quantized weight: in the form that suits its device, and plain in state dicts and pickles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast._core.checks import describe
from narrowcast._core.layouts import FLOAT_DTYPES
from narrowcast._core.pairs import multiplies_codes
from narrowcast._core.prepack import Prepacked, prepack, prepacked_from
from narrowcast._core.quantized import Quantized, assembled
from narrowcast._core.scheme import Scheme, label
from narrowcast._layers import fnuz
from narrowcast._layers.offload import Offload, offload_of

# In the order of a Quantized's parts. They are also the state dict's keys.
_PARTS = ("weight_codes", "weight_scale", "weight_zero_point", "weight_global_scale", "weight_offset")
_BUFFERS = (*_PARTS, "_packed_shape")


class WeightHolder(nn.Module):
    """A subclass sets `scheme`, `dtype` and `activations`, and then calls `_hold`."""

    scheme: Scheme
    dtype: torch.dtype
    activations: Scheme | None
    bias: nn.Parameter | None
    weight_codes: Tensor
    weight_scale: Tensor | None
    weight_zero_point: Tensor | None
    weight_global_scale: Tensor | None
    weight_offset: Tensor | None
    # With no `weight_scale`, `weight_codes` holds all of a prepacked weight, and this has its shape.
    _packed_shape: Tensor | None
    _offload: Offload | None = None
    _assigned = False  # the weight is a state dict's, and was not used yet

    def _hold(self, weight: Quantized, *, plain: bool = False, joined: bool = False) -> None:
        """`joined` says that another layer holds the rest of the codes' tensor, so they may stay in it."""
        self._odd, self._stacked = weight._odd, weight._stacked
        contents = weight if plain or not self._prepacks(weight) else prepack(weight)._contents
        if converts := not plain and fnuz.suits(weight, self.activations):
            contents, joined = weight.to_fnuz(), False
        parts: list[Tensor | None]
        if isinstance(contents, Quantized):
            codes, *others = contents._parts()
            assert codes is not None
            padded = not plain and self.activations is not None and codes.is_cuda and codes.dim() == 2
            parts = [_with_aligned_rows(codes) if padded else codes.detach() if joined else _kept(codes)]
            parts += [*(None if part is None else _kept(part) for part in others), None]
        else:
            parts = [contents[0], None, None, None, None, contents[1]]
        # Whether codes and scales, or prepacked bytes, are all that an operator needs.
        self._brief = (
            weight.offset is None
            and self._offload is None
            and not converts
            and (self.activations is None or multiplies_codes(self.activations, self.scheme))
            and (parts[1] is None or (weight.zero_point is None and weight.global_scale is None))
        )
        for name, part in zip(_BUFFERS, parts, strict=True):
            self.register_buffer(name, part, persistent=False)

    def _prepacks(self, weight: Quantized | Prepacked) -> bool:
        of = self.activations
        return of is None or not (multiplies_codes(of, self.scheme) or self._goes_to_library(of, weight))

    def _goes_to_library(self, activations: Scheme, weight: Quantized | Prepacked) -> bool:
        return False

    def _operand(self) -> Quantized | Prepacked:
        buffers: dict[str, Any] = self._buffers
        if buffers["weight_scale"] is None:
            contents = buffers["weight_codes"], buffers["_packed_shape"]
            return prepacked_from(contents, self.scheme, self.dtype, self._stacked)
        parts = [buffers[name] if self._offload is None else self._offload.fetch(name) for name in _PARTS]
        of = fnuz.scheme_for(self.scheme) if fnuz.holds(parts[0], self.scheme) else self.scheme
        return assembled(parts, of, self.dtype, self._odd)

    def _held_activations(self) -> Scheme | None:
        """In the format that the weight is held in."""
        of = self.activations
        return fnuz.scheme_for(of) if of and fnuz.holds(self._buffers["weight_codes"], self.scheme) else of

    def _operand_for(self, x: Tensor) -> Quantized | Prepacked:
        """A GPU layer's state dict may have its weight on the CPU, and be given to a layer in two ways."""
        if self._assigned and not torch.compiler.is_compiling():
            self._assigned = False
            if x.is_cuda and self.weight_codes.is_cpu:
                self._hold(self._unpacked().to(x.device))
        operand = self._operand()
        if self._offload is not None and self._prepacks(operand):
            return prepack(operand)
        if isinstance(operand, Quantized) and (home := self._buffers["_packed_shape"]) is not None:
            return prepack(
                operand.to(home.device)
            )  # `functional_call` has put it in the prepacked one's place
        return operand

    def _unpacked(self) -> Quantized:
        operand = self._operand()
        if isinstance(operand, Prepacked):
            return operand.unpack()
        return fnuz.restored(operand, self.scheme) if fnuz.holds(operand.data, self.scheme) else operand

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "WeightHolder":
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
        parts = self._plain_parts()
        # Copies go to the CPU, since those of all layers may not fit on the GPU.
        held = parts["weight_codes"] is self.weight_codes and self.weight_codes.is_contiguous()
        for name, part in parts.items():
            destination[prefix + name] = (part if held or part.is_meta else part.cpu()).contiguous()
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
            self._assigned = weight.data.is_cpu and (self._prepacks(weight) or weight.data.dim() > 2)
        elif self.weight_scale is None:
            # In place, since a captured graph holds the address.
            _overwrite(self.weight_codes, prepack(weight)._arguments()[0])
        elif fnuz.holds(self.weight_codes, self.scheme):
            converted = weight.to_fnuz()
            _overwrite(self.weight_codes, converted.data)
            _overwrite(self.weight_scale, converted.scale)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # accelerate sets this once its hook has put the buffers on the device that runs the layer.
        if name == "_hf_hook" and self._offload is None and (offload := offload_of(value, _BUFFERS)):
            weight = self._unpacked().to("meta")
            self._offload = offload
            self._hold(weight)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "_hf_hook" and (offload := self._offload) is not None:
            weight = self._unpacked().to(offload.home)
            self._offload = None
            self._hold(weight)

    def __getstate__(self) -> dict[str, Any]:
        buffers = self._buffers | dict.fromkeys(_BUFFERS)
        return {**self.__dict__, "_buffers": buffers, "weight": self._unpacked()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight = state.pop("weight")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(weight)


def aligned(tensor: Tensor) -> Tensor:
    """A tensor that is mapped from a file may start at any address, and kernels need whole elements."""
    in_memory = type(tensor) is Tensor and not torch.compiler.is_compiling()
    return tensor.clone() if in_memory and tensor.data_ptr() % tensor.itemsize else tensor


def own_copy(tensor: Tensor) -> Tensor:
    """One that a state dict can be loaded into without changing any other, in or out of inference_mode."""
    with torch.inference_mode(False):
        return tensor.detach().clone(memory_format=torch.contiguous_format)


def _kept(part: Tensor) -> Tensor:
    """A slice would keep the whole of its tensor alive. A transposed column cannot be viewed as bytes.

    The pieces of a weight share its per-tensor parts, which are those of one dimension.
    """
    whole = part.is_contiguous() and part.stride(-1) == 1 and part.nbytes == part.untyped_storage().nbytes()
    if whole and part.dim() > 1:
        return aligned(part.detach())
    return part.detach().clone(memory_format=torch.contiguous_format)


def _with_aligned_rows(codes: Tensor) -> Tensor:
    """Else each call would copy the weight to rows that start at multiples of 16 bytes."""
    n, k = codes.shape
    return _kept(codes) if k % 16 == 0 else codes.new_empty(n, k + -k % 16)[:, :k].copy_(codes.detach())


def _overwrite(part: Tensor, new: Tensor) -> Tensor:
    """Also where the layer was made under inference_mode."""
    with torch.inference_mode():
        return part.copy_(new)
