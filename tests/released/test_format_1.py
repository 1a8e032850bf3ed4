"""Stores, runs and examples of version 0.1.0, which every later version must serve."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

from benchmarks.backbones import seeded
from tests.layouts import make_pororoqa
from tests.reference import read_with_zarr, snapshot
from vqa_pipe.pipeline import InputError, ask, ensemble, evaluate, extract, open_store, predict, train, verify
from vqa_pipe.pipeline.encoders.weights import RESNET152_URL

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
    assert open_store(name).text_metadata.tokens == tokens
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
    extract("pororoqa", root="pororo", word_vectors="none", **tiny)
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
