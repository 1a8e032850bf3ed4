"""torch's two ways to resize a uint8 picture, for decoders, which do not import torch.

Pillow's rounding differs from torch's in one value of 200, and that alone can cost SigLIP 0.002 in cosine.
Each function resizes [rows, columns, 3] to `size`, and computes only the `kept` rows and columns.
"""

from functools import lru_cache

import numpy as np

_BLOCK = 16  # outputs for each matrix product
_FILTERS = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)),
}
METHODS = tuple(_FILTERS)


def without_antialiasing(pixels: np.ndarray, size: tuple[int, int], kept: tuple[range, range]) -> np.ndarray:
    """Bilinear, as torchvision's video models take their frames."""
    for axis in (0, 1):
        last = pixels.shape[axis] - 1
        places = ((np.array(kept[axis]) + 0.5) * (last + 1) / size[axis] - 0.5).clip(0, last)
        before = places.astype(int)
        share = (places - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        pixels = pixels.take(before, axis) * (1 - share) + pixels.take(np.minimum(before + 1, last), axis) * share
    return pixels.round().astype(np.uint8)


def with_int16_weights(pixels: np.ndarray, size: tuple[int, int], kept: tuple[range, range], method: str) -> np.ndarray:
    """Antialiased, as the processors of transformers do it: across and then down, with rounding after each pass."""
    down, across = (_blocks(pixels.shape[axis], size[axis], kept[axis], method, 1 + 2 * axis) for axis in (0, 1))
    top, rows = down[0][0].start, pixels.reshape(len(pixels), -1)[down[0][0].start : down[-1][0].stop]
    narrow = _levels(np.concatenate([rows[:, taken].astype(np.float32) @ weights for taken, weights in across], 1))
    small = np.concatenate([weights.T @ narrow[taken.start - top : taken.stop - top] for taken, weights in down])
    return _levels(small).astype(np.uint8).reshape(len(small), -1, 3)


def _levels(values: np.ndarray) -> np.ndarray:
    values += 0.5
    return np.floor(values, out=values).clip(0, 255, out=values)


@lru_cache(16)
def _blocks(length: int, size: int, kept: range, method: str, channels: int) -> list[tuple[slice, np.ndarray]]:
    """For each few outputs along one axis: the inputs that they take, and the [inputs, outputs] matrix of weights."""
    (radius, shape), scale = _FILTERS[method], length / size
    stretch, centres = max(scale, 1), (np.arange(size)[:, None] + 0.5) * scale
    taps = np.floor(centres - radius * stretch) + np.arange(2 * int(radius * stretch) + 4)
    distances = abs(taps + 0.5 - centres) / stretch
    weights = np.where((distances < radius) & (taps >= 0) & (taps < length), shape(distances), 0)
    weights /= weights.sum(1, keepdims=True)
    unit = next(2**bits for bits in range(22, 0, -1) if weights.max() * 2**bits + 0.5 < 2**15)
    weights, taps = np.trunc(weights * unit + np.copysign(0.5, weights)) / unit, taps.clip(0, length - 1).astype(int)
    blocks = []
    for start in kept[::_BLOCK]:
        own = slice(start, min(start + _BLOCK, kept.stop))
        first, last = int(taps[own].min()), int(taps[own].max())
        matrix = np.zeros((last + 1 - first, own.stop - start), np.float32)
        np.add.at(matrix, (taps[own] - first, np.arange(matrix.shape[1])[:, None]), weights[own])
        blocks.append((slice(first * channels, (last + 1) * channels), np.kron(matrix, np.eye(channels, dtype="f4"))))
    return blocks
