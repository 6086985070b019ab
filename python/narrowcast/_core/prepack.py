"""A weight in the order that the weight-only kernels want."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from narrowcast._core import ops
from narrowcast._core.checks import describe
from narrowcast._core.library import native
from narrowcast._core.quantized import Quantized, assembled
from narrowcast._core.scheme import Scheme
from narrowcast._core.scheme import scheme as changed_scheme

_MAX_RANK = 7  # the shape tensor needs one more


def _prepacking_helps(w: Quantized) -> bool:
    return w.data.is_cuda and native.prepack_helps(w.device.index, w.scheme._code, w.offset is not None)


class Prepacked:
    """What `prepack` returns. Pickles and copies hold the plain weight, and prepack it again."""

    __slots__ = ("_contents", "_stacked", "dtype", "scheme")

    # The weight itself, or its bytes and its shape tensor, as csrc/prepacked.hpp has them.
    _contents: Quantized | tuple[Tensor, Tensor]
    _stacked: bool  # as the weight was; its bytes do not show it
    scheme: Scheme
    dtype: torch.dtype

    def __init__(self, w: Quantized) -> None:
        if not isinstance(w, Quantized):
            raise TypeError(f"w is {describe(w)}; it must be a Quantized")
        if len(w.shape) < 2:
            raise ValueError(f"w has shape {list(w.shape)}; a weight must be [..., N, K]")
        self.scheme, self.dtype, self._stacked = w.scheme, w.dtype, w._stacked
        if w.data.numel() > 0 and len(w.shape) <= _MAX_RANK and _prepacking_helps(w):
            shape_tensor = w.data.new_empty(
                (*w.shape, 0), dtype=torch.uint8 if w.offset is None else w.offset.dtype
            )
            self._contents = ops.prepack(*w._arguments()), shape_tensor
        else:
            self._contents = w

    @property
    def shape(self) -> torch.Size:
        return self._contents.shape if isinstance(self._contents, Quantized) else self._contents[1].shape[:-1]

    @property
    def device(self) -> torch.device:
        return self._contents.device if isinstance(self._contents, Quantized) else self._contents[0].device

    def unpack(self) -> Quantized:
        """The weight that was prepacked, code for code and scale for scale."""
        if isinstance(self._contents, Quantized):
            return self._contents
        of = changed_scheme(self.scheme, scale_layout="row_major")
        data, scale, *rest = (ops.unpack_stacked if self._stacked else ops.unpack)(*self._contents, of._code)
        present = of.zero_point, of.two_level, self._contents[1].dtype != torch.uint8
        parts = [data, scale, *(rest.pop(0) if has else None for has in present)]
        odd = ops.value_shape(data, of, False)[-1] != self.shape[-1]
        return assembled(parts, of, self.dtype, odd).with_layout(self.scheme.scale_layout)

    def to(self, device: torch.device | str | int) -> "Prepacked":
        """The same weight, prepacked for another device."""
        return Prepacked(self.unpack().to(device))

    def __repr__(self) -> str:
        return f"Prepacked(shape={list(self.shape)}, {self.dtype}, on {self.device}, {self.scheme})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepacked, (self.unpack(),)

    def _arguments(self) -> tuple[Any, ...]:
        if isinstance(self._contents, Quantized):
            return self._contents._arguments()
        return (*self._contents, self.scheme._code, False, None, None, None)


def prepack(w: Quantized | Prepacked) -> Prepacked:
    """Reorders a weight once, for products with float16 or bfloat16 activations.

    Where the device has no kernels that gain by it, the result shares the memory of `w`.
    """
    return w if isinstance(w, Prepacked) else Prepacked(w)


def refuse_export() -> None:
    """A layer calls this before it uses prepacked bytes, whose order may change from release to release."""
    # Under torch 2.11's compiler, is_exporting() is always true. Later releases have no such flag.
    if getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting()):
        raise RuntimeError("a prepacked weight cannot be exported; export the model on the CPU")


def prepacked_from(contents: Any, scheme: Scheme, dtype: torch.dtype, stacked: bool) -> Prepacked:
    p = object.__new__(Prepacked)
    p._contents, p.scheme, p.dtype, p._stacked = contents, scheme, dtype, stacked
    return p


# With no serialized name, so that torch.export cannot write one to a file.
_pytree.register_pytree_node(
    Prepacked,
    lambda p: ([p._contents], (p.scheme, p.dtype, p._stacked)),
    lambda leaves, context: prepacked_from(next(iter(leaves)), *context),
    flatten_with_keys_fn=lambda p: (
        [(_pytree.GetAttrKey("_contents"), p._contents)],
        (p.scheme, p.dtype, p._stacked),
    ),
)
torch.serialization.add_safe_globals([Prepacked])
