"""Finding the video that a question names."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from vqa_pipe.pipeline.datasets.layout import folded, inside_root
from vqa_pipe.pipeline.datasets.tables import Row


class VideoFinder:
    """The clip that a row names: exactly, or else in another letter case, without its extension or its folders.

    A stored clip whose video has gone is found in the same way, if no video fits.
    """

    def __init__(self, top: Path, videos: list[str], stored: Collection[str]) -> None:
        self._top, self._videos = os.path.abspath(top) + "/", set(videos)
        self._stored, self._found = stored, dict[str, str]()
        self._indices: list[dict[str, list[str]]] = []

    def find(self, row: Row, column: str) -> str:
        written = row.name(column)
        if written in self._videos:
            return written
        if written not in self._found:
            self._found[written] = self._search(row, column, inside_root(row, written.removeprefix(self._top)))
        return self._found[written]

    def _search(self, row: Row, column: str, name: str) -> str:
        if not self._indices:
            self._indices = [_by_loose_name(c, whole) for c in (self._videos, self._stored) for whole in (True, False)]
        matches = next((index[folded(name)] for index in self._indices if folded(name) in index), [name])
        if len(matches) > 1 and name not in matches:
            raise row.error(f"`{column}` {name} could be {' or '.join(sorted(matches)[:2])}: give its whole name")
        return name if name in matches else matches[0]


def _by_loose_name(videos: Iterable[str], whole: bool) -> dict[str, list[str]]:
    """Index the clips by their whole paths, or else by the last parts of their paths."""
    found = defaultdict(list)
    for video in videos:
        parts = folded(video).split("/")
        paths = ["/".join(parts[first:]) for first in ([0] if whole else range(1, len(parts)))]
        for name in {*paths, *(posixpath.splitext(path)[0] for path in paths)}:
            found[name].append(video)
    return found
