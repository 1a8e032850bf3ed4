"""TGIF-QA. Its four tasks share one folder of GIFs."""

from pathlib import Path

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Clip, Dataset, Question, Split
from vqa_pipe.pipeline.datasets.context import ScanContext
from vqa_pipe.pipeline.datasets.layout import Listing, inside_root, require, under
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.tables import Row, UniqueIds, read_table

_OPTIONS = ("a1", "a2", "a3", "a4", "a5")  # numbered from 1, though `answer` counts from 0
_TASKS = {"action": _OPTIONS, "transition": _OPTIONS, "frameqa": (), "count": ()}
_TYPES = ("object", "number", "colour", "location")


def read(root: Path, manifest: Manifest, context: ScanContext) -> Dataset:
    folder = require(root, manifest.layout.questions)
    tables, unique, questions = Listing(folder), UniqueIds(), []
    for task, options in _TASKS.items():
        for part in ("Train", "Test"):
            origin = f"{part}_{task}_question.csv"
            if (name := tables.get(origin)) is None:
                continue
            for row in read_table(
                folder / name, ("gif_name", "question", *options, "answer", "vid_id"), manifest.encodings
            ):
                gif = inside_root(row, row.name("gif_name")).removesuffix(".gif")
                split: Split = "test" if part == "Test" else "val" if manifest.split.of(gif) == "val" else "train"
                questions.append(
                    Question(
                        id=unique(row, row.text("vid_id")),
                        clips=(gif,),
                        text=row.text("question"),
                        options=tuple(map(row.text, options)),
                        answer=_answer(row, task),
                        split=split,
                        task=task,
                        type=_TYPES[row.integer("type", below=len(_TYPES))] if task == "frameqa" else None,
                        origin=origin,
                        video_key=row.text("key", required=False) or None,
                    )
                )
    if not questions:
        require(root, f"{manifest.layout.questions}/Test_action_question.csv")
        raise InputError(f"{folder}: its tables hold no questions")
    gifs, prefix = Listing(root / manifest.layout.videos), manifest.layout.videos
    names = sorted({question.clips[0] for question in questions})
    clips = [Clip(gif, (under(prefix, gifs.get(f"{gif}.gif") or f"{gif}.gif"),)) for gif in names]
    training = {question.id for question in questions if question.split != "test"}
    return Dataset(clips, questions, split_by_us=training, test_is_fixed=True)


def _answer(row: Row, task: str) -> int | str:
    if task == "frameqa":
        return row.text("answer")
    return row.integer("answer", below=len(_TASKS[task]) or None)
