"""Times a model of Llama 3 8B's shape, with random weights, in bf16 and after quantize_model."""

import argparse
import copy
import json
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import narrowcast as nc
from narrowcast._tools.timing import Chain, median_times

HIDDEN, INTERMEDIATE, VOCABULARY = 4096, 14336, 128256
HEADS, KV_HEADS, HEAD = 32, 8, 128
# The position of the first new token, and how many there are.
STEPS = {"decode": (1023, 1), "prefill": (0, 4096)}
SCHEMES = {
    "FP8 per token and channel": ("fp8_token", "fp8_token"),
    "int8 per token and channel": ("int8_token", "int8_token"),
    "FP8 1x128 by 128x128": ("fp8_block128", "fp8_group128"),
    "FP8 weights": ("fp8_token", None),
    "int4 weights": ("int4_group128", None),
    "NVFP4 weights": ("nvfp4", None),
}


# Every model shares these, so only the linear layers differ.
@torch.compile(dynamic=False)
def add_and_normalize(residual: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = residual + x
    return total, functional.rms_norm(total, (HIDDEN,), weight, 1e-5)


@torch.compile(dynamic=False)
def rotate_and_cache(qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, start: int) -> Tensor:
    def rotated(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat((-high, low), -1) * sin

    q, k, v = qkv.unflatten(1, (-1, HEAD)).split((HEADS, KV_HEADS, KV_HEADS), 1)
    cache[0, start : start + len(qkv)] = rotated(k)
    cache[1, start : start + len(qkv)] = v
    return rotated(q)


@torch.compile(dynamic=False)
def gate(x: Tensor) -> Tensor:
    return functional.silu(x[:, :INTERMEDIATE]) * x[:, INTERMEDIATE:]


class Layer(nn.Module):
    """With the projections joined as serving engines join them."""

    cache: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ParameterList(torch.ones(HIDDEN) for _ in range(2))
        self.qkv = nn.Linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD, bias=False)
        self.out = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.gate_up = nn.Linear(HIDDEN, 2 * INTERMEDIATE, bias=False)
        self.down = nn.Linear(INTERMEDIATE, HIDDEN, bias=False)
        self.register_buffer("cache", torch.randn(2, max(map(sum, STEPS.values())), KV_HEADS, HEAD))

    def forward(
        self, residual: Tensor, x: Tensor, cos: Tensor, sin: Tensor, start: int
    ) -> tuple[Tensor, Tensor]:
        residual, x = add_and_normalize(residual, x, self.norms[0])
        q = rotate_and_cache(self.qkv(x), cos, sin, self.cache, start)
        q, k, v = (each.transpose(0, 1)[None] for each in (q, *self.cache[:, : start + len(x)]))
        x = functional.scaled_dot_product_attention(q, k, v, is_causal=start == 0, enable_gqa=True)
        residual, x = add_and_normalize(residual, self.out(x[0].transpose(0, 1).flatten(1)), self.norms[1])
        return residual, self.down(gate(self.gate_up(x)))


class Model(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.lm_head = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, start: int) -> Tensor:
        """The next token's logits."""
        positions = torch.arange(start, start + len(tokens), device=tokens.device)
        angles = (
            positions[:, None, None]
            * 5e5 ** (torch.arange(HEAD, device=tokens.device) * 2 % HEAD / -HEAD).float()
        )
        residual = self.embedding(tokens)
        x, cos, sin = (
            torch.zeros_like(residual),
            angles.cos().to(residual.dtype),
            angles.sin().to(residual.dtype),
        )
        for layer in self.layers:
            residual, x = layer(residual, x, cos, sin, start)
        logits: Tensor = self.lm_head(functional.rms_norm((residual + x)[-1], (HIDDEN,)))
        return logits


def quantized_copy(model: Model, weights: str, activations: str | None) -> tuple[Model, float]:
    """And what its linear layers take from the allocator, over the bytes of their codes and scales."""
    before = torch.cuda.memory_allocated()
    result = nc.quantize_model(copy.deepcopy(model), weights, activations)
    taken = torch.cuda.memory_allocated() - before
    state, floats = result.state_dict(), model.state_dict()
    others = sum(tensor.nbytes for name, tensor in state.items() if name in floats)
    return result, (taken - others) / sum(
        tensor.nbytes for name, tensor in state.items() if name not in floats
    )


def chain_of(model: Model, tokens: Tensor, start: int) -> Chain:
    return Chain(lambda _: model(tokens, start), 1)


@torch.no_grad()
def measure(layers: int) -> dict[str, dict[str, float]]:
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        dense = Model(layers)
        tokens = {step: torch.randint(VOCABULARY, (count,)) for step, (_, count) in STEPS.items()}
    torch.set_default_dtype(torch.float32)
    rows = {}
    for title, schemes in SCHEMES.items():
        model, memory = quantized_copy(dense, *schemes)
        rows[title] = row = {"memory": memory}
        for step, (start, _) in STEPS.items():
            expected, actual = (each(tokens[step], start).float() for each in (dense, model))
            if not (similarity := functional.cosine_similarity(actual, expected, 0)) > 0.9:
                raise SystemExit(f"{title}: the logits' cosine to those of bf16 is {similarity:.3f}")
            times = median_times([chain_of(each, tokens[step], start) for each in (dense, model)], 5, 1)
            row |= {f"{step}_bf16_us": times[0], f"{step}_us": times[1]}
        del model
        torch.cuda.empty_cache()
        speeds = (
            f"{step} {row[f'{step}_us'] / 1000:7.2f} ms, {row[f'{step}_bf16_us'] / row[f'{step}_us']:.2f}x"
            for step in STEPS
        )
        print(f"{title:28}", *speeds, f"memory {memory:.4f}", sep="   ", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="(default: 32, which needs 40 GB)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    print(device := torch.cuda.get_device_name())
    rows = measure(arguments.layers)
    if arguments.json:
        arguments.json.write_text(json.dumps({"device": device, "models": rows}, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
