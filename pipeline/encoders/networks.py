"""A backbone as it runs in each precision mode."""

import copy
import logging
import threading
import timeit
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vqa_pipe.pipeline.core.devices import is_out_of_memory
from vqa_pipe.pipeline.encoders.encoder import Backbone
from vqa_pipe.pipeline.encoders.lanes import Lanes
from vqa_pipe.pipeline.encoders.precision import PrecisionMode
from vqa_pipe.pipeline.encoders.rerouting import ThroughOneDNN
from vqa_pipe.pipeline.encoders.resnet import onednn
from vqa_pipe.pipeline.encoders.resnet.folded import FoldedResNet
from vqa_pipe.pipeline.encoders.resnet.folding import is_plain_resnet

log = logging.getLogger(__name__)
Network = Callable[[Any], Tensor]
_TIMED_RUNS = 4


class Networks:
    """Each mode's network is built when it is first needed, and all lanes share its weights."""

    def __init__(self, backbone: Backbone, lanes: Lanes) -> None:
        self._source, self._preprocess, self._grid = backbone.network, backbone.preprocess, backbone.grid
        if self._preprocess:
            levels = 255 * torch.tensor([self._preprocess.mean, self._preprocess.std], device=lanes.device)
            self._shift, self._scale = levels
        self._built: dict[PrecisionMode, Network] = {}
        self._lanes, self._building = lanes, threading.Lock()
        # A transformer's layers are so wide that on a CPU, a full batch needs fresh pages of memory every time.
        share = 1 if lanes.on_gpu or is_plain_resnet(backbone.network) else 0.5
        self.batch_size = max(1, int(share * lanes.batch_size / backbone.input_cost))

    def run(self, mode: PrecisionMode, inputs: Sequence[Any], most: int | None = None) -> np.ndarray:
        """[inputs, values], in batches of up to `most`. Batches are halved whenever memory runs out."""
        done: list[np.ndarray] = []
        while inputs:
            size = min(self.batch_size, most or self.batch_size)
            try:
                done.append(self._lanes.run(partial(self._features, self.get(mode), inputs[:size], size)))
                inputs = inputs[size:]
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = min(self.batch_size, size // 2)
                log.warning("the device ran out of memory; going on with batches of %d", self.batch_size)
        return np.concatenate(done)

    def seconds(self, mode: PrecisionMode, inputs: Sequence[Any]) -> float:
        """The shortest of a few runs, since the first also chooses kernels and another lane may be in the way."""
        return min(timeit.repeat(partial(self.run, mode, inputs), number=1, repeat=_TIMED_RUNS))

    def get(self, mode: PrecisionMode) -> Network:
        if network := self._built.get(mode):
            return network
        with self._building:
            if (network := self._built.get(mode)) is None:
                network = self._build(mode)
                if self._lanes.on_gpu:
                    torch.cuda.synchronize(self._lanes.device)  # every lane's stream must find the weights in place
                self._built[mode] = network
            return network

    def free(self, mode: PrecisionMode) -> None:
        self._built.pop(mode, None)

    def free_source(self) -> None:
        """Free the weights as they were loaded. No other mode can be built afterwards."""
        self._source = torch.nn.Identity()

    def _features(self, network: Network, inputs: Sequence[Any], size: int) -> Tensor:
        if not self._preprocess:
            return network(inputs)
        found = network(self._normalised(self._lanes.stacked(inputs, size)))[: len(inputs)]
        if self._grid:
            return torch.nn.functional.adaptive_avg_pool2d(found.float(), self._grid).permute(0, 2, 3, 1).flatten(1)
        return found.mean((2, 3), dtype=torch.float32) if found.ndim == 4 else found  # a rebuilt ResNet gives its map

    def _normalised(self, pixels: Tensor) -> Tensor:
        return (pixels - self._shift).div_(self._scale).movedim(-1, 1)

    def _build(self, mode: PrecisionMode) -> Network:
        network, lanes = self._source, self._lanes
        if self._preprocess and is_plain_resnet(network) and not mode.plain:
            shape = (self.batch_size, self._preprocess.crop)
            return FoldedResNet(network, shape, mode, lanes, self._normalised)
        if lanes.on_gpu:
            network = copy.deepcopy(network).to(lanes.device)
            torch.nn.utils.convert_conv2d_weight_memory_format(network, torch.channels_last)
        context = computing_in(mode.dtype, lanes.device)

        def run(inputs: Any) -> Tensor:
            with context():
                return network(inputs)

        return network if mode.plain else run


def computing_in(dtype: torch.dtype, device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """It gives the context in which any network runs fastest in this number type."""
    if device.type == "cpu" and onednn.has_linear(dtype):
        rerouted = ThroughOneDNN(dtype)
        return lambda: rerouted
    return nullcontext if dtype == torch.float32 else partial(torch.autocast, device.type, dtype)
