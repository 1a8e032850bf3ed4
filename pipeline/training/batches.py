"""Which questions share a batch, and reading batches ahead of the model."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from vqa_pipe.models.batch import Batch
from vqa_pipe.pipeline.core.context import task_context
from vqa_pipe.pipeline.core.devices import start_thread
from vqa_pipe.pipeline.core.errors import Stopped, cause
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.training.dataset import QuestionDataset, collate

_AHEAD = 4  # batches, each in a thread of its own, which hides a slow disk or an object store


def _by_story(questions: Sequence[Question], order: Sequence[int]) -> list[list[int]]:
    stories = defaultdict(list)
    for index in order:
        stories[questions[index].clips].append(index)
    return list(stories.values())


def _cut(indices: list[int], size: int) -> list[list[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def story_batches(questions: Sequence[Question], batch_size: int) -> list[list[int]]:
    """Story by story, so that each story is read and encoded as seldom as can be."""
    return _cut([index for story in _by_story(questions, range(len(questions))) for index in story], batch_size)


def shuffled_batches(
    questions: Sequence[Question], batch_size: int, group_size: int, rng: np.random.Generator
) -> list[list[int]]:
    """Every question once, in random groups of up to `group_size` that share a story."""
    stories = _by_story(questions, rng.permutation(len(questions)).tolist())
    groups = [group for story in stories for group in _cut(story, group_size)]
    groups = [groups[index] for index in rng.permutation(len(groups))]
    groups.sort(key=lambda group: len(group) < group_size)  # a short group would make the next ones straddle batches
    batches = _cut([index for group in groups for index in group], batch_size)
    return [batches[index] for index in rng.permutation(len(batches))]


def load(dataset: QuestionDataset, batches: Sequence[list[int]]) -> Iterator[tuple[Batch, list[int]]]:
    """Each batch on the dataset's device, with its questions' indices."""

    def read(indices: list[int]) -> tuple[Batch, list[int]]:
        try:
            return collate(dataset.__getitems__(indices))[0].to(dataset.device), indices
        except OSError as error:
            raise Stopped(f"cannot read {dataset.store.url}: {cause(error)}. The same command goes on") from None

    with ThreadPoolExecutor(_AHEAD, "load", start_thread, (dataset.device,)) as pool:
        waiting = (pool.submit(read, indices) for indices in batches)
        ahead = deque(islice(waiting, _AHEAD))
        while ahead:
            task_context().stop_if_unwanted()
            ready = ahead.popleft().result()
            ahead.extend(islice(waiting, 1))
            yield ready
