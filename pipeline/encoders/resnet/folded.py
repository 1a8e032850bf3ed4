"""A ResNet rebuilt for inference: channels last, and a choice of number type for each block."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vqa_pipe.pipeline.encoders.lanes import Lanes, single_core_threads
from vqa_pipe.pipeline.encoders.precision import PrecisionMode
from vqa_pipe.pipeline.encoders.resnet import cudnn, onednn, winograd
from vqa_pipe.pipeline.encoders.resnet.folding import Folded, FoldedBlock, PortableConv, block_folders, fold
from vqa_pipe.pipeline.encoders.resnet.int8 import QuantisedBlocks, calibration_pictures


def _convolution(folded: Folded, device: torch.device, dtype: torch.dtype, use_cudnn: bool) -> Callable[..., Tensor]:
    conv, weight, bias, shape = folded
    kind: Callable[..., Any] = PortableConv
    if use_cudnn:
        kind = cudnn.FusedConv
    elif device.type == "cpu" and onednn.available() and dtype == torch.float32:
        kind = winograd.WinogradConv if winograd.pays() and winograd.suits(conv, shape[-1]) else onednn.FusedConv
    elif device.type == "cpu" and dtype == torch.bfloat16 and onednn.has_bf16() and onednn.available(dtype):
        kind = onednn.FusedConv
    return kind(conv, weight.to(device, dtype), bias.to(device, dtype), shape)


class _ResidualBlock:
    def __init__(self, block: FoldedBlock, device: torch.device, dtype: torch.dtype, use_cudnn: bool) -> None:
        shortcut, path = block
        self._dtype, self._shortcut = dtype, shortcut and _convolution(shortcut, device, dtype, use_cudnn)
        *self._inner, self._last = (_convolution(folded, device, dtype, use_cudnn) for folded in path)

    def __call__(self, x: Tensor) -> Tensor:
        x = y = x.to(self._dtype)
        for conv in self._inner:
            y = conv(y)
        return self._last(y, residual=self._shortcut(x, relu=False) if self._shortcut else x)


class FoldedResNet:
    """The stem and the mode's first `fp32_blocks` blocks compute in fp32, and the rest in its `dtype`.

    `shape` is the batch size and the pictures' side. `normalise` makes input of the pictures that calibrate int8.
    """

    def __init__(
        self,
        network: Any,
        shape: tuple[int, int],
        mode: PrecisionMode,
        lanes: Lanes,
        normalise: Callable[[Tensor], Tensor],
    ) -> None:
        dtype, fp32_blocks = mode.dtype, mode.fp32_blocks
        self._stem_dtype, self._pool = torch.float32 if fp32_blocks else dtype, network.maxpool
        self._stem = _convolution(fold(network.conv1, network.bn1, *shape), lanes.device, self._stem_dtype, mode.cudnn)
        folders = block_folders(network, *shape)

        def build(number: int) -> Callable[[Tensor], Tensor]:
            return _ResidualBlock(
                folders[number](), lanes.device, torch.float32 if number < fp32_blocks else dtype, mode.cudnn
            )

        # oneDNN packs weights for the number of threads in force, which in a lane is one.
        with single_core_threads(lanes.count, "build", lanes.device) as pool:
            self._blocks = list(pool.map(build, range(fp32_blocks if dtype == torch.int8 else len(folders))))
        if dtype == torch.int8:
            example = self(normalise(torch.from_numpy(np.stack(calibration_pictures(shape[1])))))
            self._blocks.append(QuantisedBlocks((folder() for folder in folders[fp32_blocks:]), example))

    def __call__(self, x: Tensor) -> Tensor:
        """The last feature map."""
        x = self._pool(self._stem(x.to(self._stem_dtype)))
        for block in self._blocks:
            x = block(x)
        return x
