"""Both samplers against a full decode by the ffmpeg program."""

import random

import numpy as np
import pytest
from PIL import Image

from benchmarks.media import make_gif, make_video, run_ffmpeg
from tests.media import fetch_one, midpoint_indices, reference_frames, reference_times, uniform_indices
from vqa_pipe.pipeline.core.errors import ClipError
from vqa_pipe.pipeline.core.records import Clip, Cue
from vqa_pipe.pipeline.media.pyav import PyAVVideo

H264 = "-c:v libx264 -pix_fmt yuv420p -g 8 -bf 3"
KINDS = {
    "b_frames.mp4": {"args": H264},
    "open_groups.mp4": {"args": f"{H264} -x264-params open-gop=1:b-adapt=0:scenecut=0"},
    "intra_refresh.mp4": {"args": "-c:v libx264 -pix_fmt yuv420p -g 8 -intra-refresh 1"},
    "interlaced.ts": {"args": f"{H264} -flags +ildct+ilme"},
    "hevc.mkv": {"args": "-c:v libx265 -g 8 -x265-params log-level=none"},
    "vp8_hidden_frames.webm": {"args": "-c:v libvpx -auto-alt-ref 1 -lag-in-frames 16 -g 20"},
    "vp9.webm": {"args": "-c:v libvpx-vp9 -g 8 -deadline realtime"},
    "av1.mp4": {"args": "-c:v libaom-av1 -g 8 -cpu-used 8 -usage realtime"},
    "late_start.mp4": {"args": f"{H264} -output_ts_offset 7"},
    "fragmented.mp4": {"args": f"{H264} -movflags frag_keyframe+empty_moov"},
    "transport.ts": {"args": H264},
    "program.mpg": {"rate": 25, "args": "-c:v mpeg2video -bf 2 -q:v 2"},
    "variable_rate.mkv": {
        "filters": ["settb=1/1000", "setpts=N*N*5+N*20"],
        "args": f"{H264} -fps_mode passthrough -enc_time_base 1:1000",
    },
    "wide_pixels.mp4": {"filters": ["setsar=3/2"], "args": H264},
    "wide_pixels_709.mp4": {"filters": ["setsar=2/3"], "args": f"{H264} -colorspace bt709 -color_range pc"},
    "ten_bit.mkv": {"args": "-c:v libx264 -pix_fmt yuv420p10le -g 8"},
    "grey.mkv": {"args": "-c:v ffv1 -pix_fmt gray"},
    "full_range_709.mp4": {"args": "-c:v libx264 -pix_fmt yuvj420p -colorspace bt709 -color_range pc"},
    "limited_709.mp4": {"args": f"{H264} -colorspace bt709"},
    "mpeg4.avi": {"args": "-c:v mpeg4 -q:v 2"},
    "one_frame.mp4": {"seconds": 0.1, "args": H264},
    "two_by_two.mp4": {"filters": ["scale=2:2"], "args": "-c:v libx264 -pix_fmt yuv444p -qp 0"},
    "footage.gif": {},
    "-a b%03d:é[1].MP4": {"args": f"{H264} -f mp4"},
}


def fetch(path, steps=None, cues=(), decoder="pyav", **clip):
    clip = Clip("clip", (path.name,), tuple(Cue(*cue) for cue in cues), **clip)
    return fetch_one(str(path.parent), clip, steps, np.array, decoder)


def random_cues(seed, last_time, count=6):
    draw = random.Random(seed)
    starts = sorted(draw.randint(0, int(last_time * 1000)) for _ in range(count))
    return [(start / 1000, (start + draw.randint(0, 700)) / 1000, "words") for start in starts]


def assert_pictures(path, indices, pictures, tolerance=2.0):
    """The tolerance is for two versions of FFmpeg's colour conversion; the nearest frame must be the very one."""
    last = len(reference_times(path)) - 1
    around = [min(last, max(0, index + offset)) for index in indices for offset in (0, -1, 1)]
    references = reference_frames(path, around)
    for number, picture in enumerate(pictures):
        assert picture.shape == references[3 * number].shape
        own, *others = (
            np.abs(picture[::2, ::2].astype(np.int16) - other[::2, ::2]).mean()
            for other in references[3 * number :][:3]
        )
        assert own <= tolerance, f"frame {indices[number]}"
        assert own <= min(others) + (0.05 if own else 0), f"frame {indices[number]} is nearer to its neighbour"


def check_both_samplers(path, times=None, steps=7, tolerance=2.0):
    times = times or reference_times(path)
    cues = random_cues(len(times), times[-1])
    uniform, uniform_pictures = fetch(path, steps)
    midpoints, midpoint_pictures = fetch(path, cues=cues)
    assert list(uniform.frame_indices) == uniform_indices(len(times), steps)
    assert list(midpoints.frame_indices) == midpoint_indices(times, cues)
    indices = uniform.frame_indices + midpoints.frame_indices
    assert uniform.times + midpoints.times == pytest.approx([times[index] for index in indices], abs=1e-5)
    assert_pictures(path, indices, uniform_pictures + midpoint_pictures, tolerance)


