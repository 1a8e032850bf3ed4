"""Scoring and comparing anyone's predictions."""

import csv
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest

from tests.reference import run
from tests.training.worlds import TINY
from vqa_pipe.pipeline import InputError, compare, evaluate, extract, predict, train, write_report
from vqa_pipe.pipeline.datasets.predictions import Predicted
from vqa_pipe.pipeline.datasets.tables import Row
from vqa_pipe.pipeline.evaluation.intervals import paired_test
from vqa_pipe.pipeline.evaluation.replies import count_in, options_in, word_in

OPTIONS = ("red", "green", "light green", "a man in a hat")


def read(replies, options, form=None):
    rows = [Predicted(Row(Path("p"), "line", 1, {}), str(each), isinstance(each, int)) for each in replies]
    return options_in(rows, [options] * len(rows), form)


@pytest.mark.parametrize(
    ("option", "replies"),
    [
        (1, [1, "1", "1.0", "B", "b", "(b)", "B)", "green", "Green.", "**B.** green", "B. Green", "Answer: B", "[B]"]),
        (1, ["It is green.", "I think it is B.", "Option B", "It is not red but green.", "A is wrong, so B."]),
        (1, ["<think>A? No, maybe C.</think>B", r"So \boxed{\text{B}}", "<answer>b</answer>", "**Answer:**\n\nB"]),
        (
            1,
            [
                "B. green\n\nThe red one is only seen later.",
                "A. red\nB. green\nThe answer is B",
                "The answer is green. A red car is not.",
            ],
        ),
        (2, ["The best option is C", "The best option is (C).", "It looks light green to me", "C: light green"]),
        (0, ["A", "A.", "The answer is A because it glows.", "A red one."]),
        (3, ["A man in a hat", "The answer is a man in a hat.", "A man in a hat walks by."]),
        (None, ["", "E", 7, -1, "A or B", "B. red", "red or green", "I cannot tell.", "It is not green.", "A dog."]),
        (None, ["The answer is A. On reflection, the answer is B.", "A. red\nB. green", "greenish", "1.5"]),
    ],
)
def test_which_option_a_reply_names(option, replies):
    assert {reply: read([reply], OPTIONS)[0] for reply in replies} == dict.fromkeys(replies, option)


def test_a_value_that_reads_two_ways_is_settled_by_the_file_or_refused():
    numbers, letters = ("2", "1", "7"), ("c", "a", "x")
    assert read(["2", "7"], numbers) == [0, 2]
    assert read(["2", "0"], numbers) == [2, 0]
    assert read([2], numbers) == [2]
    assert (read(["a", "x"], letters), read(["a", "B"], letters)) == ([1, 2], [0, 1])
    assert (read(["2"], numbers, "text"), read([4, 1], OPTIONS, "from-1")) == ([0], [3, 0])
    for replies, options in ((["2"], numbers), (["a"], letters), ([4, 1], OPTIONS)):
        with pytest.raises(InputError, match="--answers"):
            read(replies, options)


def test_accents_match_however_they_are_stored():
    assert read(["cafe\u0301", "In the cafe\u0301, I think."], ("park", "caf\u00e9")) == [1, 1]


def test_counts_and_words():
    replies = ["3", "3.4", "It jumps three times.", "twice", "1, 2, 3. The answer is 3.", "2 or 3", "many"]
    assert list(map(count_in, replies)) == [3, 3, 3, 2, 3, None, None]
    assert list(map(word_in, ["Red.", "**red**", "The answer is red.", ""])) == ["red", "red", "red", None]


@pytest.mark.parametrize(
    ("task", "format"),
    [
        ("choice", "jsonl"),
        ("choice", "movieqa"),
        ("choice", "nextqa"),
        ("choice", "tvqa"),
        ("word", "activitynet-qa"),
        ("count", "jsonl"),
    ],
)
def test_a_runs_own_file_gets_the_runs_scores(task, format, store, tmp_path):
    train(store, out=tmp_path / "run", **TINY["sta"] | {"task": task})
    file = predict(tmp_path / "run", format=format)["out"]
    ours, theirs = evaluate(tmp_path / "run"), evaluate(file, store=store)
    for key in ("score", "interval", "baselines", "by_type", "questions", "split", "task", "clears_baseline"):
        assert theirs[key] == ours[key], key
    compared = compare(tmp_path / "run", file)
    assert (compared["difference"], compared["p_value"], compared["disagreements"]) == (0, 1, [])


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    """A store of text alone, with no training split: 30 videos of 4 questions, whose answer is always `green`."""
    root = tmp_path_factory.mktemp("benchmark")
    with open(root / "questions.jsonl", "w") as file:
        for video, number in itertools.product(range(30), range(4)):
            fields = {"type": "ab"[number % 2], "Video Length": "long" if video < 10 else "short", "split": "test"}
            question = {"id": f"q{video}-{number}", "video": f"{video}.mp4", "question": "<b>Which?</b>"}
            file.write(json.dumps(question | fields | {"options": OPTIONS, "answer": "green"}) + "\n")
            (root / f"{video}.mp4").write_text(str(video))
    return extract("folder", root=root, out=root / "s.zarr", stages="text").store


def write(path, replies):
    path.write_text("".join(json.dumps({"id": key, "prediction": reply}) + "\n" for key, reply in replies.items()))
    return path


IDS = [f"q{video}-{number}" for video in range(30) for number in range(4)]


