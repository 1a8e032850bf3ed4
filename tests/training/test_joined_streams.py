"""Streams and cues meet by time when they are loaded."""

import json
import random
import shutil

import numpy as np
import pytest

from benchmarks.media import make_gif, write_srt
from tests.layouts import EPISODE, make_pororoqa
from tests.reference import run
from vqa_pipe.pipeline import (
    InputError,
    QuestionDataset,
    ask,
    ensemble,
    evaluate,
    extract,
    info,
    open_store,
    predict,
    train,
    write_report,
)
from vqa_pipe.pipeline.training.answerer import Answerer

SMALL = {"width": 16, "word_width": 16, "epochs": 1, "precision": "fp32", "device": "cpu"}
MDAM = SMALL | {"model": "mdam", "heads": 2, "frame_width": 8, "attention_layers": 1}
PLACES = ("garden", "attic")
CAPTIONS = ("frames", "captions")


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny):
    """Sixty clips in four streams. A cue names the answer, except in every tenth clip, which is silent."""
    top, draw = tmp_path_factory.mktemp("project"), random.Random(0)
    rows = ["video,question,a0,a1,answer,split"]
    (top / "arrays").mkdir()
    for number in range(60):
        frames, place = draw.randint(8, 16), draw.randrange(2)
        make_gif(top / f"v/{number}.gif", frames, number)
        np.save(
            top / f"arrays/{number}.npy",
            1000 * np.random.default_rng(number).random((draw.randint(1, 9), 5), np.float32),
        )
        starts = sorted(draw.sample(range(frames - 1), 3))
        if number % 10:
            texts = draw.sample([f"the key is in the {PLACES[place]}", "well", "hello there"], 3)
            write_srt(
                top / f"v/{number}.srt",
                [(s / 10, s / 10 + draw.uniform(0.05, 0.3), t) for s, t in zip(starts, texts, strict=True)],
            )
        rows.append(
            f"{number}.gif,Where is the key?,garden,attic,{place},{('train', 'train', 'val', 'test')[number % 4]}"
        )
    (top / "v/questions.csv").write_text("\n".join(rows))
    common = {"dataset": "folder", "root": top / "v", "out": top / "s"}
    extract(**common, frames=5, **tiny)
    extract(**common, stream="rate", fps=3, **tiny)
    extract(**common, stream="spoken", sampling="midpoints", **tiny)
    extract(**common, stream="own", features=top / "arrays")
    return top


def nearest_rows(store, clip_id, stream, wanted, seconds):
    clip = store.clip(clip_id, stream=stream)
    times = (np.arange(len(clip.times)) + 0.5) / len(clip.times) * seconds if stream == "own" else clip.times
    return clip.features[
        [min(range(len(times)), key=lambda row: (round(abs(times[row] - time), 5), times[row])) for time in wanted]
    ]


@pytest.mark.parametrize(
    "streams", [["frames", "rate"], ["rate", "own", "frames"], ["spoken", "frames"], ["rate"]], ids=str
)
@pytest.mark.parametrize("inputs", [("frames",), CAPTIONS], ids=str)
def test_each_stream_gives_its_nearest_row(project, streams, inputs):
    store = open_store(project / "s")
    for example in QuestionDataset(store, streams=streams, inputs=inputs):
        (clip_id,) = example.question.clips
        first, seconds = store.clip(clip_id, stream=streams[0]), store.stream().entries[clip_id].stats.frames / 10
        by_cues = inputs == CAPTIONS and first.cues
        wanted = [(cue.start_seconds + cue.end_seconds) / 2 for cue in first.cues] if by_cues else first.times
        expected = [nearest_rows(store, clip_id, name, wanted, seconds) for name in streams]
        if streams[0] == "spoken":
            expected[0] = first.features
        np.testing.assert_array_equal(example.story.frames, np.concatenate(expected, 1))
        if inputs == CAPTIONS:
            assert example.story.captions.lengths == (
                [len(cue.text.split()) for cue in first.cues] or [0] * len(wanted)
            )


def test_a_uniform_store_loads_and_trains_by_default_as_if_it_had_no_cues(project, tmp_path):
    example = QuestionDataset(open_store(project / "s"))[1]
    assert (example.story.slots, example.story.captions) == (5, None)
    assert train(project / "s", out=tmp_path / "a", **SMALL)["runs"][0]["model"] == "sta"
    assert (
        train(project / "s", streams="spoken", out=tmp_path / "b", frame_width=8, **SMALL)["runs"][0]["model"] == "mdam"
    )


def test_mdam_learns_from_the_cues_of_a_uniform_stream(project, tmp_path):
    train(
        project / "s",
        out=tmp_path,
        **MDAM | {"epochs": 30, "learning_rate": 0.005, "dropout": 0, "variant": "caption-only"},
    )
    assert evaluate(tmp_path)["accuracy"] == 1  # no test clip is silent


