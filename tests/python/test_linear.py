"""nc.linear and nc.gated_linear against float64."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import narrowcast as nc
from helpers import assert_close_to_float64, assert_same_bytes, randn, swiglu, values

pytestmark = pytest.mark.usefixtures("cpu_products")

FP8 = torch.float8_e4m3fn
PAIRS = [
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_token", "fp8_tensor"),
    ("fp8_tensor", "fp8_token"),
    ("fp8_group128", "fp8_block128"),
    (nc.scheme("fp8_group128", scale_layout="column_major_aligned"), "fp8_group128"),
    (nc.scheme("fp8_token", format="e5m2"), nc.scheme("fp8_token", format="e5m2")),
    (nc.scheme("fp8_token", format="e4m3fnuz"), nc.scheme("fp8_token", format="e4m3fnuz")),
    (nc.scheme("int8_token", zero_point=True), "int8_token"),
    ("int8_group128", "int8_group128"),
]
ACTIVATIONS = {
    None: lambda y: y,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda y: functional.gelu(y, approximate="tanh"),
    "silu": functional.silu,
    "relu2": lambda y: y * y * (y > 0),
}


def operands(device, m=5, n=48, k=256, pair=("fp8_token", "fp8_token")):
    return nc.quantize(randn(m, k, device=device), pair[0]), nc.quantize(
        randn(n, k, device=device) / 16, pair[1]
    )


@pytest.mark.parametrize("shape", [(1, 192, 1024), (77, 33, 1368), (300, 576, 384), (0, 8, 128), (3, 8, 0)])
@pytest.mark.parametrize("pair", PAIRS)
def test_every_scaling(device, pair, shape):
    a, w = operands(device, *shape, pair)
    assert_close_to_float64(nc.linear(a, w, out_dtype=torch.float32), values(a) @ values(w).T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_scale_and_activation(device, activation, dtype):
    a, w = operands(device, m=200)
    bias = randn(48, device=device, dtype=dtype)
    y = nc.linear(a, w, bias, activation=activation, scale=-1.5, out_dtype=dtype)
    assert y.dtype == dtype
    assert_close_to_float64(y, ACTIVATIONS[activation](-1.5 * values(a) @ values(w).T + values(bias)))


@pytest.mark.parametrize("m", [3, 400])
@pytest.mark.parametrize("pair", PAIRS[:4])
def test_gated_to_floats_and_to_codes(device, pair, m):
    (a, gate), (_, up) = operands(device, m, pair=pair), operands(device, pair=pair)
    biases = randn(2, 48, device=device)
    expected = functional.silu(values(a) @ values(gate).T + values(biases[0]))
    expected *= values(a) @ values(up).T + values(biases[1])
    assert_close_to_float64(nc.gated_linear(a, gate, up, *biases), expected)
    codes = nc.gated_linear(a, gate, up, *biases, out_dtype=FP8, out_scale=0.25)
    assert codes.dtype == FP8
    assert_close_to_float64(codes, expected * 4)


@pytest.mark.parametrize("m", [3, 400])
@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("numbers", [(1.702, 7.0, 1.0), (1, 10, 0), (0.5, None, -2.0)])
def test_swiglu(device, numbers, weight_only, m):
    (a, gate), (_, up) = operands(device, m), operands(device)
    a = nc.dequantize(a, torch.bfloat16) if weight_only else a
    biases = torch.stack([torch.linspace(-100, 100, 48), torch.linspace(-12, 12, 48).roll(20)]).to(device)
    sums = [values(a) @ values(w).T + values(bias) for w, bias in zip((gate, up), biases, strict=True)]
    out = torch.empty(m, 48, device=device, dtype=torch.bfloat16)
    nc.gated_linear(a, gate, up, *biases, activation=nc.SwiGLU(*numbers), out=out)
    assert_close_to_float64(out, swiglu(*sums, *numbers))
    assert_same_bytes(nc.gated_linear(a, gate, up, *biases, activation=nc.SwiGLU(*numbers)), out)


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ({"limit": 0}, "limit is 0"),
        ({"limit": float("nan")}, "must be positive"),
        ({"alpha": float("inf")}, "must be finite"),
        ({"up_offset": "1"}, "must be a number"),
    ],
)
def test_a_bad_swiglu(numbers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nc.SwiGLU(**numbers)


def test_the_output_has_the_type_that_the_activations_came_from(device):
    a = nc.quantize(randn(2, 64, device=device, dtype=torch.float16), "fp8_token")
    assert nc.linear(a, operands(device, k=64)[1]).dtype == torch.float16


@pytest.mark.parametrize(("a_batch", "w_batch"), [((2, 3), ()), ((), (2,)), ((2, 3), (2, 3))])
def test_batches(device, a_batch, w_batch):
    a = nc.quantize(randn(*a_batch, 7, 256, device=device), "fp8_group128")
    w = nc.quantize(randn(*w_batch, 130, 256, device=device), "fp8_block128")
    assert_close_to_float64(nc.linear(a, w), values(a) @ values(w).mT)


def test_views_as_operands_and_as_the_output(device):
    a, w = operands(device, k=384)
    a = nc.Quantized(a.data[:, 64:320], a.scale, a.scheme)
    w = nc.Quantized(w.data[:, :256].T.contiguous().T, w.scale, w.scheme)
    buffer = torch.full((5, 100), 7.0, device=device)
    assert nc.linear(a, w, out=buffer[:, 3:51]).data_ptr() == buffer[:, 3:].data_ptr()
    assert_close_to_float64(buffer[:, 3:51], values(a) @ values(w).T)
    assert (buffer[:, :3] == 7).all()
    assert (buffer[:, 51:] == 7).all()


def test_autocast_changes_nothing(device):
    a, w = operands(device)
    with torch.autocast(device.type):
        y = nc.linear(a, w, out_dtype=torch.float32)
    assert_same_bytes(y, nc.linear(a, w, out_dtype=torch.float32))


def test_operands_that_do_not_fit_are_named_in_full(device):
    a, w = operands(device)[0], operands(device, k=128, pair=PAIRS[3])[1]
    with pytest.raises(ValueError, match=r"\[5, 256\].*e4m3.*\[48, 128\].*128"):
        nc.linear(a, w)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "tanh"}, "activation is 'tanh'"),
        ({"activation": "swiglu"}, "activation is 'swiglu'"),
        ({"activation": nc.SwiGLU()}, "as in gated_linear"),
        ({"out_dtype": torch.int32}, "output's type"),
        ({"bias": torch.ones(47)}, "bias"),
        ({"bias": [1.0]}, "bias"),
        ({"out": torch.ones(5, 47)}, "out"),
        ({"out": torch.ones(5, 48), "out_dtype": torch.float16}, "make them agree"),
        ({"out_scale": 2.0}, "out_scale"),
        ({"scale": torch.ones(1)}, "must be a number"),
        ({"fast_accum": "no"}, "fast_accum"),
    ],
)
def test_bad_options(device, options, message):
    moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        nc.linear(*operands(device), **moved)


def test_opcheck(device):
    a, w = operands(device, pair=PAIRS[-2])
    absent = (None, None, 0, False, None, None, None)
    rest = (*a._arguments(), *w._arguments(), *absent, 1, None, None, None, None, 1.0, 1.0, 1.0, 0.0)
    calls = {
        torch.ops.narrowcast.linear: rest,
        torch.ops.narrowcast.linear_out: (torch.zeros(5, 48, device=device), *rest),
        torch.ops.narrowcast.swiglu_linear: (*rest, 1.0, None, 0.0),
        torch.ops.narrowcast.linear_plain: (*w._arguments()[:3], *w._arguments()[:3], 1, None),
    }
    for operator, arguments in calls.items():
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_m(device, backend):
    def function(x, w, bias, out):
        a = nc.quantize(x, "fp8_group128")
        nc.linear(a, w, out=out)
        gates = "gelu", nc.SwiGLU(1.702, 7.0, 1.0), nc.SwiGLU()
        return nc.linear(a, w, bias), *(nc.gated_linear(a, w, w, bias, activation=gate) for gate in gates)

    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    w, bias = operands(device, k=2880, pair=PAIRS[3])[1], randn(48, device=device)
    for m in (1, 5, 129):
        frames = counter.frame_count
        x = randn(m, 2880, device=device)
        out, expected = torch.zeros(2, m, 48, device=device)
        torch.testing.assert_close(compiled(x, w, bias, out := out.clone()), function(x, w, bias, expected))
        torch.testing.assert_close(out, expected)
    assert counter.frame_count == frames  # torch always specialises a size of 1


@pytest.mark.gpu
@pytest.mark.parametrize("m", [16, 1024])
@pytest.mark.parametrize("pair", [PAIRS[0], PAIRS[3], PAIRS[-2]])
def test_long_sums_of_positive_terms(pair, m):
    a, w = (
        nc.quantize(torch.rand(rows, 16384, device="cuda"), s) for rows, s in zip((m, 512), pair, strict=True)
    )
    expected = values(a) @ values(w).T
    assert (values(nc.linear(a, w)) - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 700])
@pytest.mark.parametrize("pair", [PAIRS[0], PAIRS[3], PAIRS[-2]])
def test_the_same_bytes_in_graphs_and_on_two_streams(pair, m):
    a, w = operands("cuda", m, 512, 3584, pair)
    expected = nc.linear(a, w, out_dtype=torch.float32)
    graphs, wrong = [torch.cuda.CUDAGraph() for _ in range(2)], []
    streams = [torch.cuda.Stream() for _ in graphs]
    for graph, stream in zip(graphs, streams, strict=True):
        wrong.append(torch.zeros_like(expected, dtype=torch.bool))
        with torch.cuda.graph(graph, stream=stream):
            for result in [nc.linear(a, w, out_dtype=torch.float32) for _ in range(50)]:
                wrong[-1] |= result != expected
    for _ in range(100):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert not any(flags.any() for flags in wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4, 700])
@pytest.mark.parametrize("pair", [PAIRS[0], PAIRS[3], PAIRS[-2]])
def test_a_graph_sees_operands_that_the_kernel_before_it_wrote(pair, m):
    # Our own kernels let the next one start early, so each of these is written late.
    x, weight = randn(m, 2048, device="cuda"), randn(1024, 2048, device="cuda")
    a, w = nc.quantize(x, pair[0]), nc.quantize(weight, pair[1])
    packed_bias, bias = nc.quantize(weight[0, :1024], "int8_token"), randn(1024, device="cuda")
    steps = [
        lambda: nc.quantize(x, pair[0], out=a),
        lambda: nc.quantize(weight, pair[1], out=w),
        lambda: nc.dequantize(packed_bias, out=bias),
    ]
    for _ in steps:
        steps.append(steps.pop(0))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for step in steps:
                step()
            y = nc.linear(a, w, bias)
        for tensor in (x, weight, packed_bias.scale):
            tensor.copy_(torch.randn_like(tensor) * tensor.abs().max())
        graph.replay()
        torch.cuda.synchronize()
        assert_same_bytes(y, nc.linear(a, w, bias))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("pair", PAIRS)
def test_no_synchronisation_and_no_workspace_that_grows(pair):
    a, w = operands("cuda", 4096, 4096, 256, pair)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = nc.gated_linear(a, w, w, scale_up=0.5, out_dtype=FP8, out_scale=0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.shape == (4096, 4096)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 65536


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"), [(2**19 + 1, 4112, 128), (2**19 + 1, 16, 4112), (3, 2**19 + 1, 4112)]
)
@pytest.mark.usefixtures("large_gpu")
def test_tensors_past_two_to_the_31(m, n, k):
    a, w = (torch.randint(-8, 8, (rows, k), dtype=torch.int8, device="cuda") for rows in (m, n))
    y = nc.linear(a, w)
    assert torch.equal(y[-2:, -9:].cpu(), (values(a[-2:]) @ values(w[-9:]).T).bfloat16())
