"""The ffmpeg program as an independent reference for the frames that a video shows."""

import math
import re
from fractions import Fraction
from functools import cache

import numpy as np

from benchmarks.media import run_ffmpeg
from vqa_pipe.pipeline.core.records import SamplingRule
from vqa_pipe.pipeline.media.fetch import fetch_frames


@cache
def _decoded(path):
    """The largest video stream's number, and what a full decode says of each of its frames."""
    header = run_ffmpeg("-i", f"file:{path}", *"-map 0:V -c copy -t 0 -f null -".split(), level="info").stderr
    inputs = header.decode(errors="replace").partition("Stream mapping")[0]
    streams = re.findall(r"Stream #0:(\d+).*: Video: .*?, (\d+)x(\d+)(?!.*attached pic)", inputs)
    index = max(streams, key=lambda stream: int(stream[1]) * int(stream[2]))[0]
    decode = f"-map 0:{index} -vf showinfo=checksum=0 -fps_mode passthrough -f null -".split()
    log = run_ffmpeg("-copyts", "-i", f"file:{path}", *decode, level="info").stderr.decode(errors="replace")
    tick = Fraction(re.search(r"config in time_base: (\d+/\d+)", log)[1])
    start = Fraction((re.search(r"Duration: .*start: (-?[\d.]+)", log) or [0, 0])[1])
    frames = re.findall(r"n: *\d+ pts: *(\S+) .* fmt:(\w+) .*sar:(\d+)/(\d+) s:(\d+)x(\d+)", log)
    return (
        index,
        [
            {
                "time": None if pts == "NOPTS" else float(int(pts) * tick - start),
                "alpha": bool(re.search("rgba|bgra|argb|pal8|yuva", layout)),
                "aspect": Fraction(int(above), int(below)) if int(above) else 1,
                "size": (int(width), int(height)),
            }
            for pts, layout, above, below, width, height in frames
        ],
        bool(re.search(r"rotation of -?90", inputs)),
    )


def reference_times(path):
    """Each frame's time from the container's start, by a full decode."""
    return [frame["time"] for frame in _decoded(path)[1]]


def reference_frames(path, indices):
    """Frames by their number in a full decode: rotated, with square pixels, on black."""
    index, (first, *_), on_its_side = _decoded(path)
    wanted, (width, height) = sorted(set(indices)), first["size"]
    if on_its_side:
        height = round(height / first["aspect"])
    else:
        width = round(width * first["aspect"])
    layout = "rgba" if first["alpha"] else "rgb24"
    graph = f"select='{'+'.join(f'eq(n,{number})' for number in wanted)}',scale={width}:{height}:in_chroma_loc=center"
    output = f"-map 0:{index} -vf {graph} -pix_fmt {layout} -fps_mode passthrough -f rawvideo -".split()
    data = run_ffmpeg("-i", f"file:{path}", *output).stdout
    frames = np.frombuffer(data, np.uint8).reshape(len(wanted), height, width, -1)
    if layout == "rgba":
        frames = (frames[..., :3] * (frames[..., 3:] / 255)).round().astype(np.uint8)
    return [frames[wanted.index(index)] for index in indices]


def uniform_indices(frames, steps):
    return [math.floor((step + Fraction(1, 2)) * frames / steps) for step in range(steps)]


def midpoint_indices(times, cues):
    return [max([0, *(n for n, time in enumerate(times) if time <= (a + b) / 2 + 1e-6)]) for a, b, _ in cues]


def fetch_one(root, clip, steps, take, decoder="pyav", **options):
    """The slots and values that the product gives for one sampling: `steps` equal steps, or with None, midpoints."""
    sampled, _ = fetch_frames(
        root,
        clip,
        [SamplingRule(steps)],
        lambda image, _: [take(image.convert("RGB"))],
        lambda _, forms: forms[0],
        decoder,
        **options,
    )
    return sampled[0]
