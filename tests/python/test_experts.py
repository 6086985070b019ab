"""nc.Experts against a loop over its experts in float64."""

import copy
import pickle

import pytest
import torch

import narrowcast as nc
from helpers import assert_same_bytes, randn, swiglu, values

pytestmark = pytest.mark.usefixtures("cpu_products")

BLOCKS, TOKENS, INT4 = ("fp8_block128", "fp8_group128"), ("fp8_token", "fp8_token"), ("int4_group128", None)
PAIRS = [
    BLOCKS,
    TOKENS,
    ("fp8_tensor", "fp8_token"),
    ("fp8_group128", "fp8_group128"),
    ("int8_token", "int8_token"),
    ("int8_token", nc.scheme("int8_token", zero_point=True)),
    *((name, None) for name in nc.PRESETS),
    (nc.scheme("int4_group128", zero_point=True), None),
]


def weight(scheme, device, experts, n, k, size=1.0):
    return nc.stack(
        [nc.quantize(randn(n, k, device=device) * (size * k**-0.5), scheme) for _ in range(experts)]
    )


def layer_of(pair, device, experts=4, h=256, i=128, gated=True, biased=False, **options):
    gate, up, down = (weight(pair[0], device, experts, n, k) for n, k in ((i, h), (i, h), (h, i)))
    for name, n in [("bias_gate", i)] * gated + [("bias_up", i), ("bias_down", h)] if biased else []:
        options[name] = randn(experts, n, device=device)
    return nc.Experts(gate if gated else None, up, down, activations=pair[1], **options)


def inputs(layer, tokens, k=2):
    device = layer.up.weight_codes.device
    logits = randn(tokens, layer.num_experts, device=device)
    return randn(tokens, layer.hidden_size, device=device), *nc.route(logits, k)


def by_a_loop(layer, x, ids, weights):
    """It rounds where the layer does, so that only the order of sums differs."""
    x, ids, weights = x.cpu(), ids.cpu(), values(weights)
    matrices = {part: values(part.weight) for part in layer.children()}

    def project(part, e, rows, scales):
        if part.activations is not None:
            rows = nc.quantize(
                rows, part.activations, scale=None if scales is None else scales[e % len(scales)].cpu()
            )
        return values(rows) @ matrices[part][e].T + (0 if part.bias is None else values(part.bias[e]))

    y = torch.zeros(x.shape, dtype=torch.float64)
    for e in ids[(ids >= 0) & (ids < layer.num_experts)].unique().tolist():
        tokens, slots = (ids == e).nonzero().T
        hidden = project(layer.up, e, x[tokens], layer.input_scale)
        if layer.gate is None:
            hidden = {"relu2": hidden.relu().square()}[layer.nonlinearity]
        else:
            f = nc.SwiGLU() if layer.nonlinearity == "silu" else layer.nonlinearity
            hidden = swiglu(
                project(layer.gate, e, x[tokens], layer.input_scale), hidden, f.alpha, f.limit, f.up_offset
            )
        rows = project(layer.down, e, hidden.to(x.dtype), layer.down_input_scale)
        y.index_add_(0, tokens, rows * weights[tokens, slots, None])
    return y


def assert_close(actual, expected, share=0.02):
    """A row may be further off: if its largest hidden value rounds the other way, all its codes move."""
    errors = (values(actual) - expected).norm(dim=-1)
    assert (errors <= 3 * share * expected.norm(dim=-1)).all()
    assert errors.median() <= share * expected.norm(dim=-1).median()


def check(layer, x, ids, weights):
    y = layer(x, ids, weights)
    assert y.dtype == x.dtype
    assert_close(y, by_a_loop(layer, x, ids, weights), 0.01 if layer.activations is None else 0.02)
    return y


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_every_pair_of_schemes(device, pair):
    layer = layer_of(pair, device)
    for tokens in (1, 7, 300 if device.type == "cuda" else 20):
        check(layer, *inputs(layer, tokens))


