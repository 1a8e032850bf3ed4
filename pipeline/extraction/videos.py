"""A dataset's videos as files: their sizes, and hashes of their content, each worked out at most once."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from vqa_pipe.pipeline.core.hashing import content_hash, quick_hash, total_size
from vqa_pipe.pipeline.core.records import Clip
from vqa_pipe.pipeline.store.format import ClipEntry

Sources = tuple[str, ...]


class Videos:
    """Sizes and hashes are None for a video that is absent or cannot be read."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._sizes: dict[Sources, int | None] = {(): None}
        self._contents: dict[Sources, str | None] = {(): None}

    def paths(self, sources: Sources) -> list[str]:
        return [f"{self.root}/{source}" for source in sources]

    def size(self, sources: Sources) -> int | None:
        if sources not in self._sizes:
            self._sizes[sources] = None
            with suppress(OSError):
                self._sizes[sources] = total_size(self.paths(sources))
        return self._sizes[sources]

    def contents(self, clips: Iterable[Clip]) -> dict[str, str | None]:
        """Each clip's hash, by its id."""
        sources = {clip.id: clip.sources for clip in clips}
        unread = [files for files in set(sources.values()) if files not in self._contents]
        with ThreadPoolExecutor(8) as pool:
            self._contents.update(zip(unread, pool.map(self._hash, unread), strict=True))
        return {clip_id: self._contents[files] for clip_id, files in sources.items()}

    def _hash(self, sources: Sources) -> str | None:
        with suppress(OSError):
            return content_hash(self.paths(sources))
        return None

    def mark(self, clip: Clip) -> str:
        """A hash that costs little, for `Origin.sample`; empty if there is no video."""
        with suppress(OSError):
            return f"video:{quick_hash(self.paths(clip.sources))}" if clip.sources else ""
        return ""

    def possible_copies(self, clips: Sequence[Clip], entries: Collection[ClipEntry]) -> dict[str, str | None]:
        """The hashes of those clips whose size allows them to be one of these entries' videos."""
        sizes = {entry.size for entry in entries}
        return self.contents(clip for clip in clips if sizes and (None in sizes or self.size(clip.sources) in sizes))

    def identities(self, clips: Sequence[Clip], entries: Mapping[str, ClipEntry]) -> dict[str, str]:
        """The hash of every clip that may be a copy of another. A video with a size of its own is not read."""
        new = [clip for clip in clips if clip.id not in entries and self.size(clip.sources)]
        sizes = Counter([*(self.size(clip.sources) for clip in new), *(entry.size for entry in entries.values())])
        found = self.contents(clip for clip in new if sizes[self.size(clip.sources)] > 1)
        found |= {clip_id: entry.content for clip_id, entry in entries.items()}
        return {clip_id: content for clip_id, content in found.items() if content}
