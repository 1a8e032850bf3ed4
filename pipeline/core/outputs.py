"""The rule for every --out: vqa-pipe never replaces what it did not write.

Stores, runs and pages say inside that they are ours. Predictions, exports and downloads are in other people's formats,
so each gets a hidden receipt beside it, with the sizes and times of its files.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vqa_pipe.pipeline.core.atomic import replacing, write_bytes
from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.hashing import fingerprint


def has_receipt(path: Path) -> bool:
    """Whether `receipted` wrote this file or folder, and nobody has changed it since."""
    with suppress(OSError):
        return _stamp(path).encode() in _receipt(path).read_bytes().split()
    return False


def check_out(
    out: str | os.PathLike[str],
    is_ours: Callable[[Path], bool] = has_receipt,
    *,
    folder: bool = False,
    overwrite: bool = True,
) -> Path:
    """The path to write, which is new, empty, or our own earlier output. That last needs `overwrite`."""
    path = Path(os.path.realpath(os.path.expanduser(out)))
    try:
        if not os.path.lexists(path) or _is_empty(path, folder):
            return path
        ours = (path.is_dir() if folder else path.is_file()) and is_ours(path)
    except OSError as error:
        raise InputError(f"{out}: {cause(error)}; name another --out") from None
    if not ours:
        what = "holds other files" if folder and path.is_dir() else "is not as vqa-pipe wrote it"
        raise InputError(f"{out} {what}, and is left as it is: name another --out")
    if not overwrite:
        raise InputError(f"{out} exists: name another --out, or give --overwrite")
    return path


@contextmanager
def receipted(path: Path) -> Iterator[Path]:
    """`atomic.replacing`, with a receipt. That lists the old output too, in case a kill leaves it in place."""
    with replacing(path) as partial:
        yield partial
        stamps = [_stamp(partial), *([_stamp(path)] if has_receipt(path) else [])]
        write_bytes(_receipt(path), "\n".join(stamps).encode())


def _is_empty(path: Path, folder: bool) -> bool:
    if folder:
        return path.is_dir() and not os.listdir(path)
    return path.is_file() and not path.stat().st_size


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name[:200]}.vqa-pipe")


def _stamp(path: Path) -> str:
    files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names] or [str(path)]
    statuses = {os.fsencode(file[len(str(path)) :]): os.lstat(file) for file in files}
    return fingerprint(sorted((name, status.st_size, status.st_mtime_ns) for name, status in statuses.items()))
