"""Small random models and questions, and a way to batch them that owes nothing to the loader."""

import random
from dataclasses import dataclass

import torch

from vqa_pipe.models.batch import Batch, Sentences, SequenceLayout
from vqa_pipe.models.layers import WordVectors
from vqa_pipe.models.mdam import MDAM, MDAMConfig
from vqa_pipe.models.sta import STA, STAConfig

FEATURES, LEARNED, PRETRAINED = 10, 12, 8


@dataclass(eq=False)
class Story:
    frames: torch.Tensor
    captions: list


@dataclass
class Asked:
    story: Story
    question: tuple
    options: list
    matches: torch.Tensor


def sentence(length):
    ids = torch.randint(1 + LEARNED + PRETRAINED, (length,))
    return ids, torch.randint(2, (length, 5), dtype=torch.uint8)


def random_story(slots, longest_caption):
    captions = [sentence(random.randint(0, longest_caption)) for _ in range(slots)]
    for _, flags in captions:
        flags[:, 3:] = 0
    return Story(torch.randn(slots, FEATURES).double(), captions)


def random_questions(seed, options=True):
    """Shared stories, a silent story of one slot, and sentences of 1 to 9 words."""
    random.seed(seed)
    torch.manual_seed(seed)
    stories = [random_story(7, 9), random_story(1, 0), random_story(random.randint(2, 11), 3)]
    return [
        Asked(
            story,
            sentence(random.randint(1, 9)),
            [sentence(random.randint(1, 5)) for _ in range(random.randint(2, 5) * options)],
            torch.randint(2, (sum(len(ids) for ids, _ in story.captions), 2), dtype=torch.uint8),
        )
        for story in [stories[index] for index in (0, 1, 2, 0, 2, 0)]
    ]


def joined(sentences):
    ids, flags = zip(*sentences, strict=True)
    return Sentences(torch.cat(ids), torch.cat(flags), SequenceLayout(torch.tensor(list(map(len, ids)))))


def batch_of(questions):
    stories = list(dict.fromkeys(q.story for q in questions))
    options = [option for q in questions for option in q.options]
    return Batch(
        questions=joined([q.question for q in questions]),
        options=joined(options) if options else None,
        choices=SequenceLayout(torch.tensor([len(q.options) for q in questions])),
        story=torch.tensor([stories.index(q.story) for q in questions]),
        slots=SequenceLayout(torch.tensor([len(story.frames) for story in stories])),
        frames=torch.cat([story.frames for story in stories]),
        captions=joined([caption for story in stories for caption in story.captions]),
        matches=torch.cat([q.matches for q in questions]),
    )


def small(name, **settings):
    """A float64 model with no parameter left at a special value, and its configuration."""
    torch.manual_seed(0)
    words = WordVectors(LEARNED, torch.randn(PRETRAINED, 6))
    if name == "mdam":
        config = MDAMConfig(FEATURES, width=16, heads=2, positions=6, **settings)
        model = MDAM(config, words)
    else:
        config = STAConfig(FEATURES, width=16, classes=7, **settings)
        model = STA(config, words)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    if "frames" in model.inputs:
        model.standardize.fit([torch.rand(5, FEATURES) * 3])
    return model.double(), config
