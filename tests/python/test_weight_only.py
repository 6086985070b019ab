"""nc.linear with 16-bit activations, and nc.prepack."""

import copy
import io

import pytest
import torch
from torch.nn import functional

import narrowcast as nc
from helpers import assert_same_bytes, assert_same_quantized, assert_within_weight_only_bound, randn, values
from narrowcast._core.library import native

pytestmark = pytest.mark.usefixtures("cpu_products")

SCHEMES = [
    *nc.PRESETS.values(),
    nc.scheme("int4_group128", zero_point=True, scale_format="fp16", block=(1, 32)),
    nc.scheme("int4_group128", block=(1, -1), zero_point=True),
    nc.scheme(
        "int8_group128", zero_point=True, scale_format="bf16", block=(1, 256), scale_layout="column_major"
    ),
    nc.scheme("int4_group128", block=(1, 16)),
    nc.scheme("nvfp4", scale_layout="tiled_128x4"),
]
HALVES = [torch.bfloat16, torch.float16]


def weight(device, *shape, scheme="int4_group128"):
    return nc.quantize(randn(*shape, device=device) / 50, scheme)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", [(1, 192, 1024), (40, 33, 1365), (300, 130, 520)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_is_within_the_bound(device, scheme, shape, dtype):
    m, n, k = shape
    x, w = randn(m, k, device=device, dtype=dtype), weight(device, n, k, scheme=scheme)
    for form in (w, nc.prepack(w)):
        y = nc.linear(x, form)
        assert y.dtype == dtype
        assert_within_weight_only_bound(y, values(x), values(w))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("offset_dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("scheme", ["int4_group128", "int8_token", "int8_tensor", "hif8_token"])
def test_float_offsets(device, scheme, offset_dtype, dtype):
    x, w = randn(7, 384, device=device, dtype=dtype), weight(device, 70, 384, scheme=scheme)
    w = nc.Quantized(w.data, w.scale, scheme, offset=(torch.randn_like(w.scale) * 5).to(offset_dtype))
    assert_within_weight_only_bound(nc.linear(x, nc.prepack(w)), values(x), values(w))
    assert_same_quantized(nc.prepack(w).unpack(), w)


@pytest.mark.parametrize("shape", [(70, 333), (2, 3, 129, 256), (1, 1), (0, 64), (4, 0)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_unpacking_gives_every_byte_back(device, scheme, shape):
    w = weight(device, *shape, scheme=scheme)
    p = nc.prepack(w)
    assert (p.shape, p.scheme, p.dtype, p.device) == (w.shape, w.scheme, w.dtype, w.device)
    assert_same_quantized(p.unpack(), w)
    assert_same_quantized(p.to("cpu").unpack(), w)


def test_a_file_holds_the_plain_weight(device):
    w = weight(device, 64, 256)
    file = io.BytesIO()
    torch.save(nc.prepack(w), file)
    assert w.data.cpu().numpy().tobytes() in file.getvalue()
    for place in ("cpu", device):
        file.seek(0)
        assert_same_quantized(torch.load(file, map_location=place).unpack(), w)
    assert_same_quantized(copy.deepcopy(nc.prepack(w)).unpack(), w)


@pytest.mark.parametrize("m", [3, 300])
def test_batches_gates_and_int8_output(device, m):
    x, gate, up = randn(2, m, 256, device=device), weight(device, 2, 96, 256), weight(device, 2, 96, 256)
    bias = randn(96, device=device)
    expected = functional.silu(values(x) @ values(gate).mT + values(bias)) * (values(x) @ values(up).mT)
    for form in (lambda w: w, nc.prepack):
        torch.testing.assert_close(
            values(nc.gated_linear(x, form(gate), form(up), bias)), expected, rtol=0.01, atol=0.02
        )
        codes = nc.linear(x, form(up), out_dtype=torch.int8, out_scale=0.02, out_offset=3)
        assert (values(codes) - (values(x) @ values(up).mT / 0.02 + 3)).abs().max() < 0.8


def test_a_prepacked_weight_serves_quantized_activations_too(device):
    a, w = weight(device, 5, 256, scheme="int8_token"), weight(device, 64, 256, scheme="int8_token")
    assert_same_bytes(nc.linear(a, nc.prepack(w)), nc.linear(a, w))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_prepacked_weight_compiles(device, backend):
    def function(x, p, q):
        return nc.linear(x, p), nc.linear(x, q, activation="relu", scale=2.0)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    p, q = (nc.prepack(weight(device, 70, 2880, scheme=scheme)) for scheme in ("int4_group128", "mxfp4"))
    for m in (1, 5, 129):
        x = randn(m, 2880, device=device)
        torch.testing.assert_close(compiled(x, p, q), function(x, p, q))


def test_the_up_weight_need_not_have_the_gates_type_of_offset(device):
    x, q = randn(5, 256, device=device), nc.quantize(randn(64, 256, device=device), "int4_group128")
    gate, up = (
        nc.Quantized(q.data, q.scale, q.scheme, offset=randn(64, 2, device=device, dtype=dtype))
        for dtype in (torch.float32, torch.float16)
    )
    y = nc.gated_linear(x, nc.prepack(gate), nc.prepack(up), activation=None, out_dtype=torch.float32)
    expected = (values(x) @ values(gate).T) * (values(x) @ values(up).T)
    assert (values(y) - expected).norm() < 0.01 * expected.norm()


def test_the_up_weight_cannot_be_floats(device):
    x = randn(64, 64, device=device)
    with pytest.raises(ValueError, match=r"w_up is \[64, 64\] bf16; they must have one shape and one scheme"):
        nc.gated_linear(x, nc.cast(x, "e4m3"), x.T)


def test_what_does_not_fit_is_refused_by_name(device):
    w = weight(device, 64, 256)
    with pytest.raises(ValueError, match=r"\[3, 255\].*\[64, 256\] int4.*\(1, 128\)"):
        nc.linear(randn(3, 255, device=device), nc.prepack(w))
    with pytest.raises(ValueError, match="fp16, bf16 or quantized"):
        nc.linear(randn(3, 256, device=device, dtype=torch.float32), w)
    with pytest.raises(TypeError, match="must be a Quantized"):
        nc.prepack(w.data)
    with pytest.raises(TypeError, match="a is of type Prepacked"):
        nc.linear(nc.prepack(w), w)


@pytest.mark.gpu
def test_opcheck():
    w = weight("cuda", 70, 333, scheme=SCHEMES[-5])
    packed = torch.ops.narrowcast.prepack(*w._arguments()), w.data.new_empty(70, 333, 0), w.scheme._code
    calls = {
        torch.ops.narrowcast.prepack: w._arguments(),
        torch.ops.narrowcast.unpack: packed,
        torch.ops.narrowcast.linear_plain: (randn(5, 333, device="cuda"), None, 0, *packed, 3, None),
    }
    for operator, arguments in calls.items():
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 128, 1000])
def test_only_a_plain_weight_is_copied_and_the_same_bytes_each_time(m):
    x, w = randn(m, 3584, device="cuda"), weight("cuda", 512, 3584, scheme="int8_token")
    turned = nc.Quantized(w.data.T.contiguous().T, w.scale, w.scheme)
    for form in (nc.prepack(w), turned, w):
        first = nc.linear(x, form)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        again = nc.linear(x, form)
        assert torch.cuda.memory_allocated() - before == again.nbytes
        allowed = (
            0 if isinstance(form, nc.Prepacked) else 1.02 * w.data.nbytes
        )  # its codes, prepacked for the call
        if "sm90" not in native.matmul_families(0):
            # The sums of eight splits of a gated product, or a piece in 16 bits for the library.
            allowed += max(1.05 * 32 * again.nbytes, 2 * w.data.nbytes)
        assert torch.cuda.max_memory_allocated() - before <= again.nbytes + allowed
        assert all(torch.equal(nc.linear(x, form), first) for _ in range(100))
        del again


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"), [(2**19 + 1, 4112, 128), (2**19 + 1, 16, 4112), (3, 2**19 + 1, 4112)]
)
@pytest.mark.usefixtures("large_gpu")
def test_tensors_past_two_to_the_31(m, n, k):
    x = torch.randint(-8, 8, (m, k), dtype=torch.bfloat16, device="cuda")
    codes = torch.randint(-8, 8, (n, k), dtype=torch.int8, device="cuda")
    p = nc.prepack(nc.Quantized(codes, 1.0, "int8_tensor"))
    assert torch.equal(nc.linear(x, p)[-2:, -9:].cpu(), (values(x[-2:]) @ values(codes[-9:]).T).bfloat16())
    assert torch.equal(p.unpack().data, codes)
