"""Whether the savings cost accuracy: best validation scores beside the literal transcription's, seed by seed.

    python -m benchmarks.training_scores demo/clips.zarr sta choice --set dropout=0.1

Both sides start from the same weights. The transcription gets plainly shuffled batches, and shares no dropout mask.
It runs on the CPU.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.literal import LiteralMDAM, LiteralSTA, pad
from vqa_pipe.models.batch import Output
from vqa_pipe.pipeline import open_store
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.loop import Trainer
from vqa_pipe.pipeline.training.recipe import resolve_recipe
from vqa_pipe.pipeline.training.runs import Run
from vqa_pipe.pipeline.training.tasks import load_task


def best_validation(store, model, settings, literal):
    settings = settings | ({"group_size": 1, "precision": "fp32"} if literal else {})
    settings |= {"match_options": False} if model == "mdam" else {}  # which the paper does not have
    recipe = resolve_recipe(store.training, model, "default", settings)
    hardware = Hardware.choose("cpu", recipe.precision)
    trainer = Trainer(store, load_task(store, recipe.task), recipe, hardware)
    network, transcription = trainer.model, {"mdam": LiteralMDAM, "sta": LiteralSTA}[model]

    def forward(batch):
        equations = transcription(network, network.config, recipe.dropout * network.training)
        return Output(equations(pad(batch)), {})

    if literal:
        network.forward = forward
    with tempfile.TemporaryDirectory() as folder:
        trainer.fit(Run(Path(folder)))
    return [line for line in trainer.history if line["best"]][-1][f"val_{trainer.answers.metric}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("model", choices=["mdam", "sta"])
    parser.add_argument("task")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=NUMBER", help="values of the recipe")
    args = parser.parse_args()
    settings = {name: json.loads(value) for name, value in (pair.split("=") for pair in args.set)} | {"task": args.task}
    store = open_store(args.store)
    for seed in range(args.seeds):
        literal, ours = (best_validation(store, args.model, settings | {"seed": seed}, side) for side in (True, False))
        print(f"seed {seed}: literal {literal:.3f}, ours {ours:.3f}", flush=True)


if __name__ == "__main__":
    main()
