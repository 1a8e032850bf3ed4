"""A picture to the square of pixels that a backbone sees."""

import numpy as np
from PIL import Image

from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.media import resize

_MOST_ASPECT = 32  # past this, resizing the whole of a thin strip could take gigabytes


def crop(image: Image.Image, preprocess: Preprocess) -> Image.Image:
    """torchvision's `Resize` and `CenterCrop`, to the bit: a change of one level can cost 0.0002 in cosine."""
    short, side, method = min(image.size), preprocess.crop, Image.Resampling[preprocess.interpolation.upper()]
    width, height = (
        preprocess.resize if preprocess.squash else int(preprocess.resize * length / short) for length in image.size
    )
    width = preprocess.squash_width or width
    left, top = (spare // 2 if preprocess.round_down else round(spare / 2) for spare in (width - side, height - side))
    kept = range(top, top + side), range(left, left + side)
    if preprocess.resizer == "aliased":
        return Image.fromarray(resize.without_antialiasing(np.asarray(image), (height, width), kept))
    if preprocess.resizer == "int16":
        pixels = resize.with_int16_weights(np.asarray(image), (height, width), kept, preprocess.interpolation)
        return Image.fromarray(pixels)
    if height < width <= _MOST_ASPECT * preprocess.resize:
        # Pillow resizes a wide picture along its rows first, so only the columns that are kept need the second pass.
        columns = image.resize((width, image.height), method).crop((left, 0, left + side, image.height))
        return columns.resize((side, height), method).crop((0, top, side, top + side))
    if max(width, height) <= _MOST_ASPECT * preprocess.resize:
        return image.resize((width, height), method).crop((left, top, left + side, top + side))
    x, y = image.width / width, image.height / height
    return image.resize(
        (side, side),
        method,
        (left * x, top * y, min(image.width, (left + side) * x), min(image.height, (top + side) * y)),
    )
