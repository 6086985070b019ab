"""What a module's own code does with a linear layer's weight."""

import ast
import copy
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCT_OPERATORS = {
    *("linear", "matmul", "mm", "addmm", "bmm", "add", "add_"),
    *("t", "numpy_T", "mT", "transpose", "permute", "view", "_unsafe_view", "reshape", "expand", "detach"),
}
# A quantized weight answers these as a tensor does.
_DESCRIPTIONS = {"dtype", "device", "shape"}
_SETS_UP = re.compile(r"(^|_)(init|initialize|reset|tie|resize|prune|set|get)(_|$)|weight_norm")


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def only_multiplies(layer: nn.Linear) -> bool:
    """Whether a subclass's forward is x @ weight.T + bias. It is tried on a small copy of the layer."""
    if type(layer).forward is nn.Linear.forward:
        return True
    extras = layer._parameters.keys() - {"weight", "bias"} or layer._buffers or layer._modules
    if extras or len(inspect.signature(layer.forward).parameters) != 1:
        return False
    # Small integers keep every sum exact.
    values = (torch.arange(43, device="cpu") % 7 - 3).bfloat16()
    x, weight, bias = values[:24].view(2, 3, 4), values[24:40].view(4, 4), values[39:]
    trial: Any = copy.copy(layer)
    trial._parameters = {"weight": weight, "bias": None if layer.bias is None else bias}
    trial.in_features = trial.out_features = 4
    try:
        with _Recorder() as recorder:
            y = type(layer).forward(trial, x)
        expected = nn.functional.linear(x, weight, trial.bias)
        return recorder.operators <= _PRODUCT_OPERATORS and torch.equal(y, expected)
    except Exception:  # a forward that does something else may fail in any way
        return False


def _always_run(node: ast.AST) -> Iterator[ast.AST]:
    """Every node but those in a branch, which may serve only training or a setting that is off."""
    yield node
    for child in [node.test] if isinstance(node, ast.If | ast.IfExp) else ast.iter_child_nodes(node):
        yield from _always_run(child)


def _paths_read(code: CodeType, leaf: str) -> Iterator[str]:
    """What this misses gets a `Weight`, which dequantizes itself, but cannot be written to."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return
    used = set(_always_run(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in _DESCRIPTIONS:
            used.discard(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
            used.difference_update(node.args)
        elif isinstance(node, ast.Attribute) and (node.attr == "data" or node.attr.endswith("_")):
            used.add(node.value)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            used.add(node)
    for node in used:
        if isinstance(node, ast.Attribute) and node.attr == leaf:
            start, _, path = ast.unparse(node.value).partition(".")
            if re.fullmatch(r"[\w.]+", path):
                yield re.escape(path) if start == "self" else rf"(.*\.)?{re.escape(path)}"


@functools.lru_cache(maxsize=1024)
def weights_read_by(kind: type, leaf: str = "weight") -> re.Pattern[str] | None:
    """Matches the relative names of the layers whose tensor `leaf` this class's methods compute with."""
    paths: set[str] = set()
    methods = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    for name, method in methods.items():
        if inspect.isfunction(method) and not _SETS_UP.search(name):
            code = getattr(inspect.unwrap(method), "__code__", method.__code__)
            # Code that asks has_torch_function takes another path for a weight that is no tensor.
            if leaf in code.co_names and "has_torch_function" not in code.co_names:
                paths.update(_paths_read(code, leaf))
    return re.compile("|".join(sorted(paths))) if paths else None
