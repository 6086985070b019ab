"""What cards without the sm90 family get: the vendor's library, e4m3fnuz layers, warnings and advice."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import narrowcast as nc
from narrowcast._cli.info import faster_target
from narrowcast._core import vendor
from narrowcast._functions import quantize as quantizers

SMALL_BLOCKS = ["mxfp8", "mxfp4", "nvfp4"]


def values(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def assert_within_bound(y, a, w, bias=None):
    """The contract's, for a weight-only product."""
    a, w = (each.double() if torch.is_tensor(each) else nc.dequantize(each).double() for each in (a, w))
    exact = a @ w.T + (0 if bias is None else bias.double())
    products, result = (2**-10, 2**-11) if y.dtype == torch.float16 else (2**-7, 2**-8)
    assert ((y - exact).abs() <= products * (a.abs() @ w.abs().T) + result * exact.abs()).all()


@pytest.mark.parametrize("of", SMALL_BLOCKS)
def test_small_blocks_multiply_each_other(device, of):
    a, w = (nc.quantize(values(*shape, 256, device=device), of) for shape in ((2, 70), (96,)))
    bias = values(96, device=device)
    for weight in (w, nc.prepack(w)):
        assert_within_bound(nc.linear(a, weight, bias), a, w, bias)


def vendor_arguments(a, w, bias=None):
    out = torch.full((*a.shape[:-1], w.shape[0]), torch.nan, dtype=torch.bfloat16)
    sides = (
        (each, None, None, 0)
        if torch.is_tensor(each)
        else (each.data, each.scale, each.global_scale, each.scheme._code)
        for each in (a, w)
    )
    return out, *next(sides), *next(sides), bias, False


@pytest.fixture
def no_refusals(monkeypatch):
    monkeypatch.setattr(vendor, "_refused", set())


def test_the_library_keeps_torchs_settings(no_refusals):
    settings = torch.backends.cuda.matmul
    x, w, bias = values(2, 3, 64), values(16, 64), values(16)
    arguments = vendor_arguments(x, w, bias)
    assert torch.ops.narrowcast.by_vendor(*arguments)
    assert_within_bound(arguments[0], x, w, bias)
    assert settings.allow_bf16_reduced_precision_reduction


def test_a_refusal_is_asked_for_once(monkeypatch, no_refusals):
    calls = []

    def refuse(*arguments, **_):
        calls.append(arguments)
        raise RuntimeError("this card has no FP8")

    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    a, w = nc.quantize(values(5, 64), "fp8_token"), nc.quantize(values(16, 64), "fp8_tensor")
    assert [vendor.multiply(*vendor_arguments(a, w)) for _ in range(2)] == [False, False]
    ((_, _, left, right, *_),) = calls
    assert (left.shape, right.shape) == ((5, 1), (1, 16))


@pytest.mark.parametrize("of", SMALL_BLOCKS)
def test_small_blocks_reach_torch_in_the_form_that_it_checks(monkeypatch, no_refusals, of):
    """No card at hand takes the call, so torch's own checks of it run on the meta device."""
    if of == "mxfp4" and torch.__version__ < "2.16":
        pytest.skip("an older torch's meta device may count two MXFP4 codes as one")
    scaled_mm, calls = torch.nn.functional.scaled_mm, []

    def on_meta(*arguments, **options):
        calls.append(arguments)
        moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.to("meta"), arguments)
        return torch.zeros_like(scaled_mm(*moved, **options), device="cpu")

    monkeypatch.setattr(torch.nn.functional, "scaled_mm", on_meta)
    a, w = nc.quantize(values(2, 100, 256), of), nc.quantize(values(144, 256), of)
    assert vendor.multiply(*vendor_arguments(a, w))
    assert torch.equal(
        calls[0][2][0].view(torch.uint8), a.with_layout("tiled_128x4").scale.flatten().view(torch.uint8)
    )


def library_calls():
    """Runs with the sm90 family off. Returns how many calls each product made to the library."""
    counts = {}

    def count(name, a, w, bias=None, **options):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = nc.linear(a, w, bias, **options)
        counts[name] = sum(
            each.name in ("aten::mm", "aten::addmm", "aten::_scaled_mm") for each in profile.events()
        )
        if not options:
            assert_within_bound(y, a, w.unpack() if isinstance(w, nc.Prepacked) else w, bias)

    x, floats, bias = (values(*shape, device="cuda") for shape in ((2, 1024, 8192), (4400, 8192), (4400,)))
    int4, nvfp4 = (nc.prepack(nc.quantize(floats, of)) for of in ("int4_group128", "nvfp4"))
    count("pieces", x, int4, bias)
    count("fp16", x.half(), int4)
    count("fp16 with a global scale", x.half(), nvfp4)
    count("few tokens", x[0, :100], int4)
    count("activation", x, int4, activation="relu")
    count("fp32 bias", x, int4, bias.float())
    count("fp8", nc.quantize(x, "fp8_token"), nc.quantize(floats, "fp8_token"), bias)
    count("int8", nc.quantize(x, "int8_token"), nc.quantize(floats, "int8_token"))
    count("refused", nc.quantize(x, "fp8_token"), nc.quantize(floats[:4399], "fp8_token"))
    layer = torch.compile(nc.Linear(int4), backend="aot_eager", dynamic=True, fullgraph=True)
    for tokens in (x[0, :5], x.flatten(0, 1)):
        assert_within_bound(layer(tokens), tokens, int4.unpack())
    return {name: each for name, each in counts.items() if each}