def test_missing_and_unreadable_predictions_count_as_wrong_and_are_listed(benchmark, tmp_path):
    replies = {key: "B" if place < 60 else "A" for place, key in enumerate(IDS[2:], 2)} | {
        IDS[2]: "No idea.",
        IDS[3]: None,
    }
    status, result, lines = run("evaluate", write(tmp_path / "p.jsonl", replies), store=benchmark, by="video length")
    assert (status, result["questions"], result["accuracy"], result["unanswered"]) == (0, 120, 56 / 120, IDS[:2])
    assert result["unreadable"] == [{"id": IDS[2], "prediction": "No idea."}, {"id": IDS[3], "prediction": ""}]
    assert {name: part["score"] for name, part in result["by"]["video length"].items()} == {"long": 0.9, "short": 0.25}
    assert result["baselines"]["chance"] == 0.25 and "No idea." in lines and IDS[0] in lines


def test_every_form_of_file_gives_the_same_score(benchmark, tmp_path):
    draw = random.Random(0)
    replies = {key: draw.choice(["B", "The best option is A,\nI think", "green"]) for key in IDS}
    records = [{"Question ID": key, "answer": "B", "Response": reply} for key, reply in replies.items()]
    for name, value in {"list": records, "map": replies, "inside": {"model": "m", "results": records}}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(value, indent=1))
    with open(tmp_path / "p.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["My model"], [], records[0], *(each.values() for each in records)])
    right = sum("A" not in reply for reply in replies.values()) / 120
    assert [evaluate(file, store=benchmark)["score"] for file in sorted(tmp_path.iterdir())] == [right] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"id": "q0-0", "prediction": 1}\n{"id": "q0-0", "prediction": 1}', "line 2: the id q0-0 is repeated"),
        ('{"id": "q0-0", "prediction": 1}\n{"id": "other", "prediction": 1}', "line 2: .* has no question other"),
        ('{"id": "q0-0", "answer": 1, "guess": 0}', "no field is `prediction`"),
        ('{"id": "q0-0", "pred": 1, "output": 0}', "either `pred` or `output`"),
        ("", "holds no predictions"),
    ],
)
def test_a_bad_file_is_refused(text, message, benchmark, tmp_path):
    (tmp_path / "p.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        evaluate(tmp_path / "p.jsonl", store=benchmark)


def test_a_lead_on_many_videos_counts_and_the_same_lead_on_a_few_does_not(benchmark, tmp_path):
    wrong = write(tmp_path / "wrong.jsonl", dict.fromkeys(IDS, "A"))
    spread = write(tmp_path / "spread.jsonl", dict.fromkeys(IDS, "A") | dict.fromkeys(IDS[:48:4], "B"))
    bunched = write(tmp_path / "bunched.jsonl", dict.fromkeys(IDS, "A") | dict.fromkeys(IDS[:12], "B"))
    status, many, lines = run("compare", spread, wrong, store=benchmark)
    few = compare(wrong, bunched, store=benchmark)
    assert (status, many["difference"], few["difference"]) == (0, 0.1, -0.1) and "A is better" in lines
    assert many["p_value"] < 0.002 and 0 < many["interval"][0] < 0.1 < many["interval"][1]
    assert few["p_value"] == pytest.approx(2 / 2**3, abs=0.02) and few["interval"][1] >= 0
    assert [part["difference"] for part in many["by_type"].values()] == [0.2, 0]
    assert [(each["id"], each["a"], each["b"], each["better"]) for each in few["disagreements"]] == [
        (key, "red", "green", "b") for key in IDS[:12]
    ]
    write_report([spread, wrong], store=benchmark, out=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "A is better" in page and "disagree on 12" in page and "&lt;b&gt;Which" in page and "<b>Which" not in page


def test_the_interval_covers_a_small_difference_where_models_rarely_disagree():
    generator = np.random.default_rng(0)
    draws = generator.choice([-1, 0, 1], (100, 120), p=[0.015, 0.98, 0.005])
    ends = [paired_test(differences, np.arange(120))[0] for differences in draws]
    assert np.mean([low <= -0.01 <= high for low, high in ends]) >= 0.95


def test_the_p_value_is_that_of_trying_every_swap():
    generator = np.random.default_rng(0)
    for _ in range(10):
        groups = np.repeat(np.arange(10), generator.integers(1, 9, 10))
        differences = generator.choice([-1, 0, 1], len(groups), p=[0.15, 0.5, 0.35])
        sums = np.bincount(groups, differences)
        exact = np.mean(abs(np.array(list(itertools.product((-1, 1), repeat=10))) @ sums) >= abs(sums.sum()))
        (low, high), p_value = paired_test(differences, groups)
        assert p_value == pytest.approx(exact, abs=0.02) and (low <= 0 <= high) == (p_value > 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("videos", [8, 60])
def test_equal_models_differ_no_more_often_than_the_level_allows(videos):
    """Each model has its own luck on each video, and the videos have from 1 to 100 questions."""
    generator, rejected, ignoring_videos = np.random.default_rng(videos), [], []
    for _ in range(600):
        groups = np.repeat(np.arange(videos), generator.lognormal(2, 1, videos).clip(1, 100).astype(int))
        a, b = generator.random((2, len(groups))) < generator.beta(2, 2, (2, videos))[:, groups]
        differences = a.astype(int) - b
        rejected.append(paired_test(differences, groups)[1] <= 0.05)
        ignoring_videos.append(abs(differences.sum()) > 1.96 * np.sqrt(abs(differences).sum()))
    print(f"{videos} videos: {np.mean(rejected):.1%}, against {np.mean(ignoring_videos):.1%} when they are ignored")
    assert 0.015 < np.mean(rejected) < 0.07 < 0.2 < np.mean(ignoring_videos)
