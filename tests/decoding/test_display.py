"""What a player shows, frame by frame, and pictures as videos. The reference is the ffmpeg program."""

import struct

import av
import numpy as np
import pytest
from PIL import Image

from benchmarks.media import make_video, run_ffmpeg
from tests.decoding.test_frames import fetch
from tests.media import reference_frames
from vqa_pipe.pipeline.core.errors import ClipError
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.media.display import Display, Geometry

H264 = "-c:v libx264 -pix_fmt yuv420p -g 5"


def assert_alike(pictures, expected):
    assert [picture.shape for picture in pictures] == [picture.shape for picture in expected]
    assert max(np.abs(a.astype(int) - b).mean() for a, b in zip(pictures, expected, strict=True)) < 0.5


def joined(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


@pytest.mark.parametrize("codec", [H264, "-c:v mpeg2video -bf 2"])
@pytest.mark.parametrize("steps", [2, 20])
def test_pixels_that_change_their_shape(tmp_path, codec, steps):
    narrow = make_video(tmp_path / "a.ts", 1, args=f"{codec} -aspect 4:3")
    wide = make_video(tmp_path / "b.ts", 1, seed=1, args=f"{codec} -aspect 16:9 -output_ts_offset 2")
    slots, pictures = fetch(joined(tmp_path / "both.ts", narrow, wide), steps)
    expected = reference_frames(narrow, range(10)) + reference_frames(wide, range(10))
    assert_alike(pictures, [expected[index] for index in slots.frame_indices])


@pytest.mark.parametrize("name", ["cropped.mov", "cropped.mkv"])
@pytest.mark.parametrize("turn", [0, 90])
def test_the_containers_crop(tmp_path, name, turn):
    data = bytearray(make_video(tmp_path / "whole.mov", 1, args=H264).read_bytes())
    at, parents = data.rindex(b"moov") - 4, []
    for kind in b"moov trak mdia minf stbl stsd avc1".split():
        parents.append(at := data.index(kind, at) - 4)
    end = at + int.from_bytes(data[at : at + 4])
    data[end:end] = struct.pack(">I4s8i", 40, b"clap", 48, 1, 32, 1, 10, 1, -4, 1)
    for at in parents:
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + 40).to_bytes(4)
    (tmp_path / "clap.mov").write_bytes(data)
    run_ffmpeg("-display_rotation", turn, "-i", tmp_path / "clap.mov", "-c", "copy", tmp_path / name)
    slots, pictures = fetch(tmp_path / name, 3)
    assert pictures[0].shape == ((48, 32, 3) if turn else (32, 48, 3))
    assert_alike(pictures, reference_frames(tmp_path / name, slots.frame_indices))


@pytest.mark.parametrize("steps", [1, 3, 20])
def test_a_turn_inside_the_stream_lasts(tmp_path, steps):
    plain = make_video(tmp_path / "a.mp4", args=H264)
    run_ffmpeg(
        "-i", plain, "-c", "copy", "-bsf:v", "h264_metadata=display_orientation=insert:rotate=90", tmp_path / "b.mp4"
    )
    slots, pictures = fetch(tmp_path / "b.mp4", steps)
    assert_alike(pictures, [np.rot90(picture) for picture in reference_frames(plain, slots.frame_indices)])


@pytest.mark.parametrize("name, expected", [("jump.ts", (5, 15, 25, 35)), ("pause.mkv", (5, 15, 19, 19))])
def test_a_broadcast_clock_that_jumps_is_followed_and_a_pause_is_not(tmp_path, name, expected):
    first, second = (
        make_video(tmp_path / "a.ts", args=H264),
        make_video(tmp_path / "b.ts", args=f"{H264} -output_ts_offset 600"),
    )
    run_ffmpeg("-copyts", "-i", joined(tmp_path / "jump.ts", first, second), "-c", "copy", tmp_path / "pause.mkv")
    assert fetch(tmp_path / name, cues=[(t + 0.5, t + 0.6, "x") for t in range(4)])[0].frame_indices == expected