@pytest.mark.parametrize("name", KINDS)
def test_made_videos(tmp_path, name):
    # Where chroma is interpolated, versions of FFmpeg differ at the test pattern's saturated edges.
    tolerance = 12.0 if name in ("interlaced.ts", "ten_bit.mkv") else 2.0
    check_both_samplers(make_video(tmp_path / name, **{"seconds": 3} | KINDS[name]), tolerance=tolerance)


def test_real_media(shared):
    paths = [path for kind in ("gif", "video") for path in sorted((shared / "media" / kind).iterdir())]
    assert len(paths) > 40
    for path in paths:
        if path.suffix != ".m4a":
            check_both_samplers(path, steps=5)


@pytest.mark.parametrize(
    "name, args", [("b_frames.avi", H264), ("mpeg4_b.avi", "-c:v mpeg4 -bf 2 -q:v 2"), ("raw.h264", H264)]
)
def test_streams_without_presentation_times_play_at_their_rate(tmp_path, name, args):
    check_both_samplers(make_video(tmp_path / name, seconds=3, args=args), times=[n / 10 for n in range(30)])


@pytest.mark.parametrize(
    "matrix", [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0), (0, 1, 1, 0), (-1, 0, 0, 1), (1, 0, 0, -1)]
)
def test_rotation_and_mirroring(tmp_path, matrix):
    data = bytearray(make_video(tmp_path / "plain.mp4", args=H264).read_bytes())
    start = data.index(b"tkhd") + 44
    for offset, value in zip((0, 4, 12, 16), matrix, strict=True):
        data[start + offset : start + offset + 4] = (value << 16).to_bytes(4, "big", signed=True)
    (tmp_path / "turned.mp4").write_bytes(data)
    _, (plain,) = fetch(tmp_path / "plain.mp4", 1)
    _, (turned,) = fetch(tmp_path / "turned.mp4", 1)
    a, b, c, d = matrix  # the pixel at (x, y) is shown at (a x + c y, b x + d y)
    y, x = np.indices(plain.shape[:2])
    new_x, new_y = a * x + c * y, b * x + d * y
    assert np.array_equal(turned[new_y - new_y.min(), new_x - new_x.min()], plain)


def test_edit_list_hides_frames(tmp_path):
    run_ffmpeg("-ss", 0.5, "-i", make_video(tmp_path / "whole.mp4", 3, args=H264), "-c", "copy", tmp_path / "cut.mp4")
    assert len(reference_times(tmp_path / "cut.mp4")) == 25
    check_both_samplers(tmp_path / "cut.mp4")


def test_time_counts_from_the_sound_that_starts_first(tmp_path):
    video, path = make_video(tmp_path / "picture.mp4", args=H264), tmp_path / "late.mkv"
    run_ffmpeg("-itsoffset", 1, "-i", video, "-f", "lavfi", "-i", "sine=d=3", "-c:v", "copy", "-c:a", "flac", path)
    assert fetch(path, 20)[0].times[0] == 1.0
    check_both_samplers(path)


def test_cover_art_and_a_smaller_stream_are_passed_over(tmp_path):
    small, large = make_video(tmp_path / "s.mp4", size="32x32", args=H264), make_video(tmp_path / "l.mp4", 3, args=H264)
    Image.new("RGB", (400, 400), "red").save(tmp_path / "cover.png")
    inputs = ["-i", small, "-i", large, "-i", tmp_path / "cover.png"]
    kinds = "-disposition:0 default -disposition:1 default -disposition:2 attached_pic".split()
    run_ffmpeg(*inputs, *"-map 0 -map 1 -map 2 -c copy".split(), *kinds, tmp_path / "all.mp4")
    check_both_samplers(tmp_path / "all.mp4")


def test_an_empty_track_is_passed_over(tmp_path):
    large, real = make_video(tmp_path / "l.mp4", size="320x240", args=H264), make_video(tmp_path / "r.mp4", args=H264)
    run_ffmpeg("-i", large, "-i", real, *"-map 0 -map 1 -c copy -bsf:v:0 noise=drop=1".split(), tmp_path / "both.mkv")
    assert np.array_equal(fetch(tmp_path / "both.mkv", 3)[1], fetch(real, 3)[1])


def test_size_change_and_clock_reset_in_mid_stream(tmp_path):
    first, second = (
        make_video(tmp_path / "a.ts", args=H264),
        make_video(tmp_path / "b.ts", size="64x96", seed=1, args=H264),
    )
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    slots, pictures = fetch(tmp_path / "joined.ts", 4)
    assert slots.times == pytest.approx([0.5, 1.5, 2.5, 3.5])
    assert_pictures(first, [5, 15], pictures[:2])
    assert_pictures(second, [5, 15], pictures[2:])


