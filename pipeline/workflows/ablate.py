"""A paper's ablation table."""

import os
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from vqa_pipe.models import mdam
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.evaluation.evaluate import evaluate
from vqa_pipe.pipeline.store.reader import Store, open_store
from vqa_pipe.pipeline.training.recipe import flag
from vqa_pipe.pipeline.training.train import Planner, StoreLike, TrainingJob, folder_name

# Each row's name and settings: MDAM's Section 4.2 and Fig. 5, STA's Table 2, and the blind baselines.
TABLES: dict[str, dict[str, dict[str, Any]]] = {
    "mdam": {variant: {"variant": variant} for variant in mdam.VARIANTS}
    | {
        f"full-attn{attention}-fusion{fusion}": {"attention_layers": attention, "fusion_layers": fusion}
        for attention in (1, 2, 3)
        for fusion in (1, 2, 3)
        if (attention, fusion) != (2, 1)
    },
    "sta": {
        f"{variant}-n{segments}": {"variant": variant, "segments": segments}
        for variant in ("full", "visual-only")
        for segments in (1, 2, 3, 4)
    }
    | {"blind": {"variant": "blind"}},
}


class ScoredJob(TrainingJob):
    """A run that is also evaluated, by the worker that trained it."""

    def __call__(self, store: Store | None = None) -> dict[str, Any]:
        store = store or open_store(self.settings.store)
        super().__call__(store)
        return evaluate(self.folder, store=store, device=self.device)


def ablate(
    store: StoreLike = None, *, seed: int = 0, seeds: int = 3, out: str | os.PathLike[str] | None = None, **options: Any
) -> dict[str, Any]:
    """Train and score every row for each task and seed, with the keywords of `train`. Finished runs are reused."""
    planner = Planner(store, **options)
    rows = [(task, *row) for task in planner.tasks for row in TABLES[planner.model(task)].items()]
    for setting in planner.overrides.keys() & {setting for _, _, changes in rows for setting in changes}:
        raise InputError(f"{flag(setting)} is what the table varies: leave it out")
    jobs = []
    for number in range(seed, seed + seeds):  # seed by seed, so that a table that is cut short has every row
        for task, row, changes in rows:
            top = Path(out or Path("runs", f"{planner.name}-{planner.model(task)}-ablation"))
            folder = top / folder_name(task.name) / row / f"seed-{number}"
            jobs.append(planner.job(folder, task, changes | {"seed": number}, ScoredJob))
    results = planner.run(jobs)
    return {"rows": [_row(row, results[index :: len(rows)]) for index, (_, row, _) in enumerate(rows)]}


def _row(name: str, results: list[dict[str, Any]]) -> dict[str, Any]:
    metric = "mse" if "mse" in results[0] else "accuracy"
    scores = [result[metric] for result in results]
    shared = ("model", "task", "split", "questions", "missing", "paper", "overlap", "baselines", "strongest_baseline")
    return {
        "row": name,
        **{key: results[0][key] for key in shared},
        "metric": metric,
        "mean": fmean(scores),
        "spread": stdev(scores) if len(scores) > 1 else None,
        "scores": scores,
    }
