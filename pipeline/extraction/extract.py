"""`extract`: bring a store up to date with a dataset."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from vqa_pipe.pipeline.core.clock import Clock
from vqa_pipe.pipeline.core.errors import InputError, flag
from vqa_pipe.pipeline.core.records import Dataset, Decoder, Precision, Sampling
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.manifest import AnswerFormat, load_manifest
from vqa_pipe.pipeline.extraction.options import Options
from vqa_pipe.pipeline.extraction.parts import Outcome
from vqa_pipe.pipeline.extraction.plan import Plan, mirrors, plan, plan_after_speech
from vqa_pipe.pipeline.extraction.request import Request
from vqa_pipe.pipeline.extraction.result import Extraction, summarise
from vqa_pipe.pipeline.extraction.sources import VideoSource
from vqa_pipe.pipeline.extraction.stages import execute, stages_of
from vqa_pipe.pipeline.store.files import files_at
from vqa_pipe.pipeline.store.reader import Store, find_store

PathLike = str | os.PathLike[str]


def extract(
    dataset: PathLike | None = None,
    *,
    root: PathLike | None = None,
    out: PathLike | None = None,
    stream: str | None = None,
    sampling: Sampling | None = None,
    frames: int | None = None,
    fps: float | None = None,
    backbone: PathLike | None = None,
    weights: PathLike | None = None,
    window_stride: int | None = None,
    grid: int | None = None,
    precision: Precision | None = None,
    features: PathLike | None = None,
    features_name: str | None = None,
    word_vectors: PathLike | None = None,
    text_encoder: PathLike | None = None,
    transcribe: PathLike | None = None,
    subtitle_encoding: str | None = None,
    subtitle_language: str | None = None,
    frames_fps: float | None = None,
    questions: PathLike | Sequence[PathLike] | None = None,
    columns: str | Mapping[str, str] | None = None,
    answers: AnswerFormat | None = None,
    device: str = "auto",
    cores: int | None = None,
    decoder: Decoder = "pyav",
    stages: str | Sequence[str] = "frames,text",
    limit: int | None = None,
    max_failures: int = 0,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    shard: str | tuple[int, int] | None = None,
    scheduler: str | None = None,
    scheduler_file: PathLike | None = None,
    cluster: PathLike | None = None,
    client: Any = None,
) -> Extraction:
    """Compute whatever a store lacks of a dataset's features and text.

    An option from `root` to `answers` that is left out comes from the store, and only then from the dataset's manifest.
    Clips that fail raise nothing: they are listed in the result.

    Args:
        dataset: A dataset's name, or a TOML manifest.
        root: The dataset's folder; at first `data/<dataset>`.
        out: The store's folder or URL; by default `stores/<dataset>.zarr`.
        stream: The one stream to work on. Without it, all are, and the next ten options describe `frames`.
        sampling: At the subtitles' `midpoints`, at `uniform` steps, or at a `rate`.
        frames: The number of equal steps; at first 36.
        fps: Frames to take for each second of video.
        backbone: `resnet152`, a model of timm, of torchvision's video models or on the Hub, a folder, or `none`.
        weights: The backbone's state dict, or a Hub model's folder, in place of a download.
        window_stride: The step between the frames of a video model's window; by default the model's own.
        grid: Keep the last feature map, pooled to this many rows and columns. 0 gives one vector for each frame.
        precision: `auto` is the fastest that agrees with `fp32`. `int8` is faster still on a CPU, and less exact.
        features: A folder of `.npy` files or an HDF5 file, to import in place of computing.
        features_name: The model that made those, so that imports of one name can mix.
        word_vectors: `glove.6B`, `glove.840B`, a file, a spaCy model or `none`.
        text_encoder: A model on the Hub, or its folder, that gives a vector for each question, option and cue.
        transcribe: A Whisper model on the Hub, or its folder, that makes cues for the clips that have no subtitles.
        subtitle_encoding: The subtitles' encoding, where detection is in doubt.
        subtitle_language: Which subtitles to take where a video has several, and the language to transcribe in.
        frames_fps: The rate of clips that are folders of numbered images.
        questions: The files of questions, if they are not `questions.*` in the root.
        columns: The names of columns that are not recognised, such as `{"video": "vid"}`.
        answers: Whether answers count `from-0` or `from-1`, or are a `letter` or an option's `text`.
        device: `auto`, `cpu`, `cuda`, `cuda:N`, or a list with commas.
        cores: By default, all that the job has.
        decoder: `pyav` or `decord`.
        stages: `frames`, `text`, or both.
        limit: Compute features for the dataset's first clips alone.
        max_failures: The result is `ok` if no more clips fail.
        dry_run: Only plan the work.
        overwrite: Allow replacing what was made with other settings or from other files.
        progress: Show progress on stderr.
        shard: `(i, n)` does share i of n, as one job of an array.
        scheduler: The address of a running Dask cluster.
        scheduler_file: The file that a Dask scheduler wrote.
        cluster: A TOML file that says how to start workers as batch jobs.
        client: A `distributed.Client`.

    Raises:
        InputError: Before anything is changed.
        Stopped: If the work ends midway. The same call goes on from there.
    """
    return _extract(Options.checked(locals()))


def _extract(options: Options) -> Extraction:
    clock, outcome, store = Clock(), Outcome(), None
    with clock.timing("total"), ExitStack() as stack:
        with clock.timing("scan"):
            planned = _read_and_plan(options, stack)
        speech, heard = planned.speech, Outcome()
        if speech and not options.dry_run:
            with clock.timing("transcribe"):
                heard, transcribed = execute(speech, stages_of(speech), Clock())
                planned = plan_after_speech(planned, transcribed)
        listed = stages_of(planned)
        if options.dry_run:
            for each in filter(None, (speech, planned)):
                _check_without_loading(each)
        else:
            outcome, store = execute(planned, listed, clock)
    return summarise(planned, listed, outcome, store, clock, speech, heard)


def _read_and_plan(options: Options, stack: ExitStack) -> Plan:
    """The store helps to read its own dataset. So where it holds another, the dataset is read again without it."""

    def read(store: Store) -> tuple[Dataset, Store, Request]:
        request = stack.enter_context(closing(Request.of(options, store)))
        try:
            return scan(request.root, request.manifest, request.scan_context(store)), store, request
        except InputError as error:
            remembered = [flag(name) for name in ("questions", "columns") if name in request.remembered]
            if not remembered:
                raise
            raise InputError(
                f"{error}. The store remembers {' and '.join(remembered)}; an empty value drops it"
            ) from None

    given = options.dataset_options.dataset
    name = load_manifest(given).name if given else None
    files = files_at(options.out or f"stores/{name}.zarr") if options.out or name else _only_store().files
    store = Store.at(files)
    if store is None and name is None:
        raise InputError(f"there is no store at {files.url} yet: give --dataset")
    if store is None:
        return plan(*read(Store.empty(files)))
    if name not in (None, store.dataset):
        problem = f"was made with --dataset {store.dataset}, not {name}"
    else:
        dataset, _, request = read(store)
        if mirrors(store, dataset, request):
            return plan(dataset, store, request)
        problem = (
            f"holds the dataset under {store.dataset_root or 'another root'}, "
            f"and most of its clips are not under {request.videos.root}"
        )
    if not options.overwrite or name is None:
        raise InputError(f"{files.url} {problem}: name another --out, or give --dataset and --overwrite to replace it")
    return plan(*read(Store.empty(files)), replaced=store.metadata)


def _only_store() -> Store:
    try:
        return find_store(None)
    except InputError:
        raise InputError("give --dataset, or name a store to go on with as --out") from None


def _check_without_loading(planned: Plan) -> None:
    """A dry run checks the names that only the loading of a model would."""
    for each in planned.streams.values():
        if each.survey.todo and isinstance(each.source, VideoSource):
            each.source.check()
    if planned.request.options.device != "auto":
        _ = planned.place
