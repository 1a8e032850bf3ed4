"""`download`: fetch what `extract` will need, for a job on nodes with no network."""

import filecmp
import os
import shutil
from pathlib import Path

from vqa_pipe.pipeline.core.outputs import check_out, has_receipt, receipted
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.encoders.weights import RESNET152, find_weights
from vqa_pipe.pipeline.text import vectors


def download(
    dataset: str | os.PathLike[str],
    *,
    backbone: str = RESNET152,
    word_vectors: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> dict[str, str | None]:
    """The paths of the weights and of the word vectors, if any: in the libraries' caches, or copied to `out`."""
    source = load_manifest(os.fspath(dataset), word_vectors=word_vectors).word_vectors
    vectors.identify(source)
    weights = find_weights(backbone, None)
    paths = {"weights": str(weights), "word_vectors": vectors.fetch(source)}
    if out is None:
        return paths
    names = {"weights": backbone + weights.suffix, "word_vectors": os.path.basename(paths["word_vectors"] or "")}
    copies = {key: Path(out, names[key]) for key, path in paths.items() if path}
    for copy in copies.values():
        check_out(copy, lambda file: has_receipt(file) or any(filecmp.cmp(file, p) for p in paths.values() if p))
    for key, copy in copies.items():
        with receipted(copy) as partial:
            shutil.copyfile(str(paths[key]), partial)
    return paths | {key: str(copy) for key, copy in copies.items()}
