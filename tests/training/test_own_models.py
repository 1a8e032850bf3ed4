"""A user's own model, and early stopping."""

import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.reference import run
from tests.training.worlds import SMALL, TINY, world_store
from vqa_pipe.pipeline import InputError, Stopped, ablate, compare, ensemble, evaluate, info, train, write_report
from vqa_pipe.pipeline.training.loop import Trainer
from vqa_pipe.pipeline.training.runs import Run

EXAMPLE = Path(__file__).parents[2] / "examples/my_model.py"
NET = f"{EXAMPLE}:Net"
LEARNING = SMALL | {"width": 32, "epochs": 15, "learning_rate": 0.01, "patience": 0}


@pytest.mark.parametrize("task", ["choice", "word"])
def test_the_example_learns_from_frames_and_cannot_when_blind(task, tmp_path):
    store, scores = world_store(tmp_path / "s", clips=150), []
    for variant in ("full", "blind"):
        train(store, model=NET, task=task, variant=variant, out=tmp_path / variant, **LEARNING)
        result = evaluate(tmp_path / variant, model=NET)
        scores.append(result["by_type"].get("frames", result)["score"])
    assert scores[0] > 0.9 and scores[1] < 0.5 and result["model"] == "Net"


@pytest.mark.slow
def test_it_gets_seeds_workers_ensembles_and_reports(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE, "mine.py")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        runs = train(store, model="mine.py:Net", task="count", seeds=2, executor=pool, **SMALL)["runs"]
    assert runs[1]["run"] == "runs/world-net-seeds/count/seed-1"
    mixed = ensemble(["runs"], trials=0, model="mine:Net")["run"]
    assert run("evaluate", mixed, model="mine.py:Net")[1]["members"] == 2
    assert compare(runs[0]["run"], mixed, model="mine.py:Net")["metric"] == "mse"
    assert "NET full" in Path(write_report("runs", model="mine.py:Net")["out"]).read_text()
    assert len(ablate(store, model="mine.py:Net", task="word", seeds=1, **SMALL)["rows"]) == 3


def test_a_run_never_imports_what_it_was_trained_with(store, tmp_path):
    file, mark = tmp_path / "marking.py", tmp_path / "imported"
    file.write_text(f"{EXAMPLE.read_text()}\nopen({str(mark)!r}, 'w').close()\n")
    options = {"model": f"{file}:Net", "task": "choice", "out": tmp_path / "run"} | SMALL
    train(store, **options)
    mark.unlink()
    status, result, _ = run("evaluate", tmp_path / "run")
    assert status == 2 and "--model FILE.py:Net" in result["error"] and info(tmp_path / "run")["epochs_done"] == 2
    assert not mark.exists() and str(file).encode() not in (tmp_path / "run/run.json").read_bytes()
    file.write_text(EXAMPLE.read_text().replace("width = shapes.width", "width = 8"))
    with pytest.raises(InputError, match="other code"):
        train(store, **options)
    with pytest.raises(InputError, match="does not fit Net"):
        evaluate(tmp_path / "run", model=f"{file}:Net")


def test_a_store_cannot_name_code_to_import(tmp_path):
    file, mark = tmp_path / "marking.py", tmp_path / "imported"
    file.write_text(f"open({str(mark)!r}, 'w').close()")
    store = world_store(tmp_path / "s", training={"model": f"{file}:Net"})
    with pytest.raises(InputError, match="there is no model"):
        train(store, out=tmp_path / "run")
    assert not mark.exists()


def test_the_batch_holds_the_stores_values_with_padding(store, tmp_path):
    batches = []

    class Recorder(torch.nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.first, self.tied = (torch.nn.Embedding(shapes.vocabulary, 1) for _ in range(2))
            self.tied.weight = self.first.weight

        def forward(self, batch):
            batches.append(batch)
            return self.tied(batch.option_ids).sum((2, 3))

    train(store, model=Recorder, task="choice", out=tmp_path, **SMALL)
    evaluate(tmp_path, model=Recorder)
    batch, questions = batches[-1], [q for q in store.questions() if (q.task, q.split) == ("choice", "test")]
    for row, question in enumerate(questions):
        clip, text = store.clip(question.clips[0]), store.text()
        slots = len(clip.features)
        assert batch.frames_mask[row].tolist() == [slot < slots for slot in range(5)]
        assert (
            torch.equal(batch.frames[row, :slots], torch.tensor(clip.features).float())
            and not batch.frames[row, slots:].any()
        )
        assert batch.question_ids[row].count_nonzero() == len(text.question(question).ids)
        assert batch.caption_ids[row, :slots].count_nonzero(1).tolist() == [len(c.split()) for c in clip.captions]
    assert batch.question_sentence_vectors is None and batch.option_word_vectors.shape == (16, 4, 1, 16)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Net: ...", "not a subclass"),
        ("import nothing_of_this_name", "cannot be imported: ModuleNotFoundError"),
        (
            EXAMPLE.read_text().replace(".flatten(1)", ""),
            r"returned \[16, 4, 1\], and its scores must be \[questions, options\]",
        ),
    ],
)
def test_a_faulty_model_gets_a_clear_message(source, message, store, tmp_path):
    (tmp_path / "faulty.py").write_text(source)
    with pytest.raises(InputError, match=message):
        train(store, model=f"{tmp_path}/faulty.py:Net", task="choice", out=tmp_path / "run", **SMALL)


@pytest.mark.parametrize(
    "options", [TINY["mdam"] | {"variant": "blind"}, SMALL | {"model": NET, "task": "choice", "variant": "blind"}]
)
def test_early_stopping_ends_each_phase_and_survives_a_kill_at_any_epoch(options, store, tmp_path, monkeypatch):
    options = options | {"epochs": 40, "patience": 2, "learning_rate": 0.02}
    (result,) = train(store, out=tmp_path / "whole", **options)["runs"]
    history = Run(tmp_path / "whole").history()
    stops = [line for line in history if "stopped" in line]
    assert (
        result["epochs"] == len(history) < 40 and train(store, out=tmp_path / "whole", **options)["runs"][0]["reused"]
    )
    assert [line["stopped"] for line in stops] == ["phase"] * (options["model"] == "mdam") + ["run"]
    before, since = history[: stops[0]["epoch"] - 2], history[stops[0]["epoch"] - 2 : stops[0]["epoch"]]
    assert all(not line["best"] and line["val_loss"] >= min(old["val_loss"] for old in before) for line in since)

    def killed(self, line):
        raise Stopped("killed")

    monkeypatch.setattr(Trainer, "_report", killed)
    for _ in history:
        with pytest.raises(Stopped):
            train(store, out=tmp_path / "broken", **options)
    assert Run(tmp_path / "broken").finished()
    whole, broken = (load_file(tmp_path / name / "last.safetensors") for name in ("whole", "broken"))
    assert whole.keys() == broken.keys() and all(torch.equal(whole[name], broken[name]) for name in whole)


def test_the_paper_recipe_never_stops_early(store, tmp_path):
    options = TINY["sta"] | {"epochs": 14, "learning_rate": 0.05, "variant": "blind"}
    runs = [train(store, out=tmp_path / name, recipe=name, **options)["runs"][0] for name in ("paper", "default")]
    assert runs[0]["epochs"] == 14 > runs[1]["epochs"]
