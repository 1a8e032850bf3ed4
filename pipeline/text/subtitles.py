"""SubRip, WebVTT and ASS/SSA text to cues. Whatever cannot be read is reported, never dropped in silence."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Cue
from vqa_pipe.pipeline.core.text_files import one_line

_TIME = r"(-?)(?:(\d{1,4}) ?: ?)?(\d{1,4}) ?: ?(\d{1,3})(?:([,.:]) ?(\d{1,9}))?"
_ARROW = r"(?:-{1,3} ?(?:>|&gt;)|[–—]>|→)"
_TIMING = re.compile(rf"(?:\d{{1,6}} +(?=\d+:))?{_TIME}\s*{_ARROW}\s*{_TIME}(?:\s+\w+:\S+)*")
_BROKEN_TIMING = re.compile(
    rf"(?:-?\d\S*:\S+\s*)?{_ARROW}\s*-?\d+:\d.*|-?\d+:\d\S*\s*{_ARROW}.*|\d+:\d\d:\d\d[,.]\d+\b.*"
)
_VTT_BLOCK = re.compile(r"(?:NOTE(?:\s.*)?|STYLE|REGION)")
_VTT_HEADER = re.compile(r"WEBVTT(?:\s.*)?")
_HIGHLIGHT = re.compile(r"<(?:u|b|c\.[^<>]*|font [^<>]*)>[^<>]*</(?:u|b|c|font)>", re.IGNORECASE)
_ASS_HIGHLIGHT = re.compile(r"\\(?:u1|b1|1?c&)")
_TAG = re.compile(
    r"</?(?:[biusc]|em|strong|ruby|v|lang|font|span|p)(?:\.[^\s<>]*)?\s*>"
    r"|<(?:v|lang)(?:\.[^\s<>]*)?\s[^<>]*>|<(?:font|span|p)\s[^<>]*>|<rt>[^<>]*(?:</rt>)?|<\d[\d:.]+>"
    r"|\{ ?\\[^{}]*\}|\{/?[bius]\}|\{[yc]:[^{}]*\}|[\u200b\u200e\u200f\u202a-\u202e\ufeff]",
    re.IGNORECASE,
)
_BREAK = re.compile(r"<br\s*/?>|\\[Nh]", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w{1,8};")
_WORD_TIME = re.compile(r"<\d[\d:.]+>")
_ASS_COLUMNS = ["layer", "start", "end", "style", "name", "marginl", "marginr", "marginv", "effect", "text"]
_ROLLING_GAP_SECONDS = 0.05
_MOST_ROWS = 15  # that a television shows at once


@dataclass
class Subtitles:
    cues: list[Cue] = field(default_factory=list)  # by start time; a cue's text may be empty
    unreadable: list[str] = field(default_factory=list)  # the place and cause of each block left out


class RawCue(NamedTuple):
    place: str  # such as "line 12"
    start_seconds: float
    end_seconds: float
    lines: list[str]  # with their markup


@dataclass
class _Block:
    line_number: int
    timing: re.Match[str] | None  # None if its times cannot be read
    lines: list[str] = field(default_factory=list)


def parse_subtitles(text: str, name: str, whole_milliseconds: bool = False) -> Subtitles:
    """Read SubRip, WebVTT or ASS, whatever the file is called.

    With `whole_milliseconds`, `00:00:56,98` is always 56.098 s. Otherwise it is so only in a file that has
    three digits after other commas, where zeros must have been dropped.
    """
    if text.count("\n") > limits.SUBTITLE_LINES:
        raise InputError(f"{name} has more than the limit of {limits.SUBTITLE_LINES:,} lines")
    lines = [line.strip("\ufeff\0\x1a \t") for line in text.split("\n")]
    is_ass = any(line.lower() in ("[events]", "[script info]") for line in lines)
    blocks = list(_ass_blocks(lines) if is_ass else _timed_blocks(lines))
    fractions = {len(block.timing[group] or "") for block in blocks if block.timing for group in (6, 12)}
    whole_milliseconds |= 3 in fractions
    cues, unreadable = [], []
    for block in blocks:
        if block.timing is None:
            unreadable.append(f"{name}, line {block.line_number}: a block with no readable times")
            continue
        fields = block.timing.groups()
        start, end = _seconds(fields[:6], whole_milliseconds), _seconds(fields[6:], whole_milliseconds)
        cues.append(RawCue(f"line {block.line_number}", start, end, block.lines))
    is_bare_header = not blocks and (is_ass or _VTT_HEADER.fullmatch(next(filter(None, lines), "")))
    if not cues and any(lines) and not is_bare_header:
        raise InputError(f"{name} holds no cues that can be read as SubRip, WebVTT or ASS")
    if sum(map(bool, map(_VTT_HEADER.fullmatch, lines))) > 1:  # joined segments, which repeat a cue that spans a seam
        cues = list({(cue.start_seconds, cue.end_seconds, *cue.lines): cue for cue in cues}.values())
    found = tidy(cues, name)
    found.unreadable[:0] = unreadable
    return found


def check_cue_count(count: int, name: str) -> None:
    if count > limits.SLOTS_PER_CLIP:
        raise InputError(f"{name} has {count:,} cues; the limit is {limits.SLOTS_PER_CLIP:,}")


def tidy(cues: list[RawCue], name: str) -> Subtitles:
    """Cues of any format as plain words, in order of start, with what is only shown again kept once."""
    check_cue_count(len(cues), name)
    found, timed, last_lines = Subtitles(), list[Cue](), list[str]()
    for place, start, end, lines in sorted(cues, key=lambda cue: cue.start_seconds):
        too_long = sum(map(len, lines)) > 20 * limits.SENTENCE_CHARACTERS
        text = "" if too_long else "\n".join(filter(None, map(strip_markup, lines)))
        if too_long or len(text) > limits.SENTENCE_CHARACTERS:
            raise InputError(
                f"{name}, {place}: the cue is longer than the limit of {limits.SENTENCE_CHARACTERS:,} characters"
            )
        if end < start:
            found.unreadable.append(f"{name}, {place}: a cue that ends before it starts")
            continue
        last = timed[-1] if timed and text and timed[-1].text == text else None
        # Word highlighting shows one sentence again and again, each time with another word marked.
        highlighted = lines != last_lines and any(map(_marks_a_word, (*lines, *last_lines))) if last else False
        if last and highlighted and abs(start - last.end_seconds) <= _ROLLING_GAP_SECONDS:
            timed[-1] = Cue(last.start_seconds, max(end, last.end_seconds), text)
        else:
            timed.append(Cue(start, end, text))
        last_lines = lines
    word_times = any(_WORD_TIME.search(line) for cue in cues for line in cue.lines)
    found.cues = [
        Cue(cue.start_seconds, cue.end_seconds, cue.text.replace("\n", " ")) for cue in _unroll(timed, word_times)
    ]
    return found


def _marks_a_word(line: str) -> bool:
    """Markup around the whole line is only a style, and does not count."""
    rest, marks = _HIGHLIGHT.subn("", line, 1)
    return bool(marks and strip_markup(rest))


def strip_markup(text: str) -> str:
    """Plain words on one line. Angle brackets that are no known tag, as in `a < b` or `<sighs>`, are text."""
    text = _TAG.sub("", _BREAK.sub(" ", text))
    return one_line(_ENTITY.sub(lambda entity: html.unescape(entity[0]), text).replace("\u200e", ""))


def _seconds(fields: tuple[str | None, ...], whole_milliseconds: bool) -> float:
    sign, hours, minutes, seconds, mark, digits = fields
    digits = digits or "0"
    dropped_zeros = whole_milliseconds and mark == "," and (len(digits) < 3 or digits == "1000")
    milliseconds = int(digits) if dropped_zeros else round(float(f"0.{digits}") * 1000)
    whole_seconds = 3600 * int(hours or 0) + 60 * int(minutes or 0) + int(seconds or 0)
    return (1000 * whole_seconds + milliseconds) / (-1000 if sign else 1000)


def _timed_blocks(lines: list[str]) -> Iterator[_Block]:
    """Cut SubRip or WebVTT at its timing lines, not at blank lines, which real files have anywhere or nowhere."""
    is_vtt = next(filter(None, lines), "").startswith("WEBVTT")
    timings = [_TIMING.fullmatch(line) if len(line) < 500 else None for line in lines]
    starts = [
        bool(timing or (len(line) < 500 and _BROKEN_TIMING.fullmatch(line)))
        for line, timing in zip(lines, timings, strict=True)
    ]
    following = [len(lines)] * len(lines)  # the next line that is not blank
    for index in range(len(lines) - 2, -1, -1):
        following[index] = index + 1 if lines[index + 1] else following[index + 1]
    starts.append(False)

    block: _Block | None = None
    in_note, last_number = False, None
    for index, line in enumerate(lines):
        after_blank, before_timing = index == 0 or not lines[index - 1], starts[following[index]]
        is_number = line.isascii() and line.isdigit() and len(line) < 10
        is_next_number = is_number and last_number is not None and int(line) == last_number + 1
        if starts[index]:
            if block:
                yield block
            block, in_note = _Block(index + 1, timings[index]), False
        elif not line:
            in_note = False
        elif in_note or (is_vtt and (_VTT_HEADER.fullmatch(line) or (after_blank and _VTT_BLOCK.fullmatch(line)))):
            in_note = True
        elif is_number and before_timing and _labels_a_cue(block, after_blank, starts[index + 1], is_next_number):
            last_number = int(line)
        elif is_vtt and after_blank and starts[index + 1]:
            pass  # a cue's name
        elif block and after_blank and is_next_number and (block.lines or not before_timing):
            yield block
            block, last_number = _Block(index + 1, None), int(line)  # a numbered block that has lost its times
        elif block:
            block.lines.append(line)
        elif is_number:
            block, last_number = _Block(index + 1, None), int(line)
    if block:
        yield block


def _labels_a_cue(block: _Block | None, after_blank: bool, adjacent: bool, is_next_number: bool) -> bool:
    """Whether a number that comes before a timing line is that cue's number, and not the last cue's words."""
    if block is None or (adjacent and (after_blank or is_next_number)):
        return True
    return bool(block.lines) and after_blank and is_next_number


def _ass_blocks(lines: list[str]) -> Iterator[_Block]:
    columns, in_events = _ASS_COLUMNS, False
    for number, line in enumerate(lines, 1):
        kind, _, rest = line.partition(":")
        if line.startswith("["):
            in_events = line.lower() == "[events]"
        elif in_events and kind.lower() == "format":
            columns = [column.strip().lower() for column in rest.split(",")]
        elif kind.lower() == "dialogue":
            row = dict(zip(columns, rest.split(",", len(columns) - 1), strict=False))
            timing = _TIMING.fullmatch(f"{row.get('start', '').strip()} --> {row.get('end', '').strip()}")
            yield _Block(number, timing if "text" in row else None, ass_lines(row.get("text", "")))


def ass_lines(text: str) -> list[str]:
    """ASS text without the comments in its `{...}` blocks, and without the drawing commands that follow a `\\p1`."""
    first, *pieces = re.split(r"\{([^{}]*)\}", text)
    kept, drawing = [first], False
    for override, following in zip(pieces[::2], pieces[1::2], strict=True):
        if modes := re.findall(r"\\p(\d)", override):
            drawing = modes[-1] != "0"
        kept.append("" if drawing else f"<u>{following}</u>" if _ASS_HIGHLIGHT.search(override) else following)
    return re.split(r"\\[Nn]", "".join(kept))


def _unroll(cues: list[Cue], word_times: bool) -> list[Cue]:
    """Automatic captions scroll: each cue begins with the last lines of the one before. Keep each line where it is new.

    People repeat themselves too, so this is done only if the file as a whole scrolls.
    """
    lines = [cue.text.split("\n") for cue in cues]
    repeats = [0] * len(cues)  # how many of a cue's lines were shown already
    for index, (before, cue) in enumerate(pairwise(cues), 1):
        if cue.text and cue.start_seconds - before.end_seconds <= _ROLLING_GAP_SECONDS:
            shown, now = lines[index - 1], lines[index]
            most = min(len(shown), len(now), _MOST_ROWS)
            repeats[index] = next((count for count in range(most, 0, -1) if now[:count] == shown[-count:]), 0)
    scrolls = sum(0 < repeat < len(shown) for repeat, shown in zip(repeats, lines, strict=True))
    if scrolls < (1 if word_times else 2) or 2 * sum(map(bool, repeats)) < len(cues) - 1:
        return cues
    return [
        Cue(cue.start_seconds, cue.end_seconds, "\n".join(shown[repeat:]))
        for cue, shown, repeat in zip(cues, lines, repeats, strict=True)
        if shown[repeat:]
    ]
