import json
import shutil
from statistics import fmean, stdev

import numpy as np
import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from scipy.stats import binomtest

from benchmarks.stores import build_store
from tests.training.worlds import COLOURS, SMALL, TINY, world, world_store, write_vectors
from vqa_pipe.cli import cli
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.evaluation.ensemble import ensemble, mixing_weights
from vqa_pipe.pipeline.evaluation.evaluate import evaluate
from vqa_pipe.pipeline.evaluation.intervals import interval
from vqa_pipe.pipeline.evaluation.predict import predict
from vqa_pipe.pipeline.evaluation.published import published
from vqa_pipe.pipeline.training.answerer import Answerer
from vqa_pipe.pipeline.training.answers import AnswerSpace
from vqa_pipe.pipeline.training.recipe import resolve_recipe
from vqa_pipe.pipeline.training.runs import Run
from vqa_pipe.pipeline.training.train import train
from vqa_pipe.pipeline.workflows.ablate import ablate


def written_predictions(run, out, **options):
    predict(run, out=out, **options)
    return {line["id"]: line for line in map(json.loads, out.read_text().splitlines())}


def probabilities(run, out, **options):
    return np.array([line["probabilities"] for _, line in sorted(written_predictions(run, out, **options).items())])


def asked(answer, options=(), clip="c"):
    return Question(id="", clips=(clip,), text="", options=options, answer=answer, split="test", task="t")


def test_figures_are_those_of_the_written_predictions(store, trained, tmp_path):
    result, lines = evaluate(trained), written_predictions(trained, tmp_path / "p.jsonl")
    questions = [q for q in store.questions() if (q.task, q.split) == ("choice", "test")]
    assert result["questions"] == len(lines) == len(questions) == 16
    assert result["accuracy"] == fmean(lines[q.id]["prediction"] == q.answer for q in questions)
    for kind, part in result["by_type"].items():
        assert part["accuracy"] == fmean(
            lines[q.id]["text"] == q.options[q.answer] for q in questions if q.type == kind
        )
    predict(trained, format="movieqa", out=tmp_path / "p.txt")
    assert (tmp_path / "p.txt").read_text() == "".join(f"{q.id} {lines[q.id]['prediction']}\n" for q in questions)


def test_counts_are_rounded_and_clamped_only_to_answer(store, tmp_path):
    assert AnswerSpace("count").counts(np.array([[-3.0], [0.4], [2.6], [14]])).tolist() == [0, 0, 3, 10]
    assert AnswerSpace.of("count", [asked(25)]).counts(np.array([[14.0], [99]])).tolist() == [14, 25]
    train(store, out=tmp_path / "run", **TINY["sta"] | {"task": "count"})
    result, lines = evaluate(tmp_path / "run"), written_predictions(tmp_path / "run", tmp_path / "p").values()
    assert result["mse"] == fmean((line["prediction"] - line["answer"]) ** 2 for line in lines)
    assert result["mse_zero_as_one"] == fmean((max(n["prediction"], 1) - max(n["answer"], 1)) ** 2 for n in lines)


def test_a_word_that_training_never_saw_is_missed(tmp_path):
    def unseen(questions):
        return [replace(q, answer="mauve") if (q.task, q.split) == ("word", "test") else q for q in questions]

    train(world_store(tmp_path / "s.zarr", edit=unseen), out=tmp_path / "run", **TINY["sta"] | {"task": "word"})
    assert evaluate(tmp_path / "run")["accuracy"] == 0
    assert {line["prediction"] for line in written_predictions(tmp_path / "run", tmp_path / "p").values()} <= set(
        COLOURS
    )


def test_unlabelled_tests_are_predicted_and_missing_clips_counted(trained, tmp_path):
    features, questions, captions = world()
    questions = [replace(q, answer=None) if q.split == "test" else q for q in questions]
    del features["clip3"], features["clip4"], features["clip9"]
    store = build_store(tmp_path / "s.zarr", features, questions, captions)
    result = evaluate(trained, store=store)
    assert (result["split"], result["questions"], result["missing"]) == ("val", 14, 2)
    assert [part["missing"] for part in result["by_type"].values()] == [1, 1]
    written = predict(trained, store=store, out=tmp_path / "p")
    assert (written["questions"], written["missing"]) == (12, 4)


