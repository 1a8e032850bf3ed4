"""A backbone as it runs in each precision mode."""

import copy
import logging
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from vqa_pipe.pipeline.core.devices import is_out_of_memory
from vqa_pipe.pipeline.encoders.encoder import Backbone
from vqa_pipe.pipeline.encoders.lanes import Lanes
from vqa_pipe.pipeline.encoders.precision import PrecisionMode
from vqa_pipe.pipeline.encoders.resnet.folded import FoldedResNet
from vqa_pipe.pipeline.encoders.resnet.folding import is_plain_resnet

log = logging.getLogger(__name__)
Network = Callable[[Tensor], Tensor]


class Networks:
    """Each mode's network is built when it is first needed, and all lanes share its weights."""

    def __init__(self, backbone: Backbone, lanes: Lanes) -> None:
        self._source, self._side, self._lanes = backbone.network, backbone.preprocess.crop, lanes
        self._shift, self._scale = (
            255 * torch.tensor(values, device=lanes.device)
            for values in (backbone.preprocess.mean, backbone.preprocess.std)
        )
        self._built: dict[PrecisionMode, Network] = {}
        self._building = threading.Lock()
        self.batch_size = lanes.batch_size

    def run(self, mode: PrecisionMode, crops: Sequence[np.ndarray], most: int | None = None) -> np.ndarray:
        """The features of uint8 crops, in batches of up to `most`. Batches are halved whenever memory runs out."""
        done: list[np.ndarray] = []
        while crops:
            size = min(self.batch_size, most or self.batch_size)
            try:
                done.append(self._lanes.run(self.get(mode), crops[:size], size))
                crops = crops[size:]
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = min(self.batch_size, size // 2)
                log.warning("the device ran out of memory; going on with batches of %d", self.batch_size)
        return np.concatenate(done)

    def get(self, mode: PrecisionMode) -> Network:
        """The network from uint8 [batch, side, side, 3] to features."""
        if network := self._built.get(mode):
            return network
        with self._building:
            if (network := self._built.get(mode)) is None:
                built = self._build(mode)
                if self._lanes.on_gpu:
                    torch.cuda.synchronize(self._lanes.device)  # every lane's stream must find the weights in place
                network = self._built[mode] = lambda pixels: built(self._normalised(pixels))
            return network

    def free(self, mode: PrecisionMode) -> None:
        self._built.pop(mode, None)

    def free_source(self) -> None:
        """Free the weights as they were loaded. No other mode can be built afterwards."""
        self._source = torch.nn.Identity()

    def _normalised(self, pixels: Tensor) -> Tensor:
        return (pixels - self._shift).div_(self._scale).permute(0, 3, 1, 2)

    def _build(self, mode: PrecisionMode) -> Network:
        network, device = self._source, self._lanes.device
        if mode.plain and not self._lanes.on_gpu:
            return network
        if is_plain_resnet(network) and not mode.plain:
            shape = (self.batch_size, self._side)
            return FoldedResNet(network, shape, mode.dtype, mode.fp32_blocks, self._lanes, self._normalised)
        moved = copy.deepcopy(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return moved if mode.dtype == torch.float32 else lambda x: _autocast(moved, x, mode.dtype)


def _autocast(network: Network, x: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.autocast(x.device.type, dtype):
        return network(x)
