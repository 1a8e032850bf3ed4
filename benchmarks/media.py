"""Making small videos and subtitles. The tests use these too."""

import subprocess

import numpy as np
from PIL import Image


def make_video(path, seconds=2.0, rate=10, size="96x64", seed=0, filters=(), args=""):
    """Every frame differs from every other, also between seeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    graph = ",".join([f"testsrc2=size={size}:rate={rate}:duration={seconds}", f"hue=h={seed * 47}+n*9", *filters])
    run_ffmpeg("-f", "lavfi", "-i", graph, *args.split(), f"file:{path}")
    return path


def run_ffmpeg(*args, level="error"):
    """The program comes from the wheel imageio-ffmpeg, so every machine has the same current reference."""
    from imageio_ffmpeg import get_ffmpeg_exe

    command = [get_ffmpeg_exe(), "-nostdin", "-nostats", "-v", level, "-y", *map(str, args)]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done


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
