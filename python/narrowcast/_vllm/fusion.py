"""Merges vLLM's norms and gates into the quantizers that follow them, in Inductor's graphs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import pattern_matcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import dispatch_functionalize

import narrowcast as nc
from narrowcast._vllm import internals

# Those whose scales lie within a row, or are static. The fused kernels take no others.
_DYNAMIC = ("fp8_token", "fp8_group128", "int8_token", "int8_group128")
_STATIC = ("fp8_tensor", "int8_tensor")

# What to find, what to put in its place, and the shapes of their arguments.
Rule = tuple[Callable[..., Any], Callable[..., Any], list[tuple[int, ...]]]
_TOKENS, _ROW = (4, 256), (256,)


def _parts(q: nc.Quantized) -> tuple[Tensor, Tensor]:
    return q.data, q.scale


def _gate(of: str) -> Rule:
    def apart(scale: Any, x: Tensor) -> Any:
        half = x.shape[-1] // 2
        return _parts(nc.quantize(torch.nn.functional.silu(x[..., :half]) * x[..., half:], of, scale=scale))

    def fused(scale: Any, x: Tensor) -> Any:
        return _parts(nc.gated_quantize(x, of, scale=scale))

    return apart, fused, [_TOKENS]


def _norms(of: str, eps: float) -> Iterator[Rule]:
    def apart(scale: Any, x: Tensor, weight: Tensor) -> Any:
        return _parts(nc.quantize(internals.rms_norm(x, weight, eps), of, scale=scale))

    def fused(scale: Any, x: Tensor, weight: Tensor) -> Any:
        return _parts(nc.rms_norm_quantize(x, weight, of, eps=eps, scale=scale))

    def apart_with_sum(scale: Any, x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        y, total = internals.fused_add_rms_norm(x, residual, weight, eps)
        return *_parts(nc.quantize(y, of, scale=scale)), total

    def fused_with_sum(scale: Any, x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        # Inductor drops the copy of x, which is a temporary. It would keep one of a graph's input.
        total = x.clone()
        return *_parts(
            nc.rms_norm_quantize(residual, weight, of, eps=eps, residual=total, scale=scale)
        ), total

    yield apart, fused, [_TOKENS, _ROW]
    yield apart_with_sum, fused_with_sum, [_TOKENS, _TOKENS, _ROW]


def _trace(fn: Callable[..., Any], *arguments: Any, **options: Any) -> fx.GraphModule:
    """Inductor's graph is functional here, and so must a replacement be."""
    return pattern_matcher.fwd_only(dispatch_functionalize(fn), *arguments, **options)


class Fusion(internals.InductorPass):  # type: ignore[misc]
    def __call__(self, graph: fx.Graph) -> None:
        norms = (node for node in graph.nodes if "rms_norm" in str(node.target))
        epsilons = {each for node in norms for each in node.args if isinstance(each, float)}
        patterns = pattern_matcher.PatternMatcherPass()
        for of in (*_DYNAMIC, *_STATIC):
            for apart, fused, shapes in (_gate(of), *(rule for eps in epsilons for rule in _norms(of, eps))):
                with FakeTensorMode():
                    examples = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
                    if of in _STATIC:
                        examples.insert(0, torch.empty(1, dtype=torch.float32))
                    else:
                        apart, fused = functools.partial(apart, None), functools.partial(fused, None)
                    pattern_matcher.register_replacement(apart, fused, examples, _trace, patterns)
        patterns.apply(graph)
