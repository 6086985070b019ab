"""One layer's stored tensors, and the steps that several formats share in reading them."""

import copy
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
from narrowcast._core.pairs import has_8_bit_kernel
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import PRESETS, Scheme, label
from narrowcast._layers.linear import Linear
from narrowcast._layers.smoothed import SmoothedLinear
from narrowcast._layers.weight import tensor_like

FP8_FORMATS: dict[torch.dtype, Any] = {
    dtype: name for name, dtype in CODE_DTYPES.items() if dtype.is_floating_point
}
_SCALE_FORMATS = {dtype: name for name, dtype in SCALE_DTYPES.items()}
# They serve quantized activations, outputs or caches, which may as well stay in 16 bits.
_FOR_INPUTS = {"input_scale", "input_global_scale", "input_scale_2", "input_zero_point"}
_OPTIONAL = {*_FOR_INPUTS, "output_scale", "output_zero_point", "k_scale", "v_scale", "k_bias", "v_bias"}
_SPELLINGS = dict.fromkeys(("activation_scale", "act_scale", "qscale_act"), "input_scale")
# What makers call a weight's scales. All of them multiply.
_SCALES = ("weight_scale", "weight_scale_inv", "scales", "scale", "qscale_weight")
_FP4_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


class MismatchError(ValueError):
    """A tensor's shape or type is not the one that the settings imply."""


@functools.cache
def _scheme(format: Any, block: blocks.Block, scale: torch.dtype, zero_point: bool) -> Scheme:
    scale_format: Any = _SCALE_FORMATS[scale]
    return Scheme(format, block, scale_format, zero_point=zero_point)


class LayerParts(NamedTuple):
    """What a reader gives: a linear layer, or one expert's share of a projection."""

    weight: Quantized
    bias: Tensor | None
    activations: Scheme | None
    input_scale: Tensor | None
    input_order: Tensor | None
    input_factors: Tensor | None = None

    def layer(self) -> Linear:
        weight, bias, activations, scale, order, factors = self
        if factors is not None:
            return SmoothedLinear(factors, weight, bias, activations, input_scale=scale, input_order=order)
        return Linear(weight, bias, activations, input_scale=scale, input_order=order)

    def values(self) -> Tensor:
        return tensor_like(self.weight, self.input_order, self.input_factors)._values()


