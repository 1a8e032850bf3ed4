"""Stores, runs and examples of version 0.1.0, which every later version must serve."""

import hashlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision

from benchmarks.backbones import cosines, seeded
from benchmarks.harness import COMMAND, flags
from benchmarks.media import make_gif
from benchmarks.released import released_environment
from tests.layouts import make_pororoqa
from tests.reference import read_with_zarr, snapshot
from vqa_pipe.pipeline import (
    InputError,
    ask,
    compact,
    ensemble,
    evaluate,
    extract,
    info,
    open_store,
    predict,
    remove,
    train,
    verify,
)
from vqa_pipe.pipeline.encoders.families.resnet152 import URL as RESNET152_URL

RELEASED = Path(__file__).with_name("format-1")
CHECKOUT = Path(__file__).parents[2]
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
SETTINGS = {
    "uniform.zarr": {"frames": 4},
    "midpoints.zarr": {"sampling": "midpoints", "word_vectors": "vectors.txt"},
}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy", copy_function=shutil.copy))


def update(name):
    return extract("folder", root="videos", out=name, backbone="resnet18.a1_in1k", **SETTINGS[name])


def assert_whole(name):
    store, expected = open_store(name), EXPECTED["stores"][name]
    assert (list(store.failures), store.clip_ids) == (expected["failed"], list(expected["clips"]))
    assert [[q.id, q.text, list(q.options), q.answer, q.split] for q in store.questions()] == expected["questions"]
    for clip in map(store.clip, store.clip_ids):
        assert expected["clips"][clip.id] == {
            "features_sha256": hashlib.sha256(clip.features.tobytes()).hexdigest(),
            "frame_indices": clip.frame_indices.tolist(),
            "captions": clip.captions,
        }
        np.testing.assert_array_equal(read_with_zarr(name, clip.id), clip.features)
    assert verify(name).ok


@pytest.mark.parametrize("name", SETTINGS)
def test_a_store_opens_whole_and_needs_nothing_redone(name):
    before = snapshot(Path(name))
    assert_whole(name)
    assert snapshot(Path(name)) == before
    tokens = open_store(name).text_metadata.tokens
    result = update(name)
    assert (result.extracted, result.reused, [failure["clip"] for failure in result.failed]) == (0, 12, ["broken.mp4"])
    assert (open_store(name).text_metadata.tokens == tokens) == (name == "midpoints.zarr")  # the other gains its cues
    assert_whole(name)


@pytest.mark.parametrize("run", EXPECTED["predictions"])
def test_a_run_predicts_as_it_did(run):
    store, expected = EXPECTED["predictions"][run].values()
    lines = [json.loads(line) for line in Path(predict(run, store=store)["out"]).read_text().splitlines()]
    assert lines == [line | {"probabilities": pytest.approx(line["probabilities"], abs=1e-5)} for line in expected]
    right = np.mean([line["prediction"] == line["answer"] for line in expected])
    assert evaluate(run, store=store)["accuracy"] == right
    update(store)
    assert evaluate(run, store=store)["accuracy"] == right


def test_a_run_with_no_record_of_what_it_saw_refuses_changed_data():
    table = Path("videos/questions.csv")
    table.write_text(table.read_text().replace(",train,", ",test,", 2))
    update("uniform.zarr")
    for score in (
        lambda: evaluate("sta/seed-0", store="uniform.zarr"),
        lambda: ensemble(["sta"], out="e", store="uniform.zarr"),
    ):
        with pytest.raises(InputError, match="no record of the questions that it saw"):
            score()
    assert predict("sta/seed-0", store="uniform.zarr")["questions"] == 4


def test_a_run_is_finished_and_answers_a_new_video():
    options = {"epochs": 6, "learning_rate": 0.01, "width": 8, "heads": 2, "frame_width": 8}
    assert train("midpoints.zarr", out="mdam", **options)["runs"][0]["reused"]
    line = EXPECTED["predictions"]["mdam"]["lines"][0]
    _, text, options, *_ = EXPECTED["stores"]["midpoints.zarr"]["questions"][10]
    answer = ask("mdam", "videos/10.mp4", text, options=options, word_vectors="vectors.txt")
    assert answer["probabilities"] == pytest.approx(line["probabilities"], abs=0.01)


def test_moved_videos_are_recognised_though_their_sizes_were_not_recorded():
    Path("videos/3.mp4").rename("videos/three.mp4")
    table = Path("videos/questions.csv")
    table.write_text(table.read_text().replace("\n3.mp4", "\nthree.mp4"))
    assert update("uniform.zarr").extracted == 0
    assert {"3.mp4", "three.mp4"} & set(open_store("uniform.zarr").clip_ids) == {"three.mp4"}


