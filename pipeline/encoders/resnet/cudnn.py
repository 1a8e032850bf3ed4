"""cuDNN's convolution with its bias, residual and ReLU in one kernel.

Whether it pays depends on the GPU and on cuDNN's version, so `Embedder` times it at start-up.
"""

import torch
from torch import Tensor

from vqa_pipe.pipeline.encoders.resnet.folding import PortableConv


class FusedConv(PortableConv):
    def __call__(self, x: Tensor, relu: bool = True, residual: Tensor | None = None) -> Tensor:
        weight, *rest = self._arguments
        if not relu:
            return super().__call__(x, relu, residual)
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, *rest)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1, *rest)
