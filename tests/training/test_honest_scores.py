"""Ties, blind rules, and questions that a run has seen."""

import random
import string
from statistics import fmean

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.stores import build_store
from tests.training.test_evaluation import asked, written_predictions
from tests.training.worlds import TINY, world, world_store
from vqa_pipe.pipeline import InputError, ablate, ensemble, evaluate, train, write_report
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.evaluation.baselines import baselines
from vqa_pipe.pipeline.report import score_lines
from vqa_pipe.pipeline.training.answerer import Answerer
from vqa_pipe.pipeline.training.answers import AnswerSpace
from vqa_pipe.pipeline.training.seen import HashedQuestion
from vqa_pipe.pipeline.training.tasks import load_task
from vqa_pipe.pipeline.workflows.ablate import ablation_lines


@pytest.mark.parametrize("model", TINY)
def test_options_of_unseen_words_score_chance_though_the_first_is_always_right(tmp_path, model):
    draw = random.Random(0)

    def noise(questions):
        words = [tuple("".join(draw.choices(string.ascii_lowercase, k=8)) for _ in range(5)) for _ in questions]
        return [
            replace(q, options=options, answer=0, task="choice") for q, options in zip(questions, words, strict=True)
        ]

    trained = train(world_store(tmp_path / "s", 100, noise), out=tmp_path / "run", **TINY[model])["runs"][0]
    result = evaluate(tmp_path / "run")
    assert (trained["val_accuracy"], result["accuracy"], result["ties"]) == pytest.approx((0.2, 0.2, 80))
    assert (result["strongest_baseline"], result["clears_baseline"]) == ("commonest_position", False)
    assert "does NOT clear" in "".join(score_lines.evaluation_lines(result))
    chosen = [line["prediction"] for line in written_predictions(tmp_path / "run", tmp_path / "p").values()]
    assert np.bincount(chosen, minlength=5).min() >= 6


def test_a_score_does_not_depend_on_the_order_of_the_options():
    rng, answers = np.random.default_rng(0), AnswerSpace("choice")
    predictions, targets = rng.integers(1, 4, (500, 4)) / 10, rng.integers(0, 4, 500)
    expected = [
        (row[right] == max(row)) / list(row).count(max(row)) for row, right in zip(predictions, targets, strict=True)
    ]
    assert (
        answers.per_question_scores(predictions, targets).tolist()
        == answers.per_question_scores(predictions[:, ::-1], 3 - targets).tolist()
        == expected
    )
    assert AnswerSpace("word", ("a", "b")).per_question_scores(
        np.array([[0.5, 0.5]] * 2), np.array([1, -1])
    ).tolist() == [0.5, 0]


def blind(kind, training, questions):
    scores = baselines(AnswerSpace.of(kind, training), list(map(HashedQuestion.of, training)), questions)
    return {name: float(values.mean()) for name, values in scores.items()}


def test_blind_rules_on_worked_examples():
    training = [asked(0, ("Cat", "horse")), asked(1, ("dog", "cat")), asked(0, ("dog", "ox"))]
    assert blind("choice", training, [asked(0, ("cat", "dog")), asked(1, ("ox", "horse", "dog", "bee"))]) == {
        "chance": (1 / 2 + 1 / 4) / 2,
        "longest_option": (1 / 2 + 1) / 2,
        "shortest_option": (1 / 2 + 0) / 2,
        **dict.fromkeys(("commonest_answer", "commonest_answer_by_question", "most_often_right"), 1 / 2),
        "commonest_position": 1 / 2,
    }

    training = [replace(asked(n), text=text) for n, text in ((0, "a"), (0, "a"), (9, "b"))]
    assert blind("count", training, [replace(asked(2), text="A"), replace(asked(5), text="b")]) == {
        "chance": fmean((guess - right) ** 2 for guess in range(11) for right in (2, 5)),
        "commonest_answer": (4 + 25) / 2,
        "mean_answer": (1 + 4) / 2,
        **dict.fromkeys(("commonest_answer_by_question", "mean_answer_by_question"), (4 + 16) / 2),
    }

    def typed(rows):
        return [replace(asked(answer), type=kind, text=text) for answer, kind, text in rows.split()]

    assert blind("word", typed("axp axp axp byq cyr"), typed("axp byq cys zxp")) == {
        "chance": 3 / 4 / 3,
        "commonest_answer": 1 / 4,
        "commonest_answer_by_type": (1 + 1 / 2 + 1 / 2) / 4,
        "commonest_answer_by_question": (1 + 1 + 1 / 2) / 4,
    }


def test_the_strongest_blind_rule_on_real_questions(shared):
    questions = scan(shared / "data/grid", load_manifest("folder")).questions
    scores = blind("word", *([q for q in questions if q.split == split] for split in ("train", "test")))
    assert scores["commonest_answer"] < 0.08
    assert max(scores.values()) == scores["commonest_answer_by_question"] == pytest.approx(0.22, abs=0.015)


def moved(clips, split):
    return lambda questions: [replace(q, split=split) if q.clips[0] in clips else q for q in questions]