@pytest.mark.parametrize("pair", [BLOCKS, TOKENS, ("mxfp4", None)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("gated", "f"), [(True, nc.SwiGLU(1.702, 1.0, 1.0)), (False, "relu2")])
def test_biases_clamps_and_ungated_experts(device, pair, dtype, gated, f):
    layer = layer_of(pair, device, gated=gated, biased=True, nonlinearity=f)
    for tokens in (1, 9):
        x, ids, weights = inputs(layer, tokens)
        check(layer, x.to(dtype), ids.long(), weights.to(dtype))


@pytest.mark.parametrize("pair", [BLOCKS, TOKENS, ("int8_tensor", "int8_tensor"), INT4], ids=str)
@pytest.mark.parametrize("h", [33, 256])
def test_a_wide_layer_with_many_tokens_which_copies_them_to_their_rows(device, pair, h):
    scales = {"input_scale": 1 / 32, "down_input_scale": 1 / 16} if pair[1] == "int8_tensor" else {}
    layer = layer_of(pair, device, experts=2, h=h, i=1024, **scales)
    x, ids, weights = inputs(layer, 70)
    ids[3, 0] = -1
    check(layer, x if scales else x * torch.arange(1, 71, device=device).to(x.dtype)[:, None], ids, weights)


@pytest.mark.parametrize("scheme", ["fp8_tensor", "int8_tensor"])
@pytest.mark.parametrize("counts", [(1, 1), (4, 4), (1, 4), (4, 1)])
def test_static_scales_are_shared_or_each_experts_own(device, scheme, counts):
    # The first expert's scale clips its input, so that another's would show.
    unit = 1 / 448 if scheme == "fp8_tensor" else 1 / 127
    first, second = (unit * torch.tensor([0.5, 2, 4, 8], device=device)[-count:] for count in counts)
    layer = layer_of((scheme, scheme), device, input_scale=first, down_input_scale=second)
    for tokens in (1, 12):
        x, ids, weights = inputs(layer, tokens, 3)
        ids[0, 1] = -1
        check(layer, x, ids, weights)
    assert_same_bytes(layer.half().input_scale, first)


@pytest.mark.parametrize("pair", [BLOCKS, INT4], ids=str)
@pytest.mark.parametrize("tokens", [1, 6])
def test_absent_experts_add_nothing_and_repeats_each_count(device, pair, tokens):
    layer = layer_of(pair, device, biased=True)
    x, _, weights = inputs(layer, tokens, 4)
    for row in ([-1, 4, 2, 2**33], [1, 1, 1, 1], [-1, 4, -7, 100]):
        ids = torch.tensor([row] * tokens, device=device)
        # The workspace will reuse these, which are small enough to come from the same pool.
        [torch.full((1 << 14,), torch.nan, device=device) for _ in range(64)]
        y = check(layer, x, ids, weights.where((ids >= 0) & (ids < 4), torch.nan))
    assert not y.any()


@pytest.mark.parametrize("pair", [BLOCKS, TOKENS, INT4, ("fp8_block128", "fp8_block128")], ids=str)
def test_a_nan_token_spoils_only_its_own_row(device, pair):
    layer = layer_of(pair, device)
    x, ids, weights = inputs(layer, 9)
    expected = layer(x, ids, weights)
    x[4] = torch.nan
    y = layer(x, ids, weights)
    assert y[4].isnan().all()
    y[4] = expected[4]
    assert_same_bytes(y, expected)


@pytest.mark.parametrize("pair", [TOKENS, INT4], ids=str)
def test_no_tokens_and_a_result_in_place(device, pair):
    layer = layer_of(pair, device)
    assert layer(*inputs(layer, 0)).shape == (0, 256)
    x, ids, weights = inputs(layer, 5)
    expected = layer(x, ids, weights)
    assert layer(x, ids, weights, out=x) is x
    assert_same_bytes(x, expected)


@pytest.mark.parametrize("pair", [BLOCKS, ("nvfp4", None)], ids=str)
@pytest.mark.parametrize("tokens", [1, 13])
def test_ranks_that_share_the_experts_add_up(device, pair, tokens):
    whole = layer_of(pair, device, experts=6)
    x, ids, weights = inputs(whole, tokens, 3)
    total = 0
    for rank in range(2):
        part = nc.Experts(*(each.weight.chunk(2)[rank] for each in whole.children()), activations=pair[1])
        local = torch.arange(6, dtype=torch.int32, device=device) - 3 * rank
        total += part(x, ids, weights, expert_map=local.where((local >= 0) & (local < 3), -1)).float()
    assert_close(total, by_a_loop(whole, x, ids, weights))


@pytest.mark.parametrize("i", [192, 80, 64, 128])
def test_ranks_that_split_inside_a_scale_tile_add_up_with_one_bias(device, i):
    whole = layer_of(BLOCKS, device, i=2 * i, bias_down=(bias := randn(4, 256, device=device)))
    x, ids, weights = inputs(whole, 11)
    total = 0
    for rank in range(2):
        gate, up, down = (
            each.weight.chunk(2, dim)[rank] for each, dim in zip(whole.children(), (1, 1, 2), strict=True)
        )
        part = nc.Experts(gate, up, down, bias_down=None if rank else bias, activations="fp8_group128")
        total += check(part, x, ids, weights).float()
    assert_close(total, by_a_loop(whole, x, ids, weights), 0.05)


@pytest.mark.parametrize("pair", [BLOCKS, TOKENS, INT4], ids=str)
@pytest.mark.parametrize(("h", "i"), [(256, 192), (256, 232), (144, 80), (77, 33)])
def test_sizes_that_fit_no_tile(device, pair, h, i):
    layer = layer_of(pair, device, h=h, i=i)
    for tokens in (1, 40):
        check(layer, *inputs(layer, tokens))


@pytest.mark.parametrize(("experts", "k"), [(896, 22), (1024, 32)])
def test_many_experts(device, experts, k):
    gate, up, down = (nc.quantize(randn(experts, 32, 32, device=device) / 4, "fp8_token") for _ in range(3))
    layer = nc.Experts(gate, up, down, activations="fp8_token")
    for tokens in (1, 5):
        check(layer, *inputs(layer, tokens, k))


def test_gate_and_up_keep_their_own_global_scales(device):
    gate, up, down = (weight("nvfp4", device, 4, 128, 128, size) for size in (1, 4, 1))
    layer = nc.Experts(gate, up, down)
    assert (layer.up.weight.global_scale > 2 * layer.gate.weight.global_scale).all()
    for tokens in (1, 200):
        check(layer, *inputs(layer, tokens))


def test_halves_of_one_tensor_are_shared(device):
    joined = weight("fp8_block128", device, 4, 256, 256)
    layer = nc.Experts(
        *joined.chunk(2, 1), weight("fp8_block128", device, 4, 256, 128), activations="fp8_group128"
    )
    assert layer.up.weight.data.data_ptr() == joined.data[0, 128].data_ptr()
    check(layer, *inputs(layer, 5))
    assert all(each.is_contiguous() for each in layer.state_dict().values())


@pytest.mark.parametrize("pair", [BLOCKS, ("nvfp4", None), ("fp8_tensor", None)], ids=str)
def test_copies_moves_and_state_dicts_keep_the_layer(device, pair):
    layer, other = (layer_of(pair, device, biased=True) for _ in range(2))
    call = inputs(layer, 5)
    other.load_state_dict(layer.state_dict())
    for each in (
        other,
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer).cpu().to(device),
    ):
        assert_same_bytes(each(*call), layer(*call))
    assert "num_experts=4" in repr(layer)


