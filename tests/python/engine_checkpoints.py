"""A small checkpoint of each format that the plug-in for vLLM takes over."""

import functools
import warnings

import torch

import makers
import narrowcast as nc
from engines import float_model

_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_FLOATS = ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
_MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head", "*.gate"]}


def _converted(scheme, **options):
    def write(folder, model):
        model.save_pretrained(folder.with_name("float"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nc.convert(folder.with_name("float"), folder, scheme, progress=False, **options)

    return write


def _made(make, **settings):
    def write(folder, model):
        makers.write(folder, model, lambda name: make if "_proj" in name else None, settings)

    return write


def _shared_nvfp4(shape):
    parts, values = makers.nvfp4(shape)
    return parts | {"weight_scale_2": torch.tensor(7e-5)}, values * 7e-5 / parts["weight_scale_2"]


FORMATS = {
    "fp8 per row": _converted("fp8_token", activations="fp8_token"),
    "fp8 per tensor": _converted("fp8_tensor", activations="fp8_tensor"),
    "fp8 blocks": _converted("fp8_block128"),
    "fp8 blocks as compressed-tensors": _converted("fp8_block128", format="compressed-tensors"),
    "fp8 static": _made(
        makers.static_fp8, quant_method="fp8", activation_scheme="static", ignored_layers=_FLOATS
    ),
    "fp8 weights": _converted("fp8_token"),
    "int8": _converted("int8_token", activations="int8_token"),
    "int8 weights": _converted("int8_token"),
    "int4": _converted("int4_group128"),
    "int4 with zero points": _converted(nc.Scheme("int4", (1, 64), zero_point=True)),
    "nvfp4": _converted("nvfp4"),
    "mxfp4": _converted("mxfp4"),
    "fp8 by int4": _converted("int4_group128", activations="fp8_token"),
    "fp8 by mxfp4": _converted("mxfp4", activations="fp8_token"),
    "mxfp8": _converted("mxfp8"),
    "gpt-oss": _converted("mxfp4", format="mxfp4"),
    "awq": _made(makers.awq, quant_method="awq", bits=4, group_size=128, zero_point=True, version="gemm"),
    "gptq": _made(makers.symmetric_gptq, **_GPTQ),
    "gptq 8 bits": _made(functools.partial(makers.symmetric_gptq, bits=8), **_GPTQ | {"bits": 8}),
    "gptq reordered": _made(
        functools.partial(makers.symmetric_gptq, reordered=True), **_GPTQ | {"desc_act": True}
    ),
    "modelopt fp8": _made(makers.static_fp8, quant_algo="FP8", **_MODELOPT),
    "modelopt nvfp4": _made(_shared_nvfp4, quant_algo="NVFP4", group_size=16, **_MODELOPT),
    "modelopt nvfp4 apart": _made(makers.nvfp4, quant_algo="NVFP4", group_size=16, **_MODELOPT),
}


def checkpoint(parent, format, kind="llama", **changes):
    """Each call in a test draws other weights."""
    FORMATS[format](folder := parent / "out", float_model(kind, **changes))
    return folder
