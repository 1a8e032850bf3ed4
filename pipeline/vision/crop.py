"""A picture to the square of pixels that a backbone sees."""

from PIL import Image

from vqa_pipe.pipeline.records import Preprocess


def crop(image: Image.Image, preprocess: Preprocess) -> Image.Image:
    """torchvision's `Resize` and `CenterCrop`, computing only the pixels that the crop keeps."""
    short, side = min(image.size), preprocess.crop
    box = []
    for length in image.size:
        resized = preprocess.resize if preprocess.squash else int(preprocess.resize * length / short)
        start = round((resized - side) / 2)
        box.append((start * length / resized, (start + side) * length / resized))
    (left, right), (top, bottom) = box
    return image.resize((side, side), Image.Resampling[preprocess.interpolation.upper()], (left, top, right, bottom))
