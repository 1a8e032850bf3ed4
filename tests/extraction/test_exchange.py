import shutil

import h5py
import numpy as np
import pytest

from benchmarks.media import make_gif
from tests.layouts import EPISODE, make_pororoqa, make_tgif_qa
from tests.reference import snapshot
from vqa_pipe.pipeline import InputError, evaluate, export, extract, open_store, predict, train, verify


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


@pytest.mark.parametrize("lines", ["one\n\nthree\n", "one\n\nthree\n\n \n", "one\ntwo\n\n\n"])
def test_captions_are_kept_without_the_videos(tmp_path, tiny, lines):
    folder, common = make_pororoqa(tmp_path), {"root": tmp_path, "word_vectors": "none"}
    (folder / "subtitles.txt").write_text(lines)
    store = open_store(extract("pororoqa", out=tmp_path / "s", **common, **tiny).store)
    export(store.url, format="npy", out=tmp_path / "npy")
    for scene in folder.glob("*.gif"):
        scene.unlink()
    extract("pororoqa", out=tmp_path / "t", features=tmp_path / "npy", **common)
    assert_same_features(tmp_path / "t", store)
    assert extract("pororoqa", out=tmp_path / "t", features=tmp_path / "npy", **common).kept == []
    np.save(tmp_path / f"npy/{EPISODE}.npy", store.clip(EPISODE).features[:1])
    (failure,) = extract("pororoqa", out=tmp_path / "u", features=tmp_path / "npy", **common).failed
    assert "has 1 rows for" in failure["reason"]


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


def write_features(folder, model, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        np.save(folder / f"c{number}.npy", np.random.default_rng([model, number]).random((3, 8), np.float32))
    return folder


def test_imports_mix_only_if_they_are_the_same_files_or_share_a_name(tmp_path):
    options, first = {"root": tmp_path, "out": tmp_path / "s"}, write_features(tmp_path / "a/f", 0, range(4))
    extract("folder", features=first, **options)
    for number, clips in enumerate([range(4), range(3, 8), range(4, 8)]):
        with pytest.raises(InputError, match=r"other files.*--features-name"):
            extract("folder", features=write_features(tmp_path / f"b{number}/f", 1, clips), **options)
    renamed = write_features(shutil.copytree(first, tmp_path / "renamed"), 0, [4])
    assert extract("folder", features=renamed, **options).extracted == 1
    assert extract("folder", features=tmp_path / "b1/f", overwrite=True, **options).extracted == 5
    assert open_store(tmp_path / "s").clip_ids == [f"c{number}" for number in range(3, 8)]

    extract("folder", features=first, features_name="mine", overwrite=True, **options)
    rest = write_features(tmp_path / "rest", 0, range(4, 8))
    with pytest.raises(InputError, match="mine"):
        extract("folder", features=rest, features_name="theirs", **options)
    extract("folder", features=rest, features_name="mine", **options)
    assert len(open_store(tmp_path / "s").clip_ids) == 8


@pytest.mark.parametrize("name", [None, "mine"])
def test_a_run_refuses_another_models_imported_features(tmp_path, name):
    def imported(store, folder, model, clips, name):
        root = write_features(tmp_path / store / folder, model, clips).parent
        rows = "".join(f"c{n},What?,{'ab'[n % 2]},{('train', 'val', 'test')[n % 3]}\n" for n in clips)
        (root / "questions.csv").write_text("video,question,answer,split\n" + rows)
        return extract("folder", root=root, features=root / folder, features_name=name, out=root / "s").store

    train(imported("first", "f", 0, range(9), name), out=tmp_path / "run", width=8, epochs=1)
    same = imported("same", "g", 0, range(9, 21) if name else range(12), name)
    assert evaluate(tmp_path / "run", store=same)["questions"] == 4
    for number, clips in enumerate([range(9), range(9, 18)]):
        other = imported(f"other{number}", "f", 1, clips, name and "theirs")
        for command in (evaluate, predict):
            with pytest.raises(InputError, match="theirs" if name else "not imported from the files"):
                command(tmp_path / "run", store=other)
