"""Results as lines for a terminal or a log. They are plain text, so users' names and captions stay text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core.errors import flag

if TYPE_CHECKING:  # so that a command imports only the packages that it runs
    from vqa_pipe.pipeline.core.records import ClipProblem
    from vqa_pipe.pipeline.datasets.manifest import DatasetSummary
    from vqa_pipe.pipeline.extraction.result import Extraction, StageSummary
    from vqa_pipe.pipeline.report.pages import Page
    from vqa_pipe.pipeline.store.export import Export
    from vqa_pipe.pipeline.store.format import TextSummary
    from vqa_pipe.pipeline.store.reader import StoreInfo
    from vqa_pipe.pipeline.store.rewrite import Compaction, Removal
    from vqa_pipe.pipeline.store.stream import StreamInfo
    from vqa_pipe.pipeline.store.verify import Verification

_FAILURES_SHOWN, _OTHERS_SHOWN = 200, 8


def columns(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _counted(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def first_lines(lines: list[str], most: int) -> Iterator[str]:
    yield from lines[:most]
    if len(lines) > most:
        yield f"... and {len(lines) - most:,} more; --json lists them all"


def _problem_lines(problems: Sequence["ClipProblem"], label: str, most: int = _FAILURES_SHOWN) -> Iterator[str]:
    return first_lines([f"{label}: {p['clip']}: {p['reason'].removeprefix(p['clip'] + ': ')}" for p in problems], most)


def _as_options(options: Mapping[str, Any]) -> str:
    def typed(value: object) -> str:
        if isinstance(value, dict):
            return ",".join(f"{role}={name}" for role, name in value.items())
        return " ".join(value) if isinstance(value, list | tuple) else str(value)

    return " ".join(f"{flag(name)} {typed(value)}" for name, value in options.items())


def extraction_lines(result: "Extraction") -> Iterator[str]:
    yield from _problem_lines(result.failed, "would fail" if result.dry_run else "failed")
    yield from _problem_lines(result.kept, "kept as it was")
    yield from _problem_lines(result.without_cues, "stored without cues", _OTHERS_SHOWN)
    yield from first_lines(
        [f"not read: {each['file']}: {each['reason']}" for each in result.passed_over], _OTHERS_SHOWN
    )
    yield from (f"note: {note}: {count:,}" for note, count in result.notes.items())
    if result.remembered:
        yield f"as the store remembers: {_as_options(result.remembered)}"
    yield from result.tables
    if result.dry_run:
        yield from _stage_lines(result.stages)
        yield f"{result.store} has {result.reused:,} of these clips already. Nothing was changed."
        return
    counts = f"{result.extracted:,} clips extracted, {result.reused:,} reused, {len(result.failed):,} failed"
    yield f"{result.store}: {counts}" + (f", {result.transcribed:,} transcribed" if result.transcribed else "")
    for name, own in result.streams.items() if list(result.streams) != ["frames"] else ():
        yield f"  stream {name}: {own['extracted']:,} extracted, {own['reused']:,} reused, {own['failed']:,} failed"
    if result.frames:
        computed = f" ({result.frames_computed:,} distinct on {' and '.join(result.ran_on)})" if result.ran_on else ""
        yield f"frames: {result.frames:,} at {result.frames_per_second:,.1f} frames/s{computed}"
    if result.text and result.text["vocabulary"]:
        yield f"text: {_text_line(result.text)}"
    stages = {name: seconds for name, seconds in result.seconds.items() if name != "total"}
    yield f"time: {result.seconds['total']:,.1f} s = {_times(stages)}"
    if result.waiting_seconds:
        yield f"      meanwhile: {_times(result.waiting_seconds)}"


def _times(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:,.1f}" for name, value in seconds.items())


def _stage_lines(stages: list["StageSummary"]) -> Iterator[str]:
    rows = [("stage", "work left", "what it does")]
    for number, stage in enumerate(stages):
        amount = _counted(stage["work_left"], stage["unit"]) if stage["work_left"] else "none"
        rows.append((stage["stage"], amount if number else f"done: {amount}", stage["does"]))  # planning needs the scan
    return columns(rows)


def _text_line(text: "TextSummary") -> str:
    line = f"{text['questions']:,} questions, {text['vocabulary']:,} words"
    for name, width in text.get("sentence_encoders", {}).items():
        line += f"; {text['sentences']:,} sentence vectors of {name}, {width} wide"
    if coverage := text.get("coverage"):
        shares = f"{coverage['words']:.1%} of words, {coverage['tokens']:.1%} of tokens"
        return f"{line}; {text['word_vectors']} covers {shares}"
    return f"{line}; no word vectors (training learns them)"


def settings_rows(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """`settings` has the fields of a `FrameSettings`."""
    sampling = settings["sampling"]
    if settings["frames"]:
        sampling += f", {settings['frames']} steps"
    elif settings["fps"]:
        sampling += f", {settings['fps']:g} fps"
    elif sampling == "uniform":
        sampling = "each array at its own length"
    if not settings["width"]:
        return [("  sampling", sampling), ("  backbone", "none")]
    grid = f" on a grid of {settings['grid']} by {settings['grid']}" if settings["grid"] else ""
    rows = [
        ("  sampling", sampling),
        ("  backbone", f"{settings['backbone']}, {settings['width']} wide{grid}, precision {settings['precision']}"),
    ]
    if settings["window"]:
        rows.append(("  window", f"{settings['window']} frames at a stride of {settings['window_stride']}"))
    if steps := settings["preprocess"]:
        rows += [
            ("  weights", _weights(settings)),
            ("  preprocessing", f"resize {steps['resize']} ({steps['interpolation']}), crop {steps['crop']}"),
        ]
    return rows


def _weights(settings: Mapping[str, Any]) -> str:
    revision = f", revision {settings['revision']}" if settings["revision"] else ""
    return f"{settings['weights_file'] or 'as published'}{revision}, SHA-256 {settings['weights_sha256'][:16]}..."


def _stream_rows(name: str, info: "StreamInfo") -> list[tuple[str, str]]:
    made = f", {info['clips_transcribed']:,} of them model-made" if info["clips_transcribed"] else ""
    cues = f"{info['clips_with_cues']:,} with cues{made}"
    clips = f"{info['clips']:,} clips complete ({cues}), {len(info['failed']):,} failed"
    size = f"{info['slots']:,} slots, {info['feature_bytes'] / 1e6:,.1f} MB in {info['parts']:,} parts"
    rows = [(f"stream {name}", f"{clips}; {size}"), *(settings_rows(info["settings"]) if info["settings"] else ())]
    if info["missing_parts"]:
        rows.append(("  missing", f"{len(info['missing_parts']):,} parts, with their clips: this copy is not complete"))
    if made_with := ", ".join(f"{name} {' / '.join(values)}" for name, values in info["made_with"].items()):
        rows.append(("  made with", made_with))
    return rows


def store_rows(info: "StoreInfo") -> list[tuple[str, str]]:
    rows = [("store", f"{info['store']} (format {info['format_version']})"), ("dataset", info["dataset"])]
    if options := {name: value for name, value in info["options"].items() if value != info["dataset"]}:
        rows.append(("read with", _as_options(options)))
    for name, stream in info["streams"].items():
        rows += _stream_rows(name, stream)
    rows += [(f"stream {name}", "is missing: this copy is not complete") for name in info["missing_streams"]]
    if (heard := info["transcripts"]) and (model := heard["settings"]):
        counts = f"{heard['clips']:,} clips, {len(heard['failed']):,} failed"
        rows += [("transcripts", f"{counts}; by {model['backbone']}"), ("  weights", _weights(model))]
    if text := info["text"]:
        rows += [("tokenizer", text["tokenizer"]), ("text", _text_line(text))]
        for task, splits in text["tasks"].items():
            rows.append((f"task {task}", ", ".join(f"{count:,} {split}" for split, count in splits.items())))
    return rows


def store_lines(info: "StoreInfo") -> Iterator[str]:
    yield from columns(store_rows(info))
    for name, stream in info["streams"].items():
        yield from _problem_lines(stream["failed"], f"failed in {name}" if len(info["streams"]) > 1 else "failed")


def verification_lines(result: "Verification") -> Iterator[str]:
    yield from _problem_lines(result.damaged, "damaged")
    yield from (f"damaged: {problem}" for problem in result.problems)
    mend = "" if result.ok else "; run `vqa-pipe extract` again to mend the store"
    yield f"{result.verified:,} clips verified, {len(result.damaged):,} damaged{mend}"


def compaction_lines(result: "Compaction") -> Iterator[str]:
    before = f"{result['parts_before']:,} parts and {result['bytes_before'] / 1e6:,.1f} MB"
    yield f"{result['store']}: {result['parts_after']:,} parts and {result['bytes_after'] / 1e6:,.1f} MB, from {before}"


def removal_lines(result: "Removal") -> Iterator[str]:
    for clip in result["still_in_dataset"]:
        yield f"note: the video of {clip} is still in the dataset, so the next `extract` would add it again"
    yield from (f"note: {clip} is a copy of a removed video, and is kept" for clip in result["copies"])
    if result["stream"]:
        yield f"{result['store']}: the stream {result['stream']} was dropped"
    else:
        erased = _counted(len(result["clips"]), "clips"), _counted(result["questions"], "questions")
        yield f"{result['store']}: {' and '.join(erased)} were erased"


def dataset_lines(datasets: list["DatasetSummary"]) -> Iterator[str]:
    for dataset in datasets:
        yield f"{dataset['name']}: {dataset['title']}"
        rows = [("  from", dataset["source"] or "your own files")]
        rows += [("  holds" if not number else "", path) for number, path in enumerate(dataset["expects"])]
        yield from columns(
            [*rows, ("  uses", f"{dataset['sampling']} sampling, word vectors {dataset['word_vectors']}")]
        )
        yield ""


def export_lines(result: "Export") -> Iterator[str]:
    yield from _problem_lines(result["failed"], "left out")
    yield f"{result['out']}: {result['clips']:,} clips"


def page_lines(result: "Page") -> Iterator[str]:
    yield from (f"note: {note}" for note in result["notes"])
    yield result["out"]
