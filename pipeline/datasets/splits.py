"""Keeping the copies of one video together, in the splits that are ours to make."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from vqa_pipe.pipeline.core.records import Dataset, Question, Split


def with_copies_together(dataset: Dataset, contents: Mapping[str, str]) -> list[Question]:
    """The questions, with one split for all that are on one video. `contents` gives the clips' hashes.

    That is the split that the tables give the video, or else that of its shortest name, the likely original.
    """
    by_video = defaultdict(list)
    for question in dataset.questions:
        by_video[contents.get(question.clips[0], question.clips[0])].append(question)
    moves: dict[str, Split] = {}
    for questions in by_video.values():
        ours = [question for question in questions if question.id in dataset.split_by_us]
        if ours and len({question.split for question in questions}) > 1:
            given = [q for q in questions if q.id not in dataset.split_by_us and not dataset.test_is_fixed]
            leader = min(given or ours, key=lambda question: (len(question.clips[0]), question.clips[0]))
            moves |= dict.fromkeys((question.id for question in ours), leader.split)
    return [replace(q, split=moves[q.id]) if q.id in moves else q for q in dataset.questions]
