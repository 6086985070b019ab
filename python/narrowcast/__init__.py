"""Fast, bit-exact quantization kernels for CUDA, HIP and the CPU."""

from narrowcast._activation import SwiGLU
from narrowcast._api import amax, cast, dequantize, native_fp8, quantize
from narrowcast._checkpoint import Conversion, ConvertedLayer, convert, load
from narrowcast._distributed import quantize_shard
from narrowcast._fused import gated_quantize, rms_norm_quantize
from narrowcast._library import native as _native
from narrowcast._linear import gated_linear, linear
from narrowcast._model import quantize_model
from narrowcast._module import Linear
from narrowcast._prepack import Prepacked, prepack
from narrowcast._quantized import Quantized
from narrowcast._scheme import PRESETS, Scheme, scheme
from narrowcast._table import TuningWarning, load_tuning
from narrowcast._tune import Tuned, tune

__version__: str = _native.version

__all__ = [
    "PRESETS",
    "Conversion",
    "ConvertedLayer",
    "Linear",
    "Prepacked",
    "Quantized",
    "Scheme",
    "SwiGLU",
    "Tuned",
    "TuningWarning",
    "amax",
    "cast",
    "convert",
    "dequantize",
    "gated_linear",
    "gated_quantize",
    "linear",
    "load",
    "load_tuning",
    "native_fp8",
    "prepack",
    "quantize",
    "quantize_model",
    "quantize_shard",
    "rms_norm_quantize",
    "scheme",
    "tune",
]

# Now, since compiled code could not load it on its first call.
load_tuning()
