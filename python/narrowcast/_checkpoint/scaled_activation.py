"""AWQ's scales for a layer whose input comes straight from an activation function."""

from torch import Tensor, nn


class ScaledActivation(nn.Module):
    """activation(x) / scales. The next layer's columns were multiplied by them before it was quantized."""

    scales: Tensor

    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.activation = activation
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation(x)
        return y / self.scales.to(y.dtype)


def is_activation(module: nn.Module) -> bool:
    """Many models define their own, so any module that holds nothing is taken for one."""
    return not module.state_dict() and not any(True for _ in module.children())
