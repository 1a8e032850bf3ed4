"""`ablate`: a paper's ablation table."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, TypedDict

from vqa_pipe.models.spec import OwnModel
from vqa_pipe.pipeline.core.errors import InputError, flag
from vqa_pipe.pipeline.evaluation.predictor import Predictor
from vqa_pipe.pipeline.evaluation.run_scores import score
from vqa_pipe.pipeline.evaluation.scores import Evaluation, PaperScore
from vqa_pipe.pipeline.executors.place import Place
from vqa_pipe.pipeline.report.lines import columns
from vqa_pipe.pipeline.report.score_lines import figure, question_counts, strongest_baseline
from vqa_pipe.pipeline.store.reader import Store, StoreLike, open_store
from vqa_pipe.pipeline.training.answers import Metric
from vqa_pipe.pipeline.training.jobs import TrainingJob
from vqa_pipe.pipeline.training.planner import Planner, folder_name


class AblationRow(TypedDict):
    row: str
    model: str
    task: str
    split: str
    questions: int
    missing: int
    overlap: int
    metric: Metric
    mean: float
    spread: float | None  # the standard deviation over the seeds
    scores: list[float]
    paper: PaperScore | None
    baselines: dict[str, float]
    strongest_baseline: str


class Ablation(TypedDict):
    rows: list[AblationRow]


def ablate(
    store: StoreLike = None,
    *,
    streams: str | Sequence[str] | None = None,
    model: OwnModel | None = None,
    task: str | None = None,
    recipe: str = "default",
    seed: int = 0,
    seeds: int = 3,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: str = "auto",
    cores: int | None = None,
    cache_gb: float | None = None,
    scheduler: str | None = None,
    scheduler_file: str | None = None,
    cluster: str | None = None,
    client: Any = None,
    executor: Executor | None = None,
    **settings: Any,
) -> Ablation:
    """Train and score every row of the model's table, for each task and seed. Finished runs are reused.

    The keywords are those of `train`, without `variant`.
    """
    planner, rows = Planner(store, streams, model, task, recipe, settings), []
    for each in planner.tasks:
        spec = planner.model(each)
        table = spec.ablations or {variant: {"variant": variant} for variant in spec.variants}
        rows += [(each, name, changes) for name, changes in table.items()]
    for setting in planner.overrides.keys() & {setting for _, _, changes in rows for setting in changes}:
        raise InputError(f"{flag(setting)} is what the table varies: leave it out")
    jobs = []
    for number in range(seed, seed + seeds):  # seed by seed, so that a table that is cut short has every row
        for each, name, changes in rows:
            folder = Path(
                out or planner.default_folder(each, "ablation"), folder_name(each.name), name, f"seed-{number}"
            )
            jobs.append(planner.job(folder, each, {**changes, "seed": number}, overwrite, cache_gb))
    results = planner.run(
        jobs, _train_and_score, device, Place(scheduler, scheduler_file, cluster, client, cores=cores), executor
    )
    return {"rows": [_row(name, results[index :: len(rows)]) for index, (_, name, _) in enumerate(rows)]}


def _train_and_score(job: TrainingJob, store: Store | None) -> Evaluation:
    store = store or open_store(job.settings.store)
    job(store)
    return score(Predictor.open(job.folder, job.own_model), "test", store, job.device).result


def _row(name: str, results: list[Evaluation]) -> AblationRow:
    first, scores = results[0], [result["score"] for result in results]
    return AblationRow(
        row=name,
        model=first["model"],
        task=first["task"],
        split=first["split"],
        questions=first["questions"],
        missing=first["missing"],
        overlap=first["overlap"],
        metric=first["metric"],
        mean=fmean(scores),
        spread=stdev(scores) if len(scores) > 1 else None,
        scores=scores,
        paper=first["paper"],
        baselines=first["baselines"],
        strongest_baseline=first["strongest_baseline"],
    )


def ablation_lines(result: Ablation) -> Iterator[str]:
    for task in dict.fromkeys(row["task"] for row in result["rows"]):
        rows = [row for row in result["rows"] if row["task"] == task]
        first, metric = rows[0], rows[0]["metric"]
        scored = f"{first['split']} {metric} over {len(first['scores'])} seeds"
        counts = question_counts(first["questions"], first["missing"], overlap=first["overlap"])
        yield f"{first['model'].upper()} on {task}: {scored}; {counts}"
        table = [("row", "mean", "standard deviation", "the paper")]
        for row in rows:
            spread = "" if row["spread"] is None else figure(row["spread"], metric)
            paper = figure(row["paper"]["score"], metric) if row["paper"] else ""
            table.append((row["row"], figure(row["mean"], metric), spread, paper))
        yield from (f"  {line}" for line in columns(table))
        strongest = strongest_baseline(first["baselines"], first["strongest_baseline"], metric)
        yield f"  The strongest blind rule is {strongest}."
