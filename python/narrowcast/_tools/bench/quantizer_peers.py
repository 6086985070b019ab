"""What narrowcast is timed beside: the plain formulas in torch, and other libraries where installed."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# From the values, and memory for codes and scales, to the codes and scales. Some allocate their own.
Peer = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
Formula = Callable[[Tensor], tuple[Tensor, Tensor]]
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
    return _dynamic_fp8((torch.nn.functional.silu(gate) * up).to(x.dtype), 128)


def _formulas(given: Tensor, weight: Tensor) -> dict[str, Formula]:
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


def _allocating(formulas: dict[str, Formula]) -> dict[str, Peer]:
    def peer(formula: Formula) -> Peer:
        return lambda x, *_: formula(x)

    return {name: peer(formula) for name, formula in formulas.items()}


def _in_place(kernels: dict[str, Callable[[Tensor, Tensor, Tensor], Any]]) -> dict[str, Peer]:
    def run(name: str, x: Tensor, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        kernels[name](x, codes, scales)
        return codes, scales

    return {name: functools.partial(run, name) for name in kernels}


def _eager(given: Tensor, weight: Tensor) -> dict[str, Peer]:
    return _allocating(_formulas(given, weight))


def compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    """A choice of kernel that was made beside other processes, as with --check-only, is not kept."""
    return torch.compile(formula, fullgraph=True, dynamic=False, options={"autotune_local_cache": False})


def _compiled(given: Tensor, weight: Tensor) -> dict[str, Peer]:
    torch.compiler.reset()
    return _allocating({name: compiled(formula) for name, formula in _formulas(given, weight).items()})


def _vllm(_: Tensor, weight: Tensor) -> dict[str, Peer]:
    """The operators that vLLM 0.36's layers and fusion passes call."""
    importlib.import_module("vllm._custom_ops")
    ops = torch.ops._C
    return _in_place(
        {
            "fp8_token": lambda x, q, s: ops.dynamic_per_token_scaled_fp8_quant(q, x, s, None),
            "int8_token": lambda x, q, s: ops.dynamic_scaled_int8_quant(q, x, s, None),
            "fp8_group128": lambda x, q, s: ops.per_token_group_fp8_quant(
                x, q, s, 128, 1e-10, -448.0, 448.0, False, False, False
            ),
            "fp8_static": lambda x, q, s: ops.static_scaled_fp8_quant(q, x, s),
            "fp8_tensor": lambda x, q, s: ops.dynamic_scaled_fp8_quant(q, x, s),
            "rms_norm_fp8_token": lambda x, q, s: ops.rms_norm_dynamic_per_token_quant(
                q, x, weight, s, 1e-6, None, None
            ),
            "silu_fp8_group128": lambda x, q, s: ops.silu_and_mul_per_block_quant(q, x, s, 128),
        }
    )


def _sglang(*_: Tensor) -> dict[str, Peer]:
    """The kernels of SGLang 1.0, which compiles each at its first call."""

    def kernel(name: str, module: str = "") -> Any:
        return getattr(importlib.import_module(f"sglang.kernels.ops.quantization.{module or name}"), name)

    per_group, per_tensor = kernel("per_token_group_quant"), kernel("per_tensor_quant_fp8")
    return _allocating({"int8_token": kernel("per_token_quant_int8", "int8_kernel")}) | _in_place(
        {
            "fp8_token": kernel("per_token_quant_fp8"),
            "fp8_group128": per_group,
            "fp8_static": functools.partial(per_tensor, is_static=True),
            # It takes the maximum of the scale that is there and its own.
            "fp8_tensor": lambda x, q, s: per_tensor(x, q, s.zero_()),
            "silu_fp8_group128": functools.partial(per_group, fuse_silu_and_mul=True),
        }
    )


def _torchao(given: Tensor, _: Tensor) -> dict[str, Peer]:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    return _allocating(
        {
            "nvfp4": lambda x: nvfp4_quantize(x, 16, given.view(()))[::-1],
            "mxfp4": lambda x: to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)[::-1],
            "mxfp8": lambda x: to_mx(x, FP8, 32, ScaleCalculationMode.RCEIL)[::-1],
        }
    )


# Each takes the static scale or the global scale, and the norm's weight.
PEERS: dict[str, Callable[[Tensor, Tensor], dict[str, Peer]]] = {
    "eager": _eager,
    "compile": _compiled,
    "vllm": _vllm,
    "sglang": _sglang,
    "torchao": _torchao,
}
OPERATIONS = tuple(_formulas(torch.ones(1), torch.ones(1)))


def can_run(name: str, device: torch.device) -> bool:
    if name in ("eager", "compile"):
        return True
    return (name == "torchao" or device.type == "cuda") and importlib.util.find_spec(name) is not None