class StoredLayer:
    """`keys` has each tensor's stored name by its last part. `kind` is the name of the layer's class."""

    device: torch.device  # transformers tells it just before the layer is read
    _quiet = False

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
        self.names = [name, *sorted({key.rpartition(".")[0] for key in self._keys.values()})]

    def has(self, leaf: str) -> bool:
        return leaf in self._keys

    def stored_dtype(self, leaf: str) -> str | None:
        """As safetensors names it."""
        return self._source.stored[self._keys[leaf]].dtype if self.has(leaf) else None

    def has_floats(self) -> bool:
        return self.has("weight") and self._source.stored[self._keys["weight"]].holds_values

    def headers(self) -> tuple[Any, ...]:
        """Layers that agree in this differ only in their values."""
        stored = self._source.stored
        return (
            self.n,
            self.k,
            *sorted((leaf, stored[key].shape, stored[key].dtype) for leaf, key in self._keys.items()),
        )

    def for_trial(self) -> "StoredLayer":
        """A copy on the CPU, whose reading leaves no trace and gives no warning."""
        trial = copy.copy(self)
        trial._unread, trial._quiet, trial.device = set(self._unread), True, torch.device("cpu")
        return trial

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
            raise MismatchError(
                f"{key} is {tensor.dtype} of shape {list(tensor.shape)}, and config.json needs "
                f"{' or '.join(map(str, dtypes))} of shape {list(shape)}"
            )
        self._unread.discard(leaf)
        tensor = (tensor.view(torch.uint8) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor).reshape(
            shape
        )
        if "scale" not in leaf or tensor.dtype not in FLOAT_DTYPES:
            tensor = tensor.to(self.device)
            check_no_nan(key, tensor)
            return tensor
        # Scales are small, and are checked before they move, so that the host does not wait for a GPU.
        least, greatest = map(float, tensor.aminmax()) if tensor.numel() else (1, 1)
        if not math.isfinite(least + greatest):
            check_no_nan(key, tensor)
            raise ValueError(f"{key} holds infinity; the checkpoint is damaged")
        if leaf in ("input_scale", "weight_global_scale", "pre_quant_scale") and least <= 0:
            raise ValueError(f"{key} is {least}, and must be positive; the checkpoint is damaged")
        return tensor.to(self.device)

    def inverse(self, leaf: str, shape: tuple[int, ...]) -> Tensor:
        """A scale that multiplies, from a stored one that divides."""
        divisor = self.read(leaf, shape, *FLOAT_DTYPES).float()
        if not divisor.all():
            raise ValueError(f"{self._keys[leaf]} holds 0, and it divides; the checkpoint is damaged")
        return torch.ones_like(divisor) / divisor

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

    def _scale_leaf(self) -> str:
        return next(
            (leaf for leaf in _SCALES if self.has(leaf)), "scales" if self.has("blocks") else _SCALES[0]
        )

    def has_e8m0_scales(self) -> bool:
        return self.stored_dtype(self._scale_leaf()) in ("U8", "F8_E8M0")

    def scales(self, block: blocks.Block, *, e8m0: bool = False) -> Tensor:
        """`e8m0` says that they are such, and so may be plain bytes."""
        if e8m0:
            return self._byte_scales(block, torch.float8_e8m0fnu)
        return self.read(self._scale_leaf(), self.grid(block), *FLOAT_DTYPES, torch.float8_e8m0fnu)

    def _byte_scales(self, block: blocks.Block, dtype: torch.dtype) -> Tensor:
        scale = self.read(leaf := self._scale_leaf(), self.grid(block), dtype, torch.uint8)
        if scale.dtype != dtype:
            check_no_nan(self._keys[leaf], scale := scale.view(dtype))
        return scale

    def fp8(self, block: blocks.Block) -> Quantized:
        data, e8m0 = self.read("weight", (self.n, self.k), *FP8_FORMATS), self.has_e8m0_scales()
        if e8m0 and block == (1, 32) and data.dtype == torch.float8_e4m3fn:
            return self.small_floats(data, PRESETS["mxfp8"])
        return self.weight(data, self.scales(block, e8m0=e8m0), FP8_FORMATS[data.dtype], block)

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
        of = _scheme(format, finer, scale.dtype, zero_point is not None)
        return Quantized(data, scale, of, zero_point=zero_point, columns=self.k, dtype=self.dtype)

    def weight_of_fields(
        self, fields: Tensor, scale: Tensor, zeros: Tensor | None, bits: int, block: blocks.Block
    ) -> Quantized:
        """From unsigned codes [N, K], and scales and unsigned zero points [N, G].

        Without `zeros`, they are the middle of the codes' range. Codes are widened to 4 or 8 bits.
        """
        zero_point = None if zeros is None else zeros.int() - 2 ** (bits - 1)
        if (wide := 4 if bits <= 4 else 8) != bits:
            fields = fields + (2 ** (wide - 1) - 2 ** (bits - 1))
        return self.weight(codes_of_fields(fields, wide), scale, INTEGER_FORMATS[wide], block, zero_point)

    def _fp4_codes(self, leaf: str) -> Tensor:
        return self.read(leaf, (self.n, ceil_div(self.k, 2)), *_FP4_DTYPES).view(torch.uint8)

    def small_floats(self, codes: str | Tensor, of: Scheme) -> Quantized:
        """MXFP4 or MXFP8, from the codes or the last part of their name."""
        if isinstance(codes, str) and of.format == "e2m1":
            codes = self._fp4_codes(codes)
        elif isinstance(codes, str):
            codes = self.read(codes, (self.n, self.k), CODE_DTYPES[of.format])
        return Quantized(codes, self.scales(of.block, e8m0=True), of, columns=self.k, dtype=self.dtype)

    def nvfp4(self, leaf: str, global_leaf: str, group: int) -> Quantized:
        """compressed-tensors' `weight_global_scale` divides, and the others' global scales multiply."""
        of, block = PRESETS["nvfp4"], (1, group)
        if group % 16:
            raise ValueError(f"{self.names[-1]} has a group_size of {group}; it must be a multiple of 16")
        data, scale = self._fp4_codes(leaf), self._byte_scales(block, torch.float8_e4m3fn)
        scale = blocks.refined(scale, (self.n, self.k), block, of.block)
        if global_leaf == "weight_global_scale":
            global_scale = self.inverse(global_leaf, (1,))
        else:
            global_scale = self.read(global_leaf, (1,), *FLOAT_DTYPES).float()
        weight = Quantized(data, scale, of, global_scale=global_scale, columns=self.k, dtype=self.dtype)
        self.check_scales(global_leaf, global_scale.clamp(min=0), weight)
        return weight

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
        factors: Tensor | None = None,
    ) -> LayerParts:
        """`activations` is a description where no Scheme can stand for them."""
        if isinstance(activations, Scheme) and not has_8_bit_kernel(activations, weight.scheme):
            activations = label(activations)
        if isinstance(activations, str):
            if not self._quiet:
                warnings.warn(
                    f"no 8-bit kernel multiplies {activations} activations by {label(weight.scheme)} "
                    "weights, so those activations stay in 16 bits",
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
            self.check_scales(self._scale_leaf(), weight.scale, weight)
        if "weight" in self._unread and self._source.stored[self._keys["weight"]].shape == (1,):
            self.discard("weight")  # the guard that `save_pretrained` writes
        if unknown := self._unread - _OPTIONAL:
            raise ValueError(
                f"{self._keys[min(unknown)]} has no meaning in this format, and cannot be ignored"
            )
        return LayerParts(weight, bias, activations, input_scale, order, factors)