def test_another_stores_numbering_of_words_is_mapped(store, trained, tmp_path):
    features, questions, captions = world()
    first = replace(questions[2], id="new", text="entirely novel words", split="val")
    other = build_store(tmp_path / "s.zarr", features, [first, *reversed(questions)], captions)
    assert other.text().vocabulary[:3] != store.text().vocabulary[:3]
    expected = probabilities(trained, tmp_path / "p")
    np.testing.assert_allclose(probabilities(trained, tmp_path / "p", store=other), expected, atol=1e-6)


def test_new_words_take_another_stores_vectors_only_if_they_are_the_same_vectors(tmp_path):
    def with_vectors(name, offset, word):
        vectors = write_vectors(tmp_path / f"{name}.txt", ["red", "zebra"], offset)
        extra = Question(id="x", clips=("clip4",), text=word, answer=1, split="test", task="count")
        return world_store(tmp_path / name, 10, lambda qs: [*qs, extra], word_vectors=tmp_path / f"{name}.txt"), vectors

    store, vectors = with_vectors("first", 0, "red")
    train(store, out=tmp_path / "run", **TINY["sta"])
    for name, offset, expected in (("same", 0, vectors["zebra"]), ("other", 1, np.zeros(6))):
        answerer = Answerer.load(Run(tmp_path / "run").best)
        answerer.adopt(with_vectors(name, offset, "zebra")[0])
        found = answerer.words(
            answerer.words.learned.new_tensor(answerer.metadata.vocabulary.ids(["red", "zebra"])).long()
        )
        np.testing.assert_allclose(found.detach(), [vectors["red"], expected], atol=1e-6)


def test_features_made_differently_are_refused(trained, tmp_path):
    features, questions, captions = world(5)
    narrower = build_store(tmp_path / "s.zarr", {c: rows[:, :4] for c, rows in features.items()}, questions, captions)
    with pytest.raises(InputError, match="width 4, not 12"):
        evaluate(trained, store=narrower)


def test_a_moved_store_can_be_named(tmp_path):
    train(world_store(tmp_path / "a.zarr", 10), out=tmp_path / "run", **TINY["sta"])
    expected = evaluate(tmp_path / "run")
    shutil.move(tmp_path / "a.zarr", tmp_path / "b.zarr")
    with pytest.raises(InputError, match="name it with --store"):
        evaluate(tmp_path / "run")
    assert evaluate(tmp_path / "run", store=tmp_path / "b.zarr") == expected


@pytest.mark.parametrize("right", [0, 7, 31, 40])
def test_the_interval_is_wilsons_and_questions_that_repeat_add_nothing(right):
    per_question_scores, questions = (np.arange(40) < right) * 1.0, [asked(0, clip=str(n)) for n in range(40)]
    expected = pytest.approx(list(binomtest(right, 40).proportion_ci(method="wilson")))
    assert interval(per_question_scores, questions, "accuracy") == expected
    if 0 < right < 40:
        assert interval(np.tile(per_question_scores, 5), questions * 5, "accuracy") == expected


def test_the_mse_interval_covers_the_truth_19_times_in_20():
    rng, questions = np.random.default_rng(0), [asked(0, clip=str(n)) for n in range(400)]
    intervals = [interval(rng.normal(0, 2, 400) ** 2, questions, "mse") for _ in range(600)]
    assert fmean(low < 4 < high for low, high in intervals) == pytest.approx(0.95, abs=0.025)


def test_a_papers_figure_is_shown_only_in_the_papers_setting(tmp_path):
    store = world_store(tmp_path / "s.zarr", 5, dataset="tgif-qa")

    def figure(task="action", **changes):
        found = published(store, resolve_recipe(store.training, "sta", "default", changes | {"task": task}))
        return found and found["score"]

    store.text().word_vectors, store.text().vectors = "glove.840B", np.zeros((1, 300))
    assert figure() is None
    stream, paper = store.stream(), {"backbone": "resnet152", "sampling": "uniform", "frames": 36}
    stream.metadata = replace(stream.metadata, settings=replace(stream.settings, **paper))
    assert (figure(), figure("count"), figure(variant="visual-only", segments=2)) == (0.7234, 4.25, 0.7146)
    assert [figure(width=256), figure(variant="blind"), figure(segments=5)] == [None] * 3
    store.text().word_vectors = "none"
    assert figure() is None


