"""The failures that users meet. Each message is one line: the file, the place and the mend."""


class InputError(Exception):
    """Bad usage or input, found before anything was changed (exit status 2)."""


class Stopped(Exception):
    """The work stopped midway, and the same command goes on from there (exit status 3)."""


class ClipError(Exception):
    """One clip cannot be extracted; the others are not affected."""


def cause(error: BaseException) -> str:
    """What a library's exception says, as one short line."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:300]


def flag(keyword: str) -> str:
    """The command's option for a Python keyword, by which messages name it."""
    return "--" + keyword.replace("_", "-")
