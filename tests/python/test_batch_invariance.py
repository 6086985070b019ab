"""With batch_invariant=True, a row's bytes do not depend on the rest of the batch."""

import pickle

import pytest
import torch
from torch import nn

import narrowcast as nc
from helpers import assert_same_bytes, randn

PAIRS = [
    (None, "int4_group128"),
    (None, "fp8_token"),
    ("fp8_token", "fp8_token"),
    ("fp8_group128", "fp8_block128"),
    ("int8_token", "int8_token"),
    ("fp8_token", "mxfp4"),
    ("fp8_token", "int4_group128"),
    ("mxfp8", "mxfp8"),
]


def assert_invariant(run, rows):
    """`run` gives the results of some rows, as a batch of their own."""
    whole = run(torch.arange(rows))
    for count in (1, 2, 17, 33, 65, 130, rows // 2):
        some = torch.randperm(rows)[:count]
        assert_same_bytes(run(some), whole[some])


@pytest.mark.parametrize("k", [2048, 1100])
@pytest.mark.parametrize("pair", PAIRS)
def test_a_layer(device, pair, k):
    rows, n = (3000, 1024) if device.type == "cuda" else (140, 8)
    layer = nc.Linear.from_float(nn.Linear(k, n, device=device), pair[1], pair[0], batch_invariant=True)
    x = randn(rows, k, device=device, dtype=torch.float32)
    assert_invariant(lambda some: layer(x[some]), rows)


@pytest.mark.parametrize("prepacked", [False, True])
@pytest.mark.parametrize("pair", PAIRS)
def test_a_gated_product(device, pair, prepacked):
    rows, n = (700, 256) if device.type == "cuda" else (140, 4)
    weights = [nc.quantize(randn(n, 1024, device=device) / 32, pair[1]) for _ in range(2)]
    weights = [nc.prepack(w) if prepacked else w for w in weights]
    x = randn(rows, 1024, device=device)

    def run(some):
        a = nc.quantize(x[some], pair[0]) if pair[0] else x[some]
        return nc.gated_linear(a, *weights, out_dtype=torch.float32, fast_accum=True, batch_invariant=True)

    assert_invariant(run, rows)


@pytest.mark.parametrize("pair", PAIRS)
def test_experts(device, pair):
    rows, hidden, inner = (2000, 2048, 512) if device.type == "cuda" else (140, 128, 32)
    weights = [
        nc.stack([nc.quantize(randn(n, k, device=device) * k**-0.5, pair[1]) for _ in range(6)])
        for n, k in ((inner, hidden), (inner, hidden), (hidden, inner))
    ]
    layer = nc.Experts(*weights, activations=pair[0], batch_invariant=True)
    x, (shares, ids) = randn(rows, hidden, device=device), torch.rand(rows, 6, device=device).topk(2)
    assert_invariant(lambda some: layer(x[some], ids[some], shares[some]), rows)


def test_a_scale_that_tokens_share_must_be_static(device):
    w, x = nc.quantize(randn(8, 256, device=device), "fp8_token"), randn(140, 256, device=device)
    with pytest.raises(ValueError, match="dynamic scale that tokens share"):
        nc.Linear(w, None, "fp8_tensor", batch_invariant=True)
    with pytest.raises(ValueError, match="dynamic scale that tokens share"):
        nc.Experts(
            *[nc.stack([nc.quantize(randn(8, 8), "fp8_token")])] * 3,
            activations="fp8_tensor",
            batch_invariant=True,
        )
    with pytest.raises(ValueError, match="dynamic scale that tokens share"):
        nc.quantize_model(nn.Sequential(nn.Linear(8, 8)), "fp8_token", "fp8_tensor", batch_invariant=True)
    layer = nc.Linear(w, None, "fp8_tensor", input_scale=0.01, batch_invariant=True)
    assert_invariant(lambda some: layer(x[some]), len(x))


def test_a_model_keeps_the_setting_through_a_pickle():
    model = nn.Sequential(nn.Linear(256, 16), nn.Linear(16, 16))
    nc.quantize_model(model, "int8_token", "int8_token", batch_invariant=True)
    assert [layer.batch_invariant for layer in pickle.loads(pickle.dumps(model))] == [True, True]
