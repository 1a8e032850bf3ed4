"""Anyone's own videos, with subtitles beside them or inside them, and an optional file of questions."""

import posixpath
import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import ClipError, InputError
from vqa_pipe.pipeline.core.hashing import stamp
from vqa_pipe.pipeline.core.records import Clip, Dataset, Track
from vqa_pipe.pipeline.datasets.captions import read_cues, usable_cues
from vqa_pipe.pipeline.datasets.folder_questions import find_questions, read_questions
from vqa_pipe.pipeline.datasets.layout import folded, require, under
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.tracks import CONTAINERS, choose_language, read_track
from vqa_pipe.pipeline.datasets.videos import SUBTITLE_SUFFIXES, walk
from vqa_pipe.pipeline.media.names import ANIMATION_SUFFIXES, VIDEO_SUFFIXES, natural_key, suffix, videos_and_frames

_FILE_SUFFIXES = VIDEO_SUFFIXES | ANIMATION_SUFFIXES
# A language and its variants. yt-dlp adds the id of a named track, as in `en-Qx7Lm2Rt9Kp`.
_LANGUAGE_TAG = re.compile(r"([a-z]{2,12}([-_][a-z0-9]{2,8})*|[a-z]{2,3}-[\w-]{1,60})(\.(sdh|cc|hi|forced|default))*")


def read(root: Path, manifest: Manifest) -> Dataset:
    top, videos, subtitles = require(root, manifest.layout.videos), list[str](), list[str]()
    for folder, names in walk(top, "."):
        found, frames = videos_and_frames(top / folder, names)
        videos += [under(folder, name) for name in found]
        if len(frames) > 2 * len(found):  # fewer are the videos' thumbnails, and more may have a preview beside them
            videos.append(folder)
        subtitles += [under(folder, name) for name in names if suffix(name) in SUBTITLE_SUFFIXES]
    videos = list(manifest.imported) if manifest.imported is not None and not videos else videos
    with_captions, subtitle_folder = manifest.sampling == "midpoints", manifest.layout.videos
    if manifest.layout.subtitles and with_captions:
        subtitle_folder = manifest.layout.subtitles
        walked = walk(require(root, subtitle_folder), ".")
        subtitles = [under(at, name) for at, names in walked for name in names if suffix(name) in SUBTITLE_SUFFIXES]
    paths = find_questions(root, manifest)
    dataset = read_questions(paths, top, videos, manifest) if paths else Dataset()
    asked = {question.clips[0] for question in dataset.questions}
    if manifest.imported is not None:  # a feature file may be named for its video's stem
        videos = list({*videos} - {PurePosixPath(video).stem for video in asked} | asked)
    sidecars = _sidecars(root, subtitle_folder, videos, subtitles if with_captions else [], dataset)
    for video in sorted({*videos, *asked}, key=natural_key):
        rate = manifest.frames_fps if suffix(video) not in _FILE_SUFFIXES else None
        clip = Clip(video, (under(manifest.layout.videos, video),), frames_fps=rate)
        try:
            dataset.clips.append(
                _with_cues(root, clip, sidecars[video], manifest, dataset.notes) if with_captions else clip
            )
        except InputError as error:
            dataset.clips.append(Clip(video, clip.sources, problem=str(error)))
    return dataset


def _sidecars(
    root: Path, folder: str, videos: list[str], subtitles: list[str], dataset: Dataset
) -> defaultdict[str, dict[str, str]]:
    """For each video, its subtitle files under the root and their language tags. Of two formats, the preferred."""
    owners = defaultdict(list)
    for video in videos if subtitles else ():
        stem = posixpath.splitext(video)[0] if suffix(video) in _FILE_SUFFIXES else video
        for name in {folded(stem), folded(video)}:
            owners[name].append(video)
    found: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for file in sorted(subtitles, key=lambda file: SUBTITLE_SUFFIXES.index(suffix(file))):
        path, stem = under(folder, file), folded(posixpath.splitext(file)[0])
        name = stem
        while name not in owners and "." in posixpath.basename(name):
            name = name.rpartition(".")[0]
        tag = stem[len(name) + 1 :]
        is_named = name in owners and (not tag or _LANGUAGE_TAG.fullmatch(tag))
        if suffix(file) == ".json" and not (is_named and _is_transcript(root / path)):
            continue
        if not is_named:
            dataset.passed_over[path] = "it is named for no video"
        elif suffix(file) == ".sub" and (root / path).with_suffix(".idx").exists():
            dataset.passed_over[path] = "these subtitles are pictures"
        else:
            dataset.passed_over[path] = "another file has the subtitles that were chosen for its video"
            same_case = [video for video in owners[name] if file.startswith(video[: len(name)])]
            for video in same_case or owners[name]:
                is_second_best = found[video] and suffix(file) == ".json"  # what a model heard, beside what was written
                if tag not in found[video].values() and not is_second_best:
                    found[video][path] = tag
    return found


def _is_transcript(path: Path) -> bool:
    """Much else is saved as JSON under a video's name."""
    with suppress(OSError), open(path, "rb") as file:
        data = file.read(limits.SUBTITLE_BYTES).replace(b"\0", b"")
        return b'"segments"' in data and b'"text"' in data
    return False


def _with_cues(root: Path, clip: Clip, files: dict[str, str], manifest: Manifest, notes: Counter[str]) -> Clip:
    language, video = manifest.subtitle_language, root / clip.sources[0]
    if files:
        plain = [file for file, tag in files.items() if not tag and not language]
        path = root / (plain[0] if plain else choose_language(files, language))
        return replace(clip, cues=read_cues(path, manifest, notes, frame_rate=lambda: clip.frames_fps or _rate(video)))
    track = None
    if suffix(clip.id) in CONTAINERS and video.is_file():
        track, now = manifest.stored.get(clip.id), stamp([str(video)])
        if track is None or (track.stamp, track.language) != (now, language):
            subtitles = read_track(video, language)
            track = Track(now, language, usable_cues(subtitles, notes) if subtitles else None)
    cues = track.cues if track else None
    notes["clips with no subtitles, given one slot each"] += cues is None
    return replace(clip, cues=cues, track=track)


def _rate(video: Path) -> float | None:
    from vqa_pipe.pipeline.media.container import open_container, video_streams

    with suppress(ClipError), open_container(str(video)) as container:
        return float(video_streams(container)[0].guessed_rate or 0)
    return None
