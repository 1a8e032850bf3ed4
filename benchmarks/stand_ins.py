"""Stores of a dataset's real text, with random numbers for frames.

    python -m benchmarks.stand_ins pororoqa data/pororoqa stores/pororoqa-text.zarr

They show what a model learns from text alone, and take as long to train on as real ones.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.made_up import made_up_episodes, made_up_questions
from benchmarks.stores import build_store
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.manifest import load_manifest


def stand_in_store(dataset, root, out, *, width=8, frames=4, keep=lambda questions: questions):
    """PororoQA's episodes that have subtitles, or all TGIF-QA's GIFs; with no `root`, made-up text of their shape.

    `keep` may choose among the questions.
    """
    if root is None:
        stories = dataset == "pororoqa"
        questions, captions = made_up_episodes(120, 0) if stories else (made_up_questions(40_000, 40_000, 0), None)
    else:
        questions, captions = scan(Path(root), load_manifest(dataset)).questions, None
    if root and dataset == "pororoqa":
        files = Path(root).glob("Scenes_Dialogues/*/*/subtitles.txt")
        captions = {file.parent.name: file.read_text().splitlines() for file in files}
        questions = [question for question in questions if question.clips[0] in captions]
    questions, rng = keep(questions), np.random.default_rng(0)
    features = {
        clip: rng.random((len(captions[clip]) if captions else frames, width), np.float32).astype(np.float16)
        for clip in sorted({question.clips[0] for question in questions})
    }
    return build_store(out, features, questions, captions, dataset=dataset)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=["pororoqa", "tgif-qa"])
    parser.add_argument("root")
    parser.add_argument("out")
    print(stand_in_store(**vars(parser.parse_args())).info()["text"]["tasks"])
