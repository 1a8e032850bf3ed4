"""A stored clip's frames, decoded again from its videos."""

import os
from collections.abc import Collection, Iterator

from PIL import Image

from vqa_pipe.pipeline.core.errors import ClipError, cause
from vqa_pipe.pipeline.core.hashing import content_hash, stamp
from vqa_pipe.pipeline.media.fetch import open_video
from vqa_pipe.pipeline.store.format import ClipEntry
from vqa_pipe.pipeline.store.stream import slots_of

DatasetRoot = str | os.PathLike[str] | None  # the dataset's folder; None for where it was when extracted


def stored_pictures(
    entry: ClipEntry, root: str | os.PathLike[str], rows: Collection[int]
) -> Iterator[tuple[tuple[int, int], Image.Image]]:
    """Each distinct picture of these rows, with the numbers of its file and its frame. Of two, the later is right.

    It raises `ClipError` unless the files have the very content that was extracted.
    """
    slots = slots_of(entry)
    paths = [os.path.join(root, file) for file in slots.files]
    try:
        is_changed = stamp(paths) != entry.stamp and content_hash(paths) != entry.content
        for number, path in enumerate(() if is_changed else paths):
            if wanted := {slots.frame_indices[row] for row in rows if slots.file_indices[row] == number}:
                yield from (((number, index), image.convert("RGB")) for index, image in open_video(path).frames(wanted))
    except (OSError, ClipError) as error:
        raise ClipError(f"the video cannot be read ({cause(error)}): give the dataset's folder as --root") from None
    if is_changed:
        raise ClipError("the video has changed since it was extracted")
