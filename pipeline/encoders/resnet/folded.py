"""A ResNet rebuilt for inference: channels last, and a choice of arithmetic for each block."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vqa_pipe.pipeline.encoders.resnet import onednn, winograd
from vqa_pipe.pipeline.encoders.resnet.folding import Folded, blocks_of, fold, fold_block
from vqa_pipe.pipeline.encoders.resnet.int8 import QuantisedBlocks


class PortableConv:
    """What `onednn.FusedConv` does, on any device."""

    def __init__(self, conv: nn.Conv2d, weight: Tensor, bias: Tensor, input_shape: list[int]) -> None:
        weight = weight.contiguous(memory_format=torch.channels_last)
        self._arguments: Any = (weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)

    def __call__(self, x: Tensor, relu: bool = True, residual: Tensor | None = None) -> Tensor:
        y = functional.conv2d(x, *self._arguments)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if relu else y


def _convolution(folded: Folded, device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    conv, weight, bias, shape = folded
    kind: Callable[..., Any] = PortableConv
    if device.type == "cpu" and onednn.available() and dtype == torch.float32:
        kind = winograd.WinogradConv if winograd.pays() and winograd.suits(conv, shape[-1]) else onednn.FusedConv
    elif device.type == "cpu" and dtype == torch.bfloat16 and onednn.has_bf16() and onednn.available(dtype):
        kind = onednn.FusedConv
    return kind(conv, weight.to(device, dtype), bias.to(device, dtype), shape)


class _Block:
    def __init__(self, shortcut: Folded | None, path: list[Folded], device: torch.device, dtype: torch.dtype) -> None:
        self._dtype, self._shortcut = dtype, shortcut and _convolution(shortcut, device, dtype)
        *self._inner, self._last = (_convolution(folded, device, dtype) for folded in path)

    def __call__(self, x: Tensor) -> Tensor:
        x = y = x.to(self._dtype)
        for conv in self._inner:
            y = conv(y)
        return self._last(y, residual=self._shortcut(x, relu=False) if self._shortcut else x)


class FoldedResNet:
    """The stem and the first `fp32_blocks` blocks compute in fp32, and the rest in `dtype`.

    `example` is input, from which int8 takes its ranges. `cores` threads build the blocks.
    """

    def __init__(
        self, network: Any, example: Tensor, batch: int, dtype: torch.dtype, fp32_blocks: int, cores: int
    ) -> None:
        side, device = example.shape[-1], example.device
        self._stem_dtype, self._pool = torch.float32 if fp32_blocks else dtype, network.maxpool
        self._stem = _convolution(fold(network.conv1, network.bn1, batch, side), device, self._stem_dtype)
        blocks = blocks_of(network, side)

        def folded(number: int) -> tuple[Folded | None, list[Folded]]:
            return fold_block(blocks[number][0], batch, blocks[number][1])

        def build(number: int) -> Callable[[Tensor], Tensor]:
            return _Block(*folded(number), device, torch.float32 if number < fp32_blocks else dtype)

        with ThreadPoolExecutor(cores, "build", torch.set_num_threads, (1,)) as pool:
            self._blocks = list(pool.map(build, range(fp32_blocks if dtype == torch.int8 else len(blocks))))
        if dtype == torch.int8:
            self._blocks.append(QuantisedBlocks(map(folded, range(fp32_blocks, len(blocks))), self._maps(example)))

    def _maps(self, x: Tensor) -> Tensor:
        x = self._pool(self._stem(x.to(self._stem_dtype)))
        for block in self._blocks:
            x = block(x)
        return x

    def __call__(self, x: Tensor) -> Tensor:
        return self._maps(x).mean((2, 3), dtype=torch.float32)
