"""The transformer, `similarity`, and the spans of questions."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from PIL import Image

from benchmarks.media import make_video, write_srt
from tests.media import reference_frames
from tests.reference import run
from tests.saved_models import save_clip
from tests.text.test_sentences import MINILM
from tests.training.worlds import SMALL, TINY, world_store
from vqa_pipe.models.transformer import Course
from vqa_pipe.pipeline import (
    InputError,
    QuestionDataset,
    ask,
    collate,
    evaluate,
    extract,
    open_store,
    predict,
    train,
    write_report,
)
from vqa_pipe.pipeline.training.answerer import Answerer
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.recipe import resolve_recipe
from vqa_pipe.pipeline.training.tasks import load_task

CUES = [(0.2, 0.8, "First words."), (2.2, 2.8, "Then the door."), (3.2, 3.8, "Last words.")]
SPANS = [(None, None), (1.0, 3.0), (3.0, None), (None, 0.9), (1.3, 1.4), (50, 60)]


@pytest.mark.slow
def test_at_its_defaults_it_learns_every_kind_of_answer_from_each_input(tmp_path):
    store = world_store(tmp_path / "s", clips=300)
    train(store, model="transformer", out=tmp_path / "run", device="cpu")
    results = {each["task"]: each for each in evaluate(tmp_path / "run")["runs"]}
    assert results["count"]["mse"] < 0.1 and results["word"]["accuracy"] > 0.95
    assert all(part["score"] > 0.95 for part in results["choice"]["by_type"].values())


@torch.no_grad()
def test_a_score_depends_on_its_own_option_and_story_alone(store):
    recipe = resolve_recipe({}, "transformer", "default", {"task": "choice"})
    answerer = Answerer.create(store, task := load_task(store, "choice"), recipe)
    dataset = answerer.dataset(store, task.labelled("test"), Hardware.choose("cpu"))
    examples = dataset.__getitems__(range(len(dataset)))
    together = answerer.model.eval()(collate(examples)[0]).scores
    for example, scores in zip(examples, together, strict=True):
        option = random.Random(example.question.id).randrange(4)
        words = example.options._replace(
            ids=example.options.ids[[option]], flags=example.options.flags[[option]], lengths=[1]
        )
        alone = type(example)(**vars(example) | {"options": words, "overlaps": example.overlaps[[0, 1 + option]]})
        assert answerer.model(collate([alone])[0]).scores.item() == pytest.approx(scores[option].item(), abs=1e-4)


def scripted(shifts, noise=0.1):
    """Stories of 24 slots in which the same six things happen, each story earlier or later by its shift."""
    times = torch.linspace(0, 1, 24)[:, None] - torch.linspace(0.25, 0.75, 6) - shifts[:, None, None]
    return (-((times / 0.06) ** 2)).exp() + noise * torch.randn_like(times)


def followed(course, stories):
    frames = course(stories)
    return course.follow(frames - frames.mean(1, keepdim=True), torch.linspace(0, 1, 24).expand(len(stories), -1))


def test_stories_that_follow_one_script_are_brought_into_step_and_others_stay():
    torch.manual_seed(0)
    course, new = Course(6), scripted(torch.tensor([-0.08, 0.08]), noise=0)
    course.fit(list(scripted(0.05 * torch.randn(300))))
    in_step = torch.cosine_similarity(*followed(course, new).flatten(1), dim=0)
    course.fit(list(torch.randn(300, 24, 6)))
    unscripted = followed(course, new).flatten(1)
    course.clock.zero_()
    unmoved = followed(course, new).flatten(1)
    assert in_step > 0.8 and torch.cosine_similarity(*unmoved, dim=0) < 0.2
    assert torch.cosine_similarity(unscripted, unmoved).min() > 0.9


@pytest.mark.parametrize(("matching", "least", "most"), [(True, 0.95, 1), (False, 0, 0.6)])
def test_mdam_finds_the_option_that_a_caption_repeats_within_a_few_steps(matching, least, most, store, tmp_path):
    train(store, out=tmp_path, match_options=matching, **TINY["mdam"] | {"epochs": 4, "batch_size": 2})
    assert least <= evaluate(tmp_path)["by_type"]["captions"]["score"] <= most


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """A store with a small CLIP at 2 frames a second, and a question for each of `SPANS` in each split."""
    top, options = tmp_path_factory.mktemp("videos"), ["a door", "the sea", "two cats"]
    with open(top / "questions.jsonl", "w") as file:
        for seed, split in enumerate(("train", "val", "test")):
            make_video(top / f"v/{split}.mp4", 4, seed=seed)
            write_srt(top / f"v/{split}.srt", CUES)
            for number, (start, end) in enumerate(SPANS):
                question = {
                    "video": f"{split}.mp4",
                    "question": "What is it?",
                    "options": options,
                    "answer": number % 3,
                }
                file.write(json.dumps(question | {"split": split, "start": start, "end": end}) + "\n")
    model = save_clip(top / "clip")
    extract(
        "folder",
        root=top / "v",
        out=top / "s",
        questions=top / "questions.jsonl",
        backbone=model,
        fps=2,
        precision="fp32",
    )
    return top


def test_a_span_cuts_frames_and_cues(videos):
    store = open_store(videos / "s")
    features = torch.tensor(store.clip("test.mp4").features)  # at 0.2, 0.7, 1.2, ... seconds
    rows = [range(8), [2, 3, 4, 5], [6, 7], [0, 1], [2], [7]]
    cues = [[0, 1, 2], [1], [2], [0], [], []]
    for example, own, said in zip(QuestionDataset(store, "test", inputs=("frames", "cues")), rows, cues, strict=True):
        assert torch.equal(example.story.frames, features[list(own)])
        assert (example.story.cues.lines if example.story.cues else []) == [CUES[number][2] for number in said]
    by_cues = QuestionDataset(store, "test", inputs=("frames", "captions"))
    assert [example.story.slots for example in by_cues] == [3, 1, 1, 1, 1, 1]
    assert torch.equal(by_cues[1].story.frames, features[[5]]) and by_cues[1].story.captions.lengths == [4]
    assert {example.story.slots for example in QuestionDataset(store, "test", spans=False)} == {8}
    assert len(collate(by_cues.__getitems__(range(6)))[0].slots) == 6


def test_rows_without_times_are_not_cut_by_guessing(tmp_path):
    store = world_store(tmp_path / "s", edit=lambda questions: [replace(q, start=0.1, end=0.2) for q in questions])
    with pytest.raises(InputError, match="--no-spans"):
        train(store, model="sta", task="word", out=tmp_path / "run", **SMALL)
    assert train(store, model="sta", task="word", out=tmp_path / "run", spans=False, **SMALL)["runs"]


@pytest.mark.parametrize("model", ["transformer", "mdam", "sta"])
def test_ask_and_the_page_keep_to_the_span(model, videos, tmp_path):
    train(videos / "s", model=model, out=tmp_path / "run", **SMALL)
    lines = [json.loads(line) for line in open(predict(tmp_path / "run")["out"])]  # noqa: SIM115
    options = {"options": ["a door", "the sea", "two cats"], "weights": videos / "clip"}
    answer = ask(tmp_path / "run", videos / "v/test.mp4", "What is it?", start=1, end=3, **options)
    assert answer["probabilities"] == pytest.approx(lines[1]["probabilities"], abs=1e-4)
    assert answer["probabilities"] != pytest.approx(lines[0]["probabilities"], abs=1e-7)
    assert all(1 <= moment["seconds"] <= 3 for moment in answer["moments"]) and answer["moments"]
    assert model == "sta" or "Then the door." in {moment["caption"] for moment in answer["moments"]}
    write_report(tmp_path / "run", out=tmp_path / "page.html")
    assert "<img" in (tmp_path / "page.html").read_text()


@torch.inference_mode()
def test_similarity_is_the_mean_cosine_and_the_transformer_starts_from_it(videos, tmp_path):
    store = open_store(videos / "s")
    predict("similarity", store=store, out=tmp_path / "p.jsonl")
    found = [json.loads(line)["probabilities"] for line in (tmp_path / "p.jsonl").read_text().splitlines()]
    pictures = list(
        map(Image.fromarray, reference_frames(videos / "v/test.mp4", store.clip("test.mp4").frame_indices.tolist()))
    )
    inputs = transformers.AutoImageProcessor.from_pretrained(videos / "clip")(pictures, return_tensors="pt")
    inputs |= transformers.AutoTokenizer.from_pretrained(videos / "clip")(
        ["a door", "the sea", "two cats"], padding=True, return_tensors="pt"
    )
    output = transformers.AutoModel.from_pretrained(videos / "clip")(**inputs)
    np.testing.assert_allclose(
        np.log(found[0]), (100 * output.text_embeds @ output.image_embeds.T).mean(1).log_softmax(0), atol=0.1
    )
    assert evaluate("similarity", store=store)["score"] == evaluate(tmp_path / "p.jsonl", store=store)["score"]

    train(store, model="similarity", out=tmp_path / "run")
    assert evaluate(tmp_path / "run")["score"] == evaluate("similarity", store=store)["score"]
    task = load_task(store)
    answerer = Answerer.create(store, task, resolve_recipe({}, "transformer", "default", {"task": task.name}))
    dataset = answerer.dataset(store, task.labelled("test"), hardware := Hardware.choose("cpu"))
    np.testing.assert_allclose(answerer.predictions(dataset, hardware), found, atol=1e-4)


@pytest.mark.slow
def test_ask_encodes_a_new_question_as_the_store_did(videos, tmp_path):
    options = {"root": videos / "v", "questions": videos / "questions.jsonl", "backbone": videos / "clip", "frames": 4}
    extract("folder", **options, out=tmp_path / "s", precision="fp32", text_encoder=MINILM)
    train(tmp_path / "s", model="transformer", out=tmp_path / "run", **SMALL)
    assert len(Answerer.load(tmp_path / "run/best.safetensors").metadata.sentences) == 2
    expected = json.loads(Path(predict(tmp_path / "run")["out"]).read_text().splitlines()[0])["probabilities"]
    offered = ["a door", "the sea", "two cats"]
    answer = ask(tmp_path / "run", videos / "v/test.mp4", "What is it?", options=offered, weights=videos / "clip")
    assert answer["probabilities"] == pytest.approx(expected, abs=0.01)


def test_similarity_needs_an_image_text_stream(store):
    with pytest.raises(InputError, match="needs an image-text stream"):
        evaluate("similarity", store=store)


@pytest.mark.slow
def test_ask_similarity_answers_with_the_real_siglip_and_leaves_nothing(tmp_path):
    video = make_video(
        tmp_path / "a.mp4", 4, 1, filters=["drawbox=c=red:t=fill", "drawbox=c=blue:t=fill:enable='gte(t,2)'"]
    )
    options = [f"--option=a plain {colour} picture" for colour in ("green", "red", "blue")]
    status, result, _ = run("ask", "similarity", video, "What colour?", *options, start=2, cwd=tmp_path)
    assert (status, result["text"], list(tmp_path.iterdir())) == (0, "a plain blue picture", [video])
