"""`report`: a page on trained runs, with their scores, their curves, and examples of what they attended to."""

import os
import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from matplotlib.colors import TABLEAU_COLORS

from vqa_pipe.pipeline.evaluation.attention import Explanation, explain
from vqa_pipe.pipeline.evaluation.evaluate import prediction, score
from vqa_pipe.pipeline.evaluation.predictor import Predictor, checked_predictions
from vqa_pipe.pipeline.report.pages import chart, page_path, write_page
from vqa_pipe.pipeline.report.pictures import Root, slot_pictures
from vqa_pipe.pipeline.report.score_lines import metric_of
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.train import StoreLike

_EXAMPLES = 2  # right ones, and as many wrong ones
_SEARCHED = 256
_MOMENTS = 40  # of a longer story, those with the most attention


def write_report(
    runs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    split: str = "test",
    store: StoreLike = None,
    root: Root = None,
    out: str | os.PathLike[str] = "report.html",
    device: str = "auto",
) -> dict[str, Any]:
    """Write the page. Each task's examples are those of its first run that attends to anything."""
    path, tasks = page_path(out), defaultdict(list)
    named = [runs] if isinstance(runs, str | os.PathLike) else runs
    predictors = list({each.folder.resolve(): each for run in named for each in Predictor.below(run)}.values())
    top = os.path.commonpath([predictor.folder.resolve().parent for predictor in predictors])
    for predictor in predictors:
        result = score(predictor, split, store, device) | {"name": os.path.relpath(predictor.folder.resolve(), top)}
        settings = predictor.runs[0].settings()
        tasks[settings.store, settings.dataset, result["task"], result["split"]].append((predictor, result))
    sections = []
    for (_, dataset, task, scored), pairs in tasks.items():
        metric = metric_of(pairs[0][1])
        single = [(predictor, result) for predictor, result in pairs if result["members"] == 1]
        for (_, result), colour in zip(single, cycle(TABLEAU_COLORS.values())):
            result["colour"] = colour
        seeing = sorted(
            (pair for pair in single if pair[1]["variant"] != "blind"), key=lambda pair: pair[1]["variant"] != "full"
        )
        sections.append(
            {
                "title": task if task == dataset else f"{dataset}: {task}",
                "split": scored,
                "metric": metric,
                "results": [result for _, result in pairs],
                "charts": _curves(single, metric),
                "examples_of": seeing[0][1]["name"] if seeing else None,
                "examples": _examples(seeing[0][0], scored, store, root, device) if seeing else [],
            }
        )
    write_page(path, "runs.html", sections=sections)
    return {"out": str(path), "notes": []}


def _curves(runs: list[tuple[Predictor, dict[str, Any]]], metric: str) -> list[dict[str, str]]:
    """The table of scores is their legend."""
    histories = [(predictor.runs[0].history(), result["colour"]) for predictor, result in runs]

    def curve(title: str, key: str) -> dict[str, str]:
        def draw(axes: Any) -> None:
            for history, colour in histories:
                axes.plot([line["epoch"] for line in history], [line[key] for line in history], ".-", color=colour)

        return chart(title, "epoch", draw)

    name = "MSE" if metric == "mse" else metric
    titles = {"Training loss": "train_loss", "Validation loss": "val_loss", f"Validation {name}": f"val_{metric}"}
    return [curve(title, key) for title, key in titles.items()] if runs else []


def _examples(predictor: Predictor, split: str, store: StoreLike, root: Root, device: str) -> list[dict[str, Any]]:
    opened, task = predictor.task(store)
    answerer = next(predictor.answerers())
    hardware = answerer.adopt(opened, device)
    unseen = predictor.scorable(opened, task, split)[1].questions
    questions = random.Random(0).sample(unseen, min(_SEARCHED, len(unseen)))
    answers, predictions = (
        answerer.answers,
        checked_predictions(predictor.runs[0], answerer, opened, questions, hardware),
    )
    is_right = answers.decide(predictions, questions) == answers.targets(questions)
    examples = []
    for right in (True, False):
        for question in [each for each, mark in zip(questions, is_right, strict=True) if mark == right][:_EXAMPLES]:
            found = explain(answerer, opened, question, hardware)
            answer = prediction(answers, question, found.decided, found.predictions)
            examples.append({"right": right, "question": question, "answer": answer} | _drawn(found, opened, root))
    return examples


def _drawn(found: Explanation, store: Store, root: Root) -> dict[str, Any]:
    """Weights as shares of their stream's largest, which is how strongly the page draws them."""
    strongest = sorted(range(len(found.moments)), key=lambda slot: -max(found.moments[slot].weights.values()))
    moments = [found.moments[slot] for slot in sorted(strongest[:_MOMENTS])]
    peaks = {stream: max(moment.weights[stream] for moment in moments) for stream in moments[0].weights}
    pictures, no_pictures = {}, None
    for clip in found.question.clips:
        pictures[clip], no_pictures = slot_pictures(
            store, clip, root, {moment.row for moment in moments if moment.clip == clip}
        )
    return {
        "moments": [(moment, pictures[moment.clip].get(moment.row)) for moment in moments],
        "peaks": peaks,
        "words": [(word, share / max(share for _, share in found.words)) for word, share in found.words],
        "no_pictures": no_pictures,
    }
