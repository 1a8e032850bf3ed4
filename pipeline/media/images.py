"""Pictures as a video: a folder of numbered ones, or an animated WebP."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import ClipError, cause
from vqa_pipe.pipeline.media.damage import check_whole_webp
from vqa_pipe.pipeline.media.names import in_playing_order, videos_and_frames
from vqa_pipe.pipeline.media.sampling import Timeline

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")
_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


def on_black(image: Image.Image) -> Image.Image:
    """RGB, with black showing through whatever is transparent."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    canvas = Image.new("RGB", image.size)
    canvas.paste(image, mask=image)
    return canvas


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > limits.FRAME_PIXELS:
                raise ValueError(f"it has more than the limit of {limits.FRAME_PIXELS:,} pixels")
            yield image
    except _PILLOW_ERRORS as error:
        raise ClipError(f"{os.path.basename(path)}: {cause(error)}") from None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper pictures to 0 to 255. Where a type has no one range, nothing says what white is."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "F" and 0 <= (pixels := np.asarray(image)).min() <= pixels.max() <= 1:
        return Image.fromarray((pixels * 255).round().astype(np.uint8))
    if image.mode in ("F", "I"):
        raise ValueError("its 32-bit values have no known range: save it with 8 or 16 bits, or as floats from 0 to 1")
    return image


class ImageFolder:
    def __init__(self, path: str, fps: float | None) -> None:
        self._path, (_, series) = path, videos_and_frames(path, os.listdir(path))
        if not series:
            raise ClipError("the folder holds no numbered images")
        self._names = in_playing_order(series)
        self.timeline = Timeline(np.arange(len(self._names)) / (fps or np.nan), len(self._names) / (fps or np.nan))

    def frames(self, indices: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        for index in sorted(indices):
            with _opened(f"{self._path}/{self._names[index]}") as image:
                ImageOps.exif_transpose(image, in_place=True)  # which also decodes it
                yield index, on_black(_in_8_bits(image))


class AnimatedWebP:
    """FFmpeg has no decoder for these. As in a browser, a delay of 10 ms or less counts as 100 ms."""

    def __init__(self, path: str, heartbeat: Callable[[], None]) -> None:
        self._path, self._heartbeat, delays = path, heartbeat, []
        check_whole_webp(path, heartbeat)
        with _opened(path) as image:
            for frame in ImageSequence.Iterator(image):
                heartbeat()
                frame.load()  # which is when its delay becomes known
                delays.append(frame.info["duration"] if frame.info["duration"] > 10 else 100)
            if len(delays) < getattr(image, "n_frames", 1):
                raise ValueError(f"it is damaged after frame {len(delays)}")
        seconds = np.cumsum([0, *delays]) / 1000
        self.timeline = Timeline(seconds[:-1], float(seconds[-1]))

    def frames(self, indices: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        with _opened(self._path) as image:
            for index in range(max(indices, default=-1) + 1):
                self._heartbeat()
                image.seek(index)
                image.load()
                if index in indices:
                    yield index, on_black(image.copy())
