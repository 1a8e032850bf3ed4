"""`download`: fetch what `extract` will need, for a job on nodes with no network."""

import filecmp
import os
import shutil
from pathlib import Path
from typing import TypedDict

from vqa_pipe.pipeline.core.outputs import check_out, has_receipt, receipted
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.encoders.encoder import DEFAULT_BACKBONE, find_weights
from vqa_pipe.pipeline.text import vectors


class Download(TypedDict):
    weights: str
    word_vectors: str | None


def download(
    dataset: str | os.PathLike[str],
    *,
    backbone: str = DEFAULT_BACKBONE,
    word_vectors: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Download:
    """Put a backbone's weights and a dataset's word vectors in their libraries' caches, and return their paths.

    Args:
        word_vectors: By default, the dataset's.
        out: A folder to copy the files to as well, to give as `weights` and `word_vectors` elsewhere.
    """
    source = load_manifest(os.fspath(dataset), word_vectors=word_vectors).word_vectors
    vectors.identify(source)
    weights, archive = str(find_weights(backbone)), vectors.fetch(source)
    if out is None:
        return Download(weights=weights, word_vectors=archive)
    copies = {weights: Path(out, backbone + Path(weights).suffix)}
    copies |= {archive: Path(out, os.path.basename(archive))} if archive else {}
    for copy in copies.values():
        check_out(copy, lambda file: has_receipt(file) or any(filecmp.cmp(file, original) for original in copies))
    for original, copy in copies.items():
        with receipted(copy) as partial:
            shutil.copyfile(original, partial)
    return Download(weights=str(copies[weights]), word_vectors=str(copies[archive]) if archive else None)
