"""Results as lines for a terminal or a log. They are plain text, so users' names and captions stay text."""

from collections.abc import Iterator, Sequence
from typing import Any

_FAILURES_SHOWN, _PASSED_OVER_SHOWN = 200, 8
_INSIDE_FRAMES = ("waiting for the model", "waiting for decoders", "waiting for the store", "decoders' processor time")


def columns(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def failure_lines(failures: Sequence[dict[str, str]], label: str = "failed") -> Iterator[str]:
    for failure in failures[:_FAILURES_SHOWN]:
        reason = failure["reason"].removeprefix(f"{failure['clip']}: ")
        yield f"{label}: {failure['clip']}: {reason}"
    if len(failures) > _FAILURES_SHOWN:
        yield f"... and {len(failures) - _FAILURES_SHOWN:,} more; --json lists them all"


def extraction_lines(result: dict[str, Any]) -> Iterator[str]:
    yield from failure_lines(result["failed"], "would fail" if result["dry_run"] else "failed")
    yield from failure_lines(result["kept"], "kept as it was")
    yield from (f"not read: {each['file']}: {each['reason']}" for each in result["passed_over"][:_PASSED_OVER_SHOWN])
    if len(result["passed_over"]) > _PASSED_OVER_SHOWN:
        yield f"... and {len(result['passed_over']) - _PASSED_OVER_SHOWN:,} more not read; --json lists them all"
    yield from (f"note: {note}: {count:,}" for note, count in result["notes"].items())
    yield from result["tables"]
    if result["dry_run"]:
        yield from _stage_lines(result["stages"])
        yield f"{result['store']} has {result['reused']:,} of these clips already. Nothing was changed."
        return
    counts = f"{result['extracted']:,} clips extracted, {result['reused']:,} reused, {len(result['failed']):,} failed"
    yield f"{result['store']}: {counts}"
    seconds = dict(result["seconds"])
    if result["frames"]:
        rate = result["frames"] / max(seconds["frames"], 0.01)
        computed = f" ({result['frames_computed']:,} distinct on {' and '.join(result['ran_on'])})"
        yield f"frames: {result['frames']:,} at {rate:,.1f} frames/s{computed if result['ran_on'] else ''}"
    if result["text"] and result["text"]["vocabulary"]:
        yield f"text: {_text_line(result['text'])}"
    total, inside = seconds.pop("total"), {name: seconds.pop(name) for name in _INSIDE_FRAMES if name in seconds}
    yield f"time: {total:,.1f} s = {_times(seconds)}"
    if inside:
        yield f"      within frames: {_times(inside)}"


def _times(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:,.1f}" for name, value in seconds.items())


def _stage_lines(stages: list[dict[str, Any]]) -> Iterator[str]:
    rows = [("stage", "reads", "fingerprint", "work left")]
    for stage in stages:
        amount = f"{stage['work_left']:,} {stage['unit']}"
        left = f"done: {amount}" if stage["stage"] == "scan" else amount if stage["work_left"] else "none"
        rows.append(
            (
                stage["stage"],
                ", ".join(stage["reads"]) or "the dataset",
                stage["fingerprint"] or "(needs the model)",
                left,
            )
        )
    return columns(rows)


def _text_line(text: dict[str, Any]) -> str:
    line = f"{text['questions']:,} questions, {text['vocabulary']:,} words"
    if coverage := text.get("coverage"):
        shares = f"{coverage['words']:.1%} of words, {coverage['tokens']:.1%} of tokens"
        return f"{line}; {text['word_vectors']} covers {shares}"
    return f"{line}; no word vectors (training learns them)"


def info_rows(info: dict[str, Any]) -> list[tuple[str, str]]:
    size = f"{info['slots']:,} slots, {info['feature_bytes'] / 1e6:,.1f} MB in {info['parts']:,} parts"
    rows = [
        ("store", f"{info['store']} (format {info['format_version']})"),
        ("dataset", info["dataset"]),
        ("clips", f"{info['clips']:,} complete, {len(info['failed']):,} failed; {size}"),
    ]
    if info["missing_parts"]:
        rows.append(("missing", f"{len(info['missing_parts']):,} parts, with their clips: this copy is not complete"))
    if settings := info["settings"]:
        rows += [
            ("sampling", settings["sampling"] + (f", {settings['frames']} steps" if settings["frames"] else "")),
            ("backbone", f"{settings['backbone']}, {settings['width']} wide, precision {settings['precision']}"),
        ]
    if steps := settings and settings["preprocess"]:
        rows += [
            ("weights", f"{settings['weights_file'] or 'as published'}, SHA-256 {settings['weights_sha256'][:16]}..."),
            ("preprocessing", f"resize {steps['resize']} ({steps['interpolation']}), crop {steps['crop']}"),
        ]
    if info["made_with"]:
        rows.append(
            ("made with", ", ".join(f"{name} {' / '.join(values)}" for name, values in info["made_with"].items()))
        )
    if text := info["text"]:
        rows += [("tokenizer", text["tokenizer"]), ("text", _text_line(text))]
        for task, splits in text["tasks"].items():
            rows.append((f"task {task}", ", ".join(f"{count:,} {split}" for split, count in splits.items())))
    return rows


def info_lines(info: dict[str, Any]) -> Iterator[str]:
    yield from columns(info_rows(info))
    yield from failure_lines(info["failed"])


def verification_lines(result: dict[str, Any]) -> Iterator[str]:
    yield from failure_lines(result["damaged"], "damaged")
    yield from (f"damaged: {problem}" for problem in result["problems"])
    mend = "" if result["ok"] else "; run the same `vqa-pipe extract` again to mend the store"
    yield f"{result['verified']:,} clips verified, {len(result['damaged']):,} damaged{mend}"


def dataset_lines(result: dict[str, Any]) -> Iterator[str]:
    for dataset in result["datasets"]:
        yield f"{dataset['name']}: {dataset['title']}"
        rows = [("  from", dataset["source"] or "your own files")]
        rows += [("  holds" if not number else "", path) for number, path in enumerate(dataset["expects"])]
        yield from columns(
            [*rows, ("  uses", f"{dataset['sampling']} sampling, word vectors {dataset['word_vectors']}")]
        )
        yield ""


def export_lines(result: dict[str, Any]) -> Iterator[str]:
    yield from failure_lines(result["failed"], "left out")
    yield f"{result['out']}: {result['clips']:,} clips"


def page_lines(result: dict[str, Any]) -> Iterator[str]:
    yield from (f"note: {note}" for note in result["notes"])
    yield result["out"]


def answer_lines(result: dict[str, Any]) -> Iterator[str]:
    sure = f" ({result['probability']:.0%})" if "probability" in result else ""
    yield f"answer: {result.get('text', result['prediction'])}{sure}"
    shares = zip(result.get("probabilities", ()), result["options"], strict=True)
    yield from (f"  {share:4.0%}  {option}" for share, option in shares)
    rows = [
        (
            f"  {moment['stream']}",
            f"{moment['attention']:4.0%}",
            f"frame {moment['frame_index']}",
            "" if moment["seconds"] is None else f"{moment['seconds']:.2f} s",
            moment["caption"],
        )
        for moment in result["moments"]
    ]
    yield from ("attended to:", *columns(rows)) if rows else ()