def by_parts(layer, x, logits):
    ids, weights = nc.route(logits, 2)
    segments = nc.sort_by_expert(ids, layer.num_experts)
    gate, up, down = (each.weight for each in layer.children())
    hidden = nc.grouped_gated_linear(nc.quantize(x, layer.activations), gate, up, segments)
    rows = nc.grouped_linear(nc.quantize(hidden, layer.activations), down, segments.without_sources())
    return nc.combine(rows, segments, weights)


@pytest.mark.gpu
@pytest.mark.parametrize("i", [64, 256, 320])
def test_quantizing_inside_the_first_product_changes_no_byte(i):
    layer = layer_of(BLOCKS, torch.device("cuda"), i=i)
    x, logits = randn(3000, 256, device="cuda"), randn(3000, 4, device="cuda")
    x[1], x[2], x[3], x[4] = 0, torch.nan, x[3] * 1e-15, x[4] * 1e18
    assert_same_bytes(whole_layer(layer, x, logits), by_parts(layer, x, logits))


def whole_layer(layer, x, logits):
    return layer(x, *nc.route(logits, 2))


@pytest.mark.parametrize(
    ("run", "pair", "backend"),
    [
        (by_parts, BLOCKS, "inductor"),
        (whole_layer, TOKENS, "aot_eager"),
        (whole_layer, ("mxfp4", None), "inductor"),
    ],
)
def test_one_compiled_graph_serves_every_number_of_tokens(device, run, pair, backend):
    torch.compiler.reset()
    layer = layer_of(pair, device)
    compiled = torch.compile(run, fullgraph=True, backend=backend)
    for count, tokens in enumerate((5, 2, 40)):
        x, logits = randn(tokens, 256, device=device), randn(tokens, 4, device=device)
        for each in (x, logits):
            torch._dynamo.mark_dynamic(each, 0)
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_same_bytes(compiled(layer, x, logits), whole_layer(layer, x, logits))


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [BLOCKS, TOKENS, ("nvfp4", None)], ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 700])
def test_one_captured_graph_serves_every_routing_and_reloaded_weights(pair, tokens):
    device = torch.device("cuda")
    layer = layer_of(pair, device, experts=8)
    held = inputs(layer, tokens)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(*held)
    for round in range(4):
        other = layer_of(pair, device, experts=8)
        layer.load_state_dict(other.state_dict())
        for each, new in zip(held, inputs(layer, tokens), strict=True):
            each.copy_(new)
        if round == 3:
            held[1].fill_(7)
        graph.replay()
        assert_same_bytes(y, other(*held))


