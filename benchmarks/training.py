"""An epoch of each model at its paper's size, beside a careful plain version and a literal transcription.

    python -m benchmarks.training mdam data/pororoqa
    python -m benchmarks.training sta data/tgif-qa

Only the annotations are read: sentences are real, and frames are random numbers. All sides get the same sample of
questions, in turns. Ours is `Trainer.epoch`, reading every story from the store. The others have their padded batches
ready on the device, and PyTorch's default optimiser.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import harness
from benchmarks.careful import CarefulMDAM, CarefulSTA
from benchmarks.literal import LiteralMDAM, LiteralSTA, pad
from benchmarks.stand_ins import stand_in_store
from vqa_pipe.pipeline.training.answerer import Answerer
from vqa_pipe.pipeline.training.batches import shuffled_batches
from vqa_pipe.pipeline.training.dataset import collate
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.loop import Trainer
from vqa_pipe.pipeline.training.losses import LOSSES
from vqa_pipe.pipeline.training.recipe import resolve_recipe
from vqa_pipe.pipeline.training.tasks import load_task

# The dataset, the task, and validation's size against training's in the whole dataset.
WORKLOADS = {"mdam": ("pororoqa", "pororoqa", 1955 / 5521), "sta": ("tgif-qa", "action", 1 / 9)}
QUESTIONS_PER_STORY = 48  # PororoQA's median is 50; TGIF-QA Action has one


def sample(questions, task, sizes):
    """Whole stories, so that questions share as much work as they do in the dataset."""
    stories = defaultdict(list)
    for question in questions:
        if question.task == task:
            stories[question.clips].append(question)
    typical = min(QUESTIONS_PER_STORY, max(map(len, stories.values())))
    listed = [q for story in stories.values() if len(story) >= typical for q in story[:typical]]
    return [q for split, size in sizes.items() for q in [q for q in listed if q.split == split][:size]]


def moved(value, device):
    if is_dataclass(value):
        return replace(value, **{field.name: moved(getattr(value, field.name), device) for field in fields(value)})
    return None if value is None else value.to(device)


class PlainTrainer:
    def __init__(self, store, task, recipe, hardware, kind, sizes):
        answerer, device = Answerer.create(store, task, recipe), hardware.device
        self.recipe, self.hardware, self.parameters = recipe, hardware, list(answerer.model.to(device).parameters())
        self.loss, self.scaler = LOSSES[answerer.spec.phases(recipe, "choice")[0].loss], hardware.scaler()
        self.learning, self.answering = (kind(answerer.model, answerer.model.config, p) for p in (recipe.dropout, 0))
        self.optimizer = {"adam": torch.optim.Adam, "adamax": torch.optim.Adamax}[recipe.optimizer](self.parameters)
        self.batches = {}
        for split in ("train", "val"):
            dataset = answerer.dataset(store, task.labelled(split), Hardware.choose("cpu"))
            order = shuffled_batches(dataset.questions, recipe.batch_size, 1, np.random.default_rng(0))
            self.batches[split] = [
                (moved(pad(batch, **sizes), device), torch.tensor([q.answer for q in questions], device=device))
                for batch, questions in (collate(dataset.__getitems__(indices)) for indices in order)
            ]

    def epoch(self):
        self.optimizer.param_groups[0]["lr"] = self.recipe.learning_rate
        for batch, targets in self.batches["train"]:
            self.optimizer.zero_grad()
            with self.hardware.autocast():
                scores = self.learning(batch)
            self.scaler.scale(self.loss(scores.float(), targets)).backward()
            if self.recipe.clip:
                self.scaler.unscale_(self.optimizer)
                torch.nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        with torch.no_grad():  # reading the result waits for a GPU
            return int(sum((self.answering(batch).argmax(1) == right).sum() for batch, right in self.batches["val"]))


def compare(bench, model, root, steps, literal=True, precisions=("fp32", "auto")):
    """The careful version and ours run in the same precision. The literal one runs in fp32 alone."""
    dataset, name, val_share = WORKLOADS[model]
    recipe = resolve_recipe({}, model, "default", {"task": name})
    sizes = {"train": steps * recipe.batch_size, "val": round(steps * recipe.batch_size * val_share)}
    with tempfile.TemporaryDirectory() as folder:
        store = stand_in_store(
            dataset, root, Path(folder, "store.zarr"), width=2048, frames=36, keep=lambda q: sample(q, name, sizes)
        )
        task = load_task(store)
        for hardware in dict.fromkeys(Hardware.choose("auto", each, cache_gb=0) for each in precisions):
            plain, ours = partial(PlainTrainer, store, task, recipe, hardware), Trainer(store, task, recipe, hardware)
            contenders = {
                "careful plain version": plain({"mdam": CarefulMDAM, "sta": CarefulSTA}[model], {}).epoch,
                "vqa-pipe": partial(_our_epoch, ours),
            }
            if literal and hardware.precision == "fp32":
                padding = {"slots": recipe.story_length, "words": recipe.positions} if model == "mdam" else {}
                contenders["literal transcription"] = plain(
                    {"mdam": LiteralMDAM, "sta": LiteralSTA}[model], padding
                ).epoch
            for warm_up in contenders.values():
                warm_up()
            counts = " + ".join(f"{len(task.labelled(split)):,}" for split in sizes)
            bench.race(f"an epoch of {model.upper()} in {hardware.precision}, {counts} questions", contenders)


def _our_epoch(trainer):
    with trainer.hardware.running():
        trainer.epoch(trainer.phases[0], 1)


def case(bench, **options):
    """Both models on made-up text, for `python -m benchmarks`."""
    for model, steps in {"mdam": 6, "sta": 3}.items():
        compare(bench, model, None, bench.count(10 * steps if torch.cuda.is_available() else steps), **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("root", help="PororoQA's folder for MDAM, TGIF-QA's for STA")
    parser.add_argument("--steps", type=int, default=6, help="training batches in the sample")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-literal", dest="literal", action="store_false")
    args = parser.parse_args()
    print(harness.hardware())
    compare(harness.Bench(Path(), [], args.repeats, 1, 0), args.model, args.root, args.steps, args.literal)


if __name__ == "__main__":
    main()
