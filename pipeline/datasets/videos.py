"""Finding video files below a folder."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from vqa_pipe.pipeline.core.records import Clip
from vqa_pipe.pipeline.datasets.layout import under
from vqa_pipe.pipeline.media.names import VIDEO_SUFFIXES, natural_key, suffix

SUBTITLE_SUFFIXES = (
    ".srt",
    ".vtt",
    ".ass",
    ".ssa",
    ".sbv",
    ".ttml",
    ".dfxp",
    ".sub",
    ".json",
)  # in order of preference
_LITTER = ("__MACOSX", "lost+found")


def walk(
    top: Path,
    folder: str,
    *,
    hidden_files: bool = False,
    unreadable: list[str] | None = None,
    ancestors: frozenset[tuple[int, int]] = frozenset(),
) -> Iterator[tuple[str, list[str]]]:
    """Each folder with the names of its files. Links are followed, except in a loop; litter and stores are not.

    A folder that cannot be listed is an error, unless there is a list of `unreadable` ones to add it to.
    """
    status = os.stat(top / folder)
    if (status.st_dev, status.st_ino) in ancestors:
        return
    if unreadable is not None and not os.access(top / folder, os.R_OK | os.X_OK):
        unreadable.append(folder)
        return
    with os.scandir(top / folder) as listing:
        entries = [entry for entry in listing if entry.name not in _LITTER and not entry.name.startswith("._")]
    folders = {entry.name for entry in entries if (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())}
    names = sorted(
        entry.name for entry in entries if entry.name not in folders and (hidden_files or entry.name[0] != ".")
    )
    if "zarr.json" in names:
        return
    yield folder, names
    ancestors |= {(status.st_dev, status.st_ino)}
    for name in sorted(name for name in folders if name[0] != "."):
        yield from walk(top, under(folder, name), hidden_files=hidden_files, unreadable=unreadable, ancestors=ancestors)


def clips_by_stem(root: Path, folder: str, stems: Mapping[str, Sequence[str]]) -> list[Clip]:
    """For each clip id, the video that has one of its names, in any subfolder and with any extension."""
    files = defaultdict(list)
    for below, names in walk(root, folder) if (root / folder).is_dir() else ():
        for name in names:
            if suffix(name) in VIDEO_SUFFIXES:
                files[posixpath.splitext(name)[0]].append(under(below, name))
    clips = []
    for clip_id in sorted(stems, key=natural_key):
        found = next((files[stem] for stem in stems[clip_id] if stem in files), [])
        if len({os.path.realpath(root / file) for file in found}) > 1:
            clips.append(Clip(clip_id, (), problem=f"both {found[0]} and {found[1]} could be its video: keep one"))
        elif found:
            clips.append(Clip(clip_id, (found[0],)))
        else:
            clips.append(Clip(clip_id, (), problem=f"no video is named {' or '.join(stems[clip_id])}", missing=True))
    return clips
