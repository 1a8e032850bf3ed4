"""3x3 convolutions by Winograd's minimal filtering, as plain matrix products.

An m x m tile of output takes (m + 2)^2 multiplications in place of 9 m^2. With AVX2, oneDNN's direct convolution
already runs at the processor's peak, so fewer multiplications are the only way to be faster. The relative error is
about 2e-6, and the transformed weights take four to five times the memory.
"""

import numpy as np
import torch
from torch import Tensor, nn

_POINTS = (0, 1, -1, 2, -0.5, 0.5)  # where the polynomials are evaluated; these keep the error small


def pays() -> bool:
    """With AVX-512, oneDNN's convolution can be much faster than torch's matrix products."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def suits(conv: nn.Conv2d, side: int) -> bool:
    """With many pixels the transforms cost more than they save; with few, reading the larger weights does."""
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and conv.in_channels >= 128 and 13 <= side <= 28


def _evaluation(tile: int, terms: int) -> np.ndarray:
    """[tile + 2, terms]: from a polynomial's coefficients to its values at the points, the last being infinity."""
    return np.vstack([np.vander(_POINTS[: tile + 1], terms, increasing=True), np.eye(terms)[-1]])


class WinogradConv:
    """What `onednn.FusedConv` does, in fp32."""

    def __init__(self, conv: nn.Conv2d, weight: Tensor, bias: Tensor, input_shape: list[int]) -> None:
        side = input_shape[-1]
        tile = 5 if 13 <= side <= 15 else 4
        self._points, self._tiles = points, tiles = tile + 2, -(-side // tile)
        # One matrix cuts a line of pixels into padded, overlapping tiles and transforms them; another goes back.
        forward, back = np.zeros((points, tiles, tiles * tile + 2)), np.zeros((tiles * tile, points, tiles))
        for number, start in enumerate(range(0, side, tile)):
            forward[:, number, start : start + points] = np.linalg.inv(_evaluation(tile, points)).T
            back[start : start + tile, :, number] = _evaluation(tile, tile).T
        self._forward = torch.tensor(forward[:, :, 1 : side + 1].reshape(-1, side), dtype=torch.float32)
        self._back = torch.tensor(back[:side].reshape(side, -1), dtype=torch.float32)
        taps = torch.tensor(_evaluation(tile, 3), dtype=torch.float32)
        self._weight = (torch.kron(taps, taps) @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(
            points**2, -1, len(bias)
        )
        self._bias = bias

    def __call__(self, x: Tensor, relu: bool = True, residual: Tensor | None = None) -> Tensor:
        batch, channels, side, _ = x.shape
        points, tiles = self._points, self._tiles
        y = self._forward @ x.permute(0, 2, 3, 1).reshape(batch, side, -1)  # down the columns
        y = self._forward @ y.view(-1, side, channels)  # along the rows
        y = y.view(batch, points, tiles, points, tiles, channels).permute(1, 3, 0, 2, 4, 5)
        y = torch.bmm(y.reshape(points**2, -1, channels), self._weight)
        y = y.view(points, points, batch, tiles, tiles, -1).permute(2, 0, 3, 1, 4, 5)
        y = self._back @ y.reshape(batch * points * tiles, points * tiles, -1)
        y = self._back @ y.view(batch, points * tiles, -1)
        y = y.view(batch, side, side, -1).add_(self._bias).permute(0, 3, 1, 2)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if relu else y
