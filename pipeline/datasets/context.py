"""What a reader is told beside the manifest."""

from msgspec import Struct

from vqa_pipe.pipeline.core.records import Track


class ScanContext(Struct, frozen=True):
    needs_subtitles: bool = False  # a stream samples at their midpoints, so a missing folder of them is an error
    imported: tuple[str, ...] | None = None  # the names of imported arrays, whose clips need no videos
    # The store's clips, which questions may name without their videos, each with the subtitles found inside its video.
    stored: dict[str, Track | None] = {}
