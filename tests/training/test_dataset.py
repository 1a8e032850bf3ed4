import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.utils.data import DataLoader

from benchmarks.stores import build_store
from tests.training.worlds import TINY, world_store, write_vectors
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.training.answerer import Answerer
from vqa_pipe.pipeline.training.batches import shuffled_batches, story_batches
from vqa_pipe.pipeline.training.dataset import QuestionDataset, collate, story_spans
from vqa_pipe.pipeline.training.tasks import load_task
from vqa_pipe.pipeline.training.train import train


def sentences(dataset, ids, lengths):
    words = ["<unknown>", *dataset.vocabulary.learned, *dataset.vocabulary.pretrained]
    return [" ".join(words[i] for i in part) for part in np.split(np.asarray(ids), np.cumsum(list(lengths))[:-1])]


@pytest.fixture
def two_clips(tmp_path):
    features = {"a": np.arange(3.0)[:, None] * [1, 1], "b": np.arange(3.0, 5)[:, None] * [1, 1]}
    captions = {"a": ["zero", "one cat", ""], "b": ["three", "the cat"]}
    common = {"clips": ("a", "b"), "task": "t", "answer": 0}
    questions = [
        Question(id="1", text="the cat", options=("three", "", "one"), split="train", **common),
        Question(id="2", text="zero", options=("cat", "one"), split="train", **common),
        Question(id="3", text="Zero zebra", options=("cat", "one"), split="val", **common),
    ]
    return build_store(tmp_path / "s.zarr", features, questions, captions)


@pytest.mark.parametrize(
    ("mode", "frames", "captions", "unigrams"),
    [
        ("all", [0, 1, 2, 3, 4], ["zero", "one cat", "", "three", "the cat"], [0, 0, 1, 0, 1, 1]),
        ("merge", [0.5, 3], ["zero one cat", "three the cat"], [0, 0, 1, 0, 1, 1]),
        ("even", [1, 3], ["one cat", "three"], [0, 1, 0]),
        ("first", [0, 1], ["zero", "one cat"], [0, 0, 1]),
    ],
)
def test_a_story_of_joined_clips_is_cut_to_length(two_clips, mode, frames, captions, unigrams):
    dataset = QuestionDataset(two_clips, story=mode, story_length=2)
    example = dataset[0]
    assert example.story.frames[:, 0].tolist() == frames
    assert sentences(dataset, example.story.captions.ids, example.story.captions.lengths) == captions
    assert example.matches[:, 0].tolist() == unigrams


def test_a_batch_holds_a_story_once_and_its_match_flags_for_each_question(two_clips):
    dataset = QuestionDataset(two_clips)
    [(batch, questions)] = DataLoader(pickle.loads(pickle.dumps(dataset)), batch_size=2, collate_fn=collate)
    assert [question.id for question in questions] == ["1", "2"]
    assert (batch.story.tolist(), batch.slots.lengths.tolist(), batch.choices.lengths.tolist()) == ([0, 0], [5], [3, 2])
    assert batch.matches.T.tolist() == [[0, 0, 1, 0, 1, 1, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0]]
    options = sentences(dataset, batch.options.ids, batch.options.words.lengths)
    assert options == ["three", "<unknown>", "one", "cat", "one"]


def test_words_outside_training_share_one_id(two_clips):
    dataset = QuestionDataset(two_clips, "val")
    assert sentences(dataset, dataset[0].text.ids, [2]) == ["zero <unknown>"]
    assert dataset[0].text.flags[:, 0].tolist() == [1, 0]


def test_pretrained_vectors_stay_frozen_and_the_rest_are_learned(tmp_path):
    vectors = write_vectors(tmp_path / "glove.txt", ["red", "key", "the"])
    store = world_store(tmp_path / "s.zarr", word_vectors=tmp_path / "glove.txt")
    train(store, out=tmp_path / "run", **TINY["mdam"])
    answerer = Answerer.load(tmp_path / "run/best.safetensors")
    untrained = Answerer.create(store, load_task(store, "choice"), answerer.recipe)
    ids = torch.from_numpy(answerer.metadata.vocabulary.ids(["red", "Key", "green"]))
    np.testing.assert_allclose(answerer.words(ids)[:2].detach(), [vectors["red"], vectors["key"]], atol=1e-6)
    assert not torch.equal(answerer.words(ids)[2], untrained.words(ids)[2])


def test_the_cache_keeps_within_its_size_and_changes_nothing(store, monkeypatch):
    plain, cached = (QuestionDataset(store, task="count", cache_bytes=size) for size in (0, 500))
    expected = [example.story.frames for example in plain]
    list(cached)
    read, clip = [], store.clip
    monkeypatch.setattr(store, "clip", lambda name, stream: read.append(name) or clip(name, stream))
    torch.testing.assert_close([example.story.frames for example in cached], expected, atol=0, rtol=0)
    kept = sum(frames.nbytes for frames, q in zip(expected, cached.questions, strict=True) if q.clips[0] not in read)
    assert 500 - max(frames.nbytes for frames in expected) < kept <= 500


def test_merging_covers_every_slot_once_in_runs_as_equal_as_can_be():
    for slots in range(1, 60):
        for length in (1, 2, 7, 20):
            runs = [range(slots)[span] for span in story_spans(slots, "merge", length)]
            assert [slot for run in runs for slot in run] == list(range(slots))
            assert len(runs) == min(slots, length)
            assert max(map(len, runs)) - min(map(len, runs)) <= 1


def asked_of(sizes):
    questions = [
        Question(id="", clips=(str(story),), text="", split="train", task="")
        for story, size in enumerate(sizes)
        for _ in range(size)
    ]
    return random.Random(0).sample(questions, len(questions))


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_holds_every_question_once(seed):
    rng = random.Random(seed)
    questions, size = asked_of([rng.randint(1, 30) for _ in range(rng.randint(1, 9))]), rng.randint(1, 20)
    shuffled = shuffled_batches(questions, size, rng.randint(1, 25), np.random.default_rng(seed))
    for batches in (shuffled, story_batches(questions, size)):
        assert sorted(index for batch in batches for index in batch) == list(range(len(questions)))
        assert sum(len(batch) != size for batch in batches) <= 1


def test_grouping_puts_few_stories_in_a_batch():
    questions = asked_of(range(40, 80))

    def usual_stories(group_size):
        batches = shuffled_batches(questions, 16, group_size, np.random.default_rng(0))
        return Counter(len({questions[index].clips for index in batch}) for batch in batches).most_common(1)[0][0]

    assert (usual_stories(8), usual_stories(4)) == (2, 4)
    assert usual_stories(1) > 10


def test_without_validation_a_tenth_of_the_training_clips_is_held_out(tmp_path):
    store = world_store(tmp_path / "s.zarr", 30, lambda questions: [replace(q, split="train") for q in questions])
    task = load_task(store, "choice")
    clips = {split: {question.clips for question in questions} for split, questions in task.questions.items()}
    assert task.held_out
    assert (len(clips["train"]), len(clips["val"]), clips["train"] & clips["val"]) == (27, 3, set())


def test_a_task_of_two_kinds_is_refused(tmp_path):
    store = world_store(tmp_path / "s.zarr", 5, lambda questions: [replace(q, task="all") for q in questions])
    with pytest.raises(InputError, match="task all mixes kinds"):
        load_task(store)
