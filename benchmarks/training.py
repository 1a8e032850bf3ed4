"""An epoch of each model at its paper's size, beside the literal fp32 transcription of the tests.

    python -m benchmarks.training mdam data/pororoqa
    python -m benchmarks.training sta data/tgif-qa

Only the annotations are read: sentences are real, and frames are random numbers. Both sides get the same sample of
questions, in turns. Ours is `Trainer.epoch`, reading every story from the store. The transcription has its padded
batches ready on the device, and PyTorch's default optimiser.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks import harness
from benchmarks.literal import LiteralMDAM, LiteralSTA, pad
from benchmarks.stand_ins import stand_in_store
from vqa_pipe.pipeline.training.answerer import Answerer
from vqa_pipe.pipeline.training.answers import LOSSES
from vqa_pipe.pipeline.training.batches import load, shuffled_batches
from vqa_pipe.pipeline.training.dataset import collate
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.loop import Trainer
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


class LiteralTrainer:
    def __init__(self, store, task, recipe, device, loss):
        answerer = Answerer.create(store, task, recipe)
        self.recipe, self.loss, self.parameters = recipe, LOSSES[loss], list(answerer.model.to(device).parameters())
        literal, sizes = LiteralSTA, {}
        if recipe.model == "mdam":
            literal, sizes = LiteralMDAM, {"slots": recipe.story_length, "words": recipe.positions}
        self.learning, self.answering = (literal(answerer.model, answerer.model.config, p) for p in (recipe.dropout, 0))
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
            self.loss(self.learning(batch), targets).backward()
            if self.recipe.clip:
                torch.nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip)
            self.optimizer.step()
        with torch.no_grad():
            return int(sum((self.answering(batch).argmax(1) == right).sum() for batch, right in self.batches["val"]))


def seconds(work):
    """Each of the timed calls ends by reading a result, and so waits for a GPU."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(model, root, steps, repeats, device, overrides, folder):
    dataset, name, val_share = WORKLOADS[model]
    recipe = resolve_recipe({}, model, "default", overrides | {"task": name})
    sizes = {"train": steps * recipe.batch_size, "val": round(steps * recipe.batch_size * val_share)}
    store = stand_in_store(
        dataset, root, folder / "store.zarr", width=2048, frames=36, keep=lambda q: sample(q, name, sizes)
    )
    task, hardware = load_task(store), Hardware.choose(device, recipe.precision, cache_gb=0)
    ours = Trainer(store, task, recipe, hardware)
    literal = LiteralTrainer(store, task, recipe, hardware.device, ours.phases[0].loss)
    order = shuffled_batches(ours.training, recipe.batch_size, recipe.group_size, np.random.default_rng(0))

    def our_epoch():
        with hardware.running():
            lines.append(ours.epoch(ours.phases[0], 1))

    lines, sides = [], {"literal": literal.epoch, "ours": our_epoch, "loading": lambda: list(load(ours.dataset, order))}
    rounds = [{side: seconds(work) for side, work in sides.items()} for _ in range(1 + repeats)][1:]  # one to warm up
    ratios = sorted(times["literal"] / times["ours"] for times in rounds)
    return {
        "model": model,
        "hardware": harness.hardware(),
        "device": str(hardware.device),
        "precision": hardware.precision,
        "batch_size": recipe.batch_size,
        "group_size": recipe.group_size,
        "questions": {split: len(task.labelled(split)) for split in sizes},
        "seconds": {side: round(median(times[side] for times in rounds), 3) for side in sides},
        "speed_up": round(median(ratios), 2),
        "speed_up_range": [round(ratios[0], 2), round(ratios[-1], 2)],
        "share_waiting_for_batches": round(median(line["loading_seconds"] / line["seconds"] for line in lines[1:]), 4),
        "share_if_loading_did_not_overlap": round(median(times["loading"] / times["ours"] for times in rounds), 4),
    }


def case(bench):
    """Both models on made-up text, for `python -m benchmarks`."""
    print("\na training epoch, on made-up text")
    for model, steps in {"mdam": 6, "sta": 3}.items():
        steps = bench.count(10 * steps if torch.cuda.is_available() else steps)
        with tempfile.TemporaryDirectory() as folder:
            result = compare(model, None, steps, bench.repeats, "auto", {}, Path(folder))
        times = ", ".join(f"{side} {result['seconds'][side]:.2f} s" for side in ("literal", "ours"))
        print(f"  {model}, {result['questions']}, {result['precision']}: {times}, {result['speed_up']}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("root", help="PororoQA's folder for MDAM, TGIF-QA's for STA")
    parser.add_argument("--steps", type=int, default=9, help="training batches in the sample")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--group-size", type=int)
    args = parser.parse_args()
    overrides = {"group_size": args.group_size} if args.group_size else {}
    with tempfile.TemporaryDirectory() as folder:
        result = compare(args.model, args.root, args.steps, args.repeats, args.device, overrides, Path(folder))
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
