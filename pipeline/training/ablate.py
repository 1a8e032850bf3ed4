"""A paper's ablation table."""

import os
from concurrent.futures import Executor
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from vqa_pipe.models import mdam
from vqa_pipe.pipeline.errors import InputError
from vqa_pipe.pipeline.training.evaluate import evaluate
from vqa_pipe.pipeline.training.recipe import flag
from vqa_pipe.pipeline.training.train import Job, Planner, StoreLike, folder_name, run_jobs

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


def ablate(
    store: StoreLike = None,
    *,
    model: str | None = None,
    task: str | None = None,
    recipe: str = "default",
    seed: int = 0,
    seeds: int = 3,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: str = "auto",
    cache_gb: float | None = None,
    executor: Executor | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train and score every row for each task and seed. A second call trains only what is missing."""
    planner = Planner(store, model, task, recipe)
    cells: dict[tuple[str, str], list[Job]] = {}
    for each in planner.tasks:
        name = planner.settings(each, settings).recipe.model
        folder = Path(out or Path("runs", f"{planner.name}-{name}-ablation"), folder_name(each.name))
        for row, changes in TABLES[name].items():
            for setting in changes:
                if settings.get(setting) is not None:
                    raise InputError(f"{flag(setting)} is what the table varies: leave it out")
            resolved = {n: planner.settings(each, settings | changes | {"seed": n}) for n in range(seed, seed + seeds)}
            cells[each.name, row] = [
                Job(folder / row / f"seed-{number}", one, device, cache_gb, overwrite)
                for number, one in resolved.items()
            ]
    # Seed by seed, so that a table that is cut short has every row.
    run_jobs([jobs[number] for number in range(seeds) for jobs in cells.values()], planner.store, executor)
    return {
        "rows": [
            _row(row, [evaluate(job.folder, store=planner.store, device=device) for job in jobs])
            for (_, row), jobs in cells.items()
        ]
    }


def _row(name: str, results: list[dict[str, Any]]) -> dict[str, Any]:
    metric = "mse" if "mse" in results[0] else "accuracy"
    scores = [result[metric] for result in results]
    return {
        "row": name,
        **{key: results[0][key] for key in ("model", "task", "split", "questions", "missing", "paper")},
        "metric": metric,
        "mean": fmean(scores),
        "spread": stdev(scores) if len(scores) > 1 else None,
        "scores": scores,
    }
