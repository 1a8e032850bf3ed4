"""Datasets cut from footage. Each clip has its own source, start, colour and moving crop: no two frames are alike."""

import json
import os
import random
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench
from benchmarks.media import write_srt
from vqa_pipe.pipeline.media.synthetic import write_clip

Cut = Callable[[], None]  # it writes one clip


def _cut(bench: Bench, draw: random.Random, path: Path, frames: int, rate: int, size: tuple[int, int]) -> Cut:
    source = "testsrc2=size=640x360"
    if bench.footage:
        source = f"movie='{draw.choice(bench.footage)}':loop=0,setpts=N/25/TB"
    pan = f"crop=iw*0.8:ih*0.8:iw*0.1*(1+sin(n/{draw.uniform(5, 9):.3f})):ih*0.1*(1+cos(n/{draw.uniform(9, 17):.3f}))"
    graph = f"{source},trim=start={draw.uniform(0, 2):.2f},setpts=PTS-STARTPTS,fps={rate},{pan}"
    graph += f",hue=h={draw.uniform(-40, 40):.1f}+n/9,scale={size[0]}:{size[1]},setsar=1"
    path.parent.mkdir(parents=True, exist_ok=True)  # subtitles are written beside it before it is made
    return partial(write_clip, path, graph, frames, rate)


def _gifs(bench: Bench, draw: random.Random, root: Path, count: int, shortest: int) -> Iterator[Cut]:
    for number in range(bench.count(count)):
        yield _cut(
            bench,
            draw,
            root / f"{number}.gif",
            draw.randint(shortest, 100),
            12,
            draw.choice([(250, 140), (400, 224), (500, 280)]),
        )


def _episodes(bench: Bench, draw: random.Random, root: Path) -> Iterator[Cut]:
    questions = []
    for number in range(bench.count(4)):
        folder, scenes = root / f"Scenes_Dialogues/Show/Show_ep{number}", draw.randint(50, 90)
        for scene in range(scenes):
            yield _cut(bench, draw, folder / f"{scene + 1}.gif", draw.randint(8, 30), 8, (320, 240))
        (folder / "subtitles.txt").write_text("".join(f"line {scene} of the episode\n" for scene in range(scenes)))
        options = {f"answer{index}": "an option" for index in range(5)}
        questions.append({"qid": number, "question": "what?", "correct_idx": 0, "video_name": folder.name, **options})
    (root / "qa.json").write_text(json.dumps({"PororoQA": questions}))


def _films(bench: Bench, draw: random.Random, root: Path, kinds: int = 2) -> Iterator[Cut]:
    for number in range(bench.count(2)):
        seconds, size = [(180, (1280, 720)), (120, (1920, 1080))][number % kinds]
        yield _cut(bench, draw, root / f"{number}.mp4", 24 * seconds, 24, size)
        starts = [start + draw.random() for start in range(0, seconds - 3, 3)]
        write_srt(
            root / f"{number}.srt", [(start, start + draw.uniform(1, 2), "a line of the film") for start in starts]
        )


def _alike(
    bench: Bench, draw: random.Random, root: Path, name: str, count: int, frames: int, size: tuple[int, int]
) -> Iterator[Cut]:
    for number in range(bench.count(count)):
        yield _cut(bench, draw, root / name.format(number), frames, 12 if name.endswith(".gif") else 24, size)


def _short(bench: Bench, draw: random.Random, root: Path) -> Iterator[Cut]:
    yield _cut(bench, draw, root / "0.mp4", 120, 24, (640, 360))


MAKERS: dict[str, Callable[[Bench, random.Random, Path], Iterator[Cut]]] = {
    "gifs": partial(_gifs, count=24, shortest=37),  # so that none of the 36 steps repeats a frame
    "tgif": partial(_gifs, count=200, shortest=10),
    "episodes": _episodes,
    "films": _films,
    "films-720p": partial(_films, kinds=1),
    "wide-gifs": partial(_alike, name="{}.gif", count=48, frames=48, size=(500, 282)),
    "clips": partial(_alike, name="{}.mp4", count=24, frames=72, size=(1280, 720)),
    "jpegs": partial(_alike, name="{}/%04d.jpg", count=24, frames=72, size=(1280, 720)),
    "short": _short,
}


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """A folder that is made once."""
    if not path.exists():
        unfinished = path.with_name(f"{path.name}.partial")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        make(unfinished)
        unfinished.rename(path)
    return path


def workload(bench: Bench, name: str) -> Path:
    path = bench.work / f"{name}-{'footage' if bench.footage else 'pattern'}-x{bench.scale:g}-seed{bench.seed}"

    def make(root: Path) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda cut: cut(), MAKERS[name](bench, random.Random(f"{name}{bench.seed}"), root)))

    return cached(path, make)
