"""That the models learn what they are shown, and nothing that they are not."""

import csv

import av
import pytest

from tests.training.worlds import TINY, world_store
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.evaluation.evaluate import evaluate
from vqa_pipe.pipeline.training.train import train
from vqa_pipe.pipeline.workflows.demo import datasets, pictures, tour

MDAM = TINY["mdam"] | {"width": 32, "word_width": 32, "attention_layers": 1, "learning_rate": 0.002, "epochs": 8}
STA = TINY["sta"] | {"width": 32, "learning_rate": 0.02, "epochs": 10}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return world_store(tmp_path_factory.mktemp("large") / "s.zarr", 400)


@pytest.mark.parametrize(
    ("options", "variant", "learned"),
    [
        (MDAM, "full", {"frames", "captions"}),
        (MDAM, "frame-only", {"frames"}),
        (MDAM, "caption-only", {"captions"}),
        (MDAM, "blind", set()),
        (STA, "full", {"frames"}),
        (STA, "blind", set()),
        pytest.param(
            MDAM | {"device": "cuda", "precision": "auto"}, "full", {"frames", "captions"}, marks=pytest.mark.gpu
        ),
        pytest.param(STA | {"device": "cuda", "precision": "auto"}, "full", {"frames"}, marks=pytest.mark.gpu),
    ],
)
def test_a_variant_answers_the_questions_that_its_inputs_answer(large, tmp_path, options, variant, learned):
    train(large, out=tmp_path, variant=variant, dropout=0, **options)
    for kind, part in evaluate(tmp_path)["by_type"].items():
        assert part["accuracy"] > 0.9 if kind in learned else part["accuracy"] < 0.45, kind


def test_sta_learns_to_count_and_to_name(large, tmp_path):
    train(large, out=tmp_path, dropout=0, **STA | {"task": None, "epochs": 8})
    assert evaluate(tmp_path / "count")["mse"] < 0.2
    assert evaluate(tmp_path / "word")["accuracy"] > 0.9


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
