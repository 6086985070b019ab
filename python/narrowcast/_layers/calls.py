"""What every layer does around its call, for torch's autocast and autograd."""

import torch
from torch import Tensor

from narrowcast._core.layouts import FLOAT_DTYPES


def autocast(x: Tensor) -> Tensor:
    """As `nn.Linear` would take it."""
    if not torch._C._is_any_autocast_enabled():  # far quicker than asking about one device
        return x
    if not x.is_meta and torch.is_autocast_enabled(x.device.type) and x.dtype in FLOAT_DTYPES:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def without_backward(y: Tensor, x: Tensor) -> Tensor:
    """Makes a backward pass from y to x fail. Else a residual connection would give it wrong gradients."""
    return y + _no_gradient(x) if x.requires_grad and torch.is_grad_enabled() else y


# Operators, so that compiling a forward pass works, and only running the backward one fails.
@torch.library.custom_op("narrowcast::no_gradient", mutates_args=())
def _no_gradient(x: Tensor) -> Tensor:
    return x.new_full((), -0.0)


@torch.library.custom_op("narrowcast::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor) -> Tensor:
    raise RuntimeError(
        "narrowcast's layers are for inference, and have no backward pass; train the float model"
    )


_no_gradient.register_fake(lambda x: x.new_empty(()))
_refuse_backward.register_fake(torch.empty_like)
_no_gradient.register_autograd(
    lambda context, gradient: _refuse_backward(gradient).expand(context.shape),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "shape", inputs[0].shape),
)
