"""Cutting a Quantized, and quantizing on several ranks."""

import datetime

import pytest
import torch
from torch import distributed

import narrowcast as nc
from helpers import assert_same_bytes, assert_same_quantized, randn

SCHEMES = [
    *nc.PRESETS,
    nc.scheme("int4_group128", zero_point=True),
    nc.scheme("fp8_group128", scale_layout="column_major_aligned"),
    nc.scheme("nvfp4", scale_layout="tiled_128x4"),
]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("shape", "parts", "dim"),
    [
        ((256, 512), 2, 0),
        ((256, 512), 2, 1),
        ((576, 576), 4, 0),
        ((576, 576), 4, -1),
        ((130, 191), 3, 1),
        ((3, 130, 64), 2, 0),
        ((3, 130, 64), 4, 1),
        ((2, 64), 5, 0),
        ((0, 64), 2, 1),
    ],
)
def test_pieces_mean_the_same_values(device, scheme, shape, parts, dim):
    q = nc.quantize(randn(*shape, device=device), scheme)
    for piece, expected in zip(q.chunk(parts, dim), nc.dequantize(q).chunk(parts, dim), strict=True):
        assert piece.scheme.scale_layout == q.scheme.scale_layout
        assert_same_bytes(nc.dequantize(piece), expected)


def test_offsets_follow():
    q = nc.quantize(randn(4, 256), "int8_group128")
    q = nc.Quantized(q.data, q.scale, q.scheme, offset=randn(4, 2))
    assert_same_bytes(torch.cat([nc.dequantize(piece) for piece in q.chunk(4, 1)], 1), nc.dequantize(q))


@pytest.mark.parametrize(
    ("shape", "dim", "block"),
    [((512, 512), 0, (128, 128)), ((576, 128), 0, (1, 128)), ((128, 576), 1, (1, 32))],
)
def test_blocks_stay_as_large_as_they_can(shape, dim, block):
    pieces = nc.quantize(randn(*shape), "fp8_block128").chunk(2, dim)
    assert [piece.scheme.block for piece in pieces] == [block, block]


@pytest.mark.parametrize(
    ("scheme", "parts", "dim", "message"),
    [
        ("fp8_group128", 3, 1, r"column 86 falls inside a block of \(1, 128\)"),
        (nc.Scheme("int4", (1, -1)), 7, 1, "column 37 would split a byte of int4"),
        ("fp8_token", 0, 0, "parts must be positive"),
        ("fp8_token", 2, 2, "dim from -2 to 1"),
    ],
)
def test_bad_cuts(scheme, parts, dim, message):
    with pytest.raises(ValueError, match=message):
        nc.quantize(randn(4, 256), scheme).chunk(parts, dim)


def one_rank(rank, store):
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    whole = randn(256, 512)
    whole[200, 400] = 100
    for holder in (None, (0, 0), (255, 511)):
        values = whole.clone()
        if holder:
            values[holder] = torch.nan
        for name in nc.PRESETS:
            for dim in (0, 1):
                shard = nc.quantize_shard(values.chunk(2, dim)[rank], name, dim)
                assert_same_quantized(shard, nc.quantize(values, name).chunk(2, dim)[rank])

    # A layer split by columns, whose ranks add their sums.
    x, w = randn(8, 512), nc.quantize(whole, "fp8_token")
    a = nc.quantize_shard(x.chunk(2, 1)[rank], "fp8_token", 1)
    y = nc.linear(a, w.chunk(2, 1)[rank], out_dtype=torch.float32)
    distributed.all_reduce(y)
    expected = nc.linear(nc.quantize(x, "fp8_token"), w, out_dtype=torch.float32)
    torch.testing.assert_close(y, expected, rtol=1e-5, atol=1e-4)

    with pytest.raises(ValueError, match="zero point"):
        nc.quantize_shard(whole, nc.scheme("int8_token", zero_point=True), 1)
    if rank == 0:
        with pytest.raises(ValueError, match="ends inside a block"):
            nc.quantize_shard(whole[:, :24], "nvfp4", 1)
    else:
        nc.quantize_shard(whole[:, 24:], "nvfp4", 1)
    distributed.destroy_process_group()


def test_two_ranks_give_the_unsharded_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)
