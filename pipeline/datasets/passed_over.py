"""Naming whatever under a root looks like a video, frames, subtitles or questions, and was not read."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from vqa_pipe.pipeline.core.records import Dataset
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.question_files import SUFFIXES as TABLE_SUFFIXES
from vqa_pipe.pipeline.datasets.videos import SUBTITLE_SUFFIXES, walk
from vqa_pipe.pipeline.media.names import IMAGE_SUFFIXES, VIDEO_SUFFIXES, suffix, videos_and_frames


def _reasons(suffixes: str, reason: str) -> dict[str, str]:
    return {f".{name}": reason for name in suffixes.split()}


_UNSUPPORTED = {
    **_reasons("part crdownload download partial !qb aria2 ytdl", "its download has not finished"),
    **_reasons(
        "ogg ogm mpe m1v mp2v m2t tod mod wtv amv mjpeg mjpg 3gpp braw r3d vro swf", "convert this video to MP4"
    ),
    **_reasons("m3u8 mpd", "a playlist is never opened"),
    **_reasons("idx sup smi sami scc stl lrc srv1 srv2 srv3 json3 usf itt", "convert these subtitles to SubRip"),
    **_reasons("xls xlsm xlsb ods numbers arrow feather", "save this table as .xlsx, .csv or .parquet"),
    **_reasons("exr ppm pgm avif heic tga dpx jp2 jxl", "convert these pictures to PNG or JPEG"),
}
_NOT_IN_A_SERIES = "it is not in a numbered series of frames that is a clip"


def passed_over(root: Path, manifest: Manifest, dataset: Dataset, read: Collection[Path]) -> Iterator[tuple[str, str]]:
    """Each file's path under the root, with the reason. A folder's many pictures are named together."""
    sources = {source for clip in dataset.clips for source in clip.sources}
    used = sources | {os.path.relpath(path, root) for path in read}
    failed = {clip.id for clip in dataset.clips if clip.problem and not clip.sources}
    is_folder = manifest.reader == "folder"
    unreadable: list[str] = []
    for folder, names in walk(root, ".", hidden_files=True, unreadable=unreadable):
        if os.path.basename(folder) in failed:
            continue  # it is named as a failed clip
        if "best.safetensors" in names or "ensemble.json" in names:
            names = [name for name in names if suffix(name) not in TABLE_SUFFIXES]  # they belong to a run
        prefix, pictures = "" if folder == "." else f"{folder}/", []
        frames = set(videos_and_frames(root / folder, names)[1] if folder in sources else ())
        for name in names:
            if (path := prefix + name) in used or name in frames:
                continue
            kind, reason = suffix(name), dataset.passed_over.get(path)
            if kind in IMAGE_SUFFIXES:
                pictures.append(path)
                continue
            if kind in VIDEO_SUFFIXES:
                reason = "it is outside the folder of videos" if is_folder else "no question is about it"
            elif kind in TABLE_SUFFIXES and not reason and not name.endswith(".info.json"):
                reason = (
                    "if it holds questions, name it with --questions" if is_folder else "the layout has no such table"
                )
            elif kind in SUBTITLE_SUFFIXES and kind != ".json" and not reason:
                reason = "it belongs to no clip"
            if reason := reason or _UNSUPPORTED.get(kind):
                yield path, "it is hidden" if name[0] == "." else reason
        if pictures:
            more = f", nor are {len(pictures) - 1:,} more pictures beside it" if len(pictures) > 1 else ""
            yield pictures[0], _NOT_IN_A_SERIES + more
    yield from ((folder, "the folder cannot be read") for folder in unreadable)
