"""The exports that hold no features: frames as JPEG files, and cues as SubRip files.

Each writer takes the clips with their file names, and returns the reason for each clip that it left out.
"""

import io
import math
import posixpath
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.core.errors import ClipError, InputError
from vqa_pipe.pipeline.media.names import ANIMATION_SUFFIXES, VIDEO_SUFFIXES, suffix
from vqa_pipe.pipeline.store.pictures import DatasetRoot, stored_pictures
from vqa_pipe.pipeline.store.reader import Store, cues_of
from vqa_pipe.pipeline.store.stream import slots_of

INDEX = "index.jsonl"
_JPEG_QUALITY = 92


def write_frames(folder: Path, store: Store, names: dict[str, str], root: DatasetRoot) -> dict[str, str]:
    """Each distinct sampled frame at its full size, and a line of the index for each clip."""
    stream, left_out = store.stream(), {}
    if stream.settings.is_import:
        raise InputError(f"the stream {stream.name} was imported, so it has no frames: name another --stream")

    def write_clip(clip: str) -> dict[str, Any] | ClipError:
        entry, slots = stream.entries[clip], slots_of(stream.entries[clip])

        def file(source: int, frame: int) -> str:
            return f"{names[clip]}/{f'{source:04}-' if len(slots.files) > 1 else ''}{frame:07}.jpg"

        try:
            for place, image in stored_pictures(entry, root or store.dataset_root, range(entry.rows)):
                (folder / names[clip]).mkdir(parents=True, exist_ok=True)
                image.save(jpeg := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)  # on a file, Pillow holds Python's lock
                (folder / file(*place)).write_bytes(jpeg.getbuffer())
        except ClipError as error:
            return error
        frames = [
            {"file": file(source, frame), "source": slots.files[source], "frame_index": frame, "seconds": seconds}
            for source, frame, seconds in zip(slots.file_indices, slots.frame_indices, slots.times, strict=True)
        ]
        cues = [
            {"start_seconds": c.start_seconds, "end_seconds": c.end_seconds, "text": c.text} for c in cues_of(entry)
        ]
        return {"clip": clip, "frames": frames, "cues": cues, "transcribed_by": entry.transcribed_by}

    folder.mkdir(exist_ok=True)
    pool = ThreadPoolExecutor(usable_cores())
    try:
        with open(folder / INDEX, "wb") as index:
            for clip, record in zip(names, pool.map(write_clip, names), strict=True):
                if isinstance(record, ClipError):
                    left_out[clip] = str(record)
                else:
                    index.write(msgspec.json.encode(record) + b"\n")
    finally:
        pool.shutdown(cancel_futures=True)
    return left_out


def write_subtitles(folder: Path, store: Store, names: dict[str, str]) -> dict[str, str]:
    """A file takes its video's name, as players and `extract` expect it. The ending stays where two would clash."""
    import pysrt

    endings = VIDEO_SUFFIXES | ANIMATION_SUFFIXES
    stems = {clip: posixpath.splitext(name)[0] if suffix(name) in endings else name for clip, name in names.items()}
    uses, left_out = Counter(stem.casefold() for stem in stems.values()), {}
    for clip, stem in stems.items():
        cues = cues_of(store.stream().entries[clip])
        if any(math.isnan(cue.start_seconds) for cue in cues):
            left_out[clip] = "the store has no times for its cues"
            continue
        items = [
            pysrt.SubRipItem(number, max(0, round(1000 * cue.start_seconds)), round(1000 * cue.end_seconds), cue.text)
            for number, cue in enumerate(cues, 1)
        ]
        path = folder / f"{stem if uses[stem.casefold()] == 1 else names[clip]}.srt"
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w", encoding="utf-8", newline="") as file:
            pysrt.SubRipFile(items).write_into(file, eol="\n")
    return left_out
