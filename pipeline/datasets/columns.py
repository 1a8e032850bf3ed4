"""Which of a table's columns holds what."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from string import ascii_lowercase

from vqa_pipe.pipeline.datasets.manifest import ColumnRole
from vqa_pipe.pipeline.datasets.question_files import GROUP, KEY, OWN_KEY
from vqa_pipe.pipeline.datasets.tables import Row, column_name

# Where a table has several, the first is meant: Video-MME names its files by `videoID`, and not by `video_id`.
_USUAL_NAMES: dict[ColumnRole, str] = {
    "video": "video video_path video_file video_name videoid video_id video_idx vid_name vid q_uid clip clip_id "
    f"filename file_name {KEY} {OWN_KEY}",
    "question": "question q question_text query",
    "answer": "answer correct_answer correct_choice correct_option answer_id answer_idx answer_index correct_idx "
    "correct_index gt_answer ground_truth gt label",
    "options": "options candidates choices option answer_choices answer_options",
    "id": f"id question_id qid q_uid question_idx uid {OWN_KEY}",
    "type": f"type question_type task_type question_category category dim area {GROUP}",
    "task": "task",
    "split": "split",
    "start": "start start_time start_seconds",
    "end": "end end_time end_seconds",
}
_OPTION_PREFIXES = ("a", "option", "choice", "candidate", "answer", "opt", "")
NO_OPTIONS = "none"


def names_for(role: ColumnRole, given: Mapping[ColumnRole, str]) -> list[str]:
    return [column_name(given[role])] if role in given else _USUAL_NAMES[role].split()


@dataclass(frozen=True)
class Columns:
    roles: dict[ColumnRole, str]  # without the roles that no column has
    options: list[str]  # one column for each option, where there is no list of them
    others: list[str]

    @classmethod
    def of(cls, names: Collection[str], given: Mapping[ColumnRole, str], first: Row) -> "Columns":
        """`given` is --columns. Its `options` may also be the start of numbered names, or names joined by `+`."""
        roles: dict[ColumnRole, str] = {}
        for role in _USUAL_NAMES:
            taken = {column_name(name) for other, name in given.items() if other != role}
            if name := next((name for name in names_for(role, given) if name in names and name not in taken), None):
                roles[role] = name
        free = [name for name in names if name and name not in roles.values()]
        if roles.get("answer") == "answer" and "options" not in given:  # answer1 and answer2 may be other right answers
            free = [name for name in free if not name.startswith("answer")]
        options = _option_columns(free, given.get("options"), first) if "options" not in roles or "a0" in names else []
        if options:
            roles.pop("options", None)
        for role, name in given.items():
            if role not in roles and not (role == "options" and (options or name == NO_OPTIONS)):
                raise first.error(f"there is no field `{name}`, which --columns names; there are: {_listed(names)}")
        for needed in ("video", "question"):
            if needed not in roles:
                raise first.error(
                    f"no field is `{needed}`: name it with --columns {needed}=NAME, from {_listed(names)}"
                )
        used = {*roles.values(), *options, ""}
        return cls(roles, options, [name for name in names if name not in used])


def _listed(names: Collection[str]) -> str:
    return ", ".join(names)[:300]


def _option_columns(names: list[str], given: str | None, first: Row) -> list[str]:
    if given and "+" in given:
        columns = list(map(column_name, given.split("+")))
        return columns if set(columns) <= set(names) else []
    for prefix in [column_name(given)] if given else _OPTION_PREFIXES:
        for pattern in (r"_?([0-9]{1,3})", r"_?([a-z])") if prefix else (r"([a-j])",):
            matches = [match for name in names if (match := re.fullmatch(re.escape(prefix) + pattern, name))]
            places = {int(m[1]) if m[1].isdigit() else ascii_lowercase.index(m[1]): m[0] for m in matches}
            if matches and matches[0][1].isdigit():
                if min(places) > 1 or max(places) - min(places) >= len(places) or len(places) < len(matches):
                    raise first.error(
                        f"the options are {_listed([m[0] for m in matches])}, but must be numbered with no gap"
                    )
                return [places[place] for place in sorted(places)]
            if prefix != "a" and {0, 1} <= places.keys():
                return [places[place] for place in range(len(places)) if set(range(place + 1)) <= places.keys()]
    return []
