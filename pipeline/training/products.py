"""Training's large fp32 linear layers through oneDNN, which on AMD's processors is up to twice as fast as MKL."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vqa_pipe.pipeline.encoders.resnet import onednn

_LEAST_PRODUCTS = 2**23  # oneDNN takes longer to start


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), wanted, gradient = ctx.saved_tensors, ctx.needs_input_grad, gradient.contiguous()
        rows, row_gradients = x.flatten(0, -2), gradient.flatten(0, -2)
        return (
            onednn.linear(gradient, weight.T) if wanted[0] else None,
            onednn.linear(row_gradients.T, rows.T) if wanted[1] else None,
            row_gradients.sum(0) if wanted[2] else None,
        )


class LargeProducts(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and not kwargs:
            x, weight, bias = args[0], args[1], args[2] if args[2:] else None
            if x.ndim > 1 and x.dtype == weight.dtype == torch.float32 and x.numel() * len(weight) >= _LEAST_PRODUCTS:
                return _Linear.apply(x.contiguous(), weight.contiguous(), bias)  # oneDNN is very slow on slices
        return function(*args, **kwargs or {})
