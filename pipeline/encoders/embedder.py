"""Crops, sentences or sounds to features, in the fastest precision mode that is seen to agree with fp32."""

import logging
import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from vqa_pipe.pipeline.core.devices import is_out_of_memory
from vqa_pipe.pipeline.core.errors import cause
from vqa_pipe.pipeline.encoders.encoder import Backbone
from vqa_pipe.pipeline.encoders.lanes import Lanes
from vqa_pipe.pipeline.encoders.networks import Networks
from vqa_pipe.pipeline.encoders.precision import CHECK_COSINE, FP32, PLAIN_FP32, STRICT_COSINE, PrecisionMode
from vqa_pipe.pipeline.encoders.resnet.folding import is_plain_resnet
from vqa_pipe.pipeline.encoders.resnet.int8 import calibration_pictures

log = logging.getLogger(__name__)

CHECKED_FRAMES, _TRIAL_PICTURES = 8, 2
_CHECKED_FP32_FRAMES = 2  # only a faulty operator makes fp32 differ, and that shows on any frame


class Embedder:
    """The first frames also go through the plain fp32 network, and no lane gives out features until the two agree.

    `modes` lists the fastest first. A mode that disagrees, fails or overflows gives way to the next.
    """

    def __init__(
        self, backbone: Backbone, modes: Sequence[PrecisionMode], lanes: Lanes, cosine: float | None = None
    ) -> None:
        """`cosine` is what a mode with 16 bits must reach, if not the usual."""
        self.is_resnet = is_resnet = is_plain_resnet(backbone.network)
        self._input_cost = backbone.input_cost
        # A transformer's error depends much on the picture, and a job's first frames may be easy ones. So it is also
        # tried on pictures that are always the same, which is then the strict test.
        is_tried = backbone.preprocess is not None and backbone.input_cost == 1 and not is_resnet
        self._trial_side = backbone.preprocess.crop if backbone.preprocess and is_tried else None
        self._trial_faults: dict[PrecisionMode, str | None] = {}
        self._cosine = cosine or (CHECK_COSINE if is_resnet or is_tried else STRICT_COSINE)
        self._reference = PLAIN_FP32 if is_resnet else FP32  # only ResNets are rebuilt
        self._modes = list(dict.fromkeys([*modes, self._reference]))
        self.lanes, self._networks = lanes, Networks(backbone, lanes)
        self.used: set[str] = set()  # the modes of the features returned so far
        self._unchecked, self._checks_running, self._check_ended = self._frames_to_check(), 0, threading.Condition()
        lanes.submit(self._networks.get, modes[0])  # while the decoders start; the first batch meets any error

    @property
    def batch_size(self) -> int:
        return self._networks.batch_size

    def submit(self, inputs: Sequence[Any], dtype: str = "float32") -> Future[np.ndarray]:
        """`embed`, on a lane that is free. torch converts to float16 many times faster than NumPy."""
        return self.lanes.submit(lambda: torch.from_numpy(self.embed(inputs)).to(getattr(torch, dtype)).numpy())

    def _frames_to_check(self) -> int:
        mode = self._modes[0]
        if mode in (self._reference, FP32):
            return 0 if mode == self._reference else _CHECKED_FP32_FRAMES
        return math.ceil(CHECKED_FRAMES / self._input_cost)

    def embed(self, inputs: Sequence[Any]) -> np.ndarray:
        """Inputs, such as uint8 [side, side, 3] crops, to float32 [inputs, values]. It must be called in a lane."""
        while True:
            with self._check_ended:
                mode, checked = self._modes[0], min(self._unchecked, len(inputs))
                self._unchecked -= checked
                self._checks_running += bool(checked)
            try:
                features = self._attempt(mode, inputs, checked)
            finally:
                with self._check_ended:
                    self._checks_running -= bool(checked)
                    self._check_ended.notify_all()
            with self._check_ended:
                self._check_ended.wait_for(lambda: not self._checks_running)
                if features is not None and mode == self._modes[0]:  # no lane has dropped the mode meanwhile
                    self.used.add(str(mode))
                    if checked and not self._unchecked:
                        self._free_reference()
                    return features
                self._networks.free(mode)

    def _free_reference(self) -> None:
        if self._modes[0] == FP32:  # it has passed its check, so nothing will fall back further
            self._reference, self._modes = FP32, [FP32]
            self._networks.free_source()
        self._networks.free(PLAIN_FP32 if self._modes[0] == FP32 else self._reference)

    def _trial_fault(self, mode: PrecisionMode) -> str | None:
        if self._trial_side and mode not in self._trial_faults:
            self._trial_faults[mode] = None  # no other lane need try it too
            pictures = calibration_pictures(self._trial_side)[:_TRIAL_PICTURES]
            features, exact = (self._networks.run(each, pictures, len(pictures)) for each in (mode, self._reference))
            self._trial_faults[mode] = mode.accuracy_error(features, exact, STRICT_COSINE)
        return self._trial_faults.get(mode)

    def _slowness(self, mode: PrecisionMode, inputs: Sequence[Any]) -> str | None:
        rival = mode._replace(cudnn=False)
        if self._networks.seconds(mode, inputs) >= self._networks.seconds(rival, inputs):
            return "no gain in speed"
        self._networks.free(rival)
        return None

    def _attempt(self, mode: PrecisionMode, inputs: Sequence[Any], checked: int) -> np.ndarray | None:
        """The features, of which the first `checked` are compared with fp32. None means that the mode was dropped."""
        if mode == self._reference:
            return self._networks.run(mode, inputs)
        try:
            features = self._networks.run(mode, inputs)
            fault = None if np.isfinite(features).all() else "features that are not finite"
            if checked and not fault:
                exact = self._networks.run(self._reference, inputs[:checked], checked)
                fault = mode.accuracy_error(features[:checked], exact, self._cosine) or self._trial_fault(mode)
            if checked and not fault and mode.cudnn:
                fault = self._slowness(mode, inputs)
        except RuntimeError as error:
            if is_out_of_memory(error):  # the safer modes need even more
                raise
            fault = f"an error ({cause(error)})"  # not every operator has every number type on every device
        if not fault:
            return features
        with self._check_ended:
            if mode == self._modes[0]:
                self._modes.pop(0)
                self._unchecked = self._frames_to_check()
                level = logging.DEBUG if mode.cudnn else logging.WARNING  # it was only a candidate
                log.log(level, "%s gave %s; going on in %s", mode, fault, self._modes[0])
        return None
