"""--backbone none, and the exports of frames and cues."""

import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.harness import flags
from benchmarks.media import make_gif, make_video, write_srt
from tests.media import reference_frames
from tests.reference import run
from tests.test_package import imported_by
from vqa_pipe.pipeline import InputError, compact, export, extract, inspect, open_store, remove, train, verify

CUES = [(0.2, 0.8, "Grüß dich."), (1.0, 1.505, "1 < 2 & so on")]


@pytest.fixture
def root(tmp_path):
    make_video(tmp_path / "v/talks/a.mp4", size="160x90")
    write_srt(tmp_path / "v/talks/a.srt", CUES)
    make_gif(tmp_path / "v/b.gif", 2)
    (tmp_path / "v/questions.csv").write_text(
        "video,question,answer,split\nb.gif,What?,x,train\ntalks/a.mp4,What?,y,val"
    )
    return tmp_path / "v"


@pytest.fixture
def store(root, tmp_path):
    return extract("folder", root=root, out=tmp_path / "s", backbone="none", frames=4).store


def test_sampling_alone_loads_no_model(root, tmp_path):
    options = flags(dataset="folder", root=root, out=tmp_path / "s", backbone="none", fps=2, stages="frames")
    assert imported_by("extract", *options) & {"torch", "zarr"} == {"zarr"}
    clip = open_store(tmp_path / "s").clip("talks/a.mp4")
    assert (clip.features.shape, clip.frame_indices.tolist()) == ((4, 0), [2, 7, 12, 17])


def test_a_stream_without_features_works_or_is_refused_by_name(store, root, tmp_path):
    make_gif(root / "c.gif", seed=3)
    assert extract(out=store).extracted == 1
    remove(store, "c.gif")
    compact(store)
    assert (verify(store).ok, verify(store).verified) == (True, 2)
    assert inspect(store, "b.gif", out=tmp_path / "page.html")["notes"] == []
    with pytest.raises(InputError, match="--backbone none"):
        train(store, out=tmp_path / "run")
    with pytest.raises(InputError, match="--backbone none"):
        export(store, format="npy", out=tmp_path / "npy")


def test_frames_are_whole_pictures_with_their_times_and_cues(store, root, tmp_path):
    status, result, _ = run("export", store, format="frames", out=tmp_path / "out")
    gif, video = map(json.loads, (tmp_path / "out/index.jsonl").read_text().splitlines())
    assert (status, result["clips"], gif["clip"], gif["cues"]) == (0, 2, "b.gif", [])
    assert (len(gif["frames"]), len(list((tmp_path / "out/b.gif").iterdir()))) == (4, 2)
    assert [tuple(cue.values()) for cue in video["cues"]] == CUES
    assert [frame["seconds"] for frame in video["frames"]] == pytest.approx([0.2, 0.7, 1.2, 1.7])
    shown = np.stack(reference_frames(root / "talks/a.mp4", list(range(20)))).astype(int)
    for frame in video["frames"]:
        errors = abs(shown - np.asarray(Image.open(tmp_path / "out" / frame["file"]))).mean((1, 2, 3))
        assert errors.argmin() == frame["frame_index"] and errors.min() < 6


def test_frames_come_only_from_the_videos_that_were_extracted(store, root, tmp_path):
    moved = root.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--root"):
        export(store, format="frames", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    make_gif(moved / "b.gif", 2, seed=9)
    result = export(store, format="frames", out=tmp_path / "out", root=moved)
    assert (result["clips"], result["failed"]) == (
        1,
        [{"clip": "b.gif", "reason": "the video has changed since it was extracted"}],
    )


def test_exported_subtitles_are_the_file_that_was_read(store, root, tmp_path):
    assert export(store, format="srt", out=tmp_path / "out")["clips"] == 1
    assert (tmp_path / "out/talks/a.srt").read_bytes() == (root / "talks/a.srt").read_bytes()
