"""What a call of `extract` did."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, TypedDict

from vqa_pipe.pipeline.core.clock import Clock
from vqa_pipe.pipeline.core.records import ClipProblem, clip_problems
from vqa_pipe.pipeline.extraction.parts import Outcome
from vqa_pipe.pipeline.extraction.plan import Plan
from vqa_pipe.pipeline.extraction.stages import Stage
from vqa_pipe.pipeline.store.format import TextSummary
from vqa_pipe.pipeline.store.reader import Store


class StageSummary(TypedDict):
    stage: str
    does: str
    work_left: int
    unit: str


class StreamCounts(TypedDict):
    extracted: int
    reused: int
    failed: int


class PassedOver(TypedDict):
    file: str
    reason: str


@dataclass(frozen=True)
class Extraction:
    """What a call of `extract` did; with `dry_run`, what it would do. A clip in several streams counts once."""

    store: str
    ok: bool  # no more clips failed, or could not be transcribed, than `max_failures`
    extracted: int
    reused: int  # clips that no stream had to compute
    transcribed: int
    failed: list[ClipProblem]
    kept: list[ClipProblem]  # not brought up to date, but still stored
    without_cues: list[ClipProblem]  # stored, but their subtitles or their sound could not be used
    streams: dict[str, StreamCounts]
    stages: list[StageSummary]  # with the work that the call found
    remembered: dict[str, Any]  # the options that it took from the store
    passed_over: list[PassedOver]  # under the root, and not read
    tables: list[str]  # how each file of questions was understood
    notes: dict[str, int]  # what was left out or assumed, and how often
    dry_run: bool
    frames: int
    frames_computed: int  # repeated pictures are computed once
    frames_per_second: float | None
    ran_on: list[str]
    text: TextSummary | None
    seconds: dict[str, float]  # by stage, and the `total`
    waiting_seconds: dict[str, float]  # where the time went while frames were made


def summarise(
    plan: Plan,
    stages: list[Stage],
    outcome: Outcome,
    store: Store | None,
    clock: Clock,
    speech: Plan | None,
    heard: Outcome,
) -> Extraction:
    """`store` is the store afterwards, or None after a dry run. `speech` and `heard` are of the transcription."""
    failed, kept, reused, counts = dict[str, str](), dict[str, str](), set[str](), dict[str, StreamCounts]()
    for name in plan.request.computed:
        survey, prefix = plan.streams[name].survey, f"stream {name}: " if len(plan.request.computed) > 1 else ""
        own = survey.failed | {clip: why for (stream, clip), why in outcome.failed.items() if stream == name}
        own_kept = survey.kept | {clip: own.pop(clip) for clip in survey.protected & own.keys()}
        failed = {clip: prefix + why for clip, why in own.items()} | failed
        kept = {clip: prefix + why for clip, why in own_kept.items()} | kept
        reused |= survey.reused
        done = sum(stream == name for stream, _ in outcome.extracted)
        counts[name] = StreamCounts(extracted=done, reused=len(survey.reused), failed=len(own))
    reused -= {*failed, *(clip.id for each in plan.streams.values() for clip in each.survey.todo)}
    without_cues = {
        clip: entry.subtitle_problem
        for stream in (map(store.stream, plan.request.computed) if store else ())
        for clip, entry in stream.entries.items()
        if entry.subtitle_problem
    }
    unheard = {clip: why for (_, clip), why in heard.failed.items() if clip not in failed}
    to_hear = len(speech.clips_to_embed) if speech else 0
    making = clock.get("embed", 0) + clock.get("import", 0)
    scanned = StageSummary(stage="scan", does="read the dataset", work_left=len(plan.dataset.clips), unit="clips")
    return Extraction(
        store=plan.store.url,
        ok=len(failed) + len(unheard) <= plan.request.options.max_failures,
        extracted=len({clip for _, clip in outcome.extracted}),
        reused=len(reused),
        transcribed=len(heard.extracted),
        failed=clip_problems({clip.id: failed[clip.id] for clip in plan.dataset.clips if clip.id in failed}),
        kept=clip_problems(kept),
        without_cues=clip_problems(unheard | without_cues),
        streams=counts,
        stages=[
            scanned,
            StageSummary(stage="transcribe", does="make cues from speech", work_left=to_hear, unit="clips"),
            *(StageSummary(stage=s.name, does=s.does, work_left=s.work_left, unit=s.unit) for s in stages),
        ],
        remembered=plan.request.remembered,
        passed_over=[{"file": file, "reason": reason} for file, reason in plan.dataset.passed_over.items()],
        tables=plan.dataset.tables,
        notes=dict(plan.dataset.notes + _notes(plan, outcome, store)),
        dry_run=store is None,
        frames=outcome.slots,
        frames_computed=outcome.computed,
        frames_per_second=outcome.slots / making if making else None,
        ran_on=sorted(outcome.ran_on),
        text=store.text_metadata.summary if store and store.text_metadata else None,
        seconds={name: round(seconds, 2) for name, seconds in clock.items()},
        waiting_seconds={name: round(seconds, 2) for name, seconds in outcome.seconds.items()},
    )


def _notes(plan: Plan, outcome: Outcome, store: Store | None) -> Counter[str]:
    gone, moved, unlisted = set[str](), set[str](), set[str]()
    for each in plan.streams.values():
        gone, moved = gone | each.survey.gone, moved | each.survey.moved
        unlisted |= each.stream.entries.keys() & each.survey.unlisted
    notes = Counter(
        {
            "cues that start after their video ends, left out": sum(outcome.late_cues.values()),
            "stored clips kept, though their files have gone": len(gone),
            "stored clips that were moved or renamed": len(moved),
            "stored clips that have left the dataset, and are no longer listed": len(unlisted - moved),
        }
    )
    for name, each in plan.streams.items():
        notes[f"clips that are out of date in the stream {name}, which this command did not compute"] = each.outdated
    clips = plan.dataset.clips
    if plan.request.options.dataset_options.frames_fps and not any(clip.frames_fps for clip in clips):
        notes["clips that are not folders of frames, for which --frames-fps does nothing"] = len(clips)
    if store and plan.text and plan.request.computed:
        complete = set(store.select(plan.request.computed).clip_ids)
        waiting = sum(not complete.issuperset(question.clips) for question in plan.text.questions)
        notes["questions whose clips are not in the store"] = waiting
    return notes
