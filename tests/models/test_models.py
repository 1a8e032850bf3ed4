import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from benchmarks.careful import CarefulMDAM, CarefulSTA
from benchmarks.literal import LiteralMDAM, LiteralSTA, pad
from tests.models.cases import batch_of, random_questions, random_story, small
from vqa_pipe.models import mdam, sta
from vqa_pipe.models.layers import PackedLSTM, WordVectors

LITERAL = {"mdam": LiteralMDAM, "sta": LiteralSTA}
VARIANTS = [("mdam", {"variant": variant}) for variant in mdam.VARIANTS] + [
    ("sta", {"variant": variant, "decoder": decoder})
    for variant in sta.VARIANTS
    for decoder in ("choice", "count", "word")
]
SIZES = [
    ("mdam", {"attention_layers": 1, "fusion_layers": 3}),
    ("mdam", {"attention_layers": 3, "fusion_layers": 2, "variant": "early-fusion"}),
    ("mdam", {"frame_width": 4}),
    *[("sta", {"segments": n, "variant": v}) for n in (1, 2, 3) for v in ("full", "visual-only")],
]


def each(cases):
    names = ["-".join([name, *map(str, settings.values())]) for name, settings in cases]
    return pytest.mark.parametrize(("name", "settings"), cases, ids=names)


def questions_for(settings, seed):
    return random_questions(seed, options=settings.get("decoder", "choice") == "choice")


def gradients(model, scores):
    """Of a loss that weighs each score differently."""
    real = scores[scores.isfinite()]
    loss = (real * torch.arange(1.0, len(real) + 1).sin().to(real)).sum()
    return torch.autograd.grad(loss, list(model.parameters()))


@each(VARIANTS + SIZES)
@pytest.mark.parametrize("seed", range(3))
def test_outputs_and_gradients_are_the_papers_under_any_padding(name, settings, seed):
    model, config = small(name, **settings)
    batch = batch_of(questions_for(settings, seed))
    scores = model(batch).scores
    expected = LITERAL[name](model, config)(pad(batch, slots=7 * seed, words=1 + 8 * seed))
    assert_close(scores, expected)
    assert_close(gradients(model, scores), gradients(model, expected))


@each(VARIANTS)
def test_other_rows_change_nothing(name, settings):
    model, _ = small(name, **settings)
    questions = questions_for(settings, 3)
    for row, question in zip(model(batch_of(questions)).scores, questions, strict=True):
        alone = model(batch_of([question])).scores[0]
        assert alone.isfinite().all()
        assert_close(row[: len(alone)], alone)
        assert row[len(alone) :].isneginf().all()


@each([case for case in VARIANTS if case[1].get("decoder", "choice") == "choice"])
def test_scores_follow_their_options(name, settings):
    model, _ = small(name, **settings)
    questions = random_questions(4)
    orders = [random.sample(range(len(q.options)), len(q.options)) for q in questions]
    shuffled = [replace(q, options=[q.options[i] for i in order]) for q, order in zip(questions, orders, strict=True)]
    before, after = model(batch_of(questions)).scores, model(batch_of(shuffled)).scores
    for row, order in enumerate(orders):
        assert_close(after[row, : len(order)], before[row, order])


@each(VARIANTS)
def test_a_variant_reads_its_inputs_and_no_others(name, settings):
    model, _ = small(name, **settings)
    batch = batch_of(questions_for(settings, 5))
    flags = batch.questions.flags.clone()
    flags[:, 3:] ^= 1
    changes = [
        ("frames", {"frames": batch.frames.flip(0)}),
        ("captions", {"captions": replace(batch.captions, ids=batch.captions.ids.flip(0))}),
        ("captions", {"matches": 1 - batch.matches}),
        ("captions", {"questions": replace(batch.questions, flags=flags)}),
    ]
    for source, change in changes:
        same = torch.equal(model(replace(batch, **change)).scores, model(batch).scores)
        assert same == (source not in model.inputs), change.keys()


@pytest.mark.parametrize("variant", mdam.VARIANTS)
def test_mdam_attention_maps(variant):
    model, config = small("mdam", variant=variant)
    batch, literal = batch_of(random_questions(6)), LiteralMDAM(model, config)
    literal(pad(batch))
    assert_close(model(batch).attention, literal.attention)


def test_sta_attention_maps():
    model, config = small("sta")
    questions, literal = random_questions(7), LiteralSTA(model, config)
    batch = batch_of(questions)
    literal(pad(batch))
    maps = model(batch).attention
    for (option, slots), (rows, frames, words) in literal.attention.items():
        for index, row in enumerate(rows):
            if option < len(questions[row].options):
                assert_close(maps["frames"][row, option, :slots], frames[index])
                ours = maps["words"][row, option, :slots]
                assert_close(ours[ours > 0], words[index][words[index] > 0])


def test_the_papers_mdam_has_92_million_parameters():
    with torch.device("meta"):
        model = mdam.MDAM(mdam.MDAMConfig(), WordVectors(0, torch.empty(0, 300)))
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(92e6, rel=0.02)


@pytest.mark.parametrize(("name", "careful"), [("mdam", CarefulMDAM), ("sta", CarefulSTA)])
def test_the_careful_baselines_compute_the_same_scores(name, careful):
    model, config = small(name)
    questions, story = random_questions(3), random_story(8, 3)
    matches = torch.ones(sum(len(ids) for ids, _ in story.captions), 2, dtype=torch.uint8)
    batch = batch_of([replace(question, story=story, matches=matches) for question in questions])
    assert_close(careful(model, config)(pad(batch)), model(batch).scores)


def test_the_gpus_lstm_path_agrees_with_the_cpus(monkeypatch):
    model, _ = small("sta")
    batch = batch_of(random_questions(8))
    unrolled = model(batch).scores
    monkeypatch.setattr(PackedLSTM, "_unrolled", PackedLSTM._fused)
    fused = model(batch).scores
    assert_close(fused, unrolled)
    assert_close(gradients(model, fused), gradients(model, unrolled))


@each(VARIANTS)
@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.bfloat16), pytest.param("cuda", torch.float16, marks=pytest.mark.gpu)],
)
def test_mixed_precision_stays_close(name, settings, device, dtype):
    model, _ = small(name, **settings)
    batch = batch_of(questions_for(settings, 9))
    expected = model(batch).scores.float()
    model.float().to(device)
    with torch.autocast(device, dtype):
        scores = model(batch.to(torch.device(device))).scores.float()
    assert_close(scores.cpu(), expected, atol=0.15, rtol=0.05)
    assert all(gradient.isfinite().all() for gradient in gradients(model, scores))
