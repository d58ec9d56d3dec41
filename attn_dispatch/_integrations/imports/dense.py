"""flash-attn's activations and fused linear layers, in ordinary torch operations.

`save_pre_act`, `checkpoint_lvl` and `heuristic` only steer its kernels, and are ignored.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, relu, silu

from ..._contract.errors import UnsupportedError
from ..._contract.validation import reject


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return silu(x) * y


def gelu_fwd(x: Tensor) -> Tensor:
    return gelu(x, approximate="tanh")


def bias_gelu(y: Tensor, bias: Tensor) -> Tensor:
    return gelu_fwd(y + bias).to(y.dtype)


def sqrelu_fwd(x: Tensor) -> Tensor:
    return torch.square(relu(x)).to(x.dtype)  # Autocast squares in float32.


def _activation(name: str) -> Any:
    functions = {"gelu_approx": gelu_fwd, "relu": relu, "sqrelu": sqrelu_fwd}
    if name not in functions:
        reject("activation", repr(name), " or ".join(map(repr, functions)))
    return functions[name]


def fused_dense_func(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    return_residual: bool = False,
    process_group: object = None,
    sequence_parallel: bool = True,
) -> Any:
    if process_group is not None:
        raise UnsupportedError("flash_attn.ops.fused_dense: attn_dispatch does not serve 'process_group'")
    out = linear(x, weight, bias)
    return (out, x) if return_residual else out


def fused_mlp_func(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    activation: str = "gelu_approx",
    save_pre_act: bool = True,
    return_residual: bool = False,
    checkpoint_lvl: int = 0,
    heuristic: int = 0,
    process_group: object = None,
    sequence_parallel: bool = True,
) -> Any:
    hidden = fused_dense_func(x, weight1, bias1, process_group=process_group)
    out = linear(_activation(activation)(hidden), weight2, bias2)
    return (out, x) if return_residual else out


class FusedDense(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_residual: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor, process_group: object = None) -> Any:
        return fused_dense_func(x, self.weight, self.bias, self.return_residual, process_group)


class FusedMLP(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = True,
        bias2: bool = True,
        activation: str = "gelu_approx",
        return_residual: bool = False,
        checkpoint_lvl: int = 0,
        heuristic: int | str = "auto",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        _activation(activation)
        self.activation, self.return_residual = activation, return_residual
        self.checkpoint_lvl, self.heuristic = checkpoint_lvl, heuristic
        self.fc1 = nn.Linear(in_features, hidden_features or 4 * in_features, bias1, device, dtype)
        self.fc2 = nn.Linear(self.fc1.out_features, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor, process_group: object = None) -> Any:
        layers = self.fc1.weight, self.fc2.weight, self.fc1.bias, self.fc2.bias, self.activation
        return fused_mlp_func(x, *layers, return_residual=self.return_residual, process_group=process_group)