@pytest.mark.parametrize("change", ["split", "renamed", "reworded", "one question"])
def test_no_score_counts_what_the_run_trained_or_validated_on(trained, tmp_path, change):
    features, questions, captions = world()
    questions, excluded = moved({"clip0", "clip1", "clip3"}, "test")(questions), 6
    if change == "renamed":
        features, captions = ({f"new/{clip}": value for clip, value in each.items()} for each in (features, captions))
        questions = [replace(q, id=f"new/{q.id}", clips=(f"new/{q.clips[0]}",)) for q in questions]
    elif change == "reworded":  # new questions on training videos
        questions = [replace(q, text=f"{q.text} Well?") if q.clips[0] in ("clip0", "clip1") else q for q in questions]
    elif change == "one question":
        questions, excluded = [replace(q, split="test") if q.id == "clip0:2" else q for q in world()[1]], 1
    result, before = (
        evaluate(trained, store=build_store(tmp_path / "s", features, questions, captions)),
        evaluate(trained),
    )
    assert (result["questions"], result["excluded"], result["accuracy"]) == (16, excluded, before["accuracy"])
    assert result["baselines"] == before["baselines"]
    assert f"{excluded} more left out" in "".join(score_lines.evaluation_lines(result))


def test_a_split_of_nothing_but_seen_questions_is_refused(trained, tmp_path):
    swapped = {"train": "test", "test": "train", "val": "val"}
    store = world_store(tmp_path / "s", edit=lambda qs: [replace(q, split=swapped[q.split]) for q in qs])
    with pytest.raises(InputError, match="trained or validated on all the test questions"):
        evaluate(trained, store=store)
    assert evaluate(trained, store=store, split="val")["excluded"] == 0


def test_a_held_out_tenth_that_shifts_scores_no_training_question(tmp_path):
    def without_validation(questions):
        return [q for q in questions if q.split != "val"]

    first = world_store(tmp_path / "a", 40, without_validation)
    train(first, out=tmp_path / "run", **TINY["sta"])
    trained_on = {question.id for question in load_task(first, "choice").questions["train"]}
    features, questions, captions = world(45)
    keep = [
        q
        for q in without_validation(questions)
        if q.clips not in {q.clips for q in load_task(first, "choice").questions["val"]}
    ]
    second = build_store(tmp_path / "b", features, keep, captions)
    held_out = {question.id for question in load_task(second, "choice").questions["val"]}
    result = evaluate(tmp_path / "run", store=second, split="val")
    assert (result["questions"], result["excluded"]) == (len(held_out - trained_on), len(held_out & trained_on))
    assert result["excluded"]


def test_the_held_out_tenth_takes_a_videos_copies_with_it(tmp_path):
    features, questions, captions = world()
    questions = [q for q in questions if q.split == "train"]
    features, captions = (each | {f"{clip}+": value for clip, value in each.items()} for each in (features, captions))
    copies = [replace(q, id=f"{q.id}+", clips=(f"{q.clips[0]}+",)) for q in questions]
    task = load_task(build_store(tmp_path / "s", features, questions + copies, captions), "choice")
    training, validation = ({q.clips[0].rstrip("+") for q in task.questions[split]} for split in ("train", "val"))
    assert validation and training.isdisjoint(validation)


def test_an_overlap_that_the_dataset_gives_is_printed_beside_every_score(tmp_path):
    features, questions, captions = world(20)
    features["clip3"], captions["clip3"] = features["clip4"], captions["clip4"] = features["clip0"], captions["clip0"]
    store, runs = build_store(tmp_path / "s", features, questions, captions), tmp_path / "runs"
    lines = [
        score_lines.training_lines(train(store, out=runs, seeds=2, **TINY["sta"])),
        score_lines.ensemble_lines(ensemble([runs], trials=0)),
        score_lines.evaluation_lines(result := evaluate(runs / "ensemble")),
        ablation_lines(ablate(store, out=tmp_path / "table", seeds=1, **TINY["sta"] | {"epochs": 1})),
    ]
    write_report(runs, out=tmp_path / "page.html")
    for text in (*map("".join, lines), (tmp_path / "page.html").read_text()):
        assert "2 of the questions are on training videos" in text
    assert (result["questions"], [part["overlap"] for part in result["by_type"].values()]) == (8, [1, 1])


def test_an_ensemble_is_not_tested_on_what_chose_its_weights(store, tmp_path):
    train(store, out=tmp_path / "runs", seeds=2, **TINY["sta"])
    ensemble([tmp_path / "runs"], trials=0, store=world_store(tmp_path / "s", edit=moved({"clip4"}, "val")))
    assert [evaluate(tmp_path / "runs" / name)["excluded"] for name in ("seed-0", "ensemble")] == [0, 2]


def test_a_run_keeps_no_question_in_the_clear(trained):
    assert b"Where is the key" not in (trained / "seen.json").read_bytes()


def test_validation_takes_no_more_questions_at_once_than_training(store, tmp_path, monkeypatch):
    sizes, create = [], Answerer.create

    def watched(*arguments):
        answerer = create(*arguments)
        answerer.model.register_forward_pre_hook(
            lambda model, batch: sizes.append((model.training, len(batch[0].choices)))
        )
        return answerer

    monkeypatch.setattr(Answerer, "create", watched)
    train(store, out=tmp_path, **TINY["mdam"] | {"batch_size": 2, "epochs": 1})
    assert set(sizes) == {(True, 2), (False, 2)}
