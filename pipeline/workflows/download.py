"""`download`: fetch what `extract` will need, for a job on nodes with no network."""

import filecmp
import os
import shutil
from functools import partial
from pathlib import Path
from typing import TypedDict, cast

from vqa_pipe.pipeline.core.hub import model_folder
from vqa_pipe.pipeline.core.outputs import check_out, has_receipt, receipted
from vqa_pipe.pipeline.core.records import NO_BACKBONE
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.encoders.encoder import DEFAULT_BACKBONE, find_weights
from vqa_pipe.pipeline.text import vectors


class Download(TypedDict):
    weights: str | None
    word_vectors: str | None
    text_encoder: str | None
    transcribe: str | None


def download(
    dataset: str | os.PathLike[str],
    *,
    backbone: str = DEFAULT_BACKBONE,
    word_vectors: str | None = None,
    text_encoder: str | None = None,
    transcribe: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Download:
    """Put models and a dataset's word vectors in their libraries' caches, and return their paths.

    Args:
        word_vectors: By default, the dataset's.
        text_encoder: A sentence encoder to fetch too; by default, the dataset's.
        transcribe: A speech model to fetch too; by default, the dataset's.
        out: A folder to copy them to as well. Elsewhere, give each path as the option that the result names.
    """
    given = {"word_vectors": word_vectors, "text_encoder": text_encoder, "transcribe": transcribe}
    manifest = load_manifest(os.fspath(dataset), **given)
    vectors.identify(manifest.word_vectors)
    models = {"text_encoder": manifest.text_encoder, "transcribe": manifest.transcribe}
    fetched = {key: (name, model_folder(name)) for key, name in models.items() if name}
    if backbone != NO_BACKBONE:
        weights = find_weights(backbone)
        fetched["weights"] = (backbone + ("" if weights.is_dir() else weights.suffix), weights)
    if archive := vectors.fetch(manifest.word_vectors):
        fetched["word_vectors"] = (archive, Path(archive))
    paths = {key: path if out is None else Path(out, os.path.basename(name)) for key, (name, path) in fetched.items()}
    if out is not None:
        _copy({paths[key]: original for key, (_, original) in fetched.items()})
    return cast(Download, dict.fromkeys(Download.__annotations__) | {key: str(path) for key, path in paths.items()})


def _copy(originals: dict[Path, Path]) -> None:
    """Every place is checked before any is written."""
    for copy, original in originals.items():
        check_out(copy, partial(_is_copy, original), folder=original.is_dir())
    for copy, original in originals.items():
        with receipted(copy) as staged:
            if original.is_dir():
                shutil.copytree(original, staged, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(original, staged)


def _is_copy(original: Path, path: Path) -> bool:
    return has_receipt(path) or filecmp.cmp(path, original)
