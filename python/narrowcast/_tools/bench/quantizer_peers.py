"""What narrowcast is timed beside: the plain formulas in torch, and other libraries where installed."""

import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]
FP8 = torch.float8_e4m3fn


def _blocks(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    blocks = x.float().view(-1, width)
    return blocks, blocks.abs().amax(1, keepdim=True)


def _fp8(quotients: Tensor) -> Tensor:
    return quotients.clamp(-448, 448).to(FP8)


def _fp4(quotients: Tensor) -> Tensor:
    m = quotients.abs()
    magnitude = torch.minimum(torch.minimum(2 * m, m + 2), m / 2 + 4).clamp(max=7).round().to(torch.uint8)
    codes = magnitude | quotients.signbit().to(torch.uint8) << 3
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _dynamic_fp8(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    blocks, amax = _blocks(x, width)
    scale = (amax / 448).clamp(min=2.0**-126)
    return _fp8(blocks / scale), scale


def _int8_token(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks, amax = _blocks(x, x.shape[-1])
    scale = (amax / 127).clamp(min=2.0**-126)
    return (blocks / scale).round().clamp(-128, 127).to(torch.int8), scale


def _mx(x: Tensor, code_max: int, encode: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    blocks, amax = _blocks(x, 32)
    exponent = ((amax / code_max).view(torch.int32) + 0x7FFFFF >> 23).clamp(min=1)
    return encode(blocks / (exponent << 23).view(torch.float32)), exponent.to(torch.uint8)


def _nvfp4(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    blocks, amax = _blocks(x, 16)
    scale = (amax / 6 / global_scale).clamp(2.0**-9, 448).to(FP8)
    return _fp4(blocks / (scale.float() * global_scale)), scale


def _normalized(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    y = torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), 1e-6)
    return _dynamic_fp8(y.to(x.dtype), x.shape[-1])


def _gated(x: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = x.float().chunk(2, -1)
    y = (torch.nn.functional.silu(gate) * up).to(x.dtype)
    codes, scales = _dynamic_fp8(torch.nn.functional.pad(y, (0, -y.shape[-1] % 128)), 128)
    return codes.view(len(y), -1)[:, : y.shape[-1]], scales


def formulas(given: Tensor, weight: Tensor) -> dict[str, Quantizer]:
    """`given` is the static scale, or the global scale. `weight` is the norm's."""
    return {
        "fp8_token": lambda x: _dynamic_fp8(x, x.shape[-1]),
        "int8_token": _int8_token,
        "fp8_group128": lambda x: _dynamic_fp8(x, 128),
        "fp8_static": lambda x: (_fp8(x.float() / given), given),
        "fp8_tensor": lambda x: _dynamic_fp8(x, x.numel()),
        "nvfp4": lambda x: _nvfp4(x, given),
        "mxfp4": lambda x: _mx(x, 6, _fp4),
        "mxfp8": lambda x: _mx(x, 448, _fp8),
        "rms_norm_fp8_token": lambda x: _normalized(x, weight),
        "silu_fp8_group128": _gated,
    }


def _vllm(given: Tensor) -> dict[str, Quantizer]:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    return {
        "fp8_token": functools.partial(ops.scaled_fp8_quant, use_per_token_if_dynamic=True),
        "int8_token": lambda x: ops.scaled_int8_quant(x)[:2],
        "fp8_group128": lambda x: per_token_group_quant_fp8(x, 128),
        "fp8_static": lambda x: ops.scaled_fp8_quant(x, given),
        "fp8_tensor": ops.scaled_fp8_quant,
    }


def _sglang(given: Tensor) -> dict[str, Quantizer]:
    import sgl_kernel

    def run(kernel: Callable[..., None], x: Tensor, scale: Tensor, *options: float) -> tuple[Tensor, Tensor]:
        codes = torch.empty_like(x, dtype=FP8)
        kernel(x, codes, scale, *options)
        return codes, scale

    per_group = functools.partial(sgl_kernel.sgl_per_token_group_quant_8bit, enable_v2=True)
    return {
        "fp8_token": lambda x: run(sgl_kernel.sgl_per_token_quant_fp8, x, given.new_empty(len(x), 1)),
        "fp8_group128": lambda x: run(
            per_group, x, given.new_empty(len(x), x.shape[1] // 128), 128, 1e-10, -448.0, 448.0
        ),
        "fp8_static": lambda x: run(sgl_kernel.sgl_per_tensor_quant_fp8, x, given, True),
        "fp8_tensor": lambda x: run(sgl_kernel.sgl_per_tensor_quant_fp8, x, given.new_zeros(1), False),
    }


def _torchao(given: Tensor) -> dict[str, Quantizer]:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    return {
        "nvfp4": lambda x: nvfp4_quantize(x, 16, given.view(()))[::-1],
        "mxfp4": lambda x: to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)[::-1],
        "mxfp8": lambda x: to_mx(x, FP8, 32, ScaleCalculationMode.RCEIL)[::-1],
    }


def libraries(given: Tensor) -> dict[str, dict[str, Quantizer]]:
    """The installed ones that run on `given`'s device."""
    known = (
        {"vllm": _vllm, "sgl_kernel": _sglang, "torchao": _torchao}
        if given.is_cuda
        else {"torchao": _torchao}
    )
    return {name: load(given) for name, load in known.items() if importlib.util.find_spec(name)}