@pytest.mark.gpu
@pytest.mark.parametrize(("e", "i", "input_rows"), [(64, 512, 100), (4, 1024, 400)])
def test_the_workspace_is_as_stated(e, i, input_rows):
    layer = layer_of(BLOCKS, torch.device("cuda"), experts=e, h=1024, i=i)
    call = inputs(layer, 100, 4)
    out = torch.empty_like(call[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer(*call, out=out)
    stated = 8 * (e + 400) + (input_rows * 1024 + 400 * i) * (1 + 4 / 128) + 400 * 1024 * 2
    assert stated <= torch.cuda.max_memory_allocated() - before <= stated + 4096


@pytest.mark.parametrize("scheme", ["fp8_tensor", "nvfp4"])
def test_parts_that_shared_a_tensor_reload_apart(device, scheme):
    def made(gate, up, biases, scales):
        options = dict(zip(("bias_gate", "bias_up"), biases, strict=True))
        if scheme == "fp8_tensor":
            options |= {"activations": scheme, "input_scale": scales[0], "down_input_scale": scales[1]}
        return nc.Experts(gate, up, weight(scheme, device, 2, 32, 32), **options)

    one, zeros = torch.ones(1, device=device).expand(2), torch.zeros(2, 32, device=device)
    with torch.inference_mode():
        layer = made(*weight(scheme, device, 2, 64, 32).chunk(2, 1), (zeros, zeros), (one, one))
    gate, up = (weight(scheme, device, 2, 32, 32, size) for size in (1, 4))
    other = made(gate, up, randn(2, 2, 32, device=device).float(), (one / 64, one / 16))
    layer.load_state_dict(other.state_dict())
    call = inputs(layer, 5)
    assert_same_bytes(layer(*call), other(*call))
    assert not zeros.any()


def test_a_layer_holds_a_joined_weight_in_place_but_no_other_ranks_share():
    joined, down = weight("fp8_token", "cpu", 4, 64, 32), weight("fp8_token", "cpu", 4, 32, 32)
    layer = nc.Experts(*joined.chunk(2, 1), down, activations="fp8_token")
    assert layer.gate.weight_codes.data_ptr() == joined.data.data_ptr()
    shard = nc.Experts(*(w.chunk(2)[1] for w in (*joined.chunk(2, 1), down)), activations="fp8_token")
    assert all(part.nbytes == part.untyped_storage().nbytes() for part in shard.buffers())


def test_a_scale_that_a_shard_cannot_use_is_refused():
    gate, up = (weight("fp8_block128", "cpu", 2, 64, 128) for _ in range(2))
    down = weight("fp8_block128", "cpu", 2, 128, 128).chunk(2, 2)[0]
    with pytest.raises(ValueError, match="takes no down_input_scale"):
        nc.Experts(gate, up, down, activations="fp8_tensor", input_scale=1.0, down_input_scale=1.0)


def test_a_backward_pass_is_refused():
    layer = layer_of(INT4, "cpu")
    x, ids, weights = inputs(layer, 2)
    with pytest.raises(RuntimeError, match="no backward pass"):
        (x + layer(x, ids, weights.requires_grad_())).sum().backward()
    with pytest.raises(RuntimeError, match="no backward pass"):
        layer(x, ids, weights, out=x.clone().requires_grad_() * 2)


def test_bad_arguments_are_named():
    layer = layer_of(TOKENS, "cpu")
    gate, up, down = (each.weight for each in layer.children())
    x, ids, weights = inputs(layer, 3)
    out = torch.zeros(3, 255)
    for call, error, message in [
        (lambda: nc.Experts(gate, up, down, activations="fp8_tensor"), ValueError, "would mix tokens"),
        (
            lambda: nc.Experts(gate, up, down, activations="fp8_tensor", input_scale=1.0),
            ValueError,
            "down_input_scale",
        ),
        (lambda: nc.Experts(gate, up, down, input_scale=1.0), ValueError, "needs per-tensor"),
        (lambda: nc.Experts(gate, up, down, activations="nvfp4"), ValueError, "one level"),
        (lambda: nc.Experts(gate, up, up), ValueError, r"\[E, H, I\]"),
        (lambda: nc.Experts(down, up, down), ValueError, "one shape"),
        (lambda: nc.Experts(gate, x, down), TypeError, "w_up is"),
        (lambda: nc.Experts(gate, up, down, bias_up=x), ValueError, r"bias_up has shape"),
        (lambda: nc.Experts(None, up, down, bias_gate=x), ValueError, "without w_gate"),
        (lambda: nc.Experts(None, up, down, nonlinearity=nc.SwiGLU()), ValueError, "needs an up"),
        (lambda: layer(x[:2], ids, weights), ValueError, r"x must have shape \[3, 256\]"),
        (lambda: layer(x, ids.float(), weights), TypeError, "int32 or int64"),
        (lambda: layer(x, ids, weights[:, :1]), ValueError, "weights has shape"),
        (lambda: layer(x, ids.to("meta"), weights), ValueError, "one device"),
        (lambda: layer(x, ids, weights, out=out), ValueError, "out has shape"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not out.any()
