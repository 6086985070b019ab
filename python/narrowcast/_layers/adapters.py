"""Lets peft put adapters on quantized layers. It takes only an `nn.Linear`, and has no list to add to."""

import functools
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any

from torch import nn

from narrowcast._layers.linear import Linear
from narrowcast._layers.swap import _refuse_merge

_TUNERS = "peft.tuners.tuners_utils"


@functools.cache
def _disguised(kind: Any) -> Any:
    """A layer's class while peft wraps it. Other programs rely on its being no `nn.Linear`."""
    return type(kind.__name__, (kind, nn.Linear), {"_true_class": kind})


def _teach(tuners: Any) -> None:
    inject = tuners.BaseTuner.inject_adapter

    @functools.wraps(inject)
    def inject_adapter(self: Any, model: nn.Module, *arguments: Any, **options: Any) -> Any:
        layers = [module for module in model.modules() if isinstance(module, Linear)]
        for layer in layers:
            if not isinstance(layer, nn.Linear):
                kind: Any = type(layer)
                layer.__class__ = _disguised(kind)
        try:
            return inject(self, model, *arguments, **options)
        finally:
            # peft may have copied some layers, and dropped others.
            for module in (*layers, *model.modules()):
                if (kind := getattr(type(module), "_true_class", None)) is not None:
                    module.__class__ = kind
                if isinstance(module._modules.get("base_layer"), Linear):
                    vars(module).update(merge=_refuse_merge, unmerge=_refuse_merge)

    tuners.BaseTuner.inject_adapter = inject_adapter


class _Loader(SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _teach(module)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = PathFinder.find_spec(name, path) if name == _TUNERS else None
        if spec is None or spec.origin is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


def enable_adapters() -> None:
    """Now, or when the program imports peft, which takes seconds."""
    if _TUNERS in sys.modules:
        _teach(sys.modules[_TUNERS])
    else:
        sys.meta_path.insert(0, _Finder())
