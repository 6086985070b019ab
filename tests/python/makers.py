"""Writes checkpoints as other makers lay them out, with torch alone, and says what their tensors mean."""

import json
import re
import shutil

import torch

import narrowcast as nc
from checkpoints import files, relative_error

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn


def _spread(scale, shape, block):
    rows, columns = (length if size == -1 else size for size, length in zip(block, shape, strict=True))
    return scale.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def _grid(shape, block):
    return [1 if size == -1 else -(-length // size) for size, length in zip(block, shape, strict=True)]


def _scales(shape, block, size):
    return size * (0.5 + torch.rand(_grid(shape, block)))


def _exponents(shape, block, lowest):
    """Bytes of e8m0, and their values."""
    powers = torch.randint(lowest, lowest + 3, _grid(shape, block))
    return (powers + 127).to(torch.uint8), 2.0**powers


def _fp4(shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    return codes[:, ::2] + 16 * codes[:, 1::2], E2M1[codes.long()]


def words(fields, bits):
    """Along the last dimension, with the low bits first."""
    runs = fields.long().unflatten(-1, (-1, 32 // bits))
    return (runs << torch.arange(0, 32, bits)).sum(-1).int()


# Each function below makes up a matrix of a shape. It returns the tensors to store, and their values.
def fp8(shape, block=(128, 128), leaf="weight_scale_inv", powers=False):
    codes, scale = (100 * torch.randn(shape)).clamp(-448, 448).to(E4M3), _scales(shape, block, 2e-4)
    stored = scale.reshape(()) if block == (-1, -1) else scale
    if powers:
        stored, scale = _exponents(shape, block, -13)
    return {"weight": codes, leaf: stored}, codes.float() * _spread(scale, shape, block)


def static_fp8(shape):
    parts, values = fp8(shape, (-1, -1), "weight_scale")
    return parts | {"input_scale": torch.tensor(0.02)}, values


def mxfp8(shape):
    return fp8(shape, (1, 32), "weight_scale", powers=True)


def mxfp4(shape, leaves=("weight_packed", "weight_scale")):
    (codes, values), (stored, scale) = _fp4(shape), _exponents(shape, (1, 32), -8)
    return dict(zip(leaves, (codes, stored), strict=True)), values * _spread(scale, shape, (1, 32))


def deepseek_v4_fp8(shape):
    parts, values = fp8(shape, leaf="scale", powers=True)
    return parts | {"scale": parts["scale"].view(torch.float8_e8m0fnu)}, values


def deepseek_v4_fp4(shape):
    parts, values = mxfp4(shape, ("weight", "scale"))
    types = {"weight": torch.int8, "scale": torch.float8_e8m0fnu}
    return {leaf: part.view(types[leaf]) for leaf, part in parts.items()}, values


def nvfp4(shape, static=True):
    (codes, values), scale = _fp4(shape), _scales(shape, (1, 16), 100).to(E4M3)
    whole = 7e-5 * (0.5 + torch.rand(()))
    parts = {"weight": codes, "weight_scale": scale, "weight_scale_2": whole}
    inputs = {"input_scale": torch.tensor(0.002)} if static else {}
    return parts | inputs, values * _spread(scale, shape, (1, 16)) * whole


def packed_integers(shape, bits=4, group=32):
    """compressed-tensors'."""
    fields, scale = torch.randint(2**bits, shape), _scales(shape, (1, group), 0.07 / 2**bits).bfloat16()
    parts = {"weight_packed": words(fields, bits), "weight_scale": scale, "weight_shape": torch.tensor(shape)}
    return parts, (fields - 2 ** (bits - 1)) * _spread(scale, shape, (1, group))


def gptq(shape, bits=4, group=32, reordered=False):
    """Version 2, with zero points."""
    fields, scale = torch.randint(2**bits, shape), _scales(shape, (1, group), 0.07 / 2**bits).half()
    zeros = 2 ** (bits - 1) + torch.randint(-1, 2, scale.shape)
    groups = (torch.randperm(shape[1]) if reordered else torch.arange(shape[1])) // group
    parts = {"qweight": words(fields, bits).T, "qzeros": words(zeros.T, bits), "scales": scale.T}
    return parts | {"g_idx": groups.int()}, (fields - zeros[:, groups]) * scale.float()[:, groups]


def symmetric_gptq(shape, bits=4, group=128, reordered=False):
    """Version 1, whose zero points are stored less 1. Layers that read one input share its order."""
    fields, scale = torch.randint(2**bits, shape), _scales(shape, (1, group), 0.1 / 2**bits).bfloat16()
    order = torch.randperm(shape[1], generator=torch.Generator().manual_seed(0))
    groups = (order if reordered else torch.arange(shape[1])) // group
    zeros = words(torch.full(scale.T.shape, 2 ** (bits - 1) - 1), bits)
    parts = {"qweight": words(fields, bits).T, "qzeros": zeros, "scales": scale.T, "g_idx": groups.int()}
    return parts, (fields - 2 ** (bits - 1)) * scale.float()[:, groups]


def awq(shape, group=128):
    def columns(fields):
        return words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    fields, scale = torch.randint(16, shape), _scales(shape, (1, group), 0.006).bfloat16()
    zeros = torch.randint(7, 10, scale.shape)
    parts = {"qweight": columns(fields), "qzeros": columns(zeros), "scales": scale.T}
    return parts, (fields - _spread(zeros, shape, (1, group))) * _spread(scale, shape, (1, group))


def _one_by_one(key, stack, hidden):
    """As ModelOpt and llm-compressor store experts that the float checkpoint has in stacks."""
    module, _, name = key.rpartition(".")
    matrices = stack if stack.shape[1 if name == "down_proj" else 2] == hidden else stack.mT
    leaves = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    views = zip(leaves, matrices.chunk(len(leaves), 1), strict=True)
    return {f"{module}.{index}.{leaf}": each for leaf, part in views for index, each in enumerate(part)}


def _stacked(key, stack, make, hidden):
    """The matrices' tensors, with a dimension for the experts in front. gpt-oss's has its own names."""
    flipped = stack.shape[1 if "down" in key else 2] != hidden
    made = [make(matrix.shape) for matrix in (stack.mT if flipped else stack)]
    (stack.mT if flipped else stack).copy_(torch.stack([values for _, values in made]))
    parts = {leaf: torch.stack([each[leaf] for each, _ in made]) for leaf in made[0][0]}
    if "blocks" in parts:
        return {f"{key}_blocks": parts["blocks"].unflatten(-1, (-1, 16)), f"{key}_scales": parts["scales"]}
    # ModelOpt adds a tensor's whole name to the stack's.
    names = {leaf: leaf[6:] if leaf in ("weight", "weight_scale_inv") else f"_{leaf}" for leaf in parts}
    return {
        key + names[leaf]: part.mT if flipped and part.dim() == 3 else part for leaf, part in parts.items()
    }


def write(folder, model, maker_of, settings=None, *, stacks=False):
    """Returns the float model that the folder means.

    `maker_of` gives a stored layer's function, or None. `stacks` keeps stacks of experts whole.
    """
    model.save_pretrained(folder / "float")
    floats, stored = files.load_file(folder / "float" / "model.safetensors"), {}
    hidden = model.config.get_text_config().hidden_size
    for key, tensor in floats.items():
        is_stack = tensor.dim() == 3 and re.search(r"_proj(\.weight)?$", key)
        if is_stack and stacks and (make := maker_of(key)):
            stored |= _stacked(key, tensor, make, hidden)
            continue
        is_matrix = tensor.dim() == 2 and key.endswith(".weight")
        layers = {key.removesuffix(".weight"): tensor} if is_matrix else {}
        layers = _one_by_one(key, tensor, hidden) if is_stack and not stacks else layers
        if not any(map(maker_of, layers)):
            stored[key] = tensor
            continue
        for name, matrix in layers.items():
            parts, values = make(matrix.shape) if (make := maker_of(name)) else ({"weight": matrix}, matrix)
            matrix.copy_(values)
            stored |= {f"{name}.{leaf}": part for leaf, part in parts.items()}
    files.save_file(floats, folder / "float" / "new", {"format": "pt"})
    shutil.move(folder / "float" / "new", folder / "float" / "model.safetensors")
    stored = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in stored.items()}
    files.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "float" / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return type(model).from_pretrained(folder / "float")


@torch.no_grad()
def assert_means(model, expected):
    """Each weight is the same, and each module of experts computes the same. Returns how many there are."""
    count = 0
    for name, module in model.named_modules():
        if isinstance(module, nc.Linear):
            weight = expected.get_submodule(name).weight
            torch.testing.assert_close(module.weight.float().cpu(), weight, rtol=1e-6, atol=0, msg=name)
            count += 1
        elif isinstance(module, nc.Experts):
            exact = expected.get_submodule(name)
            for role, weight in module.blueprint.weights(exact).items():
                if module.input_order is None:
                    values = nc.dequantize(getattr(module, role).weight).cpu()
                    torch.testing.assert_close(values, weight, rtol=1e-6, atol=0, msg=name)
            count += 1
    floats = expected.state_dict()
    for name, tensor in model.state_dict().items():
        if name in floats:
            torch.testing.assert_close(tensor.cpu(), floats[name], rtol=1e-6, atol=0, msg=name)
    return count


@torch.no_grad()
def logits_error(model, expected):
    """The median over the tokens, since one rounding may send a token to another expert."""
    tokens = torch.arange(3, 27).view(2, 12)
    actual = model(input_ids=tokens.to(model.device), use_cache=False).logits.flatten(0, 1).cpu()
    exact = expected(input_ids=tokens, use_cache=False).logits.flatten(0, 1)
    return torch.tensor([relative_error(*pair) for pair in zip(actual, exact, strict=True)]).median().item()
