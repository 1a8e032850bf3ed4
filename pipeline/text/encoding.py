"""Text files to strings."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import chardet

from vqa_pipe.pipeline.errors import InputError, cause

log = logging.getLogger(__name__)

COMMON_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "koi8-r", "iso8859-2", "cp874"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)


_CONTROLS = re.compile(r"\x1b\[[0-9;]*m|[\0-\x08\x0e-\x1b\x7f]")


def one_line(text: str) -> str:
    """With single spaces, and without the control characters and colour codes that exports leave."""
    return " ".join((text if text.isprintable() else _CONTROLS.sub("", text)).split())


def read_text_file(path: Path, encodings: Sequence[str] = COMMON_ENCODINGS, encoding: str | None = None) -> str:
    """The file's text with LF line ends, in `encoding` or else the likeliest of `encodings`."""
    try:
        if encoding is None:
            data = path.read_bytes()
            encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=encodings)["encoding"]
            if encoding and not encoding.lower().startswith(("ascii", "utf")):
                log.info("%s is not UTF-8; it is read as %s", path, encoding)
        return path.read_text(encoding or "utf-8").removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"{path}: {cause(error)}") from None
    except UnicodeError:
        raise InputError(f"{path} is not {encoding or 'plain'} text: save it as UTF-8") from None
