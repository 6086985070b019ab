"""stack, and the grouped products against float64."""

import pickle

import pytest
import torch

import narrowcast as nc
from helpers import assert_same_bytes, assert_same_quantized, randn, swiglu, values
from narrowcast._core.library import native
from narrowcast._functions.grouped import survey

pytestmark = pytest.mark.usefixtures("cpu_products")

ZERO_POINTS = nc.scheme("int8_tensor", zero_point=True)
PAIRS = [
    *((name, name) for name in ("fp8_tensor", "fp8_token", "fp8_group128", "int8_token")),
    ("fp8_block128", "fp8_group128"),
    (ZERO_POINTS, nc.scheme("int8_token", zero_point=True)),
    *((name, None) for name in nc.PRESETS),
]


def matrices(scheme, device, experts=3, n=72, k=192):
    """Each has a size of its own, so that a scale of the wrong one shows."""
    return [
        nc.quantize(randn(n, k, device=device) * (4 ** (e % 3) * k**-0.5), scheme) for e in range(experts)
    ]


def integers(device, *numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def assert_close(actual, expected):
    assert ((values(actual) - expected).norm(dim=-1) <= 0.008 * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("scheme", [*nc.PRESETS, ZERO_POINTS, nc.scheme("nvfp4", scale_layout="tiled_128x4")])
def test_a_stack_means_what_its_matrices_did(device, scheme):
    each = matrices(scheme, device)
    w, expected = nc.stack(each), torch.stack([nc.dequantize(q) for q in each])
    assert (w.shape, w.scheme) == ((3, 72, 192), each[0].scheme)
    if w.scheme.two_level or w.scheme.block == (-1, -1):
        assert (w.global_scale if w.scheme.two_level else w.scale).shape == (3,)
    assert_same_bytes(nc.dequantize(w), expected)
    assert_same_quantized(nc.prepack(w).unpack(), w)
    assert_same_quantized(pickle.loads(pickle.dumps(w)), w)
    for dim in range(3):
        assert_same_bytes(torch.cat([nc.dequantize(piece) for piece in w.chunk(2, dim)], dim), expected)
    if w.scheme.format == "e4m3":
        assert torch.equal(nc.dequantize(w.to_fnuz()), expected)
    x = randn(5, 192, device=device)
    assert_close(nc.linear(x, nc.prepack(w)), values(x) @ values(expected).mT)


@pytest.mark.parametrize(("weights", "activations"), PAIRS)
@pytest.mark.parametrize("layout", ["sorted", "contiguous", "masked"])
def test_each_segment_takes_its_experts_weight(device, weights, activations, layout):
    starts, counts, rows = {
        "sorted": ((0, 40, 40), (40, 0, 7), 50),
        "contiguous": ((0, 16, 64), (9, 33, 1), 80),
        "masked": ((0, 20, 40), (20, 3, 0), 60),
    }[layout]
    sources = torch.randint(0, 11, (rows,), dtype=torch.int32, device=device) if layout == "sorted" else None
    segments = nc.Segments(integers(device, *starts), integers(device, *counts), sources)
    x = randn(rows if sources is None else 11, 192, device=device)
    a = x if activations is None else nc.quantize(x, activations)
    gate, up = (nc.stack(matrices(weights, device)) for _ in range(2))
    bias = randn(3, 144, device=device)
    read = values(a) if sources is None else values(a)[sources.cpu()]
    for take in (lambda w: w, nc.prepack):
        plain, gated = (torch.full((rows, 72), 7.0, dtype=x.dtype, device=device) for _ in range(2))
        nc.grouped_linear(a, take(up), segments, bias[:, 72:], out=plain)
        nc.grouped_gated_linear(
            a, take(gate), take(up), segments, *bias.chunk(2, 1), activation="relu", out=gated
        )
        for e, (start, count) in enumerate(zip(starts, counts, strict=True)):
            own = slice(start, start + count)
            sums = read[own] @ torch.cat([values(gate)[e], values(up)[e]]).T + values(bias)[e]
            assert_close(plain[own], sums[:, 72:])
            assert_close(gated[own], sums[:, :72].relu() * sums[:, 72:])
            plain[own] = gated[own] = 7
        assert (plain == 7).all()
        assert (gated == 7).all()


@pytest.mark.parametrize(("weights", "activations"), [PAIRS[1], PAIRS[4], ("mxfp4", None)])
def test_rows_past_a_count_affect_nothing(device, weights, activations):
    w, x = nc.prepack(nc.stack(matrices(weights, device))), randn(300, 192, device=device)
    w = w if activations is None else w.unpack()
    segments = nc.Segments(integers(device, 0, 100, 200), integers(device, 70, 1, 99))
    live = torch.arange(300, device=device) % 100 < segments.counts.repeat_interleave(100)
    results = [
        nc.grouped_linear(a if activations is None else nc.quantize(a, activations), w, segments)[live]
        for a in (x, x.where(live[:, None], torch.nan))
    ]
    assert_same_bytes(*results)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_joined_gate_and_up_is_read_where_it_lies(device, interleaved):
    joined = nc.stack(matrices("fp8_token", device, n=256))
    halves = joined.chunk(2, 1)
    if interleaved:
        halves = [nc.Quantized(joined.data[:, i::2], joined.scale[:, i::2], "fp8_token") for i in range(2)]
    segments = nc.sort_by_expert(torch.randint(0, 3, (9, 2), device=device), 3)
    a = nc.quantize(randn(9, 192, device=device), "fp8_token")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = nc.grouped_gated_linear(a, *halves, segments)
    assert not [event.name for event in profile.events() if "copy" in event.name]
    copies = (nc.Quantized(half.data.contiguous(), half.scale, "fp8_token") for half in halves)
    assert_same_bytes(y, nc.grouped_gated_linear(a, *copies, segments))


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize(("weights", "activations"), [*PAIRS[:5], ("int4_group128", None), ("nvfp4", None)])
def test_the_clamp_holds_on_every_kernel(device, weights, activations, rows):
    signs = torch.tensor([1.0, 1, -1, -1] * 16, device=device), torch.tensor([1.0, -1] * 32, device=device)
    gate, up = (nc.quantize((each * 100 / 128)[None, :, None].expand(2, 64, 128), weights) for each in signs)
    x = torch.ones(rows, 128, dtype=torch.bfloat16, device=device)
    a = x if activations is None else nc.quantize(x, activations)
    weights = (gate, up) if activations else (nc.prepack(gate), nc.prepack(up))
    segments = nc.Segments(integers(device, 0, 1), integers(device, 1, rows - 1))
    expected = swiglu(*(100 * values(each) for each in signs), 1.702, 7.0, 1.0).expand(rows, -1)
    plans = survey(a, weights, segments, x.new_empty(rows, 64), False)[2] if device.type == "cuda" else []
    try:
        for plan in ["", *plans]:
            native.force_plan(plan)
            y = nc.grouped_gated_linear(a, *weights, segments, activation=nc.SwiGLU(1.702, 7.0, 1.0))
            torch.testing.assert_close(values(y), expected, rtol=2**-8, atol=1e-6)
    finally:
        native.force_plan("")


def test_no_start_count_or_source_reaches_outside(device):
    w, x = nc.stack(matrices("fp8_token", device)), randn(4, 192, device=device)
    sources = integers(device, -1, 2**31 - 1, 0, 1, 2, 3)
    segments = nc.Segments(integers(device, -3, 2**31 - 1, 0), integers(device, 5, 5, 2**31 - 1), sources)
    guarded = torch.zeros(26, 72, dtype=x.dtype, device=device)
    a = nc.quantize(x, "fp8_token")
    nc.grouped_linear(a, w, segments, out=guarded[10:16])
    assert not guarded[:10].any()
    assert not guarded[16:].any()
    assert_close(guarded[12:16], values(a) @ values(w)[2].T)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 300])
