"""A dataset on disk to clips and questions."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.records import Clip, Dataset
from vqa_pipe.pipeline.core.text_files import recording_reads
from vqa_pipe.pipeline.datasets import activitynet_qa, folder, movieqa, msvd_qa, nextqa, pororoqa, tgif_qa, tvqa
from vqa_pipe.pipeline.datasets.context import ScanContext
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.passed_over import passed_over

READERS: dict[str, Callable[[Path, Manifest, ScanContext], Dataset]] = {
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


def scan(root: Path, manifest: Manifest, context: ScanContext | None = None) -> Dataset:
    """Read the annotations. A fault in them is an error; a fault in one clip's files is that clip's `problem`."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder: give the dataset's folder as --root")
    try:
        with recording_reads() as read:
            dataset = READERS[manifest.reader](root, manifest, context or ScanContext(manifest.sampling == "midpoints"))
        unread = {_printable(file): reason for file, reason in passed_over(root, manifest, dataset, read)}
    except OSError as error:
        raise InputError(f"{error.filename or root}: {cause(error)}") from None
    if not dataset.clips:
        example = "".join(f" ({file}: {reason})" for file, reason in islice(unread.items(), 1))
        raise InputError(f"{root} holds no videos of the dataset {manifest.name}{example}: check --root")
    return replace(dataset, clips=list(map(_storable, dataset.clips)), notes=+dataset.notes, passed_over=unread)


def _printable(name: str) -> str:
    """A store holds UTF-8, and a file's name may be any bytes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _storable(clip: Clip) -> Clip:
    if any(not name.isascii() and _printable(name) != name for name in clip.sources):
        return Clip(_printable(clip.id), (), problem="its file's name is not UTF-8: rename it")
    if clip.problem or clip.subtitle_problem:
        problems = {name: _printable(text) for name in ("problem", "subtitle_problem") if (text := getattr(clip, name))}
        return replace(clip, **problems)
    return clip
