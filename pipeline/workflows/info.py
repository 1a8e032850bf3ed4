"""`info`: what a store holds, or what a run was trained on."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, cast

import msgspec

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.report.lines import columns, settings_rows, store_lines
from vqa_pipe.pipeline.report.score_lines import validation
from vqa_pipe.pipeline.store.files import METADATA
from vqa_pipe.pipeline.store.reader import StoreInfo, open_store

if TYPE_CHECKING:
    from vqa_pipe.pipeline.training.jobs import ValidationScore
    from vqa_pipe.pipeline.training.runs import Run


class RunInfo(TypedDict):
    run: str
    format_version: int
    recipe: dict[str, Any]
    dataset: str
    store: str
    streams: dict[str, dict[str, Any]]  # the frame settings of each; known once the run has a checkpoint
    word_vectors: str | None
    questions: dict[str, int] | None  # in training and in validation; version 0.1.0 did not record them
    started: str | None  # in ISO 8601; format 1 does not have it
    epochs_done: int
    seconds: float
    trained_on: list[str]  # each device and precision
    best_epoch: int | None
    validation: "ValidationScore | None"  # at the best epoch
    versions: dict[str, str]


class RunsInfo(TypedDict):
    runs: list[RunInfo]


def info(path: str | os.PathLike[str], *, stream: str | None = None) -> StoreInfo | RunInfo | RunsInfo:
    """Describe a store or a run. For an ensemble, or a folder that holds several runs, `runs` describes each.

    `stream` leaves out a store's other streams.
    """
    folder = Path(path).expanduser()
    if stream or not folder.is_dir() or (folder / METADATA).exists():
        return open_store(path).info(stream)
    from vqa_pipe.pipeline.evaluation.predictor import Predictor
    from vqa_pipe.pipeline.training.runs import find_runs

    try:
        folders = find_runs(folder)
    except InputError:
        raise InputError(f"{path} is not a vqa-pipe store, and holds no run") from None
    runs = {run.folder.resolve(): run for each in folders for run in Predictor.open(each).runs}
    described = list(map(_run_info, runs.values()))
    return described[0] if len(described) == 1 else RunsInfo(runs=described)


def _run_info(run: "Run") -> RunInfo:
    from vqa_pipe.pipeline.training.answerer import CheckpointMetadata
    from vqa_pipe.pipeline.training.files import read_description, read_json
    from vqa_pipe.pipeline.training.jobs import score_of_epoch
    from vqa_pipe.pipeline.training.runs import SEEN
    from vqa_pipe.pipeline.training.seen import Seen

    settings, history, best = run.settings(), run.history(), run.best_epoch()
    checkpoint = read_description(run.best, CheckpointMetadata) if run.best.exists() else None
    seen = read_json(run.folder / SEEN, Seen) if (run.folder / SEEN).exists() else None
    return RunInfo(
        run=os.path.normpath(run.folder),
        format_version=settings.format_version,
        recipe=msgspec.to_builtins(settings.recipe),
        dataset=settings.dataset,
        store=settings.store,
        streams=msgspec.to_builtins(checkpoint.streams) if checkpoint else {},
        word_vectors=checkpoint.word_vectors if checkpoint else None,
        questions={"train": len(seen.train), "val": len(seen.val)} if seen else None,
        started=settings.started,
        epochs_done=len(history),
        seconds=round(sum(float(line["seconds"]) for line in history), 1),
        trained_on=sorted({f"{line['device']} in {line['precision']}" for line in history}),
        best_epoch=int(best["epoch"]) if best else None,
        validation=score_of_epoch(best) if best else None,
        versions=settings.versions,
    )


def info_lines(result: StoreInfo | RunInfo) -> Iterator[str]:
    if "recipe" not in result:
        return store_lines(cast(StoreInfo, result))
    run = cast(RunInfo, result)
    recipe = dict(run["recipe"])
    model, variant, task, _ = (recipe.pop(name) for name in ("model", "variant", "task", "streams"))
    model = recipe.pop("network", model)
    counts = "".join(f", {count:,} {split} questions" for split, count in (run["questions"] or {}).items())
    epochs = f"{run['epochs_done']} of {recipe['epochs']} epochs in {run['seconds']:,.1f} s"
    rows = [
        ("run", f"{run['run']} (format {run['format_version']})"),
        ("model", f"{model.upper()} {variant}"),
        ("trained on", f"{run['store']}: dataset {run['dataset']}, task {task}{counts}"),
        *(row for name, each in run["streams"].items() for row in [(f"stream {name}", ""), *settings_rows(each)]),
        ("word vectors", run["word_vectors"] or "not known before the first checkpoint"),
        ("started", run["started"] or "at a time that its version did not record"),
        ("progress", " on ".join([epochs, *run["trained_on"]])),
        ("best", f"{validation(run['validation'])} at epoch {run['best_epoch']}" if run["validation"] else "none yet"),
        ("recipe", ", ".join(f"{name} {value}" for name, value in recipe.items())),
        ("made with", ", ".join(f"{name} {version}" for name, version in run["versions"].items())),
    ]
    return columns(rows)
