"""The stage graph. A stage's fingerprint covers its own settings and those of every stage that it reads."""

from collections.abc import Mapping
from typing import NamedTuple

from vqa_pipe.pipeline.core.hashing import fingerprint


class Stage(NamedTuple):
    reads: tuple[str, ...]
    settings: tuple[str, ...]
    group: str | None  # the name that --stages knows it by


STAGES = {
    "scan": Stage((), ("dataset",), None),
    "plan": Stage(("scan",), ("sampling", "frames"), "frames"),
    "decode": Stage(("plan",), ("preprocess",), "frames"),
    "embed": Stage(("decode",), ("backbone", "weights_sha256", "precision"), "frames"),
    "write": Stage(("embed",), ("width",), "frames"),
    "tokenise": Stage(("scan",), ("tokenizer", "sentences"), "text"),
    "flag": Stage(("tokenise",), ("pronouns",), "text"),
    "vectors": Stage(("tokenise",), ("word_vectors",), "text"),
}
GROUPS = ("frames", "text")


def settings_of(name: str) -> list[str]:
    """The settings that decide a stage's output, earliest first."""
    stage = STAGES[name]
    return [*(setting for earlier in stage.reads for setting in settings_of(earlier)), *stage.settings]


def stage_fingerprint(name: str, settings: Mapping[str, object]) -> str | None:
    """None while a setting is not known, as the weights' hash is not before they are fetched."""
    names = settings_of(name)
    return fingerprint(name, [settings[key] for key in names]) if all(key in settings for key in names) else None
