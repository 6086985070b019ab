"""quantize(rows=...), as a paged KV cache uses it."""

import pytest
import torch

import narrowcast as nc
from helpers import assert_same_bytes, assert_same_quantized, poison, randn, raw

SLOTS = [5, -1, 0, 12, 11, -(2**31), 7]  # of 12
CALLS = [
    *((of, {}) for of in nc.PRESETS.values() if of.block[0] == 1 and not of.two_level),
    (nc.scheme("fp8_group128", scale_layout="column_major"), {}),
    (nc.scheme("nvfp4", scale_layout="tiled_128x4"), {"global_scale": 0.01}),
    (nc.scheme("fp8_tensor"), {"scale": 0.5}),
]


def assert_written(cache, x, options, slots=SLOTS):
    """The slots hold what x's rows get alone, and all else is still poison."""
    actual, alone = (q.with_layout("row_major") for q in (cache, nc.quantize(x, cache.scheme, **options)))
    for name in ("data", "scale", "zero_point"):
        if (part := getattr(alone, name)) is None or part.dim() == 1:
            continue
        rows = raw(part).view(len(slots), -1)
        expected = torch.full((12, rows.shape[1]), 0x7F, dtype=torch.uint8)
        for row, slot in zip(rows, slots, strict=True):
            if 0 <= slot < 12:
                expected[slot] = row
        assert torch.equal(raw(getattr(actual, name)).view(12, -1), expected), name


@pytest.mark.parametrize(("of", "options"), CALLS)
@pytest.mark.parametrize(("slots", "each"), [((12,), (1024,)), ((3, 4), (2, 128)), ((12,), (3, 77))])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_each_row_goes_to_its_slot(device, of, options, slots, each, dtype):
    x, cache = randn(7, *each, device=device), poison(nc.Quantized.empty(slots + each, of, device=device))
    assert (
        nc.quantize(x, of, out=cache, rows=torch.tensor(SLOTS, dtype=dtype, device=device), **options)
        is cache
    )
    assert_written(cache, x, options)


VIEWS = {
    "keys beside values": lambda memory: memory.view(3, 2, 4, 2, 64)[:, 1],
    "heads before tokens": lambda memory: memory.view(3, 2, 2, 4, 64)[:, 0].transpose(1, 2),
    "gaps": lambda memory: memory.view(3, 4, 2, 128)[..., 3:67],
    "columns apart": lambda memory: memory.view(3, 4, 2, 128)[..., ::2],
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_caches_and_inputs(device, view):
    memory = torch.full((3072,), 0x7F, dtype=torch.int8, device=device)
    cache = poison(nc.Quantized(VIEWS[view](memory), memory.new_empty(3, 4, 2, 1).float(), "int8_token"))
    keys = randn(7, 6, 64, device=device)[:, 2:4]
    slots = torch.tensor(SLOTS, device=device).repeat_interleave(2)[::2]
    nc.quantize(keys, "int8_token", out=cache, rows=slots)
    assert_written(cache, keys, {})
    cache.data.fill_(0x7F)
    assert (memory == 0x7F).all()


def test_a_paged_cache_is_not_copied(device):
    cache = nc.Quantized(
        torch.zeros(64, 2, 2, 16, 64, dtype=torch.int8, device=device)[:, 0].transpose(1, 2),
        1.0,
        "int8_tensor",
    )
    x, slots = randn(2, 2, 64, device=device), torch.tensor([3, 1000], device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        nc.quantize(x, "int8_tensor", scale=cache.scale, out=cache, rows=slots)
    names = {event.name for event in profile.events()}
    assert "narrowcast::quantize_into" in names
    assert "aten::copy_" not in names
    assert_same_bytes(cache.data[62, 8], nc.quantize(x[1], "int8_tensor", scale=1.0).data)


def test_no_rows_and_no_slots(device):
    for tokens, slots in ((0, 4), (2, 0)):
        cache = poison(nc.Quantized.empty((slots, 32), "mxfp8", device=device))
        nc.quantize(
            randn(tokens, 32, device=device), "mxfp8", out=cache, rows=torch.arange(tokens, device=device)
        )
        assert_same_quantized(cache, poison(nc.Quantized.empty((slots, 32), "mxfp8", device=device)))


def test_it_compiles(device):
    @torch.compile(fullgraph=True, dynamic=True)
    def write(x, cache, slots):
        nc.quantize(x, "int8_token", out=cache, rows=slots)

    for count in (7, 4):
        x, cache = (
            randn(count, 64, device=device),
            poison(nc.Quantized.empty((12, 64), "int8_token", device=device)),
        )
        write(x, cache, torch.tensor(SLOTS[:count], device=device))
        assert_written(cache, x, {}, SLOTS[:count])


@pytest.mark.gpu
def test_a_graph_follows_the_slots():
    x, cache = randn(7, 2, 128, device="cuda"), nc.Quantized.empty((12, 2, 128), "fp8_token", device="cuda")
    slots, graph = torch.arange(7, device="cuda"), torch.cuda.CUDAGraph()
    nc.quantize(x, "fp8_token", out=cache, rows=slots)
    with torch.cuda.graph(graph):
        nc.quantize(x, "fp8_token", out=cache, rows=slots)
    poison(cache)
    slots.copy_(torch.tensor(SLOTS))
    graph.replay()
    assert_written(cache, x, {})


@pytest.mark.parametrize(
    ("preset", "cache", "slots", "options", "message"),
    [
        ("fp8_tensor", (9, 64), (3,), {}, "must be static"),
        ("nvfp4", (9, 64), (3,), {}, "global scale must be static"),
        ("fp8_block128", (9, 64), (3,), {}, "cannot split the tiles"),
        ("fp8_token", (9, 64), (3,), {"scale": torch.ones(9, 1)}, "only a per-tensor scale"),
        ("fp8_token", (9, 64), (4,), {}, r"rows has shape \[4\], and x \[3, 64\]"),
        ("fp8_token", (9, 64), (3, 64), {}, "rows has shape"),
        ("fp8_token", (9, 32), (3,), {}, r"has shape \[9, 32\]"),
        ("fp8_token", (64,), (3,), {}, "the sizes of its slots"),
    ],
)
def test_refusals_write_nothing(preset, cache, slots, options, message):
    out = poison(nc.Quantized.empty(cache, preset))
    with pytest.raises(ValueError, match=message):
        nc.quantize(randn(3, 64), preset, out=out, rows=torch.zeros(slots, dtype=torch.int32), **options)
    assert_same_quantized(out, poison(nc.Quantized.empty(cache, preset)))


def test_it_needs_out_and_integers():
    with pytest.raises(ValueError, match="pass the cache as out"):
        nc.quantize(randn(3, 64), "fp8_token", rows=torch.arange(3))
    with pytest.raises(TypeError, match="int32 or int64"):
        nc.quantize(
            randn(3, 64), "fp8_token", rows=torch.ones(3), out=nc.Quantized.empty((3, 64), "fp8_token")
        )
