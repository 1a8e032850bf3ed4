"""Telling subtitle formats apart by their content, and those that libraries read: SBV, TTML, MicroDVD and Whisper's."""

import io
import json
import re
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.text.subtitles import RawCue, Subtitles, ass_lines, check_cue_count, parse_subtitles, tidy

if TYPE_CHECKING:
    from av.container import InputContainer

FrameRate = Callable[[], float | None]  # the video's, which is looked up only if the subtitles count frames


def read_subtitles(text: str, name: str, frame_rate: FrameRate, whole_milliseconds: bool = False) -> Subtitles:
    for title, (start, cue_sign, read) in _FORMATS.items():
        if re.match(start, text[:10_000].lstrip(), re.DOTALL):
            expected = len(re.findall(cue_sign, text, re.MULTILINE))
            check_cue_count(expected, name)
            try:
                with warnings.catch_warnings(action="ignore"):  # what is left out is counted below
                    cues = read(text.lstrip(), frame_rate)
            except Exception as error:  # the libraries raise whatever their own code meets
                raise InputError(f"{name} cannot be read as {title} ({cause(error)}): convert it to SubRip") from None
            found = tidy(cues, name)
            # The libraries leave out what they do not understand, mostly without a word.
            found.unreadable += [f"{name}: a cue that cannot be read as {title}"] * (expected - len(cues))
            if not cues and expected:
                raise InputError(f"{name} holds no cues that can be read as {title}: convert it to SubRip")
            return found
    return parse_subtitles(text, name, whole_milliseconds)


def _sbv(text: str, frame_rate: FrameRate) -> list[RawCue]:
    import av

    with av.open(io.BytesIO(text.encode()), "r", format="subviewer") as container:
        return track_cues(container, container.streams.subtitles[0])


def _ttml(text: str, frame_rate: FrameRate) -> list[RawCue]:
    import pysubs2

    # pysubs2 knows the standard's `dur` as `duration`.
    return _events(pysubs2.SSAFile.from_string(re.sub(r"(?<=\s)dur=(?=[\"'])", "duration=", text), "ttml"))


def _microdvd(text: str, frame_rate: FrameRate) -> list[RawCue]:
    import pysubs2

    stated = re.match(_MICRODVD_RATE, text, re.MULTILINE)
    rate = float(stated[1].replace(",", ".")) if stated else frame_rate()
    if not rate:
        raise ValueError("it counts frames, and neither it nor its video gives their rate")
    return _events(pysubs2.SSAFile.from_string(text[stated.end() :] if stated else text, "microdvd", fps=rate))


def _whisper(text: str, frame_rate: FrameRate) -> list[RawCue]:
    import pysubs2

    return _events(pysubs2.load_from_whisper(json.loads(text)))


def _events(subtitles: Any) -> list[RawCue]:
    return [
        RawCue(f"cue {number}", event.start / 1000, event.end / 1000, ass_lines(event.text))
        for number, event in enumerate(subtitles, 1)
    ]


_MICRODVD_RATE = r"\{[01]\}\{[01]\}([0-9]+(?:[.,][0-9]+)?) *$"
# For each format: how its files begin, what marks a cue, and its reader.
_FORMATS = {
    "SBV": (r"\d+:\d\d:\d\d\.\d+,\d+:\d\d:", r"^\d+:\d\d:\d\d\.\d+,.*\n(?=.)", _sbv),
    "TTML": (r"(?:<[?!].*)?<(?:\w+:)?tt[\s>]", r"<(?:\w+:)?p[\s>]", _ttml),
    "MicroDVD": (r"\{ *\d+ *\} *\{", rf"^(?!{_MICRODVD_RATE}) *\{{.*", _microdvd),
    "Whisper's JSON": (r"\{\s*\"|\[\s*\{", r"(?!)", _whisper),
}


def track_cues(container: "InputContainer", stream: Any) -> list[RawCue]:
    """FFmpeg decodes every kind of text to an ASS event, whose ninth field is the text."""
    import av

    origin, cues = (container.start_time or 0) / av.time_base if container.streams.video else 0, list[RawCue]()
    for packet in container.demux(stream):
        if packet.size and packet.pts is not None and len(cues) <= limits.SLOTS_PER_CLIP:
            start = float(packet.pts * packet.time_base) - origin
            end = start + float((packet.duration or 0) * packet.time_base)
            for event in packet.decode():
                lines = ass_lines(event.ass.decode().split(",", 8)[-1])
                cues.append(RawCue(f"cue {len(cues) + 1}", round(start, 3), round(end, 3), lines))
    return cues
