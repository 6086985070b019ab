import torch

import narrowcast as nc

PARTS = ("data", "scale", "zero_point", "global_scale", "offset")


def raw(tensor):
    """A tensor's bytes in logical order, on the CPU."""
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return dense.reshape(-1).view(torch.uint8)


def assert_same_bytes(actual, expected):
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    assert torch.equal(raw(actual), raw(expected))


def assert_same_quantized(actual, expected):
    assert (actual.scheme, actual.shape, actual.dtype) == (expected.scheme, expected.shape, expected.dtype)
    for name in PARTS:
        assert (getattr(actual, name) is None) == (getattr(expected, name) is None), name
        if getattr(expected, name) is not None:
            assert_same_bytes(getattr(actual, name), getattr(expected, name))


def randn(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(*shape).to(device, dtype)


def poison(q):
    """Fills the memory behind a Quantized with 0x7F."""
    for name in PARTS:
        if getattr(q, name) is not None:
            getattr(q, name).untyped_storage().fill_(0x7F)
    return q


def values(factor):
    """What a tensor or a Quantized means, in float64 on the CPU."""
    return (nc.dequantize(factor) if isinstance(factor, nc.Quantized) else factor).cpu().double()


def swiglu(gate, up, alpha, limit, up_offset):
    bound = torch.tensor(limit or torch.inf)
    gate = torch.minimum(gate, bound)
    return gate / (1 + torch.exp(-alpha * gate)) * (up.sign() * torch.minimum(up.abs(), bound) + up_offset)


def assert_close_to_float64(actual, expected):
    """Within the output's rounding, and a thousandth of the largest value for the sums."""
    largest = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        values(actual), expected, rtol=torch.finfo(actual.dtype).eps, atol=1e-3 * largest
    )


def assert_within_weight_only_bound(actual, x, w):
    """As docs/numerics.md has it, for float64 operands."""
    x, w = x.to(actual.device), w.to(actual.device)
    expected, epsilon = x @ w.mT, torch.finfo(actual.dtype).eps
    assert actual.shape == expected.shape
    assert ((actual - expected).abs() <= epsilon * (x.abs() @ w.abs().mT + expected.abs() / 2)).all()
