"""The private operators of csrc/, and what the compiler needs to know about them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from narrowcast._core import layouts
from narrowcast._core.library import native
from narrowcast._core.scheme import Scheme, scheme_from_code
from narrowcast._core.scheme import scheme as changed_scheme

_library = torch.library.Library("narrowcast", "FRAGMENT")


def value_shape(data: Tensor, of: Scheme, odd: bool) -> tuple[int, ...]:
    """The shape of the values that `data` holds the codes of."""
    if of.format not in layouts.PACKED_FORMATS:
        return tuple(data.shape)
    return (*data.shape[:-1], 2 * data.shape[-1] - (1 if odd else 0))


def _empty_codes(shape: Sequence[int], of: Scheme, device: torch.device) -> Tensor:
    return layouts.code_layout(shape, of).empty(layouts.CODE_DTYPES[of.format], device)


def _empty_scales(shape: Sequence[int], of: Scheme, device: torch.device) -> list[Tensor]:
    """The scale, and any zero point."""
    dtypes = [layouts.SCALE_DTYPES[of.scale_format], *([torch.int32] if of.zero_point else [])]
    return [layouts.scale_layout(shape, of).empty(dtype, device) for dtype in dtypes]


def empty_parts(shape: Sequence[int], of: Scheme, device: torch.device) -> list[Tensor]:
    """Data, scale, and any zero point or global scale: what the quantizers return."""
    scales = _empty_scales(shape, of, device)
    global_scale = [torch.empty(1, dtype=torch.float32, device=device)] if of.two_level else []
    return [_empty_codes(shape, of, device), *scales, *global_scale]


# A fake kernel gets its operator's arguments by name.


def _fake_quantize(x: Tensor, scheme: int, **_: Any) -> list[Tensor]:
    return empty_parts(x.shape, scheme_from_code(scheme), x.device)


def _fake_quantize_tuple(**arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_fake_quantize(**arguments))


def _fake_fused(x: Tensor, scheme: int, weight: Tensor | None, **_: Any) -> tuple[Tensor, ...]:
    shape = (*x.shape[:-1], x.shape[-1] // 2) if weight is None else x.shape
    return tuple(empty_parts(shape, scheme_from_code(scheme), x.device))


def _fake_mutation(**_: Any) -> None:
    return None


def _fake_dequantize(dtype: int, data: Tensor, scheme: int, odd: bool, **_: Any) -> Tensor:
    return data.new_empty(
        value_shape(data, scheme_from_code(scheme), odd), dtype=layouts.FLOAT_DTYPES[dtype - 1]
    )


def _fake_with_layout(
    new_scheme: int, data: Tensor, odd: bool, offset: Tensor | None, **_: Any
) -> list[Tensor]:
    of = scheme_from_code(new_scheme)
    shape = value_shape(data, of, odd)
    offsets = [] if offset is None else [layouts.scale_layout(shape, of).empty(offset.dtype, data.device)]
    return [*_empty_scales(shape, of, data.device), *offsets]


def _fake_to_fnuz(data: Tensor, scheme: int, **_: Any) -> list[Tensor]:
    return empty_parts(data.shape, changed_scheme(scheme_from_code(scheme), format="e4m3fnuz"), data.device)


def _fake_amax(x: Tensor, scheme: int) -> Tensor:
    return _empty_scales(x.shape, scheme_from_code(scheme), x.device)[0]


def _fake_cast(x: Tensor, scheme: int, **_: Any) -> Tensor:
    return _empty_codes(x.shape, scheme_from_code(scheme), x.device)


def _fake_prepack(data: Tensor, scheme: int, odd: bool, offset: Tensor | None, **_: Any) -> Tensor:
    offset_dtype = 0 if offset is None else layouts.OUT_DTYPES[offset.dtype]
    shape = tuple(int(size) for size in value_shape(data, scheme_from_code(scheme), odd))
    return data.new_empty(native.prepacked_size(shape, scheme, offset_dtype), dtype=torch.uint8)


def _fake_unpack(outline: Tensor, scheme: int, **_: Any) -> list[Tensor]:
    """`outline` is the released schema's name for the shape tensor of csrc/prepacked.hpp."""
    parts = empty_parts(outline.shape[:-1], scheme_from_code(scheme), outline.device)
    return (
        parts if outline.dtype == torch.uint8 else [*parts, torch.empty_like(parts[1], dtype=outline.dtype)]
    )


def _fake_unpack_stacked(shape_tensor: Tensor, scheme: int, **_: Any) -> list[Tensor]:
    parts = _fake_unpack(shape_tensor, scheme)
    return [part.new_empty(shape_tensor.shape[0]) if part.dim() == 1 else part for part in parts]


def _weight_shape(w: Tensor, w_scale: Tensor | None) -> Sequence[int]:
    """But for K, where two codes share a byte."""
    prepacked = w.dim() == 1 and w_scale is not None and w_scale.dim() > 2
    return w_scale.shape[:-1] if w_scale is not None and prepacked else w.shape


def _out_dtype(epilogue: int) -> torch.dtype:
    return next(dtype for dtype, code in layouts.OUT_DTYPES.items() if code == epilogue % 16)


def empty_product(a: Tensor, w: Tensor, w_scale: Tensor | None, epilogue: int, **_: Any) -> Tensor:
    return a.new_empty(layouts.product_shape(a.shape, _weight_shape(w, w_scale)), dtype=_out_dtype(epilogue))


def _fake_layer(x: Tensor, w: Tensor, **_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[0]))


