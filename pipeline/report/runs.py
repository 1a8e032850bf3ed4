"""`report`: a page on trained runs, with their scores, their curves, and examples of what they attended to."""

import os
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.colors import TABLEAU_COLORS

from vqa_pipe.pipeline.evaluation.attention import Explanation, explain
from vqa_pipe.pipeline.evaluation.evaluate import prediction
from vqa_pipe.pipeline.evaluation.predictor import Predictor
from vqa_pipe.pipeline.evaluation.scores import Scored, score
from vqa_pipe.pipeline.report.pages import Page, chart, page_path, write_page
from vqa_pipe.pipeline.report.pictures import slot_pictures
from vqa_pipe.pipeline.store.pictures import DatasetRoot
from vqa_pipe.pipeline.store.reader import Store, StoreLike
from vqa_pipe.pipeline.training.recipe import inputs_of
from vqa_pipe.pipeline.training.runs import Epoch

_EXAMPLES = 2  # right ones, and as many wrong ones
_MOMENTS = 40  # of a longer story, those with the most attention


class _Listed(NamedTuple):
    """A row of a page's table."""

    name: str
    colour: str | None  # of its curves; an ensemble has none
    predictor: Predictor
    scored: Scored


def write_report(
    runs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    split: str = "test",
    store: StoreLike = None,
    root: DatasetRoot = None,
    out: str | os.PathLike[str] = "report.html",
    device: str = "auto",
) -> Page:
    """Write an HTML page with runs' scores, learning curves and examples of attention.

    `split`, `store` and `device` are those of `evaluate`. `root` is the dataset's folder, if it has moved.
    """
    path, tasks = page_path(out), defaultdict[tuple[str, ...], list[_Listed]](list)
    named = [runs] if isinstance(runs, str | os.PathLike) else runs
    predictors = list({each.folder.resolve(): each for run in named for each in Predictor.below(run)}.values())
    top = os.path.commonpath([predictor.folder.resolve().parent for predictor in predictors])
    colours, stores = list(map(str, TABLEAU_COLORS.values())), dict[str, StoreLike]()
    for predictor in predictors:
        settings = predictor.runs[0].settings()
        scored = score(predictor, split, stores.get(settings.store, store), device)
        stores[settings.store] = scored.store
        listed = tasks[settings.store, settings.dataset, scored.result["task"], scored.result["split"]]
        colour = colours[len(listed) % len(colours)] if len(predictor.runs) == 1 else None
        listed.append(_Listed(os.path.relpath(predictor.folder.resolve(), top), colour, predictor, scored))
    sections = [
        {"title": task if task == dataset else f"{dataset}: {task}"} | _section(listed, root, device)
        for (_, dataset, task, _), listed in tasks.items()
    ]
    write_page(path, "runs.html", sections=sections)
    return {"out": str(path), "notes": []}


def _section(listed: list[_Listed], root: DatasetRoot, device: str) -> dict[str, Any]:
    """The examples are those of the first run that reads the most of a story."""
    first, single = listed[0].scored.result, [each for each in listed if each.colour]
    histories = [(each.predictor.runs[0].history(), each.colour) for each in single]
    shown = max(single, key=lambda each: len(inputs_of(each.predictor.recipes[0])), default=None)
    shown = shown if shown and inputs_of(shown.predictor.recipes[0]) else None
    return {
        "split": first["split"],
        "metric": first["metric"],
        "results": [{**each.scored.result, "name": each.name, "colour": each.colour} for each in listed],
        "charts": _curves(histories, first["metric"]) if histories else [],
        "changes_loss": any(len({line["loss"] for line in history}) > 1 for history, _ in histories),
        "examples_of": shown and shown.name,
        "examples": _examples(shown, root, device) if shown else [],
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


def _examples(listed: _Listed, root: DatasetRoot, device: str) -> list[dict[str, Any]]:
    _, store, questions, is_right = listed.scored
    answerer, examples = next(listed.predictor.answerers()), []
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
