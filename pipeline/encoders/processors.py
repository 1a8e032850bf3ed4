"""Learning a `Preprocess` from a model's own processor, so that decoders can apply it without transformers."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.encoders.pretrained import SAFELY, loading, title
from vqa_pipe.pipeline.media.crop import crop
from vqa_pipe.pipeline.media.resize import METHODS

_TRIAL_SIZES = ((641, 360), (300, 403), (500, 282), (517, 300), (523, 311))  # they leave odd and even margins
_MOST_LEVELS = 0.1  # of mean difference; a shift by one pixel gives about ten


def learn_preprocess(folder: Path, is_video: bool) -> Preprocess:
    """The steps that its settings suggest are tried on a few pictures beside the processor itself."""
    from transformers import AutoImageProcessor, AutoVideoProcessor

    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8))
    pictures = [noise.resize(size, Image.Resampling.BILINEAR) for size in _TRIAL_SIZES]
    with loading(folder):
        kind: Any = AutoVideoProcessor if any(folder.glob("video_preprocessor*")) else AutoImageProcessor
        processor = kind.from_pretrained(folder, **SAFELY)
        outputs = [processor([[each]] if is_video else each, return_tensors="pt") for each in pictures]
    expected = [np.moveaxis(next(iter(output.values())).squeeze().numpy(), 0, -1) for output in outputs]
    with suppress(AttributeError, TypeError, ValueError):
        for steps in _candidates(processor, len(expected[0])):
            levels = (255 * (each * steps.std + steps.mean) for each in expected)
            errors = (abs(np.asarray(crop(a, steps)) - b).mean() for a, b in zip(pictures, levels, strict=True))
            if all(error <= _MOST_LEVELS for error in errors):
                return steps
    raise InputError(f"{title(folder)} needs preprocessing other than a resize and a square crop")


def _candidates(processor: Any, side: int) -> Iterator[Preprocess]:
    is_normalised = processor.do_normalize
    mean = tuple(map(float, processor.image_mean)) if is_normalised else (0.0,) * 3
    std = tuple(map(float, processor.image_std)) if is_normalised else (1.0,) * 3
    method = Image.Resampling(processor.resample).name.lower()
    resizer: Any = "int16" if method in METHODS and getattr(processor, "backend", None) != "pil" else "pillow"
    size = processor.size.get("shortest_edge") or processor.size.get("height")
    for resize in (size, int(size / (getattr(processor, "crop_pct", None) or 0.875))):
        for squash in (False, True):
            yield Preprocess(resize, side, method, mean, std, squash, resizer=resizer, round_down=True)