def _fake_quantize_for_several(x: Tensor, x_scheme: int, w: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    codes, scales = (each.untyped_storage().nbytes() for each in _fake_quantize(x, x_scheme))
    return _fake_layer(x, w), x.new_empty(256 * layouts.ceil_div(codes, 256) + scales, dtype=torch.uint8)


def _fake_multiply_prepacked(x: Tensor, n: int, **_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], n))


def _fake_grouped_product(
    sources: Tensor | None, a: Tensor, w: Tensor, w_scale: Tensor | None, epilogue: int, **_: Any
) -> Tensor:
    rows = (a if sources is None else sources).shape[:1]
    return a.new_empty((*rows, *_weight_shape(w, w_scale)[-2:-1]), dtype=_out_dtype(epilogue))


def _fake_route(logits: Tensor, k: int, **_: Any) -> tuple[Tensor, ...]:
    return tuple(
        logits.new_empty((logits.shape[0], k), dtype=dtype) for dtype in (torch.int32, torch.float32)
    )


def _fake_sort(ids: Tensor, experts: int, **_: Any) -> tuple[Tensor, ...]:
    shapes = (experts,), (experts,), (ids.numel(),), ids.shape
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _fake_combine(rows: Tensor, slot_rows: Tensor, **_: Any) -> Tensor:
    return rows.new_empty((slot_rows.shape[0], rows.shape[-1]))


def _fake_experts(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _operator(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    operator = getattr(torch.ops.narrowcast, name).default
    names = [argument.name for argument in operator._schema.arguments]

    def fake_on_one_device(*arguments: Any) -> Any:
        # A single meta tensor sends a real call here, and it would return uninitialised memory.
        devices = {str(argument.device) for argument in arguments if isinstance(argument, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"the tensors are on {' and '.join(sorted(devices))}; move them to one device")
        return fake(**dict(zip(names, arguments, strict=True)))

    torch.library.register_fake(operator, fake_on_one_device, lib=_library)
    # Nothing here is differentiable, so outputs must not inherit requires_grad.
    _library.impl(operator, torch.library.fallthrough_kernel, "Autograd")

    def call(*arguments: Any) -> Any:
        try:
            return operator(*arguments)
        except RuntimeError as error:
            # As csrc/errors.hpp words them.
            if str(error).startswith("narrowcast: "):
                raise ValueError(str(error)) from None
            if str(error).startswith("narrowcast is out of memory: "):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    return call


quantize = _operator("quantize", _fake_quantize)
quantize_plain = _operator("quantize_plain", _fake_quantize_tuple)
quantize_two_level = _operator("quantize_two_level", _fake_quantize_tuple)
quantize_out = _operator("quantize_out", _fake_mutation)
search = _operator("search", _fake_quantize)
quantize_into = _operator("quantize_into", _fake_mutation)
dequantize = _operator("dequantize", _fake_dequantize)
dequantize_out = _operator("dequantize_out", _fake_mutation)
with_layout = _operator("with_layout", _fake_with_layout)
to_fnuz = _operator("to_fnuz", _fake_to_fnuz)
amax = _operator("amax", _fake_amax)
cast = _operator("cast", _fake_cast)
linear = _operator("linear", empty_product)
linear_plain = _operator("linear_plain", empty_product)
linear_out = _operator("linear_out", _fake_mutation)
linear_survey = _operator("linear_survey", lambda **_: "")
prepack = _operator("prepack", _fake_prepack)
unpack = _operator("unpack", _fake_unpack)
fused = _operator("fused", _fake_fused)
fused_out = _operator("fused_out", _fake_mutation)
swiglu_linear = _operator("swiglu_linear", empty_product)
swiglu_linear_out = _operator("swiglu_linear_out", _fake_mutation)
swiglu_fused = _operator("swiglu_fused", _fake_fused)
swiglu_fused_out = _operator("swiglu_fused_out", _fake_mutation)
unpack_stacked = _operator("unpack_stacked", _fake_unpack_stacked)
grouped_linear = _operator("grouped_linear", _fake_grouped_product)
grouped_linear_out = _operator("grouped_linear_out", _fake_mutation)
grouped_linear_survey = _operator("grouped_linear_survey", lambda **_: "")
route = _operator("route", _fake_route)
sort_by_expert = _operator("sort_by_expert", _fake_sort)
combine = _operator("combine", _fake_combine)
combine_out = _operator("combine_out", _fake_mutation)
experts = _operator("experts", _fake_experts)
experts_out = _operator("experts_out", _fake_mutation)
quantize_and_multiply = _operator("quantize_and_multiply", _fake_layer)
quantize_for_several = _operator("quantize_for_several", _fake_quantize_for_several)
multiply_quantized = _operator("multiply_quantized", _fake_layer)
multiply_prepacked = _operator("multiply_prepacked", _fake_multiply_prepacked)


def _quantize_once(x: Tensor, scheme: int) -> Any:
    """`quantize_plain`, but a graph that is being compiled gets one call for each value of x.

    Inductor merges no equal calls in a graph for inference.
    """
    if not isinstance(x, FunctionalTensor):
        return quantize_plain(x, scheme, None)
    # While it traces, torch gives x a new value for each write to it or to a view of it.
    value = x.from_functional()
    calls = vars(x).setdefault("_narrowcast_calls", {})
    if scheme not in calls or calls[scheme][0] is not value:
        calls[scheme] = value, quantize_plain(x, scheme, None)
    return calls[scheme][1]


_library.define("quantize_once(Tensor x, int scheme) -> (Tensor, Tensor)")
_library.impl("quantize_once", _quantize_once, "CompositeImplicitAutograd")
quantize_once = torch.ops.narrowcast.quantize_once.default
