"""A stored clip's frames as the backbone saw them, decoded again from its videos."""

import io
import os
from collections.abc import Collection

from vqa_pipe.pipeline.core.errors import ClipError, cause
from vqa_pipe.pipeline.core.hashing import content_hash, stamp
from vqa_pipe.pipeline.media.crop import crop
from vqa_pipe.pipeline.media.fetch import open_video
from vqa_pipe.pipeline.report.pages import data_url
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import slots_of

DatasetRoot = str | os.PathLike[str] | None  # the dataset's folder; None for where it was when extracted


def slot_pictures(
    store: Store, clip_id: str, root: DatasetRoot, rows: Collection[int]
) -> tuple[dict[int, str], str | None]:
    """The address of an image for each of these rows of the first selected stream; or none, and the reason.

    Pictures are taken only from files with the very content that was extracted.
    """
    entry, preprocess = store.selected[0].entry(clip_id), store.selected[0].settings.preprocess
    slots = slots_of(entry)
    if preprocess is None:
        return {}, "The features were imported, so there are no pictures."
    root = root or store.dataset_root
    paths = [os.path.join(root, file) for file in slots.files]
    try:
        if stamp(paths) != entry.stamp and content_hash(paths) != entry.content:
            return {}, "The video has changed since it was extracted, so its pictures are not shown."
        images = {}
        for number, path in enumerate(paths):
            if wanted := {slots.frame_indices[row] for row in rows if slots.file_indices[row] == number}:
                for index, image in open_video(path).frames(wanted):
                    crop(image, preprocess).save(jpeg := io.BytesIO(), "JPEG", quality=85)
                    images[number, index] = data_url("image/jpeg", jpeg.getvalue())
    except (OSError, ClipError) as error:
        return (
            {},
            f"The video cannot be read ({cause(error)}): give the dataset's folder as --root to see its pictures.",
        )
    return {row: images[slots.file_indices[row], slots.frame_indices[row]] for row in rows}, None
