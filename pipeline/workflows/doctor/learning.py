"""A few training steps of each model on a device, beside the same steps in fp32 on the CPU."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np
import torch
from torch import nn

from vqa_pipe.models.batch import MATCH_FLAGS, OWN_FLAGS, Batch
from vqa_pipe.models.layers import WordVectors
from vqa_pipe.models.spec import Recipe, Shapes
from vqa_pipe.pipeline.core.errors import Stopped, cause
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.training.examples import Example, Story, StoryCues, Words, collate
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.learner import Learner
from vqa_pipe.pipeline.training.recipe import MODELS, NAMED_MODELS, resolve_recipe

_QUESTIONS, _OPTIONS, _FEATURES, _WORDS, _STEPS = 16, 4, 64, 50, 6
_SETTINGS = {"task": "choice", "width": 64, "word_width": 32}
_MOST_DIFFERENCE = 0.05  # as a share of the first loss


class LearningCheck(TypedDict):
    model: str
    precision: str
    losses: list[float]
    cpu_losses: list[float]
    problem: str | None


def made_up_batch() -> tuple[Batch, np.ndarray]:
    """Random questions on stories of several lengths, with every input that a model may read, and their answers."""
    rng, examples = np.random.default_rng(0), []

    def sentences(count: int) -> Words:
        lengths = rng.integers(1, 7, count)
        flags = rng.integers(2, size=(lengths.sum(), OWN_FLAGS + MATCH_FLAGS), dtype=np.uint8)
        return Words(rng.integers(_WORDS, size=len(flags)), flags, lengths.tolist())

    for number in range(_QUESTIONS):
        if number % 2 == 0:
            captions, times = sentences(slots := 3 + number % 5), np.arange(slots, dtype=np.float32)
            frames = torch.from_numpy(rng.standard_normal((slots, _FEATURES)).astype(np.float16))
            story = Story(slots, frames, captions, times, StoryCues(captions, times, captions.ids, []))
        question = Question(id=str(number), clips=(str(number // 2),), text="", split="train", task="choice")
        matches, overlaps = captions.flags[:, OWN_FLAGS:], rng.random((1 + _OPTIONS, slots, 2))
        examples.append(
            Example(question, sentences(1), sentences(_OPTIONS), matches, story, (question.clips, None), overlaps)
        )
    return collate(examples)[0], rng.integers(_OPTIONS, size=_QUESTIONS)


def small_model(name: str) -> tuple[nn.Module, Recipe]:
    """It suits `made_up_batch`. Dropout and noise are off, since two devices draw different random numbers."""
    recipe = resolve_recipe({}, name, "default", _SETTINGS)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        words = WordVectors(_WORDS, torch.empty(0, recipe.word_width))
        model = MODELS[name].build(recipe, Shapes(_FEATURES, "choice", 0), words)
    for module in model.modules():
        module.training = isinstance(module, nn.LSTM)  # cuDNN gives no gradients otherwise
    return model, recipe


def check_learning(device: str) -> Iterator[LearningCheck]:
    hardware, exact = Hardware.choose(device, cache_gb=0), Hardware.choose("cpu", "fp32")
    for name in (name for name in NAMED_MODELS if MODELS[name].learns):
        expected, losses = _losses(name, exact), []
        try:
            losses = _losses(name, hardware)
            problem = None if losses[-1] < losses[0] else "its loss does not fall"
            if not np.allclose(losses, expected, 0, _MOST_DIFFERENCE * expected[0]):
                problem = "its losses are not those of fp32 on the CPU; train with --precision fp32"
        except (RuntimeError, Stopped) as error:
            problem = cause(error)
        finite = np.nan_to_num(losses).tolist()  # JSON has no NaN
        yield LearningCheck(
            model=name, precision=hardware.precision, losses=finite, cpu_losses=expected, problem=problem
        )


def _losses(name: str, hardware: Hardware) -> list[float]:
    (model, recipe), (batch, answers) = small_model(name), made_up_batch()
    with hardware.running():
        learner, batch = Learner(model, recipe, hardware), batch.to(hardware.device)
        # A scaler skips steps until it has come down from its first, high scale.
        learner.scaler = torch.GradScaler(hardware.device.type, 256, enabled=learner.scaler.is_enabled())
        return [float(learner.step(batch, answers, "cross-entropy")) for _ in range(_STEPS)]
