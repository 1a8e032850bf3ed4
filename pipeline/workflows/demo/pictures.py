"""Plain shapes, and videos that keep their pixels exactly."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

SIDE = 96
COLOURS = {
    "red": (220, 40, 40),
    "green": (30, 160, 60),
    "blue": (40, 80, 220),
    "yellow": (245, 215, 30),
    "purple": (160, 50, 190),
}
GROUND, FLASH = (40, 40, 48), (250, 250, 250)
# Each corner's distance from the centre, at equal angles.
_OUTLINES = {
    "circle": [0.9] * 36,
    "square": [1.1] * 4,
    "triangle": [1.1] * 3,
    "star": [1.15, 0.45] * 5,
    "ring": [0.9] * 36,
}
SHAPES = tuple(_OUTLINES)


@dataclass(frozen=True)
class Figure:
    shape: str
    colour: str
    pose: int  # decides its place, size and tilt


@cache
def draw(picture: Figure | tuple[int, int, int]) -> Image.Image:
    """A figure on the ground, or one plain colour. The picture is shared, and must not be changed."""
    if not isinstance(picture, Figure):
        return Image.new("RGB", (SIDE, SIDE), picture)
    rng = random.Random(repr(picture))
    x, y, radius = (SIDE * rng.uniform(*ends) for ends in ((0.43, 0.57), (0.43, 0.57), (0.24, 0.3)))
    reaches = _OUTLINES[picture.shape]
    tilt = rng.uniform(-0.2, 0.2) + (math.pi / 4 if picture.shape == "square" else 0)
    angles = [tilt + 2 * math.pi * corner / len(reaches) for corner in range(len(reaches))]
    corners = [
        (x + radius * r * math.sin(a), y - radius * r * math.cos(a)) for r, a in zip(reaches, angles, strict=True)
    ]
    image = draw(GROUND).copy()
    pen = ImageDraw.Draw(image)
    pen.polygon(corners, COLOURS[picture.colour])
    if picture.shape == "ring":
        pen.circle((x, y), radius * 0.55, GROUND)
    return image


def write_video(path: Path, images: Sequence[Image.Image], rate: int) -> None:
    """Lossless, so that a picture that comes again is computed once, and the same bytes every time."""
    with av.open(str(path), "w", options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream("ffv1", rate)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt, encoder.thread_count = SIDE, SIDE, "bgra", 1
        for image in images:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.asarray(image.convert("RGBA"))[..., [2, 1, 0, 3]], "bgra"))
            )
        container.mux(stream.encode())
