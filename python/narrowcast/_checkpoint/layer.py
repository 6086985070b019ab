"""One layer's stored tensors, and the steps that several formats share in reading them."""

import functools
import math
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast._checkpoint.packing import INTEGER_FORMATS, codes_of_fields
from narrowcast._checkpoint.source import Source, check_no_nan
from narrowcast._core import blocks
from narrowcast._core.layouts import CODE_DTYPES, FLOAT_DTYPES, SCALE_DTYPES, ceil_div
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import Scheme, label
from narrowcast._layers.linear import Linear, check_schemes

FP8_FORMATS = {dtype: name for name, dtype in CODE_DTYPES.items() if dtype.is_floating_point}
_SCALE_FORMATS = {dtype: name for name, dtype in SCALE_DTYPES.items()}
# They serve quantized activations, outputs or caches, which may as well stay in 16 bits.
_FOR_INPUTS = {"input_scale", "input_global_scale", "input_zero_point"}
_OPTIONAL = {*_FOR_INPUTS, "output_scale", "k_scale", "v_scale"}
_SPELLINGS = {"activation_scale": "input_scale", "act_scale": "input_scale"}


@functools.cache
def _can_multiply(weights: Scheme, activations: Scheme) -> bool:
    try:
        check_schemes(weights, activations)
    except ValueError:
        return False
    return True


class LayerParts(NamedTuple):
    """What a reader gives: a linear layer, or one expert's share of a projection."""

    weight: Quantized
    bias: Tensor | None
    activations: Scheme | None
    input_scale: Tensor | None
    input_order: Tensor | None

    def layer(self) -> Linear:
        weight, bias, activations, scale, order = self
        return Linear(weight, bias, activations, input_scale=scale, input_order=order)


