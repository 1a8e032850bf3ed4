"""`download`: fetch what `extract` will need, for a job on nodes with no network."""

import os
import shutil

from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.errors import Stopped, cause
from vqa_pipe.pipeline.text import vectors
from vqa_pipe.pipeline.vision.weights import RESNET152, find_weights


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
    try:
        os.makedirs(out, exist_ok=True)
        return {key: path and shutil.copyfile(path, os.path.join(out, names[key])) for key, path in paths.items()}
    except OSError as error:
        raise Stopped(f"cannot write to {out}: {cause(error)}") from None
