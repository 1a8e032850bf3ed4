"""A ResNet's blocks in 8 bits.

Their ranges come from drawn pictures and not from the dataset, so that a frame's features do not depend on which clips
came first, or on how the work was shared out.
"""

import random
from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from vqa_pipe.pipeline.encoders.resnet.folding import Folded, FoldedBlock, PortableConv
from vqa_pipe.pipeline.encoders.resnet.onednn import QuantisedConv

_SHAPES = (10, 60, 400, 3000)  # in each picture
_HEADROOM = 1.25  # real frames excite the later blocks more than drawn ones do


def calibration_pictures(side: int) -> list[np.ndarray]:
    """Ever smaller shapes lying over one another, which gives edges at every scale, as in photographs."""
    pictures = []
    for seed, shapes in enumerate(_SHAPES):
        draw, image = random.Random(seed).random, Image.new("RGB", (2 * side, 2 * side))
        canvas = ImageDraw.Draw(image)
        for number in range(1, shapes):
            x, y = 2 * side * draw(), 2 * side * draw()
            across, down = (side * (0.1 + 1.2 * draw()) / number**0.5 for _ in "xy")
            grey, vivid = draw(), draw() ** 2
            colour = tuple(int(256 * (grey + vivid * (draw() - grey))) for _ in "rgb")
            (canvas.ellipse if number % 2 else canvas.rectangle)((x - across, y - down, x + across, y + down), colour)
        pictures.append(np.asarray(image.reduce(2)))
    return pictures


def _scale(example: Tensor) -> float:
    return max(float(example.max()), 1e-6) * _HEADROOM / 255


def _quantised(folded: Folded, taken: Tensor, given: Tensor) -> QuantisedConv:
    return QuantisedConv(folded, taken, _scale(taken), _scale(given))


def _exact(folded: Folded, x: Tensor) -> Tensor:
    return PortableConv(*folded)(x, relu=False)


class _QuantisedBlock:
    def __init__(self, shortcut: Folded | None, path: list[Folded], x: Tensor) -> None:
        """It takes its ranges from the example `x`. Its fp32 output for that is `example`."""
        *inner, last = path
        residual, y, self._shortcut, self._inner = x, x, None, []
        if shortcut:
            # The operator always applies ReLU, which a shortcut lacks. So its bias is raised until no output is
            # negative, and the last convolution's bias is lowered by as much.
            residual = _exact(shortcut, x)
            lift = _HEADROOM * max(0, -float(residual.min()))
            residual, last = residual + lift, last._replace(bias=last.bias - lift)
            self._shortcut = _quantised(shortcut._replace(bias=shortcut.bias + lift), x, residual)
        for folded in inner:
            before, y = y, _exact(folded, y).relu_()
            self._inner.append(_quantised(folded, before, y))
        output = _exact(last, y).add_(residual).relu_()
        self._last, self._residual_scale = _quantised(last, y, output), _scale(residual)
        self.example = output

    def __call__(self, x: Tensor) -> Tensor:
        y = x
        for conv in self._inner:
            y = conv(y)
        return self._last(y, self._shortcut(x) if self._shortcut else x, self._residual_scale)


class QuantisedBlocks:
    """They take and give fp32. `example` is what enters them for the calibration pictures."""

    def __init__(self, blocks: Iterable[FoldedBlock], example: Tensor) -> None:
        self._scale_in, self._blocks = _scale(example), []
        for shortcut, path in blocks:
            self._blocks.append(block := _QuantisedBlock(shortcut, path, example))
            example = block.example
            del block.example
        self._scale_out = _scale(example)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.div_(self._scale_in).round_().clamp_(max=255).to(torch.uint8)
        for block in self._blocks:
            x = block(x)
        return x * self._scale_out
