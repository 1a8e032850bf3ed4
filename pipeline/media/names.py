"""Which files are videos or frames, and the order of frames, from their names."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress

from PIL import Image

from vqa_pipe.pipeline.core.errors import ClipError

VIDEO_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "mp4 m4v mov qt mkv webm avi divx gif apng mpg mpeg m2v vob ts mts m2ts flv f4v wmv asf ogv 3gp 3g2 "
    "mxf dv rm rmvb ivf y4m nut h264 264 h265 265 hevc".split()
)
IMAGE_SUFFIXES = frozenset(f".{suffix}" for suffix in "jpg jpeg png bmp webp tif tiff".split())
ANIMATION_SUFFIXES = frozenset({".png", ".webp"})
_NUMBER = re.compile(r"[0-9]{1,100}(?:\.[0-9]{1,100})?")
_CLOCK_TIME = re.compile(r"(?<![0-9])[0-9]{1,2}[-_:.h][0-5][0-9][-_:.m][0-5][0-9](?![0-9])")


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts 2.jpg before 10.jpg."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,100})", name))], name


def suffix(name: str) -> str:
    return name[dot:].lower() if (dot := name.rfind(".")) > name.rfind("/") + 1 else ""


def videos_and_frames(folder: str | os.PathLike[str], names: Collection[str]) -> tuple[list[str], list[str]]:
    """A folder's videos, and its series of frames. A picture with a video's name is that video's thumbnail."""
    videos = [
        name
        for name in names
        if (kind := suffix(name)) in VIDEO_SUFFIXES or (kind in ANIMATION_SUFFIXES and is_animated(f"{folder}/{name}"))
    ]
    pictures = [name for name in names if suffix(name) in IMAGE_SUFFIXES]
    stems = {name.rpartition(".")[0] for name in videos} if pictures else ()
    return videos, _frame_series(name for name in pictures if name.rpartition(".")[0] not in stems)


def _frame_series(names: Iterable[str]) -> list[str]:
    """The pictures whose names differ only in their numbers. A lone picture of another name is left out."""
    series = defaultdict(list)
    for name in names:
        stem = name.rpartition(".")[0]
        if name[0] != "." and (pattern := _NUMBER.sub("/", stem)) != stem:
            series[pattern.casefold()].append(name)
    longer = {pattern: found for pattern, found in series.items() if len(found) > 1}
    # Pictures such as 1_mask.png go with frames that end in their numbers.
    ending = [found for pattern, found in (longer or series).items() if pattern.endswith("/")]
    return [name for found in ending or longer.values() for name in found]


def in_playing_order(names: list[str]) -> list[str]:
    stems = [os.path.splitext(name)[0] for name in names]
    numbers = [_NUMBER.findall(stem) for stem in stems]
    if len({_NUMBER.sub("/", stem).casefold() for stem in stems}) == 1:
        fields = [field for field in map(_values, zip(*numbers, strict=True)) if len(set(field)) > 1]
        keys = list(zip(*fields, strict=True)) or [()]
        # Several numbers may change at once: in a time of day, or after one that is each frame's own.
        is_one_series = len(fields) < 2 or len(set(fields[0])) == len(names) or all(map(_CLOCK_TIME.search, stems))
        if is_one_series and len(set(keys)) == len(names):
            return [name for _, name in sorted(zip(keys, names, strict=True))]
    raise ClipError("the folder holds more than one series of images: give each clip a folder of its own")


def _values(numbers: tuple[str, ...]) -> list[tuple[int, int | str]]:
    """0.5 comes after 0.125. But a program that writes 3.9 does not write 3.10 for a fraction, so that is a counter."""
    parts = [number.partition(".")[::2] for number in numbers]
    counts = len({len(after) for _, after in parts}) > 1 and any(
        len(after) > 1 and after[-1] == "0" for _, after in parts
    )
    return [(int(whole), int(after or 0) if counts else after.rstrip("0")) for whole, after in parts]


def is_animated(path: str | os.PathLike[str]) -> bool:
    """Whether it is a WebP or PNG file of several frames."""
    if not os.path.isfile(path):
        return False
    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError), open(path, "rb") as file:
        if (start := file.read(512))[8:12] == b"WEBP":
            return start[12:16] == b"VP8X" and len(start) > 20 and bool(start[20] & 2)
        if start[1:4] == b"PNG" and (b"acTL" in start or b"IDAT" not in start):  # Pillow takes ten times as long
            return getattr(Image.open(file, formats=["PNG"]), "is_animated", False)
    return False
