"""A quantized tensor."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from narrowcast._core import blocks, layouts, ops
from narrowcast._core.checks import as_tensor, check_float_dtype, describe
from narrowcast._core.scheme import ScaleLayout, Scheme, as_scheme, scheme_from_code
from narrowcast._core.scheme import scheme as changed_scheme

_PARTS = ("data", "scale", "zero_point", "global_scale", "offset")


class Quantized:
    """Codes, scales, and the scheme that says what they mean.

    The constructor wraps existing tensors and checks that they fit together. It copies only scales whose
    strides are not the scheme's. `columns` is K, needed where two codes share a byte and K is odd, and
    `dtype` is the float type that the values came from. For values [E, N, K], a per-tensor or global scale
    may be [E]: one for each matrix.
    """

    __slots__ = ("_odd", "data", "dtype", "global_scale", "offset", "scale", "scheme", "zero_point")

    data: Tensor
    scale: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None
    offset: Tensor | None
    scheme: Scheme
    dtype: torch.dtype
    _odd: bool  # the last byte of a row holds one code; every size follows from this and `data`

    def __init__(
        self,
        data: Tensor,
        scale: Tensor | float,
        scheme: str | Scheme,
        *,
        zero_point: Tensor | int | None = None,
        global_scale: Tensor | float | None = None,
        offset: Tensor | float | None = None,
        columns: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        check_float_dtype(dtype)
        self.scheme = of = as_scheme(scheme)
        self.dtype = dtype
        self.data = _checked_codes(data, of)
        self._odd = columns is not None and of.format in layouts.PACKED_FORMATS and columns % 2 == 1
        if columns is not None and (columns < 0 or columns != self.shape[-1]):
            raise ValueError(
                f"columns is {columns}, but data of shape {list(data.shape)} holds {self.shape[-1]}"
            )
        for name, given, needed in (
            ("zero_point", zero_point, of.zero_point),
            ("global_scale", global_scale, of.two_level),
        ):
            if needed and given is None:
                raise ValueError(f"the scheme has a {name}; pass it as {name}=")
            if given is not None and not needed:
                raise ValueError(
                    f"{name} was given, but the scheme has none; leave it out, or change the scheme"
                )
        if offset is not None and (of.zero_point or of.scale_layout.startswith("tiled")):
            raise ValueError(
                "offset cannot be combined with a zero point or a tiled layout; leave one of them out"
            )

        layout = layouts.scale_layout(self.shape, of)
        whole = global_scale if of.two_level else scale if of.block == (-1, -1) else None
        each = data.dim() == 3 and isinstance(whole, Tensor) and whole.numel() == data.shape[0] > 1
        one = layouts.Layout((data.shape[0] if each else 1,), (1,))
        layout = one if of.block == (-1, -1) else layout
        self.scale = _placed("scale", scale, (layouts.SCALE_DTYPES[of.scale_format],), layout, data)
        self.zero_point = (
            None if zero_point is None else _placed("zero_point", zero_point, (torch.int32,), layout, data)
        )
        self.global_scale = (
            None
            if global_scale is None
            else _placed("global_scale", global_scale, (torch.float32,), one, data)
        )
        self.offset = (
            None if offset is None else _placed("offset", offset, layouts.FLOAT_DTYPES, layout, data)
        )

    @staticmethod
    def empty(
        shape: Sequence[int],
        scheme: str | Scheme,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> "Quantized":
        """Uninitialised memory for values of this shape, to pass as `out=`."""
        check_float_dtype(dtype)
        of = as_scheme(scheme)
        parts = ops.empty_parts(shape, of, torch.empty(0, device=device).device)
        return from_parts(parts, of, dtype, of.format in layouts.PACKED_FORMATS and shape[-1] % 2 == 1)

    @property
    def shape(self) -> torch.Size:
        """The shape of the values, whatever their packing."""
        return torch.Size(ops.value_shape(self.data, self.scheme, self._odd))

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str | int) -> "Quantized":
        """The same bytes on another device."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(
                f"device is {device!r}; to() only moves a Quantized, so use dequantize for a float type"
            )
        data = self.data.to(device)
        if data.device == self.device:
            return self
        # Tensor.to would close the gaps of an aligned layout.
        others = [
            None
            if part is None
            else torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=data.device).copy_(
                part
            )
            for part in self._parts()[1:]
        ]
        return assembled([data, *others], self.scheme, self.dtype, self._odd)

    def with_layout(self, scale_layout: ScaleLayout) -> "Quantized":
        """The same values with the scales in another layout. The codes are shared, not copied."""
        if scale_layout == self.scheme.scale_layout:
            return self
        of = changed_scheme(self.scheme, scale_layout=scale_layout)
        if self._stacked and of.block == (-1, -1):
            return assembled(self._parts(), of, self.dtype, self._odd)
        # The operator leaves the global scale alone, and takes only one.
        *before, global_scale, offset = self._arguments()
        moved = ops.with_layout(of._code, *before, None if global_scale is None else global_scale[:1], offset)
        zero_point = moved[1] if of.zero_point else None
        offset = None if self.offset is None else moved[1]
        return assembled(
            [self.data, moved[0], zero_point, self.global_scale, offset], of, self.dtype, self._odd
        )

    def to_fnuz(self) -> "Quantized":
        """The same values as e4m3fnuz codes with doubled scales, which is what gfx942 multiplies."""
        if self.scheme.format == "e4m3fnuz":
            return self
        if self.scheme.format != "e4m3":
            raise ValueError(f"the format is {self.scheme.format}; to_fnuz takes e4m3")
        if self._stacked:
            return stacked([each.to_fnuz() for each in self._matrices()], self.scheme.scale_layout)
        code_max = self.scheme.code_max
        of = changed_scheme(
            self.scheme, format="e4m3fnuz", code_max=None if code_max is None else max(code_max / 2, 2)
        )
        return from_parts(ops.to_fnuz(*self._arguments()), of, self.dtype, False)

    def chunk(self, parts: int, dim: int = 0) -> tuple["Quantized", ...]:
        """Splits as `torch.chunk` does, into views of the codes that mean the same values.

        Where a cut falls inside a block, every piece gets smaller blocks, over which the scales repeat.
        """
        rank, of = self.data.dim(), self.scheme
        if not isinstance(parts, int) or not isinstance(dim, int):
            raise TypeError(f"parts is {parts!r}, and dim is {dim!r}; both must be integers")
        if parts < 1 or not -rank <= dim < rank:
            raise ValueError(
                f"parts is {parts}, and dim is {dim}; "
                f"parts must be positive, and dim from {-rank} to {rank - 1}"
            )
        dim = dim % rank - rank
        length = self.shape[dim]
        size = layouts.ceil_div(length, parts)
        if size == length:
            return (self,)
        per_byte = 2 if dim == -1 and of.format in layouts.PACKED_FORMATS else 1
        if size % per_byte != 0:
            raise ValueError(
                f"a cut at column {size} would split a byte of {of.format} codes; cut at an even one"
            )
        block = blocks.block_to_cut(of.block, dim, size)
        finer = changed_scheme(of, block=block, scale_layout="row_major")
        whole = self.with_layout("row_major")

        def piece(index: int, data: Tensor) -> Quantized:
            columns = min(size, length - index * size) if dim == -1 else self.shape[-1]
            scale, zero_point, offset = (
                None if part is None else blocks.share(part, self.shape, of.block, block, dim, size, index)
                for part in (whole.scale, whole.zero_point, whole.offset)
            )
            global_scale = self.global_scale
            if self._stacked and dim == -3:
                scale, zero_point, offset, global_scale = (
                    part.split(size)[index] if part is not None and part.dim() == 1 else part
                    for part in (scale, zero_point, offset, global_scale)
                )
            assert scale is not None
            others: Any = {"zero_point": zero_point, "global_scale": global_scale, "offset": offset}
            q = Quantized(data, scale, finer, columns=columns, dtype=self.dtype, **others)
            return q.with_layout(of.scale_layout)

        return tuple(piece(*each) for each in enumerate(self.data.split(size // per_byte, dim)))

    def __repr__(self) -> str:
        return f"Quantized(shape={list(self.shape)}, {self.dtype}, on {self.device}, {self.scheme})"

    def __getstate__(self) -> dict[str, Any]:
        # The constructor's arguments, so that what is stored is as stable as the public API.
        parts = dict(zip(_PARTS, self._parts(), strict=True))
        # pickle cannot load one-byte floats.
        for name, part in parts.items():
            if part is not None and part.is_floating_point() and part.itemsize == 1:
                parts[name] = part.view(torch.uint8)
        return {**parts, "scheme": self.scheme, "columns": self.shape[-1], "dtype": self.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Quantized.__init__(self, **state)

    def _parts(self) -> list[Tensor | None]:
        return [self.data, self.scale, self.zero_point, self.global_scale, self.offset]

    @property
    def _stacked(self) -> bool:
        """Whether each matrix has its own per-tensor or global scale."""
        if self.global_scale is not None:
            return self.global_scale.numel() > 1
        return self.scheme.block == (-1, -1) and self.scale.numel() > 1

    def _matrices(self) -> list["Quantized"]:
        """Of a stacked weight, as views with row-major scales."""
        whole = self.with_layout("row_major")

        def part_of(part: Tensor | None, index: int) -> Tensor | None:
            return None if part is None else part[index : index + 1] if part.dim() == 1 else part[index]

        return [
            assembled([part_of(part, index) for part in whole._parts()], whole.scheme, self.dtype, self._odd)
            for index in range(self.shape[0])
        ]

    def _arguments(self) -> tuple[Any, ...]:
        """As the operators take a quantized tensor."""
        return (
            self.data,
            self.scale,
            self.scheme._code,
            self._odd,
            self.zero_point,
            self.global_scale,
            self.offset,
        )


def from_parts(parts: Sequence[Tensor], scheme: Scheme, dtype: torch.dtype, odd: bool) -> Quantized:
    """Wraps what an operator returned, with no checks: this is on every eager call's path."""
    q = object.__new__(Quantized)
    q.data = parts[0]
    q.scale = parts[1]
    q.zero_point = q.global_scale = q.offset = None
    if len(parts) == 3:
        if scheme.zero_point:
            q.zero_point = parts[2]
        else:
            q.global_scale = parts[2]
    q.scheme = scheme
    q.dtype = dtype
    q._odd = odd
    return q


def stacked(matrices: Sequence[Quantized], scale_layout: ScaleLayout) -> Quantized:
    """Joins matrices that are alike, and have row-major scales."""

    def joined(parts: Sequence[Any]) -> Tensor | None:
        if parts[0] is None:
            return None
        # torch cannot join every one-byte float.
        dtype = parts[0].dtype
        join = torch.cat if parts[0].dim() == 1 else torch.stack
        return join([part.view(torch.uint8 if dtype.itemsize == 1 else dtype) for part in parts]).view(dtype)

    parts = map(joined, zip(*(each._parts() for each in matrices), strict=True))
    return assembled(parts, matrices[0].scheme, matrices[0].dtype, matrices[0]._odd).with_layout(scale_layout)


def _checked_codes(data: Any, of: Scheme) -> Tensor:
    needed = layouts.CODE_DTYPES[of.format]
    aliases = (
        (torch.uint8, torch.float4_e2m1fn_x2)
        if of.format == "e2m1"
        else (torch.uint8,)
        if needed.is_floating_point
        else ()
    )
    if not isinstance(data, Tensor) or data.dtype not in (needed, *aliases):
        raise TypeError(f"data is {describe(data)}; {of.format} codes must be a {needed} tensor")
    if data.dim() == 0:
        raise ValueError("data has no dimensions; give it the shape [1]")
    return data if data.dtype == needed else data.view(needed)


def _placed(
    name: str, value: Any, dtypes: tuple[torch.dtype, ...], layout: layouts.Layout, data: Tensor
) -> Tensor:
    tensor = as_tensor(name, value, dtypes, data)
    device = data.device
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, and data on {device}; move them to one device")
    if tensor.shape != layout.shape:
        # One number may have any shape, and one for each token may lack its last dimension.
        single = tensor.numel() == 1 and all(size == 1 for size in layout.shape)
        if single or (*tensor.shape, 1) == layout.shape:
            tensor = tensor.reshape(layout.shape)
        elif len(layout.shape) > 2 and tensor.shape == layout.shape[-2:]:
            tensor = tensor.expand(layout.shape)  # one matrix's scales serve the whole batch
        else:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; it must have shape {list(layout.shape)}"
            )
    if all(size <= 1 or tensor.stride(i) == layout.strides[i] for i, size in enumerate(layout.shape)):
        return tensor
    return layout.empty(tensor.dtype, device).copy_(tensor.detach())


# Absent parts are left out, so that every leaf is a tensor. The context is plain values, which torch.export
# can store.
def _flatten_with_keys(q: Quantized) -> tuple[list[tuple[Any, Any]], Any]:
    present = {name: part for name, part in zip(_PARTS, q._parts(), strict=True) if part is not None}
    of = q.scheme
    context = (
        " ".join(present),
        layouts.FLOAT_DTYPES.index(q.dtype),
        q._odd,
        of._code,
        of.code_max,
        of.min_scale,
        of.amax_limit,
    )
    return [(_pytree.GetAttrKey(name), part) for name, part in present.items()], context


def _flatten(q: Quantized) -> tuple[list[Any], Any]:
    keyed, context = _flatten_with_keys(q)
    return [part for _, part in keyed], context


def _unflatten(leaves: Iterable[Any], context: Any) -> Quantized:
    names, dtype, odd, *encoded = context
    present = dict(zip(names.split(), leaves, strict=True))
    return assembled(
        [present.get(name) for name in _PARTS], scheme_from_code(*encoded), layouts.FLOAT_DTYPES[dtype], odd
    )


def assembled(parts: Iterable[Any], scheme: Scheme, dtype: torch.dtype, odd: bool) -> Quantized:
    q = object.__new__(Quantized)
    q.data, q.scale, q.zero_point, q.global_scale, q.offset = parts
    q.scheme, q.dtype, q._odd = scheme, dtype, odd
    return q


_pytree.register_pytree_node(
    Quantized,
    _flatten,
    _unflatten,
    serialized_type_name="narrowcast.Quantized",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([Quantized, Scheme])
