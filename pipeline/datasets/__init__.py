"""A dataset on disk to clips and questions."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from vqa_pipe.pipeline.datasets import activitynet_qa, folder, movieqa, msvd_qa, nextqa, pororoqa, tgif_qa, tvqa
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.errors import InputError, cause
from vqa_pipe.pipeline.records import Clip, Dataset

READERS: dict[str, Callable[[Path, Manifest], Dataset]] = {
    "activitynet-qa": activitynet_qa.read,
    "folder": folder.read,
    "movieqa": movieqa.read,
    "msrvtt-qa": msvd_qa.read,
    "msvd-qa": msvd_qa.read,
    "nextqa": nextqa.read,
    "pororoqa": pororoqa.read,
    "tgif-qa": tgif_qa.read,
    "tvqa": tvqa.read,
}


def scan(root: Path, manifest: Manifest) -> Dataset:
    """Read the annotations. A fault in them is an error; a fault in one clip's files is that clip's `problem`."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder: give the dataset's folder as --root")
    try:
        dataset = READERS[manifest.reader](root, manifest)
    except OSError as error:
        raise InputError(f"{error.filename or root}: {cause(error)}") from None
    if not dataset.clips:
        raise InputError(f"{root} holds no videos of the dataset {manifest.name}: check --root")
    return replace(dataset, clips=[_storable(clip) for clip in dataset.clips], notes=+dataset.notes)


def _storable(clip: Clip) -> Clip:
    """A store holds UTF-8, and a file's name may be any bytes."""

    def printable(name: str) -> str:
        return name.encode(errors="surrogateescape").decode(errors="backslashreplace")

    if any(not name.isascii() and printable(name) != name for name in clip.sources):
        return Clip(printable(clip.id), (), problem="its file's name is not UTF-8: rename it")
    return replace(clip, problem=printable(clip.problem)) if clip.problem else clip
