"""A folder of numbered images as a video."""

import os
import re
from collections.abc import Collection, Iterable, Iterator

import numpy as np
from PIL import Image, ImageOps

from vqa_pipe.pipeline import limits
from vqa_pipe.pipeline.errors import ClipError, cause
from vqa_pipe.pipeline.video.sampling import Timeline

_NUMBERED = re.compile(r"((?:[^.].*?)?)[0-9]+\.(?:jpe?g|png|bmp|webp|tiff?)", re.IGNORECASE)
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts 2.jpg before 10.jpg."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,100})", name))], name


def numbered_images(names: Iterable[str]) -> list[str]:
    return sorted((name for name in names if name[0] != "." and _NUMBERED.fullmatch(name)), key=natural_key)


def on_black(image: Image.Image) -> Image.Image:
    """RGB, with black showing through whatever is transparent."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    canvas = Image.new("RGB", image.size)
    canvas.paste(image, mask=image)
    return canvas


class ImageFolder:
    def __init__(self, path: str, fps: float | None) -> None:
        self._path, self._names = path, numbered_images(os.listdir(path))
        if not self._names:
            raise ClipError("the folder holds no numbered images")
        series = {re.sub(r"[0-9]+\.\w+$", "", name).casefold(): name for name in reversed(self._names)}
        if len(series) > 1 or len({os.path.splitext(name)[0] for name in self._names}) < len(self._names):
            raise ClipError("the folder holds more than one series of images: give each clip a folder of its own")
        self.timeline = Timeline(np.arange(len(self._names)) / (fps or np.nan), len(self._names) / (fps or np.nan))

    def frames(self, indices: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        for index in sorted(indices):
            try:
                with Image.open(f"{self._path}/{self._names[index]}", formats=_FORMATS) as image:
                    if image.width * image.height > limits.FRAME_PIXELS:
                        raise ValueError(f"it has more than the limit of {limits.FRAME_PIXELS:,} pixels")
                    upright = ImageOps.exif_transpose(image)
                    if upright.mode.startswith("I;16"):
                        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
                    yield index, on_black(upright)
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                raise ClipError(f"{self._names[index]}: {cause(error)}") from None
