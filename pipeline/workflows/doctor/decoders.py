"""How fast this machine's decoders make crops."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TypedDict

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Clip, SamplingRule
from vqa_pipe.pipeline.encoders.families.resnet152 import ResNet152
from vqa_pipe.pipeline.media.pool import Arrays, DecoderPool
from vqa_pipe.pipeline.media.requests import DecodeRequest
from vqa_pipe.pipeline.media.synthetic import write_clip
from vqa_pipe.pipeline.media.worker import Finished

_STEPS, _SECONDS = 36, 2
# The size, the frames and the rate of each. Grain makes a pattern about as hard to decode as footage.
_MADE_UP = {"500x282.gif": ("500x282", 48, 12), "720p.mp4": ("1280x720", 72, 24)}
_PATTERN = "testsrc2=size={}:rate={},hue=h=n*9,noise=alls=4:allf=t"


class DecoderSpeed(TypedDict):
    video: str  # its name alone, since a report may be shared
    frames_per_second: float  # sampled frames, on all the cores
    frames_per_core_second: float


def measure_decoders(videos: Sequence[Path], cores: int) -> tuple[list[DecoderSpeed], list[np.ndarray]]:
    """The speed on each video, or on made-up ones, and some crops of each."""
    speeds, crops = [], []
    crop_bytes = 3 * ResNet152.preprocess.crop**2
    with tempfile.TemporaryDirectory() as folder, closing(DecoderPool(cores, crop_bytes, cores)) as pool:
        for path in videos or _made_up(Path(folder)):
            streams = {"frames": (SamplingRule(_STEPS), ResNet152.preprocess)}
            clip = Clip(path.name, (path.name,))
            request = DecodeRequest(str(path.absolute().parent), clip, streams, "pyav", quick=frozenset(streams))
            once, own = _decode(pool, [request])
            count = cores * max(1, round(_SECONDS / once))
            started, (spent, _) = time.perf_counter(), _decode(pool, [request] * count)
            rate = count * _STEPS / (time.perf_counter() - started)
            speeds.append(
                DecoderSpeed(video=path.name, frames_per_second=rate, frames_per_core_second=count * _STEPS / spent)
            )
            crops += own[::9]
    return speeds, crops


def _made_up(folder: Path) -> list[Path]:
    for name, (size, frames, rate) in _MADE_UP.items():
        write_clip(folder / name, _PATTERN.format(size, rate), frames, rate)
    return [folder / name for name in _MADE_UP]


def _decode(pool: DecoderPool, requests: list[DecodeRequest]) -> tuple[float, list[np.ndarray]]:
    """The decoders' processor time, and the first crops."""
    seconds, crops = 0.0, list[np.ndarray]()
    with closing(pool.decode(requests)) as events:
        for event in events:
            if isinstance(event, Arrays) and len(crops) < _STEPS:
                crops += [crop for _, crop in event.labelled]
            elif isinstance(event, Finished):
                if isinstance(problem := event.results["frames"], str):
                    raise InputError(problem)
                seconds += event.cpu_seconds
    return seconds, crops
