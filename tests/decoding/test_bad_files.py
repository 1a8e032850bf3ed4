"""A file that is not a whole video fails by name, and never passes as a shorter one."""

import random
import socket
import struct

import pytest

from benchmarks.media import make_gif, make_video, run_ffmpeg
from tests.media import fetch_one
from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import ClipError
from vqa_pipe.pipeline.core.records import Clip


def fetch(path, steps=4):
    return fetch_one(str(path.parent), Clip("clip", (path.name,)), steps, lambda image: None)[0]


@pytest.mark.parametrize("content, cause", [(b"", "empty"), (b"<html>404</html>", "not a video"), (None, "missing")])
def test_not_a_video(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(ClipError, match=f"a.mp4: .*{cause}"):
        fetch(tmp_path / "a.mp4")


def test_sound_alone(tmp_path):
    run_ffmpeg("-f", "lavfi", "-i", "sine=d=1", tmp_path / "sound.mp4")
    with pytest.raises(ClipError, match=r"sound.mp4: it has no video stream"):
        fetch(tmp_path / "sound.mp4")


@pytest.mark.parametrize(
    "name, args",
    [
        ("index_last.mp4", ""),
        ("index_first.mp4", "-movflags faststart"),
        ("fragments.mp4", "-g 5 -movflags frag_keyframe+empty_moov"),
        ("a.mkv", ""),
        ("a.webm", "-c:v libvpx"),
        ("a.avi", ""),
        ("a.flv", ""),
        ("a.gif", ""),
    ],
)
def test_a_download_cut_short(tmp_path, name, args):
    path = make_video(tmp_path / name, args=args)
    data = path.read_bytes()
    assert fetch(path).frame_indices == (2, 7, 12, 17)
    for seed in range(12):
        path.write_bytes(data[: random.Random(seed).randrange(20, len(data) * 9 // 10)])
        with pytest.raises(ClipError, match=name):
            fetch(path, 1)


def test_a_gif_without_its_trailer_or_with_bytes_after_it_is_whole(tmp_path):
    data = make_gif(tmp_path / "a.gif", 8).read_bytes()
    for variant in (data[:-1], data + b"\0\0junk"):
        (tmp_path / "a.gif").write_bytes(variant)
        assert fetch(tmp_path / "a.gif").frame_indices == (1, 3, 5, 7)


def test_damage_inside_a_frame_is_not_painted_over(tmp_path):
    path = make_video(tmp_path / "a.mp4", size="320x240", args="-pix_fmt yuv420p")
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 3 + 3000] = bytes(3000)
    path.write_bytes(data)
    with pytest.raises(ClipError, match=r"a.mp4: it is damaged"):
        fetch(path, 20)


def test_threads_notice_the_same_damage_as_one(tmp_path):
    path = make_video(tmp_path / "a.mp4", seconds=4, size="320x240", args="-pix_fmt yuv420p -g 10")
    data, failures = path.read_bytes(), 0

    def outcome(threads):
        try:
            return fetch_one(str(tmp_path), Clip("a", ("a.mp4",)), 5, lambda image: None, threads=threads)
        except ClipError as error:
            return str(error)

    for seed in range(40):
        draw = random.Random(seed)
        at = draw.randrange(len(data) // 10, len(data) * 8 // 10)
        path.write_bytes(data[:at] + draw.randbytes(40) + data[at + 40 :])
        assert outcome(4) == outcome(1), seed
        failures += isinstance(outcome(1), str)
    assert failures >= 10


def test_a_playlist_opens_nothing_else(tmp_path):
    make_video(tmp_path / "other.ts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        playlists = ["ffconcat version 1.0\nfile other.ts\n"]
        playlists += [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{to}\n#EXT-X-ENDLIST\n" for to in ("other.ts", url)
        ]
        for playlist in playlists:
            for name in ("posing.mp4", "posing.m3u8"):
                (tmp_path / name).write_text(playlist)
                with pytest.raises(ClipError, match="not a video"):
                    fetch(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_limits(tmp_path, monkeypatch):
    data = make_gif(tmp_path / "a.gif", 8).read_bytes()
    (tmp_path / "huge.gif").write_bytes(data[:6] + struct.pack("<HH", 12000, 12000) + data[10:])
    with pytest.raises(ClipError, match="limit"):
        fetch(tmp_path / "huge.gif")
    monkeypatch.setattr(limits, "FRAMES_PER_FILE", 7)
    with pytest.raises(ClipError, match="limit of 7 frames"):
        fetch(tmp_path / "a.gif")


H264 = "-pix_fmt yuv420p -g 10"
CONTAINERS = {
    "a.mkv": H264,
    "a.webm": "-c:v libvpx -g 10 -deadline realtime",
    "a.avi": "-c:v mjpeg",
    "fragments.mp4": f"{H264} -movflags frag_keyframe+empty_moov",
    "index_first.mp4": f"{H264} -movflags faststart",
    "a.gif": "",
    "a.flv": f"-c:v libx264 {H264}",
    "a.ogv": "-c:v libtheora -q:v 8",
    "a.wmv": "-q:v 1",
    "a.ivf": "-c:v libvpx -deadline realtime",
    "a.png": "-f apng",
    "a.webp": "-c:v libwebp_anim",
    "a.mxf": "-r 25",
    "a.ts": f"-c:v libx264 {H264}",
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_half_downloaded_file_is_never_stored_as_whole(tmp_path, name):
    path = make_video(tmp_path / name, seconds=8, size="160x120", args=CONTAINERS[name])
    data = path.read_bytes()
    assert fetch(path, 1).times[0] == pytest.approx(4, abs=0.1)
    for seed in range(6):
        draw = random.Random(seed)
        at, hole = draw.randrange(len(data) // 5, len(data) * 3 // 5), len(data) // draw.randint(4, 8)
        damaged = [data[:at].ljust(len(data), b"\0"), data[:at] + bytes(hole) + data[at + hole :]]
        for variant in damaged + [data[:at]] * (name != "a.ts"):  # which states no length
            path.write_bytes(variant)
            with pytest.raises(ClipError, match=name):
                fetch(path, 1)


@pytest.mark.parametrize("name", ["a.mkv", "a.flv", "a.avi", "a.wmv", "a.ogv", "fragments.mp4"])
def test_live_recordings_silence_and_long_pauses_are_not_damage(tmp_path, name):
    """Written to a pipe, a file states no size. Silent PCM is a run of zeros."""
    video = make_video(tmp_path / "v.mkv", seconds=30, filters=["select='lt(t,1)+gt(t,29.45)'"], args="-fps_mode vfr")
    muxer = {"mkv": "matroska", "wmv": "asf", "ogv": "ogg"}.get(kind := name.partition(".")[2], kind)
    sound = "-c:a pcm_s16le" if kind in ("mkv", "flv", "avi", "wmv") else "-c:a flac -strict -2"
    arguments = [
        "-i",
        video,
        *f"-f lavfi -i anullsrc=r=44100:d=33 {CONTAINERS[name]} {sound} -fps_mode vfr -f {muxer}".split(),
    ]
    run_ffmpeg(*arguments, tmp_path / name)
    (tmp_path / f"live_{name}").write_bytes(run_ffmpeg(*arguments, "-").stdout)
    for path in (tmp_path / name, tmp_path / f"live_{name}"):
        assert fetch(path, 15).frame_indices == tuple(range(15))
