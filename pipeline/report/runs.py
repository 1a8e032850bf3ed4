"""`report`: a page on trained runs, with their scores, their curves, and examples of what they attended to."""

import os
import random
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.colors import TABLEAU_COLORS

from vqa_pipe.models.spec import OwnModels
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.datasets.manifest import AnswerFormat
from vqa_pipe.pipeline.evaluation.attention import Explanation, explain
from vqa_pipe.pipeline.evaluation.compare import comparison
from vqa_pipe.pipeline.evaluation.predict import prediction
from vqa_pipe.pipeline.evaluation.predictor import Predictor
from vqa_pipe.pipeline.evaluation.scores import Scored
from vqa_pipe.pipeline.evaluation.subjects import score_all
from vqa_pipe.pipeline.report.pages import Page, chart, page_path, write_page
from vqa_pipe.pipeline.report.pictures import slot_pictures
from vqa_pipe.pipeline.report.score_lines import difference_cells, verdict
from vqa_pipe.pipeline.store.pictures import DatasetRoot
from vqa_pipe.pipeline.store.reader import Store, StoreLike
from vqa_pipe.pipeline.training.recipe import inputs_of
from vqa_pipe.pipeline.training.runs import Epoch

_EXAMPLES = 2  # right ones, and as many wrong ones
_DISAGREEMENTS = 50
_MOMENTS = 40  # of a longer story, those with the most attention


class _Listed(NamedTuple):
    """A row of a page's table."""

    name: str
    colour: str | None  # of its curves; an ensemble or a file has none
    scored: Scored


def write_report(
    runs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    split: str | None = None,
    store: StoreLike = None,
    root: DatasetRoot = None,
    model: OwnModels = None,
    answers: AnswerFormat | None = None,
    out: str | os.PathLike[str] = "report.html",
    device: str = "auto",
) -> Page:
    """Write an HTML page on runs and files of predictions: scores, comparisons, learning curves and attention.

    `root` is the dataset's folder, if it has moved. The other keywords are those of `evaluate`.
    """
    path, tasks = page_path(out), defaultdict[tuple[str, ...], list[_Listed]](list)
    named = [runs] if isinstance(runs, str | os.PathLike) else runs
    found = chain(*score_all(named, split, store, device, model, answers))
    results = {(Path(each.result["run"]).resolve(), each.result["task"]): each for each in found}
    top, colours = os.path.commonpath([place.parent for place, _ in results]), list(map(str, TABLEAU_COLORS.values()))
    for (place, task), scored in results.items():
        listed = tasks[scored.store.url, scored.store.dataset, task, scored.result["split"]]
        colour = colours[len(listed) % len(colours)] if scored.predictor and len(scored.predictor.runs) == 1 else None
        listed.append(_Listed(os.path.relpath(place, top), colour, scored))
    sections = [
        {"title": task if task == dataset else f"{dataset}: {task}"} | _section(listed, root, device)
        for (_, dataset, task, _), listed in tasks.items()
    ]
    write_page(path, "runs.html", sections=sections, cells=difference_cells, verdict=verdict, listed=_DISAGREEMENTS)
    return {"out": str(path), "notes": []}


def _section(listed: list[_Listed], root: DatasetRoot, device: str) -> dict[str, Any]:
    """Each is compared with the first. The examples are those of the first model that reads the most of a story."""
    first = listed[0].scored.result
    single = [(each, p) for each in listed if (p := each.scored.predictor) and len(p.recipes) == 1]
    histories = [(run.history(), each.colour) for each, predictor in single for run in predictor.runs]
    seeing = [(each, predictor) for each, predictor in single if inputs_of(predictor.recipes[0])]
    shown = max(seeing, key=lambda pair: len(inputs_of(pair[1].recipes[0])), default=None)
    comparisons = []
    for each in listed[1:]:
        with suppress(InputError):  # they have no question in common
            comparisons.append({**comparison(listed[0].scored, each.scored), "a": listed[0].name, "b": each.name})
    return {
        "split": first["split"],
        "metric": first["metric"],
        "results": [{**each.scored.result, "name": each.name, "colour": each.colour} for each in listed],
        "comparisons": comparisons,
        "charts": _curves(histories, first["metric"]) if histories else [],
        "changes_loss": any(len({line["loss"] for line in history}) > 1 for history, _ in histories),
        "examples_of": shown and shown[0].name,
        "examples": _examples(shown[0].scored, shown[1], root, device) if shown else [],
    }


def _curves(histories: list[tuple[list[Epoch], str | None]], metric: str) -> list[dict[str, str]]:
    """The table of scores is their legend."""

    def curve(title: str, key: str) -> dict[str, str]:
        def draw(axes: Any) -> None:
            for history, colour in histories:
                axes.plot([line["epoch"] for line in history], [line[key] for line in history], ".-", color=colour)

        return chart(title, "epoch", draw)

    name = "MSE" if metric == "mse" else metric
    titles = {"Training loss": "train_loss", "Validation loss": "val_loss", f"Validation {name}": f"val_{metric}"}
    return [curve(title, key) for title, key in titles.items()]


def _examples(scored: Scored, predictor: Predictor, root: DatasetRoot, device: str) -> list[dict[str, Any]]:
    store, questions, answerer, examples = scored.store, scored.each.questions, next(predictor.answerers()), []
    is_right = [given == question.answer for given, question in zip(scored.each.given, questions, strict=True)]
    hardware, order = answerer.adopt(store, device), random.Random(0).sample(range(len(questions)), len(questions))
    for right in (True, False):
        for question in [questions[row] for row in order if is_right[row] == right][:_EXAMPLES]:
            found = explain(answerer, store, question, hardware)
            answer = prediction(answerer.answers, question, found.decided, found.predictions)
            examples.append({"right": right, "question": question, "answer": answer} | _drawn(found, store, root))
    return examples


def _drawn(found: Explanation, store: Store, root: DatasetRoot) -> dict[str, Any]:
    """The page draws each weight as a share of the largest weight on the same input."""
    strongest = sorted(range(len(found.moments)), key=lambda slot: -max(found.moments[slot].weights.values()))
    moments = [found.moments[slot] for slot in sorted(strongest[:_MOMENTS])]
    peaks = {name: max(each.weights[name] for each in moments) for moment in moments[:1] for name in moment.weights}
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
