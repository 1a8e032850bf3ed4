"""Test scores of every model at its default recipe, on real video and on real text, beside a linear probe.

    python -m benchmarks.accuracy data/grid data/tgif-qa --work /tmp/accuracy

The first folder has GRID's clips with `questions.csv` and `choices.csv`, and the second has TGIF-QA's tables. Stores
and runs are kept in `--work`, so the same command goes on where it stopped.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from vqa_pipe.pipeline import evaluate, extract, open_store, train
from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.training.runs import Run

_BLIND = {"variant": "blind", "task": "action", "epochs": 4}
ROWS = {
    "words": [{"model": "transformer"}, {"model": "transformer", "variant": "blind"}, {"model": "sta"}],
    "choices": [{"model": "transformer"}, {"model": "mdam"}],
    "tgif": [{"model": "transformer"} | _BLIND, {"model": "sta"} | _BLIND],
}


def probe(store) -> float:
    """A logistic regression for each question, on all of a clip's steps less their mean."""
    questions, right = store.questions(), []
    steps = {clip: store.clip(clip).features.astype(np.float32) for clip in store.clip_ids}
    for text in {question.text for question in questions}:
        training, test = ([q for q in questions if (q.text, q.split) == (text, split)] for split in ("train", "test"))
        inputs = [[(steps[q.clips[0]] - steps[q.clips[0]].mean(0)).ravel() for q in part] for part in (training, test)]
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        right += list(model.fit(inputs[0], [q.answer for q in training]).predict(inputs[1]) == [q.answer for q in test])
    return fmean(right)


def _score(store: Path, options: dict, seed: int) -> tuple[float, float, float]:
    """The validation and test scores, and the seconds of an epoch on one core."""
    torch.set_num_threads(1)
    out = store.with_name("-".join([store.stem, options["model"], options.get("variant", "full"), str(seed)]))
    (run,) = train(store, out=out, seed=seed, **options)["runs"]
    return run["val_score"], evaluate(out)["score"], median(line["seconds"] for line in Run(out).history())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("grid", type=Path)
    parser.add_argument("tgif", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    stores = {name: args.work / f"{name}.zarr" for name in ROWS}
    frames = {"dataset": "folder", "root": args.grid, "backbone": "resnet18.a1_in1k", "frames": 24}
    extract(**frames, out=stores["words"])
    extract(**frames, out=stores["choices"], questions=args.grid / "choices.csv", transcribe="openai/whisper-tiny")
    extract("tgif-qa", root=args.tgif, out=stores["tgif"], stages="text", word_vectors="none")
    print(f"words, the linear probe: test {probe(open_store(stores['words'])):.1%}", flush=True)
    with ProcessPoolExecutor(usable_cores(), get_context("spawn")) as pool:
        rows = [
            (name, options, [pool.submit(_score, stores[name], options, seed) for seed in range(args.seeds)])
            for name, own in ROWS.items()
            for options in own
        ]
        for name, options, futures in rows:
            val, test, seconds = zip(*(future.result() for future in futures), strict=True)
            title, each = f"{options['model']} {options.get('variant', 'full')}", ", ".join(f"{x:.1%}" for x in test)
            scores = f"val {fmean(val):.1%}, test {fmean(test):.1%} ({each})"
            print(f"{name}, {title}: {scores}; {median(seconds):.1f} s an epoch", flush=True)


if __name__ == "__main__":
    main()