def test_bayesian_optimisation_finds_a_mix_that_equal_weights_miss():
    rng = np.random.default_rng(0)
    targets, error = rng.integers(0, 11, 300), rng.normal(0, 2, 300)
    predictions = np.stack([targets + error, targets - 3 * error, rng.uniform(0, 10, 300)])[..., None]
    assert mixing_weights(AnswerSpace("count"), predictions, targets, 20, seed=0) == pytest.approx(
        [0.75, 0.25, 0], abs=0.06
    )


def test_an_ensemble_is_the_weighted_mean_of_its_runs(store, tmp_path):
    runs = tmp_path / "runs"
    train(store, out=runs, seeds=3, **TINY["sta"])
    result = ensemble([runs], trials=4)
    assert result["val_accuracy"] >= max(result["equal_weights"], *(run["val_accuracy"] for run in result["members"]))
    expected = sum(run["weight"] * probabilities(run["run"], tmp_path / "p") for run in result["members"])
    runs = shutil.move(runs, tmp_path / "moved")
    np.testing.assert_allclose(probabilities(runs / "ensemble", tmp_path / "p"), expected, atol=1e-6)
    assert evaluate(runs / "ensemble", split="val")["accuracy"] == result["val_accuracy"]
    assert sorted(run["members"] for run in evaluate(runs)["runs"]) == [1, 1, 1, 3]

    with pytest.raises(InputError, match="--overwrite"):
        ensemble([runs])
    train(store, out=runs / "seed-1", overwrite=True, **TINY["sta"] | {"task": "word"})
    with pytest.raises(InputError, match="seed-1 has changed"):
        evaluate(runs / "ensemble")
    with pytest.raises(InputError, match="differ in task"):
        ensemble([runs], overwrite=True)


@pytest.mark.parametrize(("model", "seeds", "rows"), [("sta", 2, 9), ("mdam", 1, 15)])
def test_ablate_trains_the_whole_table_and_then_only_what_is_missing(store, tmp_path, model, seeds, rows):
    options = TINY[model] | {"epochs": 1, "batch_size": 48, "out": tmp_path, "seeds": seeds}
    table = ablate(store, **options)
    recipes = {Run(path.parent).settings().recipe for path in tmp_path.rglob("run.json")}
    assert (len(table["rows"]), len(recipes)) == (rows, rows * seeds)
    scores = [evaluate(folder)["accuracy"] for folder in sorted((tmp_path / "choice/blind").iterdir())]
    [blind] = [row for row in table["rows"] if row["row"] == "blind"]
    assert (blind["mean"], blind["spread"]) == (fmean(scores), stdev(scores) if seeds > 1 else None)

    shutil.rmtree(tmp_path / "choice/blind/seed-0")
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
    assert ablate(store, **options) == table
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_the_commands_as_typed(store, tmp_path, monkeypatch):
    def run(line):
        result = CliRunner().invoke(cli, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    shutil.copytree(store.url, tmp_path / "stores/world.zarr")
    monkeypatch.chdir(tmp_path)
    small = f"--width {SMALL['width']} --epochs 1 --no-standardize"
    trained = {run["run"] for run in json.loads(run(f"train {small} --json"))["runs"]}
    assert trained == {"runs/world-mdam/choice", "runs/world-sta/count", "runs/world-sta/word"}
    assert not Run(tmp_path / "runs/world-sta/word").settings().recipe.standardize
    assert json.loads(run("evaluate runs/world-sta/count --json")).keys() >= {"questions", "mse"}
    printed = run("evaluate runs")
    assert all(
        words in printed for words in ("95% interval", "longest option", "0 raised to 1", "0 more with a missing")
    )
    assert "runs/world-mdam/choice/predictions-test.txt" in run("predict runs/world-mdam --format movieqa")
    run(f"train {small} --task word --seeds 2 --variant blind")
    assert "with equal weights" in run("ensemble runs/world-sta-blind-seeds --trials 1")
    assert "visual-only-n3" in run(f"ablate {small} --task count --seeds 1")
