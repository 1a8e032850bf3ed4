"""What is left to do: a dataset's clips set against what a store holds."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from msgspec.structs import replace

from vqa_pipe.pipeline.errors import cause
from vqa_pipe.pipeline.hashing import content_hash, fingerprint, stamp
from vqa_pipe.pipeline.records import Clip
from vqa_pipe.pipeline.store.format import Done


@dataclass
class Survey:
    todo: list[Clip] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # known without decoding
    amended: dict[str, Done] = field(default_factory=dict)  # the same rows, with a new stamp or new words
    reused: int = 0
    gone: int = 0  # reused, though a file that they were made from is no longer there

    def replaced(self, entries: Mapping[str, Done]) -> int:
        return len(entries.keys() & {*self.failed, *(clip.id for clip in self.todo)})


def plan_fingerprint(clip: Clip, midpoints: bool) -> str:
    """Of all but the video itself that decides which frames a clip gives."""
    cues = [(cue.start_seconds, cue.end_seconds, cue.frame_index) for cue in clip.cues or ()] if midpoints else []
    return fingerprint(clip.sources, cues, clip.frames_fps)


def survey(root: str, clips: Iterable[Clip], entries: Mapping[str, Done], midpoints: bool) -> Survey:
    found, touched = Survey(), []

    def reuse(clip: Clip, now: str) -> None:
        entry = entries[clip.id]
        captions = clip.captions[: entry.stop - entry.start] if midpoints else ()
        if (now, captions) != (entry.stamp, entry.captions):
            found.amended[clip.id] = replace(entry, stamp=now, captions=captions)
        found.reused += 1

    def paths(clip: Clip) -> list[str]:
        return [f"{root}/{source}" for source in clip.sources]

    for clip in clips:
        entry, problem, missing, now = entries.get(clip.id), clip.problem, clip.missing, ""
        if problem is None:
            try:
                now = stamp(paths(clip))
            except OSError as error:
                name = os.path.relpath(error.filename or root, root)
                problem = (
                    f"{name}: the file is missing"
                    if isinstance(error, FileNotFoundError)
                    else f"{name}: {cause(error)}"
                )
                missing = True
        lost_subtitles = midpoints and not problem and clip.cues is None and clip.scene_captions is None
        if entry and (missing or (lost_subtitles and any(entry.captions))):
            found.reused += 1
            found.gone += 1
        elif problem:
            found.failed[clip.id] = problem
        elif entry is None or entry.plan != plan_fingerprint(clip, midpoints):
            found.todo.append(clip)
        elif entry.stamp == now:
            reuse(clip, now)
        else:
            touched.append((clip, now))

    def is_same(clip: Clip) -> bool:
        try:
            return content_hash(paths(clip)) == entries[clip.id].content
        except OSError:
            return False  # decoding names the cause

    with ThreadPoolExecutor(8) as pool:
        for (clip, now), same in zip(touched, pool.map(is_same, (clip for clip, _ in touched)), strict=True):
            if same:
                reuse(clip, now)
            else:
                found.todo.append(clip)
    return found
