"""Anyone's own videos, with subtitles beside them or inside them, and an optional file of questions."""

import posixpath
import re
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath

from vqa_pipe.pipeline.datasets.captions import read_cues, usable_cues
from vqa_pipe.pipeline.datasets.folder_questions import find_questions, read_questions
from vqa_pipe.pipeline.datasets.layout import folded, require, under
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.videos import SUBTITLE_SUFFIXES, VIDEO_SUFFIXES, suffix, walk
from vqa_pipe.pipeline.errors import InputError
from vqa_pipe.pipeline.records import Clip, Cue, Dataset
from vqa_pipe.pipeline.text.subtitles import parse_subtitles
from vqa_pipe.pipeline.text.tracks import CONTAINERS, choose_language, read_track
from vqa_pipe.pipeline.video.images import natural_key, numbered_images

_LANGUAGE_TAG = re.compile(r"([a-z]{2,12}([-_][a-z0-9]{2,8})*)(\.(sdh|cc|hi|forced|default))*")


def read(root: Path, manifest: Manifest) -> Dataset:
    top, videos, subtitles = require(root, manifest.layout.videos), [], []
    for folder, names in walk(top, "."):
        files = [under(folder, name) for name in names]
        found = [file for file in files if suffix(file) in VIDEO_SUFFIXES]
        videos += found or ([folder] if numbered_images(names) else [])
        subtitles += [file for file in files if suffix(file) in SUBTITLE_SUFFIXES]
    videos = list(manifest.imported) if manifest.imported is not None and not videos else videos
    subtitle_top = top
    if manifest.layout.subtitles and manifest.sampling == "midpoints":
        subtitle_top = require(root, manifest.layout.subtitles)
        walked = walk(subtitle_top, ".")
        subtitles = [
            under(folder, name) for folder, names in walked for name in names if suffix(name) in SUBTITLE_SUFFIXES
        ]
    path = find_questions(root, manifest)
    dataset = read_questions(path, top, videos, manifest) if path else Dataset()
    asked = {question.clips[0] for question in dataset.questions}
    if manifest.imported is not None:  # a feature file may be named for its video's stem
        videos = list({*videos} - {PurePosixPath(video).stem for video in asked} | asked)
    sidecars = _sidecars(videos, subtitles, dataset.notes) if manifest.sampling == "midpoints" else None
    for video in sorted({*videos, *asked}, key=natural_key):
        sources = (under(manifest.layout.videos, video),)
        rate = manifest.frames_fps if suffix(video) not in VIDEO_SUFFIXES else None
        try:
            cues = (
                None if sidecars is None else _cues(top / video, subtitle_top, sidecars[video], manifest, dataset.notes)
            )
            dataset.clips.append(Clip(video, sources, cues, frames_fps=rate))
        except InputError as error:
            dataset.clips.append(Clip(video, sources, problem=str(error)))
    return dataset


def _sidecars(videos: list[str], subtitles: list[str], notes: Counter[str]) -> defaultdict[str, dict[str, str]]:
    """For each video, its subtitle files and their language tags. Of two formats with one name, the preferred."""
    owners = defaultdict(list)
    for video in videos:
        stem = posixpath.splitext(video)[0] if suffix(video) in VIDEO_SUFFIXES else video
        for name in {folded(stem), folded(video)}:
            owners[name].append(video)
    found: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for file in sorted(subtitles, key=lambda file: SUBTITLE_SUFFIXES.index(suffix(file))):
        stem = name = folded(posixpath.splitext(file)[0])
        while name not in owners and "." in posixpath.basename(name):
            name = name.rpartition(".")[0]
        tag = stem[len(name) + 1 :]
        if name not in owners or (tag and not _LANGUAGE_TAG.fullmatch(tag)):
            notes["subtitle files that are named for no video"] += 1
            continue
        same_case = [video for video in owners[name] if file.startswith(video[: len(name)])]
        for video in same_case or owners[name]:
            if tag not in found[video].values():
                found[video][file] = tag
    return found


def _cues(
    video: Path, top: Path, files: dict[str, str], manifest: Manifest, notes: Counter[str]
) -> tuple[Cue, ...] | None:
    language = manifest.subtitle_language
    if files:
        plain = [file for file, tag in files.items() if not tag and not language]
        return read_cues(top / (plain[0] if plain else choose_language(files, language)), manifest, notes)
    if video.suffix.lower() in CONTAINERS and (text := read_track(video, language)) is not None:
        return usable_cues(parse_subtitles(text, f"the subtitle track of {video}"), notes)
    notes["clips with no subtitles, given one slot each"] += 1
    return None
