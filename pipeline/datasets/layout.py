"""Finding a dataset's files under its root."""

import os
import posixpath
import shlex
import unicodedata
from itertools import chain, islice
from pathlib import Path

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Split
from vqa_pipe.pipeline.datasets.tables import Row


def folded(name: str) -> str:
    """A name without what differs between file systems: letter case, and the way accents are stored."""
    return unicodedata.normalize("NFC", name).casefold()


class Listing:
    """A folder's entries, found by their exact names or else in any letter case."""

    def __init__(self, folder: Path) -> None:
        self.names = set(os.listdir(folder)) if folder.is_dir() else set()
        self._folded = {folded(name): name for name in sorted(self.names)}

    def get(self, name: str) -> str | None:
        return name if name in self.names else self._folded.get(folded(name))


def require(root: Path, relative: str) -> Path:
    """A path that the layout needs. If an archive was unpacked a level off, the error names the right root."""
    if (root / relative).exists():
        return root / relative
    nearby = chain([root.absolute().parent], islice(root.glob("*/"), 1000), islice(root.glob("*/*/"), 1000))
    for folder in nearby:
        if "__MACOSX" not in folder.parts and os.path.exists(folder / relative):
            raise InputError(
                f"{root / relative} is not there, but {folder / relative} is: use --root {shlex.quote(str(folder))}"
            )
    raise InputError(f"{root / relative} is not there: --root must be the folder that holds {relative}")


def split_files(root: Path, folder: str, pattern: str, test: str = "test") -> list[tuple[Split, Path]]:
    """Those of a dataset's three annotation files that are there. `pattern` has a `{}` for the split's name."""
    listing = Listing(root / folder)
    names: dict[Split, str] = {"train": "train", "val": "val", "test": test}
    found = [(split, root / folder / name) for split in names if (name := listing.get(pattern.format(names[split])))]
    return found or [("val", require(root, under(folder, pattern.format("val"))))]


def inside_root(row: Row, name: str) -> str:
    """A path that an annotation gives, with forward slashes, known not to leave its folder."""
    if name.replace("_", "").isalnum():  # as most are, and then there is nothing to check
        return name
    path = posixpath.normpath(name.replace("\\", "/"))
    if path.startswith(("/", "../")) or path == ".." or path[1:3] == ":/" or "\0" in path or "://" in name:
        raise row.error(f"{name!r} points outside the dataset: give a path under the root")
    return path


def under(folder: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(folder, name))
