"""What stock vLLM needs of a checkpoint: each layer's scheme, and warnings where it was asked for another."""

import collections
import math
import re
from collections.abc import Iterable, Iterator, Mapping

from narrowcast._checkpoint.joins import experts_of, joined_with
from narrowcast._checkpoint.selection import Matrix
from narrowcast._checkpoint.writers import Writer
from narrowcast._core.scheme import Scheme, label

_TILE = 128
# Layers that do not fill their tiles stay in floats while they hold no more than this share of the values.
_SMALL_SHARE = 0.05
_TENSOR, _ROW = (-1, -1), (1, -1)


def _units(names: Iterable[str]) -> list[list[str]]:
    """The sets of layers that an engine runs as one."""
    units = collections.defaultdict(list)
    for name in names:
        units[experts_of(name) or (joined_with(name) or [name])[0]].append(name)
    return list(units.values())


def _fills_tiles(name: str, shape: tuple[int, int]) -> bool:
    """Only the last rows of a joined weight may end inside a tile."""
    is_last = experts_of(name) is None and name not in joined_with(name)[:-1]
    return shape[1] % _TILE == 0 and shape[0] >= _TILE and (is_last or shape[0] % _TILE == 0)


def _partial(matrices: Mapping[str, Matrix]) -> list[str]:
    units = (unit for unit in _units(matrices) if not all(_fills_tiles(n, matrices[n].shape) for n in unit))
    return [name for unit in units for name in unit]


def schemes_for(writer: Writer, matrices: Mapping[str, Matrix]) -> dict[str, Scheme]:
    """For the matrices that can be quantized. The layers of one unit get the same."""

    def size(names: Iterable[str]) -> int:
        return sum(math.prod(matrices[name].shape) for name in names)

    schemes: dict[str, Scheme] = {}
    for unit in _units(matrices):
        if (of := writer.scheme_for(math.gcd(*(matrices[name].shape[1] for name in unit)))) is not None:
            schemes |= dict.fromkeys(unit, of)
    if writer.weights.block[0] > 1 and size(partial := _partial(matrices)) <= _SMALL_SHARE * size(matrices):
        for name in partial:
            schemes.pop(name, None)
    return schemes


def _nearest(of: Scheme, inputs: Scheme | None, *, experts: bool) -> str | None:
    """The options that vLLM serves in the place of these schemes. None if it serves them."""
    if of.format == "e2m1" or of.scale_format == "e8m0":
        return None
    by_row = (of.block, inputs and inputs.block) == (_ROW, _ROW)
    if of.format == "e4m3":
        if of.block[1] > 0:
            served = of.block == (_TILE, _TILE) and (inputs is not None or not experts)
            return None if served else "--scheme fp8_block128"
        served = not experts or by_row or (of.block, inputs and inputs.block) == (_TENSOR, _TENSOR)
        return None if served else "--scheme fp8_token --activations fp8_token"
    if inputs is not None and of.format == "int4":
        served = (of.block, inputs.block) == ((1, _TILE), _ROW)
        return None if served else "--scheme int4_group128 --activations fp8_token"
    if inputs is not None:
        dense = not experts and of.block in (_TENSOR, _ROW) and inputs.block == _ROW
        served = not of.zero_point and (dense or (by_row and not inputs.zero_point))
        return None if served else "--scheme int8_token --activations int8_token"
    if of.format == "int8":
        return "--scheme int8_token" if of.block == _TENSOR or of.zero_point else _nearest_group(of)
    return "--scheme int4_group128" if of.block == _TENSOR else _nearest_group(of)


def _nearest_group(of: Scheme) -> str | None:
    if of.block[1] in (-1, 32, 64, 128):
        return None
    return "--scheme int8_token" if of.block[1] < 32 else f"--scheme {of.format}_group128"


def vllm_caveats(
    writer: Writer, matrices: Mapping[str, Matrix], schemes: Mapping[str, Scheme], left: Iterable[str]
) -> Iterator[str]:
    """`left` names the layers that stay in floats."""
    inputs = writer.activations
    for of, experts in dict.fromkeys((of, experts_of(name) is not None) for name, of in schemes.items()):
        if (nearest := _nearest(of, inputs, experts=experts)) is not None:
            beside = "16-bit" if inputs is None else label(inputs)
            yield (
                f"vLLM cannot serve {label(of)} {'experts' if experts else 'weights'} with {beside} "
                f"activations; the nearest choice that it serves is {nearest}"
            )
            break
    if writer.weights.block[0] > 1 and (partial := _partial({name: matrices[name] for name in schemes})):
        yield (
            f"vLLM cannot serve layers that end inside a block, such as {partial[0]}; the nearest choice "
            "that it serves is --scheme fp8_token --activations fp8_token"
        )
    for unit in _units([*schemes, *(name for name in left if name != experts_of(name))]):
        done, undone = ([name for name in unit if (name in schemes) == wanted] for wanted in (True, False))
        if done and undone:
            leaves = ["experts"] if experts_of(done[0]) else [name.rpartition(".")[2] for name in done]
            yield (
                f"vLLM joins {undone[0]}, which stays in floats, with {done[0]}, and cannot serve them so; "
                f"the nearest choice that it serves adds {' '.join(f'--skip {leaf}' for leaf in leaves)}"
            )
            break


def rotary_caveat(model_type: str, writer: Writer, names: Iterable[str]) -> str | None:
    """vLLM reorders the rows of Llama 4's q and k, and takes every scale for a row's."""
    of = writer.weights
    unfit = of.zero_point or (of.block[0] > 1 and writer.format != "fp8")
    if unfit and model_type.startswith("llama4") and any(name.endswith("q_proj") for name in names):
        return (
            f"vLLM misreads this model's q_proj and k_proj in {label(of)}; the nearest choice that it serves "
            "adds --skip q_proj --skip k_proj --skip v_proj"
        )
    return None


def experts_caveat(matrices: Mapping[str, Matrix], has_biases: bool) -> str | None:
    """vLLM reads quantized experts one by one, unless a model has its own loader for its stacks."""
    if has_biases:
        return (
            "vLLM serves quantized experts with biases only as gpt-oss is published; the nearest choice "
            "that it serves is --scheme mxfp4 --format mxfp4"
        )
    for matrix in matrices.values():
        if matrix.name != matrix.module and not re.search(r"experts\.\w+_proj$", matrix.source):
            return (
                f"some releases of vLLM cannot serve this model's experts, such as {matrix.source}, once "
                "they are quantized; the nearest choice that all of them serve adds --skip experts"
            )
    return None
