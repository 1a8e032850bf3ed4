"""The results of training and evaluation as lines for a terminal or a log."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from vqa_pipe.pipeline.report.lines import columns, first_lines

if TYPE_CHECKING:
    from vqa_pipe.pipeline.evaluation.compare import Comparison, Difference
    from vqa_pipe.pipeline.evaluation.ensemble import Ensemble
    from vqa_pipe.pipeline.evaluation.predict import PredictionFile
    from vqa_pipe.pipeline.evaluation.scores import Evaluation, Score
    from vqa_pipe.pipeline.training.jobs import ValidationScore
    from vqa_pipe.pipeline.training.train import Training

_LISTED = 10


def figure(value: float, metric: str) -> str:
    return f"{value:.3f}" if metric == "mse" else f"{value:.1%}"


def _overlap(count: int) -> str:
    return f"; {count:,} of the questions are on training videos" if count else ""


def question_counts(questions: int, missing: int, excluded: int = 0, overlap: int = 0) -> str:
    left_out = f", {excluded:,} more left out as seen in training" if excluded else ""
    return f"{questions:,} questions, {missing:,} more with a missing clip{left_out}{_overlap(overlap)}"


def strongest_baseline(baselines: dict[str, float], name: str, metric: str) -> str:
    return f"{name.replace('_', ' ')}, {figure(baselines[name], metric)}"


def validation(result: "ValidationScore") -> str:
    return f"val {result['metric']} {figure(result['val_score'], result['metric'])}"


def training_lines(result: "Training") -> Iterator[str]:
    return columns(
        [
            (run["run"], validation(run), f"at epoch {run['best_epoch']} of {run['epochs']}{_overlap(run['overlap'])}")
            for run in result["runs"]
        ]
    )


def evaluation_lines(result: "Evaluation") -> Iterator[str]:
    metric, model = result["metric"], f"{result['model'].upper()} {result['variant']}"
    model = {0: "predictions", 1: model}.get(result["members"], f"an ensemble of {result['members']}")
    note = f" ({result['note']})" if result["note"] else ""
    yield f"{result['run']}: {model} on {result['task']}, {result['split']}{note}"
    rows = [_scored(metric, result, result["excluded"])]
    rows += [_scored(f"  {name}", part) for name, part in result["by_type"].items()]
    for field, groups in result.get("by", {}).items():
        rows += [_scored(f"  {field} {name}", part) for name, part in groups.items()]
    if "mse_zero_as_one" in result:
        rows.append(("mse, 0 raised to 1", figure(result["mse_zero_as_one"], metric), "as some other loaders score it"))
    rows += [(name.replace("_", " "), figure(value, metric), "") for name, value in result["baselines"].items()]
    if paper := result["paper"]:
        rows.append(("the paper", figure(paper["score"], metric), paper["note"]))
    yield from (f"  {line}" for line in columns(rows))
    unreadable = [f"{each['id']}: {each['prediction'][:100]!r}" for each in result["unreadable"]]
    for what, listed in (("no prediction", result["unanswered"]), ("one that names no single answer", unreadable)):
        if listed:
            yield f"  Counted as wrong: {len(listed):,} questions with {what}."
            yield from (f"    {line}" for line in first_lines(listed, _LISTED))
    if result["ties"]:
        yield f"  The model's best answers tie on {result['ties']:,} questions; each counts at its expected value."
    if result["overlap"]:
        yield "  The dataset's own splits share videos with training, so this score may be too high."
    verdict = "clears" if result["clears_baseline"] else "does NOT clear"
    strongest = strongest_baseline(result["baselines"], result["strongest_baseline"], metric)
    yield f"  The score's interval {verdict} the strongest blind rule: {strongest}."


def _scored(label: str, result: "Score", excluded: int = 0) -> tuple[str, str, str]:
    metric = result["metric"]
    ends = " to ".join(figure(end, metric) for end in result["interval"] or ())
    blind = f"blind {figure(result['baselines'][result['strongest_baseline']], metric)}; "
    counts = question_counts(result["questions"], result["missing"], excluded, result["overlap"])
    return label, figure(result["score"], metric), (f"95% interval {ends}; " if ends else "") + blind + counts


def signed(difference: float, metric: str) -> str:
    return f"{difference:+.3f}" if metric == "mse" else f"{100 * difference:+.1f}"


def difference_cells(part: "Difference", metric: str) -> tuple[str, ...]:
    """The scores of A and B, their difference, its interval, the p-value, and the numbers of questions and videos."""
    ends = " to ".join(signed(end, metric) for end in part["interval"] or ()) or "too few videos"
    scores = figure(part["score_a"], metric), figure(part["score_b"], metric), signed(part["difference"], metric)
    return *scores, ends, f"{part['p_value']:.4f}", f"{part['questions']:,}", f"{part['videos']:,}"


def verdict(result: "Comparison") -> str:
    if result["p_value"] > 0.05:
        return "These questions do not show that either is better."
    return (
        f"{'A' if (result['difference'] > 0) == (result['metric'] == 'accuracy') else 'B'} is better, at the 5% level."
    )


def comparison_lines(result: "Comparison") -> Iterator[str]:
    metric = result["metric"]
    yield f"A is {result['a']} and B is {result['b']}, on {result['task']}, {result['split']}"
    rows = [("", "A", "B", "A - B", "95% interval", "p-value", "questions", "videos")]
    parts = {metric: result} | {f"  {name}": part for name, part in result["by_type"].items()}
    yield from (
        f"  {line}" for line in columns(rows + [(name, *difference_cells(p, metric)) for name, p in parts.items()])
    )
    yield f"  {verdict(result)}"
    if result["unpaired"]:
        yield f"  Left out: {result['unpaired']:,} questions that count for only one of the two."
    for side, count in result["without_answer"].items():
        yield from [f"  {side.upper()} gives no single answer to {count:,} questions, which count as wrong."] * bool(
            count
        )
    found = result["disagreements"]
    wins = [sum(each["better"] == side for each in found) for side in "ab"]
    yield f"  They disagree on {len(found):,} questions; A does better on {wins[0]:,}, and B on {wins[1]:,}."
    shown = [f"{x['id']}: {x['question']} A: {x['a']}; B: {x['b']}; right: {x['answer']}" for x in found]
    yield from (f"    {line}" for line in first_lines(shown, _LISTED))


def prediction_lines(result: "PredictionFile") -> Iterator[str]:
    yield f"{result['out']}: {result['split']}, {question_counts(result['questions'], result['missing'])}"


def ensemble_lines(result: "Ensemble") -> Iterator[str]:
    yield from columns([(run["run"], f"weight {run['weight']:.3f}", validation(run)) for run in result["members"]])
    equal = figure(result["equal_weights"], result["metric"])
    counts = question_counts(result["questions"], result["missing"], result["excluded"], result["overlap"])
    yield f"{result['run']}: {validation(result)} ({equal} with equal weights); {counts}"
    yield "The weights were fitted to these questions: `vqa-pipe evaluate` scores the ensemble on test."
