"""How exact and how fast ResNet-152 is on a device, in each precision."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch

from vqa_pipe.pipeline.core.errors import cause
from vqa_pipe.pipeline.encoders.encoder import Backbone, find_weights, load_backbone
from vqa_pipe.pipeline.encoders.families.resnet152 import NAME, URL, ResNet152
from vqa_pipe.pipeline.encoders.lanes import Lanes
from vqa_pipe.pipeline.encoders.networks import Networks
from vqa_pipe.pipeline.encoders.precision import CHECK_COSINE, PLAIN_FP32, PrecisionMode, fallback_modes, row_cosines
from vqa_pipe.pipeline.encoders.resnet.plain import ResNet
from vqa_pipe.pipeline.encoders.weights import cached_torchvision_file, seeded

_SECONDS = 1.5


class PrecisionCheck(TypedDict):
    precision: str
    cosine: float | None  # of the worst frame, to plain fp32 on the CPU
    frames_per_second: float | None
    problem: str | None


def offline_backbone(weights: Path | None) -> tuple[Backbone, bool]:
    """ResNet-152, and whether it has real weights."""
    if weights or cached_torchvision_file(URL).exists():
        return load_backbone(NAME, find_weights(NAME, weights)), True
    with torch.random.fork_rng([]):
        network = seeded(ResNet(pooled=True).to_empty(device="cpu"))
    return Backbone(network.requires_grad_(False), ResNet152.preprocess), False


def exact_features(backbone: Backbone, crops: list[np.ndarray]) -> np.ndarray:
    with closing(Lanes(torch.device("cpu"), 1)) as lanes:
        return Networks(backbone, lanes).run(PLAIN_FP32, crops)


def check_precisions(
    backbone: Backbone, device: torch.device, cores: int, crops: list[np.ndarray], exact: np.ndarray
) -> Iterator[PrecisionCheck]:
    """Of the modes with one number type, a later one is checked only if the earlier falls short, as in `extract`."""
    passed: set[tuple[torch.dtype, bool]] = set()
    with closing(Lanes(device, cores)) as lanes:
        networks = Networks(backbone, lanes)
        for mode in fallback_modes(backbone, device, "auto" if lanes.on_gpu else "int8"):
            if (mode.dtype, mode.cudnn) in passed:
                continue
            check = PrecisionCheck(precision=str(mode), cosine=None, frames_per_second=None, problem=None)
            try:
                features = lanes.submit(networks.run, mode, crops).result()
                check["cosine"] = float(np.nan_to_num(row_cosines(features, exact)).min())
                check["problem"] = mode.accuracy_error(features, exact, CHECK_COSINE)
                check["frames_per_second"] = _rate(networks, lanes, mode, crops)
            except RuntimeError as error:
                check["problem"] = cause(error)
            if not check["problem"]:
                passed.add((mode.dtype, mode.cudnn))
            networks.free(mode)
            yield check


def _rate(networks: Networks, lanes: Lanes, mode: PrecisionMode, crops: list[np.ndarray]) -> float:
    batch = list(islice(cycle(crops), networks.batch_size))

    def seconds_for(batches: int) -> float:
        started = time.perf_counter()
        for job in [lanes.submit(networks.run, mode, batch) for _ in range(batches)]:
            job.result()
        return time.perf_counter() - started

    seconds_for(lanes.count)  # each lane chooses its kernels
    batches = lanes.count * max(1, round(_SECONDS / seconds_for(lanes.count)))
    return batches * len(batch) / seconds_for(batches)
