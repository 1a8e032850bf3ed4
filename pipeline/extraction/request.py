"""What a command asks for. An option that it leaves out comes from the store, and only then from the manifest."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hub import is_local
from vqa_pipe.pipeline.core.records import (
    DEFAULT_STREAM,
    NAMED_IMPORT,
    SPEECH,
    FrameSettings,
    Sampling,
    SamplingRule,
    Track,
)
from vqa_pipe.pipeline.datasets.context import ScanContext
from vqa_pipe.pipeline.datasets.manifest import Manifest, StreamOptions, load_manifest, shipped_manifests
from vqa_pipe.pipeline.datasets.tracks import language_code
from vqa_pipe.pipeline.encoders.encoder import DEFAULT_BACKBONE
from vqa_pipe.pipeline.extraction.feature_files import FeatureFiles
from vqa_pipe.pipeline.extraction.imports import ImportSource
from vqa_pipe.pipeline.extraction.inputs import Videos
from vqa_pipe.pipeline.extraction.options import DatasetOptions, Options
from vqa_pipe.pipeline.extraction.sources import Source, VideoSource
from vqa_pipe.pipeline.extraction.speech import SpeechSource
from vqa_pipe.pipeline.store.metadata import stream_order
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.text import vectors


@dataclass(frozen=True)
class Request:
    options: Options
    dataset_options: dict[str, Any]  # for the store to remember
    remembered: dict[str, Any]  # those of them that came from the store
    manifest: Manifest
    root: Path
    videos: Videos
    sources: dict[str, Source]  # for every stream, also those that this command does not compute
    computed: list[str]
    speech: SpeechSource | None

    @classmethod
    def of(cls, options: Options, store: Store) -> "Request":
        given = _portable(options.dataset_options)
        stored = store.metadata.options or _options_of_format_1(store)
        remembered = {key: value for key, value in stored.items() if key not in given}
        merged = {key: value for key, value in (remembered | given).items() if value}
        dataset_options = msgspec.convert(merged, DatasetOptions)
        manifest = load_manifest(dataset_options.dataset or "", **dataset_options.manifest_overrides())
        root = Path(options.root or _default_root(options, manifest, store)).expanduser()
        videos = Videos(os.path.abspath(root))

        asked = _asked_streams(options, manifest, store)
        sources = {
            name: _source(store, name, asked.get(name, StreamOptions()), manifest, videos)
            for name in sorted({*store.streams, *asked}, key=stream_order)
        }
        computed = [name for name in sources if name in asked and "frames" in options.groups]
        speech = None
        if manifest.transcribe:
            language = manifest.subtitle_language and language_code(manifest.subtitle_language)
            speech = SpeechSource(videos, "uniform", SamplingRule(), "", "auto", language=language)
            _choose_model(speech, StreamOptions(backbone=manifest.transcribe), store, SPEECH)
        remembered.pop("dataset", None)
        return cls(options, merged, remembered, manifest, root, videos, sources, computed, speech)

    def scan_context(self, store: Store) -> ScanContext:
        imports = [source.files.sources for source in self.sources.values() if isinstance(source, ImportSource)]
        stored: dict[str, Track | None] = {}
        for stream in map(store.stream, store.streams):
            stored |= {clip: entry.track or stored.get(clip) for clip, entry in stream.entries_with_unlisted().items()}
        return ScanContext(
            needs_subtitles=not self.speech and any(source.sampling == "midpoints" for source in self.sources.values()),
            imported=tuple({name: None for names in imports for name in names}) if imports else None,
            stored=stored,
        )

    def close(self) -> None:
        for source in self.sources.values():
            if isinstance(source, ImportSource):
                source.files.close()


def _default_root(options: Options, manifest: Manifest, store: Store) -> str:
    """A named dataset's usual folder comes first, so that a copied project does not read the original's files."""
    usual = f"data/{manifest.name}"
    is_usual = options.dataset_options.dataset and os.path.isdir(usual)
    return store.dataset_root if os.path.isdir(store.dataset_root) and not is_usual else usual


def _options_of_format_1(store: Store) -> dict[str, Any]:
    """Such a store recorded no options, but its dataset's name and its word vectors show two of them."""
    text = store.text_metadata
    return {"dataset": store.dataset} | (
        {"word_vectors": vectors.source_of(text.summary["word_vectors"])} if text else {}
    )


def _portable(options: DatasetOptions) -> dict[str, Any]:
    """The options that were given, with paths that hold in any working folder."""

    def absolute(name: str) -> str:
        return os.path.abspath(path) if name and os.path.exists(path := os.path.expanduser(name)) else name

    given = msgspec.to_builtins(options)
    if options.dataset:
        is_shipped = options.dataset.lower() in shipped_manifests()
        given["dataset"] = options.dataset.lower() if is_shipped else absolute(options.dataset)
    if options.word_vectors and not vectors.is_a_name(options.word_vectors):
        given["word_vectors"] = absolute(options.word_vectors)
    for key in ("text_encoder", "transcribe"):
        if key in given and is_local(given[key]):
            given[key] = absolute(given[key])
    if options.questions is not None:
        files = [options.questions] if isinstance(options.questions, str) else options.questions
        given["questions"] = [absolute(file) for file in files if file]
    return given