@pytest.mark.parametrize(("weights", "activations"), [PAIRS[4], ("int4_group128", None)])
def test_the_last_of_over_4_gb_of_experts_is_found(large_gpu, weights, activations, rows):
    last = nc.quantize(randn(4096, 4096, device=large_gpu) / 64, weights)
    w = nc.Quantized.empty((600, 4096, 4096), weights, device=large_gpu)
    w.data[-1], w.scale[-1] = last.data, last.scale
    x = randn(rows, 4096, device=large_gpu)
    a = x if activations is None else nc.quantize(x, activations)
    segments = nc.sort_by_expert(torch.full((rows, 1), 599, device=large_gpu), 600)
    assert_close(
        nc.grouped_linear(a, w if activations else nc.prepack(w), segments), values(a) @ values(last).T
    )


def test_bad_arguments_are_named():
    w, x = nc.stack(matrices("int8_token", "cpu")), randn(4, 192)
    segments = nc.Segments(integers("cpu", 0, 1, 2), integers("cpu", 1, 1, 2))
    for call, error, message in [
        (lambda: nc.stack([]), ValueError, "no weights"),
        (lambda: nc.stack(w), TypeError, "a list"),
        (lambda: nc.stack([w]), ValueError, r"\[N, K\]"),
        (lambda: nc.stack([nc.quantize(x, "mxfp4"), nc.quantize(x, "nvfp4")]), ValueError, "one scheme"),
        (lambda: nc.grouped_linear(x[None], w, segments), ValueError, r"\[rows, K\]"),
        (lambda: nc.grouped_linear(x, w, tuple(segments)), TypeError, "narrowcast.Segments"),
        (lambda: nc.grouped_linear(x, w, segments, x[0, :72]), ValueError, r"shape \[3, 72\]"),
        (
            lambda: nc.grouped_linear(x, w, segments._replace(counts=segments.counts[:2])),
            ValueError,
            "counts has",
        ),
        (
            lambda: nc.grouped_linear(x, w, segments._replace(starts=segments.starts.long())),
            TypeError,
            "int32",
        ),
        (lambda: nc.grouped_linear(x, w, segments._replace(fill=2)), ValueError, "from 0 to 1"),
        (
            lambda: nc.grouped_linear(x[:0], w, segments._replace(sources=segments.starts)),
            ValueError,
            "no rows",
        ),
        (lambda: nc.grouped_linear(x, w, segments, out=torch.empty(5, 72)), ValueError, r"shape \[4, 72\]"),
    ]:
        with pytest.raises(error, match=message):
            call()
