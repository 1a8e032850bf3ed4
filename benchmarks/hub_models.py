"""`extract` with real models from the Hugging Face Hub, beside the usual scripts, start-up included."""

import csv
import json
import random
import shutil
import sys
from collections import defaultdict

import numpy as np

from benchmarks.backbones import cosines
from benchmarks.harness import COMMAND, Bench, flags, run
from benchmarks.speaking import made_up_sentence, make_talk, words, words_right
from benchmarks.workloads import cached, workload
from vqa_pipe.pipeline import open_store
from vqa_pipe.pipeline.core.hub import model_folder

WHISPER, MINILM = "openai/whisper-tiny", "sentence-transformers/all-MiniLM-L6-v2"
_DIGITS = "zero one two three four five six seven eight nine".split()


def _race(bench: Bench, title: str, script: tuple, theirs: str, **options):
    """Returns our store, and the path of the script's output."""
    out, peaks = bench.work / "hub.zarr", {}
    model_folder(script[1])

    def ours() -> None:
        shutil.rmtree(out, ignore_errors=True)
        peaks["ours"] = run(*COMMAND, "extract", *flags(**{"dataset": "folder", "out": out} | options))

    def usual() -> None:
        peaks["theirs"] = run(sys.executable, "-m", "benchmarks.usual_scripts", *script, bench.work / theirs)

    bench.race(title, {"the usual script": usual, "vqa-pipe": ours})
    print(f"  peak memory {peaks['ours'] / 1e9:.2f} GB, against {peaks['theirs'] / 1e9:.2f} GB")
    return open_store(out), bench.work / theirs


def _frames(bench: Bench, model: str, name: str, **options) -> None:
    root = workload(bench, name)
    store, theirs = _race(
        bench,
        f"{model}: {name}",
        ("frames", model, root),
        "frames.npz",
        root=root,
        backbone=model,
        stages="frames",
        **options,
    )
    found = np.concatenate([cosines(store.clip(clip).features, rows) for clip, rows in np.load(theirs).items()])
    arithmetic = store.info()["made_with"]["arithmetic"]
    print(f"  {len(found):,} frames in {' and '.join(arithmetic)}; worst cosine to the baseline {found.min():.6f}")


def dinov2(bench: Bench) -> None:
    _frames(bench, "facebook/dinov2-small", "films-720p", fps=1)


def siglip(bench: Bench) -> None:
    _frames(bench, "google/siglip-base-patch16-224", "gifs")


def _speech(bench: Bench, title: str, root, said: dict[str, str]) -> None:
    options = {"root": root, "backbone": "none", "sampling": "midpoints", "transcribe": WHISPER, "stages": "frames"}
    store, theirs = _race(bench, f"{WHISPER}: {title}", ("speech", WHISPER, root), "speech.json", **options)
    ours = {clip: " ".join(cue.text for cue in store.clip(clip).cues) for clip in store.clip_ids}
    for name, heard in (("the usual script", json.loads(theirs.read_text())), ("vqa-pipe", ours)):
        spelled = {clip: " ".join(_DIGITS[int(w)] if w.isdigit() else w for w in words(heard[clip])) for clip in said}
        right, total = sum(words_right(said[clip], spelled[clip]) for clip in said), len(words(" ".join(said.values())))
        print(f"  {name}: {right:,} of {total:,} words right, in {len(words(' '.join(spelled.values()))):,} written")


def talk(bench: Bench) -> None:
    """Ten minutes of a synthetic voice, in sentences with short and uneven pauses."""

    def make(root) -> None:
        draw = random.Random(bench.seed)
        script = [step for _ in range(bench.count(140)) for step in (draw.uniform(0.2, 1.5), made_up_sentence(draw))]
        (root / "said").write_text(json.dumps(make_talk(root / "talk.mp4", script)))

    root = cached(bench.work / f"talk-x{bench.scale:g}-seed{bench.seed}", make)
    cues = json.loads((root / "said").read_text())
    _speech(bench, f"{cues[-1][1] / 60:.1f} minutes", root, {"talk.mp4": " ".join(text for _, _, text in cues)})


def grid(bench: Bench) -> None:
    """The GRID corpus's clips of three seconds, with the words of `words.csv`."""
    source, said = bench.dataset("grid"), defaultdict(str)
    with open(source / "words.csv") as file:
        for row in csv.DictReader(file):
            said[row["video"].rpartition("/")[2]] += f"{row['word']} "
    names = sorted(said)
    names = random.Random(bench.seed).sample(names, min(len(names), bench.count(len(names))))
    root = cached(
        bench.work / f"grid-x{bench.scale:g}-seed{bench.seed}",
        lambda root: [shutil.copy(source / "videos" / name, root) for name in names],
    )
    _speech(bench, f"{len(names)} clips of GRID", root, {name: said[name] for name in names})


def sentences(bench: Bench) -> None:
    """The script is given every question and option of TGIF-QA's tables; a second one is given each only once."""
    root, listed = bench.dataset("tgif-qa"), bench.work / "sentences.json"
    options = {"dataset": "tgif-qa", "root": root, "stages": "text", "word_vectors": "none"}
    run(*COMMAND, "extract", *flags(**options, out=bench.work / "questions.zarr"))
    texts = [text for q in open_store(bench.work / "questions.zarr").questions() for text in (q.text, *q.options)]
    for kind, given in (("all", texts), ("distinct", list(dict.fromkeys(texts)))):
        listed.write_text(json.dumps(given))
        title = f"{MINILM}: {kind} {len(given):,} sentences"
        store, theirs = _race(
            bench, title, ("sentences", MINILM, listed), "vectors.npy", **options, text_encoder=MINILM
        )
        text = store.text()
        found = cosines(np.stack([text.vector(each) for each in given]), np.load(theirs))
        print(f"  worst cosine to the baseline {found.min():.6f}")
