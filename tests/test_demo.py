import csv

import av
import pytest

from vqa_pipe.pipeline import InputError
from vqa_pipe.pipeline.workflows.demo import datasets, pictures, tour


def test_the_demos_answers_are_true_of_its_videos(tmp_path):
    """A ring is the one shape with the ground at its centre."""
    datasets.render(tmp_path, datasets.short_clip, {"train": 15, "test": 15})
    with open(tmp_path / "questions.csv") as file:
        rows = list(csv.DictReader(file))
    for colour, first, last, count in zip(*[iter(rows)] * 4, strict=True):
        with av.open(str(tmp_path / count["video"])) as video:
            images = [frame.to_image() for frame in video.decode()]
        shapes = [image for image in images if image.getpixel((0, 0)) != pictures.FLASH]
        assert (len(images), len(images) - len(shapes)) == (datasets.FRAMES, int(count["answer"]))
        assert pictures.COLOURS[colour["a" + colour["answer"]]] in [rgb for _, rgb in shapes[0].getcolors()]
        for row, image in ((first, shapes[0]), (last, shapes[-1])):
            left, top, right, bottom = image.point(lambda value: value > 48).getbbox()
            hollow = image.getpixel(((left + right) // 2, (top + bottom) // 2)) == pictures.GROUND
            assert hollow == (row["a" + row["answer"]] == "ring")


def test_the_demo_leaves_a_users_folder_alone(tmp_path):
    (tmp_path / "clips").mkdir()
    with pytest.raises(InputError, match="is not the demo's"):
        tour.demo(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["clips"]
