"""Fast, bit-exact quantization kernels for CUDA, HIP and the CPU."""

import sys as _sys

from narrowcast import _pickling
from narrowcast._checkpoint import Conversion, ConvertedLayer, convert, load
from narrowcast._core.activation import SwiGLU
from narrowcast._core.library import native as _native
from narrowcast._core.prepack import Prepacked, prepack
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import PRESETS, Scheme, scheme
from narrowcast._core.tuning_table import TuningWarning, load_tuning
from narrowcast._functions.distributed import quantize_shard
from narrowcast._functions.fused import gated_quantize, rms_norm_quantize
from narrowcast._functions.grouped import grouped_gated_linear, grouped_linear, stack
from narrowcast._functions.linear import gated_linear, linear
from narrowcast._functions.quantize import amax, cast, dequantize, native_fp8, quantize
from narrowcast._functions.routing import Segments, combine, route, sort_by_expert
from narrowcast._layers import adapters as _adapters
from narrowcast._layers.calibration import calibrate
from narrowcast._layers.experts import Experts
from narrowcast._layers.linear import Linear
from narrowcast._layers.model import quantize_model
from narrowcast._tools.tune import Tuned, tune

__version__: str = _native.version

__all__ = [
    "PRESETS",
    "Conversion",
    "ConvertedLayer",
    "Experts",
    "Linear",
    "Prepacked",
    "Quantized",
    "Scheme",
    "Segments",
    "SwiGLU",
    "Tuned",
    "TuningWarning",
    "amax",
    "calibrate",
    "cast",
    "combine",
    "convert",
    "dequantize",
    "gated_linear",
    "gated_quantize",
    "grouped_gated_linear",
    "grouped_linear",
    "linear",
    "load",
    "load_tuning",
    "native_fp8",
    "prepack",
    "quantize",
    "quantize_model",
    "quantize_shard",
    "rms_norm_quantize",
    "route",
    "scheme",
    "sort_by_expert",
    "stack",
    "tune",
]

_pickling.pin_names(_sys.modules[__name__])
_adapters.enable_adapters()

# Now, since compiled code could not load it on its first call.
load_tuning()
