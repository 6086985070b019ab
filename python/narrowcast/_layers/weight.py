"""What `Linear.weight` gives: a Quantized that code written for `nn.Linear` can compute with."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from narrowcast._core.quantized import Quantized
from narrowcast._functions.quantize import dequantize

_READ_ONLY = (
    "a quantized layer's weight cannot be changed as a tensor; "
    "change the float model, as by merging its adapters, and quantize it afterwards"
)


class Weight(Quantized):
    """torch's functions, and a tensor's methods and operators, see its dequantized values."""

    __slots__ = ("_factors", "_order")

    _order: Tensor | None  # the layer's input_order
    _factors: Tensor | None  # and its input_factors

    def _values(self) -> Tensor:
        values = dequantize(self, self.dtype)
        values = values if self._order is None else values[:, self._order.argsort()]
        return values if self._factors is None else (values * self._factors).to(self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def values(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(values, value))
            return value._values() if isinstance(value, Weight) else value

        kwargs = kwargs or {}
        written = kwargs.get("out")
        if _writes(getattr(func, "__name__", "")):
            written = args[0] if args else kwargs.get("tensor")
        if isinstance(written, Weight):
            raise RuntimeError(_READ_ONLY)
        return func(*values(args), **{name: values(value) for name, value in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in Quantized.__slots__ or not hasattr(Tensor, name):
            raise AttributeError(f"a quantized weight has no attribute {name!r}")
        if _writes(name):
            raise AttributeError(_READ_ONLY)
        return getattr(self._values(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and hasattr(self, "data"):
            raise RuntimeError(_READ_ONLY)
        object.__setattr__(self, name, value)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A change of type gives the values, and a move gives a Quantized."""
        if any(isinstance(each, torch.dtype | Tensor) for each in (*args, *kwargs.values())):
            return self._values().to(*args, **kwargs)
        return super().to(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickles name only the public class. The state replaces what its constructor is given here.
        return Quantized, (torch.zeros(1, dtype=torch.int8), 1.0, "int8_tensor"), self.__getstate__()


def _writes(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _on_values(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self._values(), name)(*others)


def tensor_like(q: Quantized, order: Tensor | None, factors: Tensor | None = None) -> Weight:
    result = object.__new__(Weight)
    for name in Quantized.__slots__:
        object.__setattr__(result, name, getattr(q, name))
    result._order, result._factors = order, factors
    return result


for _name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Weight, _method, _on_values(_method))
for _method in ("__neg__", "__getitem__"):
    setattr(Weight, _method, _on_values(_method))

_node = _pytree.SUPPORTED_NODES[Quantized]
_pytree.register_pytree_node(
    Weight,
    _node.flatten_fn,
    _node.unflatten_fn,
    serialized_type_name="narrowcast.Linear.weight",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=_node.flatten_with_keys_fn,
)