def test_a_recording_that_starts_in_mid_group(tmp_path):
    data = make_video(tmp_path / "whole.ts", 4, args=H264).read_bytes()
    (tmp_path / "late.ts").write_bytes(data[len(data) // 188 // 4 * 188 :])
    check_both_samplers(tmp_path / "late.ts")


def test_tags_that_are_not_utf8(tmp_path):
    path = make_video(tmp_path / "tagged.mkv", args=f"{H264} -metadata title=cafXX -write_crc32 0")
    expected = fetch(path, 3)[1]
    path.write_bytes(path.read_bytes().replace(b"cafXX", b"caf\xe9\xff"))
    assert np.array_equal(fetch(path, 3)[1], expected)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_still_saved_as_gif(tmp_path, kind):
    Image.new("RGB", (40, 30), (200, 40, 90)).save(tmp_path / "still.gif", kind)
    slots, pictures = fetch(tmp_path / "still.gif", 3)
    assert slots.frame_indices == (0, 0, 0)
    assert np.abs(pictures[0].astype(int) - (200, 40, 90)).max() <= 3


def test_gif_delays_and_transparency(tmp_path):
    check_both_samplers(make_gif(tmp_path / "uneven.gif", 6, delays=[50, 900, 0, 20, 400, 100]))
    image = Image.new("RGBA", (8, 8), (255, 255, 255, 0))
    image.paste((0, 200, 0, 255), (0, 0, 4, 8))
    image.save(tmp_path / "clear.gif")
    (picture,) = fetch(tmp_path / "clear.gif", 1)[1]
    assert picture[0, 0].tolist() == [0, 200, 0]
    assert picture[0, 7].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "name", ["b_frames.mp4", "open_groups.mp4", "intra_refresh.mp4", "hevc.mkv", "vp9.webm", "av1.mp4"]
)
def test_any_plan_equals_a_full_decode(tmp_path, name):
    import av

    path = make_video(tmp_path / name, seconds=6, **KINDS[name])
    with av.open(str(path)) as container:
        full = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    for seed in range(15):
        wanted = random.Random(seed).sample(range(len(full)), 1 + seed)
        video = PyAVVideo(str(path), lambda: None, threads=1 + seed % 4)
        frames = {index: np.array(image.convert("RGB")) for index, image in video.frames(wanted)}
        assert frames.keys() == set(wanted)
        assert all(np.array_equal(frames[index], full[index]) for index in wanted)


def test_threads_take_whole_groups_of_pictures(tmp_path):
    packets = PyAVVideo(
        str(make_video(tmp_path / "a.mp4", seconds=6, args="-g 10 -sc_threshold 0")), lambda: None
    ).packets
    times = packets.shown_pts.tolist()
    assert packets.shares(times, 3) == [times[:20], times[20:40], times[40:]]
    assert packets.shares(times[:15], 99) == [times[:10], times[10:15]]
    assert packets.shares([], 3) == [[]]


def test_midpoint_rules(tmp_path):
    path = make_video(tmp_path / "a.mp4", args=H264)
    cues = [(-3, -1, "before the start"), (0.2, 0.4, "on a frame's time"), (1.9, 9, "ends late"), (2.5, 3, "too late")]
    assert fetch(path, cues=cues)[0].frame_indices == (0, 3, 19)
    assert fetch(path)[0].frame_indices == (10,)
    with pytest.raises(ClipError, match=r"do not fit.*2 of 3 cues"):
        fetch(path, cues=[(1, 2, "a"), (3, 4, "b"), (5, 6, "c")])


def test_a_folder_of_images_plays_in_number_order(tmp_path):
    (tmp_path / "clip").mkdir()
    for number in range(1, 13):
        Image.new("L", (8, 8), number * 10).save(tmp_path / "clip" / f"{number}.png")
    (tmp_path / "clip" / "._3.png").write_bytes(b"litter")
    slots, pictures = fetch(tmp_path / "clip", 12, frames_fps=4)
    assert [picture[0, 0, 0] for picture in pictures] == list(range(10, 130, 10))
    assert slots.times == tuple(n / 4 for n in range(12))
    assert fetch(tmp_path / "clip", 2)[0].times == (None, None)
    with pytest.raises(ClipError, match="--frames-fps"):
        fetch(tmp_path / "clip", cues=[(0, 1, "a")])
    for number in (1, 2):
        Image.new("L", (8, 8)).save(tmp_path / "clip" / f"other{number}.png")
    with pytest.raises(ClipError, match="more than one series"):
        fetch(tmp_path / "clip", 2)


def test_decord_gives_the_same_frames_or_refuses(tmp_path):
    pytest.importorskip("decord")
    path = make_video(tmp_path / "a.mp4", 3, **KINDS["limited_709.mp4"])
    slots, pictures = fetch(path, 7, decoder="decord")
    assert slots == fetch(path, 7)[0]
    assert_pictures(path, slots.frame_indices, pictures)
    for name in ("footage.gif", "wide_pixels.mp4"):
        with pytest.raises(ClipError, match=f"{name}: decord .*--decoder pyav"):
            fetch(make_video(tmp_path / name, **KINDS[name]), 3, decoder="decord")