@pytest.mark.parametrize("code, name", [(8, "YCgCo"), (10, "constant luminance")])
def test_a_colour_matrix_that_cannot_be_converted_is_named(tmp_path, code, name):
    path = make_video(tmp_path / "a.mp4", 1, args=f"{H264} -bsf:v h264_metadata=matrix_coefficients={code}")
    with pytest.raises(ClipError, match=f"colour matrix, .*{name}"):
        fetch(path, 1)


def greys(count):
    return [Image.new("RGB", (8, 8), (10 * number,) * 3) for number in range(count)]


def levels(path, steps):
    return [int(picture[0, 0, 0]) // 10 for picture in fetch(path, steps)[1]]


@pytest.mark.parametrize("suffix", ["webp", "png"])
def test_animated_pictures_are_videos(tmp_path, suffix):
    first, *rest = greys(4)
    for number in (1, 2, 3):
        path = tmp_path / f"clip_{number}.{suffix}"
        first.save(path, save_all=True, append_images=rest, duration=[100, 300, 100, 100], lossless=True)
    assert [clip.id for clip in scan(tmp_path, load_manifest("folder")).clips] == [
        f"clip_{n}.{suffix}" for n in (1, 2, 3)
    ]
    assert (levels(path, 4), fetch(path, 4)[0].times) == ([0, 1, 2, 3], (0, 0.1, 0.4, 0.5))


NAMES = {
    "in the middle": "frame{n}_cam2",
    "in brackets": "shot ({n})",
    "fractions": "{eighths}",
    "short fractions": "t{eighths:g}s",
    "timestamps": "{stamp:.6f}",
    "times of day": "2024-01-31_12-{minutes:02}-{seconds:02}",
    "a number and a time": "{n:03}_{eighths}s",
    "a counter after a dot": "clip3.{n}",
}


@pytest.mark.parametrize("pattern", NAMES.values(), ids=NAMES)
def test_frames_play_in_the_order_of_their_names(tmp_path, pattern):
    (folder := tmp_path / "clip").mkdir()
    for n, picture in enumerate(greys(12)):
        name = pattern.format(n=n, eighths=n / 8, stamp=99 + n / 4, minutes=n // 4, seconds=n % 4 * 15)
        picture.save(folder / f"{name}.png")
    for stray in ("preview.gif", "cover.jpg", "thumb_320.jpg"):
        picture.save(folder / stray)
    assert [clip.id for clip in scan(tmp_path, load_manifest("folder")).clips] == ["clip", "clip/preview.gif"]
    assert levels(folder, 12) == list(range(12))


def test_two_cameras_in_one_folder_are_not_one_clip(tmp_path):
    for number, picture in enumerate(greys(4)):
        picture.save(tmp_path / f"cam{number // 2}_{number % 2}.png")
    with pytest.raises(ClipError, match="more than one series"):
        fetch(tmp_path, 2)


@pytest.mark.parametrize(
    "pixels, expected",
    [
        (np.float32(0.4), [10]),
        (np.uint16(100 * 257), [10]),
        (np.float32(100), None),
        (np.float32("nan"), None),
        (np.int32(25700), None),
    ],
)
def test_deep_pictures_are_scaled_or_refused(tmp_path, pixels, expected):
    Image.fromarray(np.full((8, 8), pixels)).save(tmp_path / "1.tif")
    if expected:
        assert levels(tmp_path, 1) == expected
    else:
        with pytest.raises(ClipError, match="32-bit"):
            levels(tmp_path, 1)


@pytest.mark.parametrize("layout", ["yuv420p", "yuvj420p", "yuv422p", "yuv444p", "yuv420p10le", "nv12", "gray"])
def test_a_picture_that_stays_in_ffmpegs_memory_has_its_usual_rgb(layout):
    for shape in [(48, 64), (47, 64), (48, 65), (46, 70)]:
        pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format=layout)
        expected = frame.reformat(format="rgb24", interpolation="BICUBIC").to_ndarray()
        assert np.array_equal(Display(Geometry(1, (0,) * 4)).picture(frame).convert("RGB"), expected)