class StoredLayer:
    """`keys` has each tensor's stored name by its last part. `kind` is the name of the layer's class."""

    device: torch.device  # transformers tells it just before the layer is read

    def __init__(
        self,
        source: Source,
        name: str,
        keys: dict[str, str],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        kind: str = "Linear",
    ) -> None:
        self.kind = kind
        self.n, self.k = shape
        self._keys = {_SPELLINGS.get(leaf, leaf): key for leaf, key in keys.items()}
        self._unread = set(self._keys)
        self._source, self.dtype = source, dtype
        # In the model, and in the files.
        self.names = [name, *{key.rpartition(".")[0] for key in self._keys.values()}]

    def has(self, leaf: str) -> bool:
        return leaf in self._keys

    def place(self) -> Path:
        """Its file, or the folder if its tensors lie in several."""
        paths = {self._source.stored[key].path for key in self._keys.values()}
        return paths.pop() if len(paths) == 1 else self._source.folder

    def is_quantized(self, own: Iterable[str] = ()) -> bool:
        """`own` has the keys of the float layer's state dict."""
        floats = {"weight", "bias", *(name.partition(".")[0] for name in own)}
        return bool(self._keys.keys() - floats - _OPTIONAL)

    def used_keys(self) -> set[str]:
        return {key for leaf, key in self._keys.items() if leaf not in self._unread}

    def bytes_per_value(self) -> float:
        stored = [self._source.stored[key] for key in self._keys.values()]
        bits = sum(math.prod(each.shape) * int(re.findall(r"\d+|$", each.dtype)[0] or 8) for each in stored)
        return bits / 8 / max(self.n * self.k, 1)

    def discard(self, *leaves: str) -> None:
        """Counts them as used."""
        self._unread.difference_update(leaves)

    def read(self, leaf: str, shape: tuple[int, ...] | None, *dtypes: torch.dtype) -> Tensor:
        """Dimensions of size 1 are free, since tools differ in them. With no shape, all are."""
        if (key := self._keys.get(leaf)) is None:
            raise ValueError(f"the tensor {self.names[-1]}.{leaf} is missing from {self._source.folder}")
        tensor = self._source.tensor(key)
        shape = tensor.shape if shape is None else shape
        fits = [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]
        if not fits or tensor.dtype not in dtypes:
            raise ValueError(
                f"{key} is {tensor.dtype} of shape {list(tensor.shape)}, and config.json needs "
                f"{' or '.join(map(str, dtypes))} of shape {list(shape)}"
            )
        self._unread.discard(leaf)
        tensor = tensor.reshape(shape).to(self.device)
        check_no_nan(key, tensor)
        if "scale" in leaf and tensor.dtype in FLOAT_DTYPES and tensor.isinf().any():
            raise ValueError(f"{key} holds infinity; the checkpoint is damaged")
        if leaf in ("input_scale", "weight_global_scale") and not (tensor > 0).all():
            raise ValueError(
                f"{key} is {tensor.min().item()}, and must be positive; the checkpoint is damaged"
            )
        return tensor

    def check_scales(self, leaf: str, scale: Tensor, weight: Quantized) -> None:
        """Only a weight of zeros has no scale but 0. With zero points, its codes are alike but not 0."""
        codes = weight.data.view(torch.uint8)
        if not scale.float().any() and (codes != (0 if weight.zero_point is None else codes[:1, :1])).any():
            raise ValueError(
                f"{self._keys[leaf]} is 0, and the weight's codes are not; the checkpoint is damaged"
            )

    def grid(self, block: blocks.Block) -> tuple[int, int]:
        """How many blocks the weight has, down and across."""
        return tuple(  # type: ignore[return-value]
            1 if size == -1 else ceil_div(length, size)
            for length, size in zip((self.n, self.k), block, strict=True)
        )

    def scales(self, leaf: str, block: blocks.Block) -> Tensor:
        return self.read(leaf, self.grid(block), *FLOAT_DTYPES, torch.float8_e8m0fnu)

    def weight(
        self, data: Tensor, scale: Tensor, format: Any, block: blocks.Block, zero_point: Tensor | None = None
    ) -> Quantized:
        """With float scales, for blocks of any size that ours can tile."""
        finer = block if block in ((-1, -1), (1, -1)) else blocks.block_within(*block)
        if finer is None:
            raise ValueError(f"{self.names[-1]} has blocks of {block}; their width must be a multiple of 16")
        # The fast kernels for 8-bit activations want fp32. For 4-bit codes that would be much memory.
        scale = scale if format == "int4" and scale.dtype in FLOAT_DTYPES else scale.float()
        scale = blocks.refined(scale, (self.n, self.k), block, finer)
        if zero_point is not None:
            zero_point = blocks.refined(zero_point.int(), (self.n, self.k), block, finer)
            zero_point = zero_point if zero_point.any() else None
        scale_format: Any = _SCALE_FORMATS[scale.dtype]
        of = Scheme(format, finer, scale_format, zero_point=zero_point is not None)
        return Quantized(data, scale, of, zero_point=zero_point, columns=self.k, dtype=self.dtype)

    def weight_of_fields(
        self, fields: Tensor, scale: Tensor, zeros: Tensor, bits: int, block: blocks.Block
    ) -> Quantized:
        """From unsigned codes [N, K], and scales and unsigned zero points [N, G]."""
        zero_point = zeros.int() - 2 ** (bits - 1)
        return self.weight(codes_of_fields(fields, bits), scale, INTEGER_FORMATS[bits], block, zero_point)

    def small_floats(self, leaf: str, of: Scheme, global_scale: Tensor | None = None) -> Quantized:
        """NVFP4, MXFP4 or MXFP8."""
        columns = ceil_div(self.k, 2) if of.format == "e2m1" else self.k
        data = self.read(leaf, (self.n, columns), CODE_DTYPES[of.format])
        scale = self.read("weight_scale", self.grid(of.block), SCALE_DTYPES[of.scale_format], torch.uint8)
        q = Quantized(data, scale, of, global_scale=global_scale, columns=self.k, dtype=self.dtype)
        check_no_nan(self._keys["weight_scale"], q.scale)
        return q

    def order(self, leaf: str, group: int) -> Tensor | None:
        """The order of columns that puts each group's together, unless they are so already."""
        if not self.has(leaf):
            return None
        groups = self.read(leaf, (self.k,), torch.int32, torch.int64).long()
        expected = torch.arange(self.k, device=groups.device) // (self.k if group == -1 else group)
        if torch.equal(groups, expected):
            return None
        sorted_groups, order = groups.sort(stable=True)
        if not torch.equal(sorted_groups, expected):
            raise ValueError(f"{self._keys[leaf]} does not give each group {group} columns")
        return order

    def parts(
        self,
        weight: Quantized,
        activations: Scheme | str | None = None,
        *,
        static: bool = False,
        order: Tensor | None = None,
    ) -> LayerParts:
        """`activations` is a description where no Scheme can stand for them."""
        if isinstance(activations, Scheme) and not _can_multiply(weight.scheme, activations):
            activations = label(activations)
        if isinstance(activations, str):
            warnings.warn(
                f"no kernel multiplies {activations} activations by {label(weight.scheme)} weights, "
                "so those activations stay in 16 bits",
                stacklevel=1,
            )
            activations = None
            self.discard(*_FOR_INPUTS)
        input_scale = self.read("input_scale", (1,), *FLOAT_DTYPES) if static and activations else None
        bias = None
        if self.has("bias"):
            bias = self.read("bias", (self.n,), *FLOAT_DTYPES).to(self.dtype)
        if input_scale is not None and self.has("input_zero_point"):
            zero = self.read("input_zero_point", (1,), torch.int8, torch.int32, *FP8_FORMATS, *FLOAT_DTYPES)
            if zero.float().any():
                raise ValueError(f"{self._keys['input_zero_point']} is not 0, though the scheme is symmetric")
        if weight.offset is None:
            scales = [leaf for leaf in ("weight_scale", "weight_scale_inv", "scales") if self.has(leaf)]
            self.check_scales(scales[0], weight.scale, weight)
        if "weight" in self._unread and self._source.stored[self._keys["weight"]].shape == (1,):
            self.discard("weight")  # the guard that `save_pretrained` writes
        if unknown := self._unread - _OPTIONAL:
            raise ValueError(
                f"{self._keys[min(unknown)]} has no meaning in this format, and cannot be ignored"
            )
        return LayerParts(weight, bias, activations, input_scale, order)
