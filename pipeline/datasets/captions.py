"""A clip's cues from a subtitle file or track, with an account of what was left out."""

import logging
from collections import Counter
from pathlib import Path

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Cue
from vqa_pipe.pipeline.core.text_files import note_read, read_text_file
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.text.subtitle_formats import FrameRate, read_subtitles
from vqa_pipe.pipeline.text.subtitles import Subtitles

log = logging.getLogger(__name__)
_BLOCKS_NAMED = 20  # for each file; the rest are only counted


def read_subtitle_text(path: Path, manifest: Manifest) -> str:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    if path.stat().st_size > limits.SUBTITLE_BYTES:
        note_read(path)
        raise InputError(f"{path} is larger than the limit for subtitles, {limits.SUBTITLE_BYTES // 2**20} MiB")
    return read_text_file(path, manifest.encodings, manifest.subtitle_encoding, "give the right --subtitle-encoding")


def read_cues(
    path: Path,
    manifest: Manifest,
    notes: Counter[str],
    whole_milliseconds: bool = False,
    frame_rate: FrameRate = lambda: None,
) -> tuple[Cue, ...]:
    return usable_cues(
        read_subtitles(read_subtitle_text(path, manifest), str(path), frame_rate, whole_milliseconds), notes
    )


def usable_cues(subtitles: Subtitles, notes: Counter[str]) -> tuple[Cue, ...]:
    for message in subtitles.unreadable[:_BLOCKS_NAMED]:
        log.warning("%s; left out", message)
    cues = tuple(cue for cue in subtitles.cues if cue.text)
    notes["subtitle files that are empty"] += not subtitles.cues
    notes["subtitle blocks that could not be read"] += len(subtitles.unreadable)
    notes["cues with no text, left out"] += len(subtitles.cues) - len(cues)
    return cues
