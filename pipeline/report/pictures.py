"""A stored clip's frames as the backbone saw them, for a page."""

import io
from collections.abc import Collection

from PIL import ImageOps

from vqa_pipe.pipeline.core.errors import ClipError
from vqa_pipe.pipeline.media.crop import crop
from vqa_pipe.pipeline.report.pages import data_url
from vqa_pipe.pipeline.store.pictures import DatasetRoot, stored_pictures
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import slots_of

_UNCROPPED_SIZE = (256, 256)


def slot_pictures(
    store: Store, clip_id: str, root: DatasetRoot, rows: Collection[int]
) -> tuple[dict[int, str], str | None]:
    """The address of an image for each of these rows of the first selected stream; or none, and the reason."""
    entry, settings, images = store.selected[0].entry(clip_id), store.selected[0].settings, {}
    if settings.preprocess is None:
        return {}, "The features were imported, so there are no pictures."
    try:
        for place, image in stored_pictures(entry, root or store.dataset_root, rows):
            shown = crop(image, settings.preprocess) if settings.width else ImageOps.contain(image, _UNCROPPED_SIZE)
            shown.save(jpeg := io.BytesIO(), "JPEG", quality=85)
            images[place] = data_url("image/jpeg", jpeg.getvalue())
    except ClipError as error:
        return {}, f"There are no pictures, because {error}."
    slots = slots_of(entry)
    return {row: images[slots.file_indices[row], slots.frame_indices[row]] for row in rows}, None
