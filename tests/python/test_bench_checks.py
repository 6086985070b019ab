"""The checks that keep a wrong kernel out of the benchmarks and the tuning table."""

import pytest
import torch

import narrowcast as nc
from helpers import randn
from narrowcast._functions import grouped, linear
from narrowcast._tools import tune
from narrowcast._tools.bench import product_peers, products
from narrowcast._tools.bench.operations import PRODUCTS
from narrowcast._tools.product_reference import ProductReference

DEEPEST = 7168  # of the standard layers, where a lost step is the smallest share of a sum


def losing_a_step(product, step=16):
    """It leaves out the last terms of each sum. 16 is the shortest step that a matrix unit takes."""

    def wrong(a, *arguments, **keywords):
        short = (a if isinstance(a, torch.Tensor) else a.data).clone()
        short[:, -step:] = 0
        a = short if isinstance(a, torch.Tensor) else nc.Quantized(short, a.scale, a.scheme)
        return product(a, *arguments, **keywords)

    return wrong


@pytest.fixture
def layer(device, monkeypatch):
    """With no copies to rotate through, and on the CPU with yardsticks that need no compiler."""
    monkeypatch.setattr("narrowcast._tools.timing.Rotation", lambda tensors: [tensors])
    if device.type == "cpu":
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    return product_peers.Layer(1, 128, DEEPEST, device)


@pytest.mark.parametrize("operation", PRODUCTS)
def test_bench_linear_refuses_a_lost_step_of_k(layer, monkeypatch, operation):
    assert list(products.checked_calls([operation], layer, [], [])) == [
        ("", products.yardstick(operation)),
        (operation, "narrowcast"),
    ]
    for name in ("linear", "gated_linear"):
        monkeypatch.setattr(nc, name, losing_a_step(getattr(nc, name)))
    with pytest.raises(RuntimeError, match=f"^{operation} by narrowcast is wrong at 1x128x{DEEPEST}"):
        products.checked_calls([operation], layer, [], [])


def test_bench_linear_checks_yardsticks_and_peers(layer, monkeypatch):
    right, failures = products.ours("weights_nvfp4", layer), []
    makers = {
        "right": lambda _: right,
        "wrong": lambda _: right._replace(call=lambda i: right.call(i) * 1.05),
        "broken": lambda layer: layer.missing,
        "unwanted": lambda _: right,
    }
    peers = [product_peers.Peer("weights_nvfp4", name, "torch", make) for name, make in makers.items()]
    monkeypatch.setattr(product_peers, "PEERS", peers)
    calls = products.checked_calls(["weights_nvfp4"], layer, ["right", "wrong", "broken"], failures)
    assert [name for _, name in calls] == ["bf16", "narrowcast", "right"]
    assert "by wrong is wrong" in failures[0]
    assert "AttributeError" in failures[1]
    monkeypatch.setattr(torch, "mm", losing_a_step(torch.mm))
    with pytest.raises(RuntimeError, match=r"^bf16 is wrong"):
        products.checked_calls(["weights_nvfp4"], layer, [], [])


def test_bench_linear_goes_on_where_fp8_cublas_refuses(layer, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("mat2 shape must be divisible by 16")

    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    calls = products.checked_calls(["int8_token"], layer, [], failures := [])
    assert list(calls) == [("int8_token", "narrowcast")]
    assert "divisible by 16" in failures[0]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 128, 128), (128, 4096, DEEPEST), (4096, 14336, 4096)])
def test_bench_linear_admits_every_installed_contender(shape, capsys):
    layer = product_peers.Layer(*shape)
    for operation in products.USUAL:
        calls = products.checked_calls([operation], layer, product_peers.NAMES, [])
        assert (operation, "narrowcast") in calls
    assert "left out" not in capsys.readouterr().out


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_the_reference_sees_a_lost_step_in_every_output_type(device, dtype, fast_accum):
    a = nc.quantize(randn(3, DEEPEST, device=device), "fp8_token")
    w = nc.quantize(randn(128, DEEPEST, device=device) * DEEPEST**-0.5, "fp8_token")
    out_scale = 1 / 64 if dtype.itemsize == 1 else None  # at which int8 saturates
    reference = ProductReference(a, [w], out_scale=out_scale or 1, fast_accum=fast_accum)
    options = {"out_dtype": dtype, "out_scale": out_scale, "fast_accum": fast_accum}
    assert reference.fault(lambda: nc.linear(a, w, **options)) is None
    assert "out of bounds" in reference.fault(lambda: losing_a_step(nc.linear)(a, w, **options))


def test_the_reference_is_not_fooled_by_an_earlier_result(device):
    x, w = randn(300, 64, device=device), nc.quantize(randn(300, 64, device=device), "int8_token")
    out = nc.linear(x, w)

    def all_but_the_first_row():
        nc.linear(x[1:], w, out=out[1:])
        return out

    assert ProductReference(x, [w]).fault(all_but_the_first_row).startswith("257 of ")


@pytest.mark.gpu
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn])
def test_the_tuner_refuses_a_lost_step_of_k(monkeypatch, out_dtype, gated, fast_accum):
    of = nc.scheme("fp8_token")
    trial = tune._Trial(tune._Layer(512, DEEPEST, of, of, gated, out_dtype, fast_accum), 96)
    assert all(map(trial.is_right, trial.plans))
    for name in ("linear", "gated_linear"):
        monkeypatch.setattr(linear, name, losing_a_step(getattr(linear, name)))
    assert not trial.is_right(trial.plans[0])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("a", "w"), [("fp8_group128", "fp8_block128"), ("fp8_tensor",) * 2, (None, "nvfp4")])
def test_the_tuner_refuses_a_wrong_grouped_product(device, monkeypatch, a, w, gated):
    a = torch.bfloat16 if a is None else nc.scheme(a)
    trial = tune._Trial(tune._Layer(32, 1024, a, nc.scheme(w), gated, torch.bfloat16, False, 6, device), 9)
    plans = trial.plans or [""]  # the CPU has none
    assert all(map(trial.is_right, plans))
    name = "grouped_gated_linear" if gated else "grouped_linear"
    right = getattr(grouped, name)

    def with_the_next_expert(*arguments, **keywords):
        *operands, (starts, counts, sources, *_) = arguments
        return right(*operands, nc.Segments(starts.roll(1), counts.roll(1), sources), **keywords)

    for wrong in (losing_a_step(right), with_the_next_expert):
        monkeypatch.setattr(grouped, name, wrong)
        assert not trial.is_right(plans[0])