@pytest.mark.parametrize("options", [MDAM, SMALL], ids=["mdam", "sta"])
def test_a_run_on_two_streams_from_training_to_a_new_video(project, tmp_path, tiny, options, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, result, _ = run("train", store=project / "s", streams="rate,frames", **options)
    folder = result["runs"][0]["run"]
    assert (status, folder) == (0, f"runs/s-{options.get('model', 'sta')}-rate+frames")
    with open(predict(folder)["out"]) as file:
        line = json.loads(file.readline())
    answer = ask(folder, project / "v/3.gif", "Where is the key?", options=PLACES, weights=tiny["weights"])
    assert answer["probabilities"] == pytest.approx(line["probabilities"], abs=0.01)
    assert {moment["frame_index"] for moment in answer["moments"]} <= set(
        open_store(project / "s").clip("3.gif", "rate").frame_indices
    )
    write_report(folder, out=tmp_path / "page.html")
    assert "on rate, frames" in (tmp_path / "page.html").read_text()
    described = info(folder)
    assert (list(described["streams"]), described["questions"]) == (["rate", "frames"], {"train": 30, "val": 15})
    assert described["started"] in run("info", folder)[2]
    with pytest.raises(InputError, match="holds a run with --streams rate,frames"):
        train(project / "s", out=folder, **options)


def test_each_stream_is_standardised_by_its_own_spread(project, tmp_path):
    train(project / "s", streams="frames,own", out=tmp_path, **SMALL)
    answerer = Answerer.load(tmp_path / "best.safetensors")
    dataset = QuestionDataset(open_store(project / "s"), streams=["frames", "own"])
    scaled = np.concatenate([answerer.model.standardize(example.story.frames) for example in dataset])
    assert [part.var(0).mean() for part in (scaled[:, :-5], scaled[:, -5:])] == pytest.approx([1, 1], abs=0.01)


def test_runs_on_different_streams_make_an_ensemble(project, tmp_path):
    train(project / "s", streams="own", out=tmp_path / "a", **SMALL)
    train(project / "s", streams="rate", out=tmp_path / "b", **MDAM)
    mixed = evaluate(ensemble([tmp_path], trials=0)["run"])
    assert (mixed["members"], mixed["streams"], len(info(tmp_path / "ensemble")["runs"])) == (2, ["own", "rate"], 2)


def test_what_cannot_be_joined_is_refused_before_a_run_is_made(project, tmp_path):
    root, store = shutil.copytree(project / "v", tmp_path / "v"), shutil.copytree(project / "s", tmp_path / "s")

    def assert_refused(message, **options):
        with pytest.raises(InputError, match=message):
            train(store, out=tmp_path / "run", **options)
        assert not (tmp_path / "run").exists()

    assert_refused("no stream 'typo'", streams="frames,typo", **SMALL)
    assert_refused("twice", streams="rate,rate", **SMALL)
    make_gif(root / "0.gif", 9, seed=500)
    extract(root=root, out=store, stream="rate")
    assert_refused("different versions of the video 0.gif", streams="frames,rate", **SMALL)
    (root / "0.srt").write_text("not subtitles")
    extract(out=store)
    assert_refused("no cues for the clip 0.gif", **MDAM)


def test_imported_rows_are_not_matched_to_cues_by_guessing_the_videos_length(project, tmp_path):
    extract("folder", root=project / "v", out=tmp_path / "s", features=project / "arrays")
    with pytest.raises(InputError, match="have no times"):
        train(tmp_path / "s", out=tmp_path / "run", **MDAM)
    train(tmp_path / "s", out=tmp_path / "run", variant="caption-only", **MDAM)
    write_report(tmp_path / "run", out=tmp_path / "page.html")
    assert "Where is the key?" in (tmp_path / "page.html").read_text()


def test_cues_that_a_run_does_not_read_leave_it_finished(project, tmp_path, tiny):
    root = shutil.copytree(project / "v", tmp_path / "v", ignore=shutil.ignore_patterns("*.srt"))
    (tmp_path / "words.txt").write_text("key 1 2\nhello 3 4\n")
    extract("folder", root=root, out=tmp_path / "s", frames=2, word_vectors=tmp_path / "words.txt", **tiny)
    train(tmp_path / "s", out=tmp_path / "run", **SMALL)
    shutil.copy(project / "v/1.srt", root)
    extract(out=tmp_path / "s")
    assert "hello" in open_store(tmp_path / "s").text().vocabulary
    assert train(tmp_path / "s", out=tmp_path / "run", **SMALL)["runs"][0]["reused"]


def test_each_scene_takes_a_row_from_its_own_file(tmp_path, tiny):
    make_pororoqa(tmp_path)
    extract("pororoqa", root=tmp_path, out=tmp_path / "s", word_vectors="none", frames=12, **tiny)
    store = open_store(tmp_path / "s")
    (rows,) = QuestionDataset(store, store.questions(), inputs=CAPTIONS).alignment.rows(EPISODE)
    assert [store.clip(EPISODE).sources[row][-5:] for row in rows] == ["1.gif", "2.gif", "3.gif"]
