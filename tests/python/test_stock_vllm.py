"""vLLM, without our plug-in, serves each kind of file that convert writes with no warning."""

import warnings

import pytest
import torch

import narrowcast as nc
from engines import error_of, float_model, served

pytestmark = pytest.mark.gpu

FP8, INT8 = {"activations": "fp8_token"}, {"activations": "int8_token"}
WEIGHT_ONLY = ["int8_token", "int8_group128", "int4_group128", "int4_group128_zp", "nvfp4", "mxfp4", "mxfp8"]
EITHER = [
    *((each, {}) for each in WEIGHT_ONLY),
    ("fp8_block128", {}),
    ("fp8_block128", {"format": "compressed-tensors"}),
    ("fp8_token", FP8),
    ("fp8_tensor", {"activations": "fp8_tensor"}),
    ("int8_token", INT8),
    ("int4_group128", FP8),
    ("mxfp4", FP8),
]
CASES = [
    *(("llama", {}, *each) for each in EITHER),
    # Each token takes every expert, or a near tie in the router could send it another way in each engine.
    *(("qwen3_moe", {"num_experts_per_tok": 4}, *each) for each in EITHER),
    *(("llama", {}, each, {}) for each in ("fp8_token", "fp8_tensor", nc.Scheme("int4", (1, -1)))),
    ("llama", {}, "int8_tensor", INT8),
    ("llama", {}, "int8_token", {"activations": nc.scheme("int8_token", zero_point=True)}),
    ("llama", {"intermediate_size": 448}, "int4_group128", {}),
    ("llama", {"hidden_size": 192, "head_dim": 64}, "int4_group128", {}),
    ("mixtral", {"intermediate_size": 192}, "int4_group128", {}),
    ("mixtral", {}, "fp8_token", FP8 | {"skip": "layers.0.*.experts"}),
    ("mixtral", {}, "fp8_block128", {"skip": "experts"}),
    ("granitemoe", {}, "int4_group128", {"skip": "experts"}),
    # With two layers, the rounding of activations alone moves this model's logits by a tenth.
    ("llama4_text", {"num_hidden_layers": 1}, "fp8_token", FP8),
    ("llama4_text", {}, "int4_group128", {}),
    ("gpt_oss", {}, "mxfp4", {"format": "mxfp4"}),
    *(("llama", {}, each, {"importance": ...}) for each in ("int4_group32", "int4_group32_zp", "nvfp4")),
]


@pytest.mark.parametrize(("kind", "sizes", "scheme", "options"), CASES)
def test_it_serves_what_convert_writes(tmp_path, kind, sizes, scheme, options):
    (model := float_model(kind, **sizes)).save_pretrained(tmp_path / "float")
    if "importance" in options:
        options = {"importance": nc.calibrate(model, [torch.arange(64)[None]], progress=False)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "transformers")
        warnings.filterwarnings("error", ".*vLLM")
        nc.convert(tmp_path / "float", tmp_path / "out", scheme, progress=False, **options)
    # By default vLLM rounds block FP8 weights again, to scales that are powers of two.
    result = served(tmp_path / "out", {"VLLM_USE_DEEP_GEMM_E8M0": "0"})
    error = error_of(result, tmp_path / "out")
    print(f"off by {error:.1%}")
    # One rounding can move a quantized activation by a whole step.
    assert error < (0.12 if "activations" in options or scheme == "fp8_block128" else 0.03)
