"""PororoQA. A clip is an episode; its scene k is `k.gif` with line k of `subtitles.txt`."""

import re
from pathlib import Path

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Clip, Dataset, Question
from vqa_pipe.pipeline.datasets.captions import read_subtitle_text
from vqa_pipe.pipeline.datasets.context import ScanContext
from vqa_pipe.pipeline.datasets.layout import Listing, inside_root, require, under
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.tables import UniqueIds, read_json
from vqa_pipe.pipeline.media.names import natural_key
from vqa_pipe.pipeline.text.subtitles import strip_markup

_OPTIONS = 5


def read(root: Path, manifest: Manifest, context: ScanContext) -> Dataset:
    questions, unique = [], UniqueIds()
    for row in read_json(require(root, manifest.layout.questions), manifest.encodings):
        episode = inside_root(row, row.name("video_name").rstrip(","))  # ten of the published names end in a comma
        questions.append(
            Question(
                id=unique(row, row.text("qid")),
                clips=(episode,),
                text=row.text("question"),
                options=tuple(row.text(f"answer{index}") for index in range(_OPTIONS)),
                answer=row.integer("correct_idx", below=_OPTIONS),
                split=manifest.split.of(episode),
                task="pororoqa",
                origin=manifest.layout.questions,
            )
        )
    if not questions:
        raise InputError(f"{root / manifest.layout.questions} holds no questions")
    on_disk = require(root, manifest.layout.videos).glob("[!._]*/[!.]*_ep*/")
    volumes = {question.clips[0]: question.clips[0].rpartition("_ep")[0] for question in questions}
    volumes |= {folder.name: folder.parent.name for folder in on_disk}
    folders = {
        episode: under(manifest.layout.videos, f"{volume or '.'}/{episode}") for episode, volume in volumes.items()
    }
    clips = [_episode(root, name, folders[name], manifest, context) for name in sorted(folders, key=natural_key)]
    return Dataset(clips, questions, split_by_us={question.id for question in questions})


def _episode(root: Path, episode: str, folder: str, manifest: Manifest, context: ScanContext) -> Clip:
    listing = Listing(root / folder)
    scenes = {
        int(match[1]): name for name in listing.names if (match := re.fullmatch(r"([0-9]{1,6})\.gif", name, re.I))
    }
    subtitles = listing.get("subtitles.txt")
    imported = not scenes and context.imported is not None  # then the features' rows count the scenes
    if not (scenes or imported) or subtitles is None:
        absent = folder if not listing.names else f"{folder}/{'subtitles.txt' if scenes or imported else '1.gif'}"
        return Clip(episode, (), problem=f"{absent} is missing", missing=True)
    if 0 in scenes:
        return Clip(episode, (), problem=f"{folder} has a {scenes[0]}, but scenes are numbered from 1")
    if gaps := sorted(set(range(1, max(scenes, default=0))) - scenes.keys()):
        return Clip(episode, (), problem=f"scene {folder}/{gaps[0]}.gif is missing", missing=True)
    try:
        text = read_subtitle_text(root / folder / subtitles, manifest)
    except InputError as error:
        return Clip(episode, (), problem=str(error))
    lines = text.removesuffix("\n").split("\n")
    while not imported and len(lines) > len(scenes) and not lines[-1].strip():
        lines.pop()  # blank lines past the last scene
    if not imported and len(lines) != len(scenes):
        problem = (
            f"{folder}/{subtitles} has {len(lines)} lines for {len(scenes)} scenes: each needs one line and one GIF"
        )
        return Clip(episode, (), problem=problem, missing=len(lines) > len(scenes))
    if max(map(len, lines)) > limits.SENTENCE_CHARACTERS:
        return Clip(
            episode, (), problem=f"{folder}/{subtitles} has a line of over {limits.SENTENCE_CHARACTERS:,} characters"
        )
    sources = tuple(f"{folder}/{scenes[number]}" for number in sorted(scenes)) or (f"{folder}/{subtitles}",)
    return Clip(episode, sources, scene_captions=tuple(map(strip_markup, lines)))
