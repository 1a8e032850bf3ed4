"""Single stages, each beside the libraries that could do its job. Those that are not installed are left out."""

import os
import random
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, run
from benchmarks.made_up import made_up_questions, made_up_words
from benchmarks.stores import build_store
from benchmarks.workloads import cached, workload
from vqa_pipe.pipeline import open_store
from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.core.records import Clip, SamplingRule
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.media.fetch import fetch_frames
from vqa_pipe.pipeline.text.corpus import build_corpus
from vqa_pipe.pipeline.text.vectors import look_up


def backbone(bench: Bench) -> None:
    import torch
    import torchvision

    from vqa_pipe.pipeline.core.devices import choose_device
    from vqa_pipe.pipeline.encoders.embedder import Embedder
    from vqa_pipe.pipeline.encoders.encoder import load_backbone
    from vqa_pipe.pipeline.encoders.lanes import Lanes
    from vqa_pipe.pipeline.encoders.precision import fallback_modes
    from vqa_pipe.pipeline.encoders.resnet.int8 import calibration_pictures

    loaded, device, cores = load_backbone("resnet152", bench.weights), choose_device("auto"), usable_cores()
    on_gpu = device.type == "cuda"
    size, batches, dtype = (
        (128, bench.count(32), torch.float16) if on_gpu else (8, bench.count(2 * cores), torch.float32)
    )
    crops, network = calibration_pictures(224) * 32, torchvision.models.resnet152()
    network.load_state_dict(torch.load(bench.weights))
    network.eval().to(device, dtype)
    x = torch.randn(size, 3, 224, 224, device=device, dtype=dtype)
    others: dict[str, Callable[[], object]] = {f"eager {dtype}": lambda: network(x).cpu()}
    if not on_gpu:
        others |= _compiled(bench, network, x)

    def repeated(step: Callable[[], object]) -> Callable[[], object]:
        step()
        return lambda: [step() for _ in range(batches)]

    def ours(embedder: Embedder) -> Callable[[], object]:
        def all_batches() -> object:
            jobs = range(size * batches // embedder.batch_size)
            return [job.result() for job in [embedder.submit(crops[: embedder.batch_size]) for _ in jobs]]

        all_batches()
        return all_batches

    with torch.no_grad(), ExitStack() as stack:
        contenders = {name: repeated(step) for name, step in others.items()}
        lanes = stack.enter_context(closing(Lanes(device, cores)))
        for precision in ("auto",) if on_gpu else ("auto", "int8"):
            embedder = Embedder(loaded, fallback_modes(loaded, device, precision), lanes)
            contender = ours(embedder)
            contenders[f"vqa-pipe, {min(embedder.used).split()[0]}"] = contender
        bench.race("ResNet-152 alone", contenders, batches * size, "frames")


def _compiled(bench: Bench, network, x) -> dict[str, Callable[[], object]]:
    import torch

    last = x.to(memory_format=torch.channels_last)
    compiled = torch.compile(network, options={"freezing": True})
    steps: dict[str, Callable[[], object]] = {"torch.compile, frozen, fp32": lambda: compiled(last)}
    if find_spec("onnx"):
        path = str(bench.work / "resnet152.onnx")
        torch.onnx.export(network, (x,), path, input_names=["x"], dynamo=False)
        if find_spec("onnxruntime"):
            import onnxruntime

            session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            steps["ONNX Runtime, fp32"] = lambda: session.run(None, {"x": x.numpy()})
        if find_spec("openvino"):
            import openvino

            model = openvino.Core().compile_model(path, "CPU")
            steps[f"OpenVINO, {model.get_property('INFERENCE_PRECISION_HINT').get_type_name()}"] = lambda: model(
                x.numpy()
            )
    return steps


def fetching(bench: Bench) -> None:
    """Each decoder gets one thread for a film, with the films side by side, and then all cores for each in turn."""
    root = workload(bench, "films")
    clips = scan(root, load_manifest("folder", sampling="midpoints")).clips

    def ours(clip: Clip) -> list[int]:
        return list(
            fetch_frames(str(root), clip, [SamplingRule()], lambda *_: [None], lambda *_: None)[0][0][0].frame_indices
        )

    wanted, cores = {clip.id: ours(clip) for clip in clips}, usable_cores()
    readers: dict[str, Callable[[Clip, int], object]] = {}
    if find_spec("decord"):
        import decord

        readers["decord"] = lambda clip, n: decord.VideoReader(str(root / clip.id), num_threads=n).get_batch(
            wanted[clip.id]
        )
    if find_spec("torchcodec"):
        from torchcodec.decoders import VideoDecoder

        readers["torchcodec"] = lambda clip, n: VideoDecoder(root / clip.id, num_ffmpeg_threads=n).get_frames_at(
            wanted[clip.id]
        )
    with ThreadPoolExecutor(cores) as pool:
        contenders: dict[str, Callable[[], object]] = {}
        for name, read in readers.items():
            contenders[f"{name}, side by side"] = lambda read=read: list(
                pool.map(lambda clip: bool(read(clip, 1)), clips)
            )
            contenders[f"{name}, in turn"] = lambda read=read: [bool(read(clip, cores)) for clip in clips]
        contenders["vqa-pipe"] = lambda: list(pool.map(ours, clips))
        bench.race("fetching sampled frames: films", contenders, sum(map(len, wanted.values())), "frames")


def text(bench: Bench) -> None:
    import spacy

    questions = made_up_questions(bench.count(165_000), 72_000, bench.seed)
    strings = [string for question in questions for string in (question.text, *question.options)]
    contenders = {
        "spaCy's tokenizer alone": lambda: sum(map(len, spacy.blank("en").tokenizer.pipe(strings))),
        "vqa-pipe: tokens, vocabulary, flags": lambda: build_corpus(questions, {}),
    }
    bench.race(f"text of {len(questions):,} questions", contenders, len(questions), "questions")


def glove(bench: Bench) -> None:
    words = made_up_words(random.Random(bench.seed), bench.count(2_196_017))

    def make(folder: Path) -> None:
        rows = [" ".join(f"{value:.5g}" for value in row) for row in np.random.default_rng(0).normal(0, 0.4, (97, 300))]
        with open(folder / "vectors.txt", "w") as file:
            file.writelines(f"{word} {rows[number % 97]}\n" for number, word in enumerate(words))

    path, vocabulary = (
        cached(bench.work / f"glove-x{bench.scale:g}-seed{bench.seed}", make) / "vectors.txt",
        words[::100],
    )
    run("wc", "-l", path)
    contenders = {"wc -l": lambda: run("wc", "-l", path), "vqa-pipe": lambda: look_up(str(path), vocabulary)}
    bench.race(f"{len(vocabulary):,} words from {os.path.getsize(path) / 1e9:.1f} GB of vectors", contenders)
    tracemalloc.start()
    look_up(str(path), vocabulary)
    print(f"  peak memory allocated {tracemalloc.get_traced_memory()[1] / 1e9:.2f} GB")
    tracemalloc.stop()


def batches(bench: Bench) -> None:
    names = [f"clip{number}" for number in range(bench.count(4000))]

    def make(folder: Path) -> None:
        random_features = np.random.default_rng(0)
        features = {name: random_features.random((36, 2048), np.float32).astype(np.float16) for name in names}
        build_store(folder / "store", features)
        for name in names:
            np.save(folder / name, features[name])
        if find_spec("h5py"):
            import h5py

            with h5py.File(folder / "all.h5", "w") as file:
                file.update(features)

    folder = cached(bench.work / f"batches-x{bench.scale:g}", make)
    store, order = open_store(folder / "store"), random.Random(bench.seed).sample(names, len(names))

    def epoch(read: Callable[[str], np.ndarray]) -> Callable[[], object]:
        return lambda: [
            len(np.stack([read(name) for name in order[at : at + 128]])) for at in range(0, len(order), 128)
        ]

    contenders = {"one .npy for each clip": epoch(lambda name: np.load(f"{folder}/{name}.npy"))}
    if (folder / "all.h5").exists():
        import h5py

        file = h5py.File(folder / "all.h5")
        contenders["HDF5"] = epoch(lambda name: file[name][()])
    contenders["vqa-pipe, with checksums"] = epoch(lambda name: store.clip(name).features)
    bench.race("shuffled batches of 128 clips, from the page cache", contenders, len(names), "clips")
