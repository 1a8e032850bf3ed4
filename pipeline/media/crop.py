"""A picture to the square of pixels that a backbone sees."""

import numpy as np
from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer
from cykooz_resizer.alpha import set_image_mode
from PIL import Image

from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.media import resize

_MOST_ASPECT = 32  # past this, resizing the whole of a thin strip could take gigabytes
_FILTERS = {"bilinear": FilterType.bilinear, "bicubic": FilterType.catmull_rom}


def _geometry(size: tuple[int, int], preprocess: Preprocess) -> tuple[int, int, int, int]:
    """The width and the height that a picture is resized to, and where in that the crop's left and top are."""
    width, height = (
        preprocess.resize if preprocess.squash else int(preprocess.resize * length / min(size)) for length in size
    )
    width = preprocess.squash_width or width
    spares = width - preprocess.crop, height - preprocess.crop
    left, top = (spare // 2 if preprocess.round_down else round(spare / 2) for spare in spares)
    return width, height, left, top


def quick_crop(image: Image.Image, preprocess: Preprocess) -> Image.Image:
    """`crop`, with SIMD and only the pixels that it keeps. About one value in a thousand differs, by one level.

    It goes across and then down, as Pillow does. The other order rounds differently, and costs 0.002 in cosine.
    """
    (width, height, left, top), side = _geometry(image.size, preprocess), preprocess.crop
    is_tall = image.height - height > max(0, 2 * (image.width - width))  # Pillow may take these down first
    is_unusual = is_tall or min(left, top) < 0 or max(width, height) > _MOST_ASPECT * preprocess.resize
    if is_unusual or preprocess.resizer != "pillow" or preprocess.interpolation not in _FILTERS:
        return crop(image, preprocess)
    method, resizer = ResizeAlg.convolution(_FILTERS[preprocess.interpolation]), Resizer()

    def resized(source: Image.Image, rows: int, x: tuple[float, float], y: tuple[float, float]) -> Image.Image:
        result, box = Image.new("RGB", (side, rows), None), CropBox(x[0], y[0], x[1] - x[0], y[1] - y[0])
        resizer.resize_pil(source, result, ResizeOptions(method, crop_box=box))
        return result

    x = left * image.width / width, (left + side) * image.width / width
    y = top * image.height / height, (top + side) * image.height / height
    reach = 2 * max(1, image.height / height) + 1  # of the filter, in rows
    first, last = max(0, int(y[0] - reach)), min(image.height, int(y[1] + reach))
    mode = image.mode
    set_image_mode(image, "RGB")  # the resizer refuses RGBX, though Pillow stores both alike
    try:
        narrow = resized(image, last - first, x, (first, last))
    finally:
        set_image_mode(image, mode)
    return resized(narrow, side, (0, side), (y[0] - first, y[1] - first))


def crop(image: Image.Image, preprocess: Preprocess) -> Image.Image:
    """torchvision's `Resize` and `CenterCrop`, to the bit: a change of one level can cost 0.0002 in cosine."""
    return _exact_crop(image, preprocess).convert("RGB")


def _exact_crop(image: Image.Image, preprocess: Preprocess) -> Image.Image:
    (width, height, left, top), side = _geometry(image.size, preprocess), preprocess.crop
    method = Image.Resampling[preprocess.interpolation.upper()]
    kept = range(top, top + side), range(left, left + side)
    if preprocess.resizer != "pillow":
        arguments = np.asarray(image.convert("RGB")), (height, width), kept
        if preprocess.resizer == "aliased":
            return Image.fromarray(resize.without_antialiasing(*arguments))
        return Image.fromarray(resize.with_int16_weights(*arguments, preprocess.interpolation))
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