@pytest.mark.slow
def test_the_python_examples_of_the_released_docs_and_of_todays(tiny, monkeypatch, capsys):
    weights = Path("torch/hub/checkpoints", RESNET152_URL.rpartition("/")[2])
    weights.parent.mkdir(parents=True)
    torch.save(seeded(torchvision.models.resnet152()).state_dict(), weights)
    monkeypatch.setenv("TORCH_HOME", str(Path("torch").absolute()))
    shutil.copytree("uniform.zarr", "stores/folder.zarr")
    shutil.copytree("midpoints.zarr", "demo/stories.zarr")
    shutil.copytree("mdam", "demo/runs/stories-full")
    episode = make_pororoqa(Path("pororo"), episodes=["Pororo_ENGLISH1_1_ep1"])
    shutil.move(episode, "pororo/Scenes_Dialogues/Pororo_ENGLISH1_1/Pororo_ENGLISH1_1_ep1")
    extract(
        "pororoqa", root="pororo", word_vectors="none", text_encoder="sentence-transformers/all-MiniLM-L6-v2", **tiny
    )
    for pages in ([RELEASED / "examples.md"], [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]):
        names = {}
        for page in pages:
            for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
                exec(example, names)
        assert names["result"].extracted + names["result"].reused == 12
        np.testing.assert_array_equal(
            names["features"], open_store("stores/pororoqa.zarr").clip("Pororo_ENGLISH1_1_ep1").features
        )
        assert "torch.Size([16, 512])" in capsys.readouterr().out


@pytest.mark.parametrize("name", SETTINGS)
def test_a_store_takes_a_second_stream_with_nothing_recomputed(name, tiny):
    parts, vectors = snapshot(next(Path(name).glob("parts-*"))), open_store(name).text().word_vectors
    result = extract("folder", root="videos", out=name, stream="second", fps=2, **tiny)
    assert (list(result.streams), result.extracted, open_store(name).text().word_vectors) == (["second"], 12, vectors)
    assert parts.items() <= snapshot(next(Path(name).glob("parts-*"))).items()
    result = extract(out=name)
    assert (result.extracted, result.reused, list(result.streams)) == (0, 12, ["frames", "second"])
    assert_whole(name)
    assert open_store(name).clip("0.mp4").cues == open_store(name).clip("0.mp4", stream="second").cues != []
    options = {"model": "mdam", "epochs": 1, "width": 8, "heads": 2, "frame_width": 8}
    assert train(name, streams="frames,second", out="new", **options)["runs"][0]["best_epoch"] == 1
    for run, expected in EXPECTED["predictions"].items():
        if expected["store"] == name:
            assert evaluate(run, store=name)["questions"] == len(expected["lines"])


@pytest.mark.parametrize("name", SETTINGS)
def test_a_store_can_be_compacted_and_lose_a_clip(name):
    compact(name)
    assert_whole(name)
    assert remove(name, "3.mp4")["questions"] == 1
    assert (len(open_store(name).clip_ids), verify(name).ok) == (11, True)


def test_a_run_says_what_it_was_trained_on():
    described = info("mdam")
    assert (described["streams"]["frames"]["backbone"], described["epochs_done"]) == ("resnet18.a1_in1k", 6)
    assert (described["format_version"], described["started"]) == (1, None)


@pytest.fixture
def environment(tmp_path):
    """The environment in which the command is the released version."""
    try:
        return released_environment(tmp_path)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs the repository's history")


@pytest.mark.slow
def test_features_without_their_projection_open_and_never_mix_with_new_ones(environment):
    name = "vit_medium_patch32_clip_224.tinyclip_laion400m"
    torch.manual_seed(0)
    torch.save(timm.create_model(name).state_dict(), "clip.pth")
    make_gif(Path("new/a.gif"))
    make_gif(Path("new/c.gif"), seed=2)
    rows = ["video,question,answer,split", "a.gif,Which?,one,train", "a.gif,Then?,two,train", "c.gif,Which?,one,val"]
    Path("new/questions.csv").write_text("\n".join(rows))
    options = {"dataset": "folder", "root": "new", "out": "old.zarr", "backbone": name, "weights": "clip.pth"}
    subprocess.run([*COMMAND, "extract", *flags(**options, frames=2)], env=environment, check=True)
    old = open_store("old.zarr").clip("a.gif").features
    train("old.zarr", out="old-run", epochs=1, width=8)
    with pytest.raises(InputError, match="projected True, not False"):
        ask("old-run", "new/a.gif", "Which?", weights="clip.pth")

    make_gif(Path("new/b.gif"), seed=1)
    with pytest.raises(InputError, match=f"without the projection of {name}: name another --stream"):
        extract(**options)
    np.testing.assert_array_equal(open_store("old.zarr").clip("a.gif").features, old)
    remove("old.zarr", stream="frames")
    extract(**options, frames=2)
    assert cosines(old, open_store("old.zarr").clip("a.gif").features).max() < 0.5  # though they are equally wide


@pytest.mark.slow
def test_the_released_version_refuses_what_is_newer_and_leaves_it_whole(environment):
    update("uniform.zarr")
    train("uniform.zarr", out="new", epochs=1, width=8)
    before = snapshot(Path())
    for arguments in (
        "extract --dataset folder --root videos --out uniform.zarr --overwrite",
        "verify uniform.zarr",
        "evaluate new --store midpoints.zarr",
    ):
        done = subprocess.run([*COMMAND, *arguments.split()], env=environment, capture_output=True, text=True)
        assert (done.returncode, "format version 2: upgrade" in done.stderr) == (2, True), done.stderr
    assert snapshot(Path()) == before
