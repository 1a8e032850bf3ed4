"""How each published benchmark wants its answers written, and how it groups its question types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.datasets import activitynet_qa, nextqa

_Lines = Sequence[Mapping[str, Any]]  # for each question: its `id`, the `prediction` and the right `answer`


class SubmissionFormat(NamedTuple):
    extension: str
    answer_kind: str | None  # the one kind of answer that it holds
    encode: Callable[[_Lines], bytes]


def _movieqa(lines: _Lines) -> bytes:
    return "".join(f"{line['id']} {line['prediction']}\n" for line in lines).encode()


def _nextqa(lines: _Lines) -> bytes:
    return msgspec.json.encode({line["id"]: {key: line[key] for key in ("prediction", "answer")} for line in lines})


def _tvqa(lines: _Lines) -> bytes:
    return msgspec.json.encode({line["id"]: line["prediction"] for line in lines})


def _activitynet_qa(lines: _Lines) -> bytes:
    return msgspec.json.encode([{"question_id": line["id"], "answer": line["prediction"]} for line in lines])


SUBMISSION_FORMATS = {
    "jsonl": SubmissionFormat("jsonl", None, msgspec.json.Encoder().encode_lines),
    "movieqa": SubmissionFormat("txt", "choice", _movieqa),
    "nextqa": SubmissionFormat("json", "choice", _nextqa),
    "tvqa": SubmissionFormat("json", "choice", _tvqa),
    "activitynet-qa": SubmissionFormat("json", "word", _activitynet_qa),
}
_TYPE_GROUPS = {"nextqa": nextqa.TYPE_GROUPS, "activitynet-qa": activitynet_qa.TYPE_GROUPS}  # by task


def reported_types(question: Question) -> set[str]:
    """The question's own type, and the group of types that its benchmark also reports it under."""
    group = _TYPE_GROUPS.get(question.task, {}).get(question.type or "")
    return set(filter(None, (question.type, group)))
