"""The number types that a backbone may compute in, and how close to fp32 each must be."""

import logging
from typing import NamedTuple

import numpy as np
import torch

from vqa_pipe.pipeline.core.records import Precision
from vqa_pipe.pipeline.encoders.encoder import Backbone
from vqa_pipe.pipeline.encoders.resnet import onednn
from vqa_pipe.pipeline.encoders.resnet.folding import is_plain_resnet

log = logging.getLogger(__name__)

# The promises are 0.9995 on every frame, and 0.99 on average for int8. Frames that are not checked need a margin.
# A transformer needs a wider one than a ResNet, since its rare frames are up to six times as far off as its usual ones.
CHECK_COSINE, STRICT_COSINE, CHECK_INT8_COSINE = 0.9997, 0.9999, 0.992
_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "int8"}


@np.errstate(invalid="ignore")
def row_cosines(features: np.ndarray, exact: np.ndarray) -> np.ndarray:
    features, exact = features.astype(float), exact.astype(float)
    norms = np.linalg.norm(features, axis=1) * np.linalg.norm(exact, axis=1)
    return np.where((features == exact).all(1), 1, (features * exact).sum(1) / np.maximum(norms, 1e-30))


class PrecisionMode(NamedTuple):
    dtype: torch.dtype
    fp32_blocks: int = 0  # most of the error arises in a ResNet's first blocks
    plain: bool = False  # the network as its authors wrote it, with nothing folded or fused
    cudnn: bool = False  # with cuDNN's fused operators, which must also prove faster

    def __str__(self) -> str:
        blocks = "1 block" if self.fp32_blocks == 1 else f"{self.fp32_blocks} blocks"
        name = "plain " * self.plain + "fused " * self.cudnn + _NAMES[self.dtype]
        return name + (f" after {blocks} in fp32" if self.fp32_blocks else "")

    def accuracy_error(self, features: np.ndarray, exact: np.ndarray, least: float) -> str | None:
        """How far its features are from those of fp32 for the same frames, if that is too far."""
        cosines = row_cosines(features, exact)
        found = cosines.min()
        if self.dtype == torch.int8:
            found, least = cosines.mean(), CHECK_INT8_COSINE
        return None if found >= least else f"cosine {found:.5f} to fp32"


FP32 = PrecisionMode(torch.float32)
PLAIN_FP32 = PrecisionMode(torch.float32, plain=True)


def fallback_modes(backbone: Backbone, device: torch.device, precision: Precision) -> list[PrecisionMode]:
    """The modes worth trying, fastest first."""
    if precision == "fp32":
        return [FP32]
    is_resnet, steps = is_plain_resnet(backbone.network), []
    if precision == "int8" and is_resnet and device.type == "cpu" and onednn.available(torch.int8):
        steps += [PrecisionMode(torch.int8, depth) for depth in (1, 4)]
    elif precision == "int8":
        log.warning("int8 is for plain ResNets on x86 processors; going on as with --precision auto")
    if device.type == "cuda":
        steps += [PrecisionMode(torch.float16, cudnn=True)] * is_resnet + [PrecisionMode(torch.float16)]
    elif onednn.has_bf16():
        steps += [PrecisionMode(torch.bfloat16, depth) for depth in ((4, 11) if is_resnet else (0,))]
    return [*steps, FP32]
