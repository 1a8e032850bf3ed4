"""Two `folder` datasets whose questions cannot be answered without the video.

Every answer is drawn at random, so the text leaks nothing. Each split has poses of its own, so no figure of a held-out
clip is one that training saw.
"""

import csv
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from vqa_pipe.pipeline.workflows.demo.pictures import COLOURS, FLASH, GROUND, SHAPES, Figure, draw, write_video

QuestionCells = dict[str, object]
Maker = Callable[[Path, random.Random, Sequence[int]], list[QuestionCells]]

FRAMES = 12  # of a short clip
_POSES = {"train": range(12), "val": range(12, 14), "test": range(14, 17)}
_THINGS = ("key", "map", "hat", "book", "lamp")
_PLACES = ("kitchen", "garden", "cellar", "attic", "garage")
_NEWS = ("I left the {} in the {}.", "The {} is in the {}.", "She put the {} in the {}.")
_SMALL_TALK = ("What a long day.", "Shall we go?", "It may rain later.", "Wait for me!", "I hear music.")
_SCENE_SECONDS = 2


def _choice(rng: random.Random, kind: str, question: str, right: str, among: Sequence[str]) -> QuestionCells:
    options = rng.sample(among, len(among))
    return {"question": question, "answer": options.index(right), "task": "choice", "type": kind} | {
        f"a{number}": option for number, option in enumerate(options)
    }


def story(video: Path, rng: random.Random, poses: Sequence[int]) -> list[QuestionCells]:
    """Four to six subtitled scenes. One shows a figure, and two others say where something is."""
    scenes = rng.randint(4, 6)
    figure = Figure(rng.choice(SHAPES), rng.choice(list(COLOURS)), rng.choice(poses))
    images = rng.sample([draw(figure), *[draw(GROUND)] * (scenes - 1)], scenes)
    write_video(video, [image for image in images for _ in range(_SCENE_SECONDS)], rate=1)

    whereabouts = list(zip(rng.sample(_THINGS, 2), rng.sample(_PLACES, 2), strict=True))
    lines = [rng.choice(_NEWS).format(*pair) for pair in whereabouts] + rng.sample(_SMALL_TALK, scenes - 2)
    cues = [
        f"{k + 1}\n00:00:{k * _SCENE_SECONDS:02},100 --> 00:00:{(k + 1) * _SCENE_SECONDS - 1:02},900\n{line}\n"
        for k, line in enumerate(rng.sample(lines, scenes))
    ]
    video.with_suffix(".srt").write_text("\n".join(cues))
    return [
        _choice(rng, "frames", "Which shape appears?", figure.shape, SHAPES),
        _choice(rng, "frames", "What colour is the shape?", figure.colour, list(COLOURS)),
        *(_choice(rng, "captions", f"Where is the {thing}?", place, _PLACES) for thing, place in whereabouts),
    ]


def short_clip(video: Path, rng: random.Random, poses: Sequence[int]) -> list[QuestionCells]:
    """Three shapes of one colour in turn, while the light flashes one to five times."""
    colour, shapes, flashes = rng.choice(list(COLOURS)), rng.sample(SHAPES, 3), rng.randint(1, 5)
    figures = [Figure(shape, colour, rng.choice(poses)) for shape in shapes]
    lit = rng.sample(range(1, FRAMES, 2), flashes)
    write_video(video, [draw(FLASH if k in lit else figures[3 * k // FRAMES]) for k in range(FRAMES)], rate=4)
    return [
        _choice(rng, "frames", "What colour are the shapes?", colour, list(COLOURS)),
        _choice(rng, "order", "Which shape comes first?", shapes[0], SHAPES),
        _choice(rng, "order", "Which shape comes last?", shapes[-1], SHAPES),
        {"question": "How many times does the light flash?", "answer": flashes, "task": "count"},
    ]


def render(root: Path, make: Maker, clips: dict[str, int]) -> None:
    """Videos and their `questions.csv`; `clips` says how many for each split."""
    rows = []
    for split, count in clips.items():
        (root / split).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            name = f"{split}/{number:03}.mkv"
            made = make(root / name, random.Random(name), _POSES[split])
            rows += [{"video": name, "split": split} | row for row in made]
    with open(root / "questions.csv", "w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
