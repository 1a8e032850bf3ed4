"""A picture to the square of pixels that a backbone sees."""

from PIL import Image

from vqa_pipe.pipeline.core.records import Preprocess

_MOST_ASPECT = 32  # past this, resizing the whole of a thin strip could take gigabytes


def crop(image: Image.Image, preprocess: Preprocess) -> Image.Image:
    """torchvision's `Resize` and `CenterCrop`, to the bit: a change of one level can cost 0.0002 in cosine."""
    short, side, method = min(image.size), preprocess.crop, Image.Resampling[preprocess.interpolation.upper()]
    width, height = (
        preprocess.resize if preprocess.squash else int(preprocess.resize * length / short) for length in image.size
    )
    left, top = round((width - side) / 2), round((height - side) / 2)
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
