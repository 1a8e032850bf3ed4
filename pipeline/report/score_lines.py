"""Training's results as lines for a terminal or a log."""

from collections.abc import Iterator
from typing import Any

from vqa_pipe.pipeline.report.lines import columns

Result = dict[str, Any]


def figure(value: float, metric: str) -> str:
    return f"{value:.3f}" if metric == "mse" else f"{value:.1%}"


def metric_of(result: Result, prefix: str = "") -> str:
    return "mse" if f"{prefix}mse" in result else "accuracy"


def _overlap(result: Result) -> str:
    return f"; {result['overlap']:,} of the questions are on training videos" if result.get("overlap") else ""


def _counts(result: Result) -> str:
    excluded = f", {result['excluded']:,} more left out as seen in training" if result.get("excluded") else ""
    return (
        f"{result['questions']:,} questions, {result['missing']:,} more with a missing clip{excluded}{_overlap(result)}"
    )


def strongest_baseline(result: Result, metric: str) -> str:
    name = result["strongest_baseline"]
    return f"{name.replace('_', ' ')}, {figure(result['baselines'][name], metric)}"


def _validation(result: Result) -> str:
    metric = metric_of(result, "val_")
    return f"val {metric} {figure(result[f'val_{metric}'], metric)}"


def training_lines(result: Result) -> Iterator[str]:
    return columns(
        [
            (run["run"], _validation(run), f"at epoch {run['best_epoch']} of {run['epochs']}{_overlap(run)}")
            for run in result["runs"]
        ]
    )


def evaluation_lines(results: Result) -> Iterator[str]:
    for result in results.get("runs", [results]):
        metric = metric_of(result)
        model = f"{result['model'].upper()} {result['variant']}"
        model = model if result["members"] == 1 else f"an ensemble of {result['members']}"
        note = f" ({result['note']})" if result["note"] else ""
        yield f"{result['run']}: {model} on {result['task']}, {result['split']}{note}"
        rows = [_scored(metric, result, metric)]
        rows += [_scored(f"  {name}", part, metric) for name, part in result["by_type"].items()]
        if metric == "mse":
            rows.append(
                ("mse, 0 raised to 1", figure(result["mse_zero_as_one"], metric), "as some other loaders score it")
            )
        rows += [(name.replace("_", " "), figure(value, metric), "") for name, value in result["baselines"].items()]
        if paper := result["paper"]:
            rows.append(("the paper", figure(paper["score"], metric), paper["note"]))
        yield from (f"  {line}" for line in columns(rows))
        if result["ties"]:
            yield f"  The model's best answers tie on {result['ties']:,} questions; each counts at its expected value."
        if result["overlap"]:
            yield "  The dataset's own splits share videos with training, so this score may be too high."
        verdict = "clears" if result["clears_baseline"] else "does NOT clear"
        yield f"  The score's interval {verdict} the strongest blind rule: {strongest_baseline(result, metric)}."


def _scored(label: str, result: Result, metric: str) -> tuple[str, str, str]:
    ends = " to ".join(figure(end, metric) for end in result["interval"] or ())
    blind = f"blind {figure(result['baselines'][result['strongest_baseline']], metric)}; "
    return label, figure(result[metric], metric), (f"95% interval {ends}; " if ends else "") + blind + _counts(result)


def prediction_lines(results: Result) -> Iterator[str]:
    return (f"{result['out']}: {result['split']}, {_counts(result)}" for result in results.get("runs", [results]))


def ensemble_lines(result: Result) -> Iterator[str]:
    yield from columns([(run["run"], f"weight {run['weight']:.3f}", _validation(run)) for run in result["members"]])
    equal = figure(result["equal_weights"], metric_of(result, "val_"))
    yield f"{result['run']}: {_validation(result)} ({equal} with equal weights); {_counts(result)}"
    yield "The weights were fitted to these questions: `vqa-pipe evaluate` scores the ensemble on test."


def ablation_lines(result: Result) -> Iterator[str]:
    for task in dict.fromkeys(row["task"] for row in result["rows"]):
        rows = [row for row in result["rows"] if row["task"] == task]
        first, metric = rows[0], rows[0]["metric"]
        scored = f"{first['split']} {metric} over {len(first['scores'])} seeds"
        yield f"{first['model'].upper()} on {task}: {scored}; {_counts(first)}"
        table = [("row", "mean", "standard deviation", "the paper")]
        for row in rows:
            spread = "" if row["spread"] is None else figure(row["spread"], metric)
            paper = figure(row["paper"]["score"], metric) if row["paper"] else ""
            table.append((row["row"], figure(row["mean"], metric), spread, paper))
        yield from (f"  {line}" for line in columns(table))
        yield f"  The strongest blind rule is {strongest_baseline(first, metric)}."
