"""Anyone's own videos, with subtitles beside them or inside them, and an optional file of questions."""

import posixpath
import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import ClipError, InputError
from vqa_pipe.pipeline.core.records import Clip, Dataset
from vqa_pipe.pipeline.datasets.captions import read_cues
from vqa_pipe.pipeline.datasets.context import ScanContext
from vqa_pipe.pipeline.datasets.folder_questions import find_questions, read_questions
from vqa_pipe.pipeline.datasets.layout import folded, require, under
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.tracks import TrackReader, choose_language
from vqa_pipe.pipeline.datasets.videos import SUBTITLE_SUFFIXES, walk
from vqa_pipe.pipeline.media.names import ANIMATION_SUFFIXES, VIDEO_SUFFIXES, natural_key, suffix, videos_and_frames

_FILE_SUFFIXES = VIDEO_SUFFIXES | ANIMATION_SUFFIXES
# A language and its variants. yt-dlp adds the id of a named track, as in `en-Qx7Lm2Rt9Kp`.
_LANGUAGE_TAG = re.compile(r"([a-z]{2,12}([-_][a-z0-9]{2,8})*|[a-z]{2,3}-[\w-]{1,60})(\.(sdh|cc|hi|forced|default))*")


def read(root: Path, manifest: Manifest, context: ScanContext) -> Dataset:
    top, videos, subtitles = require(root, manifest.layout.videos), list[str](), list[str]()
    for folder, names in walk(top, "."):
        found, frames = videos_and_frames(top / folder, names)
        videos += [under(folder, name) for name in found]
        if len(frames) > 2 * len(found):  # fewer pictures than this are taken as the videos' thumbnails
            videos.append(folder)
        subtitles += [under(folder, name) for name in names if suffix(name) in SUBTITLE_SUFFIXES]
    videos = list(context.imported) if context.imported is not None and not videos else videos
    subtitle_folder = manifest.layout.videos
    if manifest.layout.subtitles and (context.needs_subtitles or (root / manifest.layout.subtitles).is_dir()):
        subtitle_folder = manifest.layout.subtitles
        walked = walk(require(root, subtitle_folder), ".")
        subtitles = [under(at, name) for at, names in walked for name in names if suffix(name) in SUBTITLE_SUFFIXES]
    paths = find_questions(root, manifest)
    dataset = read_questions(paths, top, videos, manifest, context.stored) if paths else Dataset()
    asked = {question.clips[0] for question in dataset.questions}
    if context.imported is not None:  # a feature file may be named for its video's stem
        videos = list({*videos} - {PurePosixPath(video).stem for video in asked} | asked)
    sidecars = _sidecars(root, subtitle_folder, videos, subtitles, dataset)
    clips = []
    for video in sorted({*videos, *asked}, key=natural_key):
        rate = manifest.frames_fps if suffix(video) not in _FILE_SUFFIXES else None
        clips.append(Clip(video, (under(manifest.layout.videos, video),), frames_fps=rate))
    tracks = TrackReader(root, [clip for clip in clips if not sidecars[clip.id]], manifest.subtitle_language, context)
    for clip in clips:
        try:
            if sidecars[clip.id]:
                clip = _with_sidecar(root, clip, sidecars[clip.id], manifest, dataset.notes)
            elif track := tracks.read(clip, dataset.notes):
                clip = replace(clip, cues=track.cues, track=track)
        except InputError as error:
            clip = replace(clip, subtitle_problem=str(error))
        dataset.clips.append(clip)
    if context.needs_subtitles:
        silent = sum(clip.cues is None and not clip.subtitle_problem for clip in dataset.clips)
        dataset.notes["clips with no subtitles, given one slot each"] = silent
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
                is_second_best = found[video] and suffix(file) == ".json"  # written subtitles beat a transcript
                if tag not in found[video].values() and not is_second_best:
                    found[video][path] = tag
    return found


def _is_transcript(path: Path) -> bool:
    """Whether it is Whisper's JSON. Other JSON files are often named for a video too."""
    with suppress(OSError), open(path, "rb") as file:
        data = file.read(limits.SUBTITLE_BYTES).replace(b"\0", b"")
        return b'"segments"' in data and b'"text"' in data
    return False


def _with_sidecar(root: Path, clip: Clip, files: dict[str, str], manifest: Manifest, notes: Counter[str]) -> Clip:
    language, video = manifest.subtitle_language, root / clip.sources[0]
    plain = [file for file, tag in files.items() if not tag and not language]
    path = root / (plain[0] if plain else choose_language(files, language))
    return replace(clip, cues=read_cues(path, manifest, notes, frame_rate=lambda: clip.frames_fps or _rate(video)))


def _rate(video: Path) -> float | None:
    from vqa_pipe.pipeline.media.container import open_container, video_streams

    with suppress(ClipError), open_container(str(video)) as container:
        return float(video_streams(container)[0].guessed_rate or 0)
    return None
