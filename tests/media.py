"""Media that the tests make, and the ffmpeg program as an independent reference for what they show."""

import json
import math
import shutil
import subprocess
from fractions import Fraction
from functools import cache

import ffmpeg
import numpy as np
import pytest
from PIL import Image


def make_video(path, seconds=2.0, rate=10, size="96x64", seed=0, filters=(), args=""):
    """Every frame differs from every other, also between seeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    graph = ",".join([f"testsrc2=size={size}:rate={rate}:duration={seconds}", f"hue=h={seed * 47}+n*9", *filters])
    run_ffmpeg("-f", "lavfi", "-i", graph, *args.split(), f"file:{path}")
    return path


def require_ffmpeg():
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")


def run_ffmpeg(*args):
    require_ffmpeg()
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-y", *map(str, args)], check=True)


def make_gif(path, frames=5, seed=0, delays=100, size=(24, 16)):
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(seed).integers(0, 256, (frames, 4, 6, 3), np.uint8)
    first, *rest = (Image.fromarray(block).resize(size, Image.Resampling.NEAREST) for block in blocks)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=delays)
    return path


def write_srt(path, cues):
    def stamp(seconds):
        ms = round(seconds * 1000)
        return f"{ms // 3600000:02}:{ms // 60000 % 60:02}:{ms // 1000 % 60:02},{ms % 1000:03}"

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{n}\n{stamp(a)} --> {stamp(b)}\n{text}\n\n" for n, (a, b, text) in enumerate(cues, 1)))
    return path


@cache
def _best_stream(path):
    require_ffmpeg()
    probe = ffmpeg.probe(f"file:{path}")
    streams = [s for s in probe["streams"] if s["codec_type"] == "video" and not s["disposition"]["attached_pic"]]
    return max(streams, key=lambda s: s["width"] * s["height"]), Fraction(probe["format"].get("start_time", "0"))


@cache
def reference_times(path):
    """Each frame's time from the container's start, by a full decode."""
    stream, start = _best_stream(path)
    command = f"ffprobe -v error -select_streams {stream['index']} -show_entries frame=best_effort_timestamp -of json"
    frames = json.loads(subprocess.run([*command.split(), f"file:{path}"], capture_output=True).stdout)["frames"]
    stamps = [frame.get("best_effort_timestamp") for frame in frames]
    return [None if stamp is None else float(stamp * Fraction(stream["time_base"]) - start) for stamp in stamps]


def reference_frames(path, indices):
    """Frames by their number in a full decode: rotated, with square pixels, on black."""
    stream, _ = _best_stream(path)
    wanted = sorted(set(indices))
    width, height = stream["width"], stream["height"]
    aspect = Fraction(stream.get("sample_aspect_ratio", "1:1").replace(":", "/").replace("0/1", "1/1"))
    width = round(width * aspect)
    if any(abs(side.get("rotation", 0)) == 90 for side in stream.get("side_data_list", [])):
        width, height = height, width
    layout = "rgba" if stream["codec_name"] in ("gif", "png") else "rgb24"
    data, _ = (
        ffmpeg.input(f"file:{path}")[str(stream["index"])]
        .filter("select", "+".join(f"eq(n,{index})" for index in wanted))
        .filter("scale", width, height)
        .output("pipe:", format="rawvideo", pix_fmt=layout, fps_mode="passthrough")
        .run(quiet=True)
    )
    frames = np.frombuffer(data, np.uint8).reshape(len(wanted), height, width, -1)
    if layout == "rgba":
        frames = (frames[..., :3] * (frames[..., 3:] / 255)).round().astype(np.uint8)
    return [frames[wanted.index(index)] for index in indices]


def uniform_indices(frames, steps):
    return [math.floor((step + Fraction(1, 2)) * frames / steps) for step in range(steps)]


def midpoint_indices(times, cues):
    return [max([0, *(n for n, time in enumerate(times) if time <= (a + b) / 2 + 1e-6)]) for a, b, _ in cues]
