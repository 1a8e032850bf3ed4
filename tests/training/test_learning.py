"""That the models learn what they are shown, and nothing that they are not."""

import pytest

from tests.training.worlds import TINY, world_store
from vqa_pipe.pipeline.evaluation.evaluate import evaluate
from vqa_pipe.pipeline.training.train import train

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
