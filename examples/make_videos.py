"""Draw the tutorial's videos and write their questions: python make_videos.py FOLDER"""

import csv
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS, SHAPES = ["red", "green", "blue"], {"triangle": 3, "square": 4, "circle": 40}


def main(folder: Path) -> None:
    folder.mkdir()
    rng, rows = random.Random(0), [["video", "question", "A", "B", "C", "answer"]]
    for number in range(150):
        colour, shape = rng.choice(COLOURS), rng.choice(list(SHAPES))
        x, y, radius = rng.uniform(40, 56), rng.uniform(44, 84), rng.uniform(20, 30)
        frames = [Image.new("RGB", (128, 128), "white") for _ in range(8)]
        for step, frame in enumerate(frames):
            ImageDraw.Draw(frame).regular_polygon((x + 4 * step, y, radius), SHAPES[shape], fill=colour)
        frames[0].save(folder / f"{number}.gif", save_all=True, append_images=frames[1:], duration=200)
        rows.append([f"{number}.gif", "What colour is the shape?", *COLOURS, colour])
        rows.append([f"{number}.gif", "Which shape moves?", *SHAPES, shape])
    with open(folder / "questions.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
