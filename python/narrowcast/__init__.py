"""Fast, bit-exact quantization kernels for CUDA, HIP and the CPU."""

from narrowcast._api import amax, cast, dequantize, native_fp8, quantize
from narrowcast._library import native as _native
from narrowcast._quantized import Quantized
from narrowcast._scheme import PRESETS, Scheme, scheme

__version__: str = _native.version

__all__ = ["PRESETS", "Quantized", "Scheme", "amax", "cast", "dequantize", "native_fp8", "quantize", "scheme"]
