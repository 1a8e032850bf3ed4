"""The files that a stream is made from: their stamps, their sizes and hashes of their content."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from vqa_pipe.pipeline.core.hashing import content_hash, quick_hash, stamp, total_size
from vqa_pipe.pipeline.core.records import Clip
from vqa_pipe.pipeline.store.format import ClipEntry

FileNames = tuple[str, ...]  # a clip's `sources`


class InputFiles(ABC):
    """Each hash is worked out at most once. It is None for files that are absent or cannot be read."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._contents: dict[FileNames, str | None] = {(): None}

    @abstractmethod
    def stamp(self, names: FileNames) -> str:
        """A hash that changes with the files' sizes and times. It raises `OSError` if one is absent."""

    @abstractmethod
    def quick_hash(self, names: FileNames) -> str:
        """`<kind>:<hash>` for `Origin.sample`, or an empty string if the files are absent."""

    @abstractmethod
    def _hash(self, names: FileNames) -> str | None: ...

    def size(self, names: FileNames) -> int | None:
        return None

    def contents(self, clips: Iterable[Clip]) -> dict[str, str | None]:
        """Each clip's hash, by its id."""
        sources = {clip.id: clip.sources for clip in clips}
        if unread := [names for names in set(sources.values()) if names not in self._contents]:
            with ThreadPoolExecutor(8) as pool:
                self._contents.update(zip(unread, pool.map(self._hash, unread), strict=True))
        return {clip_id: self._contents[names] for clip_id, names in sources.items()}

    def possible_copies(self, clips: Sequence[Clip], entries: Collection[ClipEntry]) -> dict[str, str | None]:
        """The hashes of those clips whose size allows them to be what one of these entries was made from."""
        sizes = {entry.size for entry in entries}
        return self.contents(clip for clip in clips if sizes and (None in sizes or self.size(clip.sources) in sizes))

    def identities(self, clips: Sequence[Clip], entries: Mapping[str, ClipEntry]) -> dict[str, str]:
        """The hash of every clip that may be a copy of another. A video whose size is unique is not read."""
        new = [clip for clip in clips if clip.id not in entries and self.size(clip.sources)]
        sizes = Counter([*(self.size(clip.sources) for clip in new), *(entry.size for entry in entries.values())])
        found = self.contents(clip for clip in new if sizes[self.size(clip.sources)] > 1)
        found |= {clip_id: entry.content for clip_id, entry in entries.items()}
        return {clip_id: content for clip_id, content in found.items() if content}


class Videos(InputFiles):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._sizes: dict[FileNames, int | None] = {(): None}
        self._stamps: dict[FileNames, str] = {}  # every stream asks for them

    def _paths(self, names: FileNames) -> list[str]:
        return [f"{self.root}/{name}" for name in names]

    def stamp(self, names: FileNames) -> str:
        if names not in self._stamps:
            self._stamps[names] = stamp(self._paths(names))
        return self._stamps[names]

    def quick_hash(self, names: FileNames) -> str:
        with suppress(OSError):
            return f"video:{quick_hash(self._paths(names))}" if names else ""
        return ""

    def _hash(self, names: FileNames) -> str | None:
        with suppress(OSError):
            return content_hash(self._paths(names))
        return None

    def size(self, names: FileNames) -> int | None:
        if names not in self._sizes:
            self._sizes[names] = None
            with suppress(OSError):
                self._sizes[names] = total_size(self._paths(names))
        return self._sizes[names]
