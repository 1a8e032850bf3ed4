import shutil

import h5py
import numpy as np
import pytest

from tests.layouts import EPISODE, make_pororoqa, make_tgif_qa
from tests.media import make_gif
from tests.reference import snapshot
from vqa_pipe.pipeline import InputError, export, extract, open_store, verify


def assert_same_features(path, expected):
    store = open_store(path)
    assert (store.clip_ids, store.questions()) == (expected.clip_ids, expected.questions())
    for clip in map(store.clip, store.clip_ids):
        np.testing.assert_array_equal(clip.features, expected.clip(clip.id).features, strict=True)
        assert clip.captions == expected.clip(clip.id).captions
    assert verify(path).ok


@pytest.mark.parametrize("format, precision", [("npy", "auto"), ("hdf5", "fp32"), ("tgif-hdf5", "auto")])
def test_exports_are_plain_and_survive_the_round_trip(tmp_path, tiny, format, precision):
    make_tgif_qa(tmp_path)
    common, out = {"root": tmp_path, "word_vectors": "none"}, tmp_path / "exported"
    store = open_store(extract("tgif-qa", out=tmp_path / "s", frames=5, precision=precision, **common, **tiny).store)
    assert export(store.url, format=format, out=out)["clips"] == 2
    if format == "npy":
        read = np.load(out / "g2.npy")
    else:
        with h5py.File(out) as file:
            read = file["8" if format == "tgif-hdf5" else "g2"][()]
    np.testing.assert_array_equal(read, store.clip("g2").features, strict=True)
    shutil.rmtree(tmp_path / "gifs")
    assert extract("tgif-qa", out=tmp_path / "t", features=out, **common).extracted == 2
    assert_same_features(tmp_path / "t", store)
    export(store.url, format=format, out=out, overwrite=True)
    assert extract("tgif-qa", out=tmp_path / "t", features=out, **common).reused == 2


def test_captions_are_kept_without_the_videos(tmp_path, tiny):
    folder, common = make_pororoqa(tmp_path), {"root": tmp_path, "word_vectors": "none"}
    store = open_store(extract("pororoqa", out=tmp_path / "s", **common, **tiny).store)
    export(store.url, format="npy", out=tmp_path / "npy")
    for scene in folder.glob("*.gif"):
        scene.unlink()
    extract("pororoqa", out=tmp_path / "t", features=tmp_path / "npy", **common)
    assert_same_features(tmp_path / "t", store)
    np.save(tmp_path / f"npy/{EPISODE}.npy", store.clip(EPISODE).features[:2])
    (failure,) = extract("pororoqa", out=tmp_path / "u", features=tmp_path / "npy", **common).failed
    assert "2 rows for 3 captions" in failure["reason"]


@pytest.mark.parametrize("format", ["npy", "hdf5"])
def test_a_folder_with_subfolders(tmp_path, tiny, format):
    for seed, name in enumerate(["a.gif", "sub/a.gif"]):
        make_gif(tmp_path / "v" / name, seed=seed)
    store = open_store(extract("folder", root=tmp_path / "v", out=tmp_path / "s", **tiny).store)
    (tmp_path / "empty").mkdir()
    out = export(store.url, format=format, out=tmp_path / "out")["out"]
    extract("folder", root=tmp_path / "empty", out=tmp_path / "t", features=out)
    assert_same_features(tmp_path / "t", store)


def test_other_programs_features_and_their_silent_failures(tmp_path):
    rows = np.arange(1, 41, dtype=np.float32).reshape(10, 4)
    arrays = {
        "good": rows,
        "short": rows[:1],
        "zeros": 0 * rows,
        "nan": rows * np.nan,
        "narrow": rows[:, :2],
        "pickled": rows.astype(object),
    }
    (tmp_path / "f").mkdir()
    for name, array in arrays.items():
        np.save(tmp_path / f"f/{name}_resnet.npy", array)
        np.save(tmp_path / f"f/{name}_fps.npy", 25.0)
    (tmp_path / "questions.csv").write_text(
        "video,question,answer\n" + "".join(f"{name}.mp4,q,x\n" for name in (*arrays, "absent"))
    )
    result = extract("folder", root=tmp_path, out=tmp_path / "s", features=tmp_path / "f", frames=2)
    store = open_store(tmp_path / "s")
    assert store.clip_ids == ["good.mp4", "short.mp4"]
    assert store.clip("good.mp4").features.tolist() == rows[[2, 7]].tolist()
    causes = {
        "zeros": "rows of zeros",
        "nan": "not finite",
        "narrow": "2 wide",
        "pickled": "pickled_resnet.npy",
        "absent": "no features",
    }
    assert len(result.failed) == len(causes)
    assert all(cause in store.failures[f"{name}.mp4"] for name, cause in causes.items())


def test_an_export_replaces_nothing_by_accident(tmp_path, unbroken):
    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    for options in (
        {"format": "npy", "out": tmp_path, "overwrite": True},
        {"format": "hdf5", "out": tmp_path / "notes.txt"},
    ):
        with pytest.raises(InputError, match="--out"):
            export(unbroken, **options)
    with pytest.raises(InputError, match="`key`"):
        export(unbroken, format="tgif-hdf5", out=tmp_path / "x")
    assert snapshot(tmp_path) == before