def _asked_streams(options: Options, manifest: Manifest, store: Store) -> dict[str, StreamOptions]:
    """The streams that the command works on, each with what it says of them: that of --stream, or else all."""
    target = options.stream or DEFAULT_STREAM
    own = {target: _overridden(manifest.streams.get(target, StreamOptions()), options.stream_options)}
    if options.stream:
        return own
    asked = dict.fromkeys(store.streams, StreamOptions()) | manifest.streams
    asked |= own if options.stream_options != StreamOptions() else {}
    for name in (name for name in store.missing_streams if name not in (*asked, SPEECH)):
        raise InputError(
            f"{store.url} lacks its stream {name}: copy the store again, extract that stream again with its options, "
            f"or drop it with `vqa-pipe remove --stream {name}`"
        )
    return asked or own


def _overridden(table: StreamOptions, flags: StreamOptions) -> StreamOptions:
    """A manifest's table under the command's options. Keys that belong to a choice go when the choice changes."""
    if _named_sampling(flags) not in (None, _named_sampling(table)):
        table = replace(table, sampling=None, frames=None, fps=None)
    if flags.features or flags.backbone not in (None, table.backbone):
        table = replace(table, backbone=None, weights=None, window_stride=None, features=None, features_name=None)
    return replace(table, **msgspec.to_builtins(flags))


def _named_sampling(given: StreamOptions) -> Sampling | None:
    return given.sampling or ("rate" if given.fps else "uniform" if given.frames else None)


def _source(store: Store, name: str, given: StreamOptions, manifest: Manifest, videos: Videos) -> Source:
    metadata = store.stream_metadata.get(name)
    stored, recorded = (metadata.settings, metadata.source) if metadata else (None, None)
    sampling = _named_sampling(given) or (stored.sampling if stored else manifest.sampling)
    if given.frames and sampling != "uniform":
        raise InputError("--frames is the number of equal steps: give --sampling uniform with it, and no --fps")
    if given.fps and sampling != "rate":
        raise InputError(f"--fps samples at a rate, so it does not go with --sampling {sampling}")
    if given.features and (given.backbone or given.weights or given.window_stride):
        raise InputError("--features computes nothing, so it takes no --backbone, --weights or --window-stride")
    if given.features_name and not given.features:
        raise InputError("--features-name names the model that made imported features: give --features with it")

    is_import = bool(given.features or (stored and stored.is_import and not (given.backbone or given.weights)))
    if stored and stored.is_import != is_import:
        stored, recorded = None, None
    if is_import:
        return _import_source(store, given, sampling, stored, recorded)
    steps = given.frames or (stored and stored.frames) or manifest.frames
    fps = given.fps or (stored and stored.fps) or manifest.fps
    if sampling == "rate" and not fps:
        raise InputError("--sampling rate needs --fps")
    rule = SamplingRule(steps if sampling == "uniform" else None, fps if sampling == "rate" else None)
    precision = given.precision or (stored.precision if stored else "auto")
    source = VideoSource(videos, sampling, rule, stored.backbone if stored else DEFAULT_BACKBONE, precision)
    _choose_model(source, given, store, name)
    return source


def _choose_model(source: VideoSource, given: StreamOptions, store: Store, name: str) -> None:
    """Set the source's model and its options: as they are given, or else as the stream has them."""
    metadata = store.stream_metadata.get(name)
    stored, recorded = (metadata.settings, metadata.source) if metadata else (None, None)
    source.path, source.window_stride, source.grid = _path(given.weights), given.window_stride, given.grid or None
    if given.backbone and is_local(given.backbone):  # the store knows it by its content, wherever it lies
        source.path = source.path or _path(given.backbone)
        source.backbone = os.path.basename(os.path.abspath(given.backbone))
    elif given.backbone:
        source.backbone, _, revision = given.backbone.partition("@")
        source.revision = revision or None
    if stored and stored.backbone == source.backbone:
        source.revision = source.revision or stored.revision
        source.window_stride = source.window_stride or stored.window_stride
        source.grid = stored.grid if given.grid is None else source.grid
        if stored.weights_file and not source.path:
            source.path = _path(recorded)
            source.weights_reminder = (
                f"{stream_title(store, name)} was made with --weights {stored.weights_file}: give it again"
            )
    if not source.has_model and (source.path or source.grid or source.window_stride):
        raise InputError("--backbone none computes nothing, so it takes no --weights, --grid or --window-stride")


def _import_source(
    store: Store, given: StreamOptions, sampling: Sampling, stored: FrameSettings | None, recorded: str | None
) -> ImportSource:
    if sampling == "rate":
        raise InputError("imported arrays have no times, so they cannot be sampled by --fps: give --frames, or neither")
    steps = (given.frames or (stored.frames if stored else None)) if sampling == "uniform" else None
    sample = store.metadata.origin.sample if store.metadata.origin else None
    if path := _path(given.features):
        return ImportSource(FeatureFiles(path), sampling, steps, given.features_name, path, None, sample, given.grid)
    assert stored is not None
    # The files may have been deleted since the import. The stream then keeps the clips that it has.
    path, files = _path(recorded), FeatureFiles(None)
    with suppress(InputError):
        files = FeatureFiles(path)
    name = stored.backbone.removeprefix(NAMED_IMPORT) if stored.backbone.startswith(NAMED_IMPORT) else None
    return ImportSource(files, sampling, steps, name, path, stored, sample, given.grid)


def _path(name: str | None) -> Path | None:
    return Path(name).expanduser().absolute() if name else None


def stream_title(store: Store, name: str) -> str:
    if name == SPEECH:
        return f"the transcript in {store.url}"
    return store.url if store.streams == [DEFAULT_STREAM] else f"the stream {name} of {store.url}"