def printed_by(code, disabled):
    environment = os.environ | {"NARROWCAST_DISABLE": disabled}
    code = (
        f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from test_other_cards import *; {code}"
    )
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.strip()


@pytest.mark.gpu
def test_many_tokens_go_to_the_library():
    calls = printed_by("print(library_calls())", "sm90")
    assert calls == str({"pieces": 2, "fp16": 2, "fp8": 1, "refused": 1})


@pytest.mark.gpu
def test_the_general_kernel_warns_once():
    code = """import warnings
x, w = (nc.quantize(values(rows, 4096, device="cuda"), "fp8_token") for rows in (8, 4096))
other = nc.quantize(nc.dequantize(w), nc.scheme("fp8_token", format="e5m2"))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for each in (w, other, other):
        nc.linear(x, each)
print(*(each.message for each in caught), sep="\\n")"""
    (message,) = printed_by(code, "").splitlines()
    assert "8 tokens by a [4096, 4096] weight" in message
    assert "different formats" in message


def fp8_layers(weights, activations, static):
    w, stack = nc.quantize(values(64, 256), weights), nc.quantize(values(2, 256, 256), weights)
    scales = {"input_scale": 0.02} if static else {}
    yield nc.Linear(w, values(64), activations, **scales), ()
    ids = torch.tensor([[0], [1], [0]])
    scales |= {"down_input_scale": 64.0} if static else {}
    yield nc.Experts(stack, stack, stack, activations=activations, **scales), (ids, torch.ones(3, 1))


def codes_of(layer):
    return {each.dtype for name, each in layer.named_buffers() if name.endswith("weight_codes")}


@pytest.mark.parametrize(
    ("weights", "activations", "static"),
    [
        ("fp8_token", "fp8_token", False),
        ("fp8_block128", "fp8_group128", False),
        ("fp8_tensor", "fp8_tensor", True),
    ],
)
def test_fp8_layers_hold_fnuz_on_gfx942_and_save_e4m3(monkeypatch, weights, activations, static):
    x, plain = values(3, 256), list(fp8_layers(weights, activations, static))
    monkeypatch.setattr(quantizers, "native_fp8", lambda _: "e4m3fnuz")
    for (layer, routing), (expected, _) in zip(fp8_layers(weights, activations, static), plain, strict=True):
        assert codes_of(layer) == {torch.float8_e4m3fnuz}
        assert torch.equal(layer(x, *routing), expected(x, *routing))
        state = layer.state_dict()
        for name, each in expected.state_dict().items():
            assert state[name].dtype == each.dtype
            assert torch.equal(state[name].float(), each.float())

        addresses = [each.data_ptr() for each in layer.buffers()]
        changed = {name: each * 2 if name.endswith("weight_scale") else each for name, each in state.items()}
        for each in (layer, expected):
            each.load_state_dict(changed)
        assert [each.data_ptr() for each in layer.buffers()] == addresses
        torch.save(layer, file := io.BytesIO())
        file.seek(0)
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        for each in (layer, torch.load(file, weights_only=False), compiled):
            assert torch.equal(each(x, *routing), expected(x, *routing))


def test_weight_only_layers_keep_e4m3_on_gfx942(monkeypatch):
    monkeypatch.setattr(quantizers, "native_fp8", lambda _: "e4m3fnuz")
    assert codes_of(nc.Linear(nc.quantize(values(64, 256), "fp8_token"))) == {torch.float8_e4m3fn}


def test_info_names_the_target_that_would_be_faster():
    default = ["sm_80", "sm_89", "sm_90a", "sm_100f", "sm_120f", "compute_89"]
    assert {faster_target(f"sm_{each}", default) for each in (80, 86, 89, 90, 100, 103, 120, 121)} == {None}
    assert faster_target("sm_110", default) == "110a"
    assert faster_target("sm_89", ["sm_80"]) == "89"
    assert faster_target("sm_86", ["compute_80"]) == "86"
    assert faster_target("sm_90", ["sm_90"]) == "90a"
    assert faster_target("sm_103", ["sm_100a", "compute_89"]) == "103a"
