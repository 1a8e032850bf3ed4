"""Subtitle tracks inside a video file."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from vqa_pipe.pipeline.core.errors import ClipError, InputError, cause
from vqa_pipe.pipeline.core.hashing import stamp
from vqa_pipe.pipeline.core.records import Clip, Track
from vqa_pipe.pipeline.datasets.captions import usable_cues
from vqa_pipe.pipeline.datasets.context import ScanContext
from vqa_pipe.pipeline.media.names import suffix
from vqa_pipe.pipeline.text.subtitle_formats import track_cues
from vqa_pipe.pipeline.text.subtitles import Subtitles, tidy

_CONTAINERS = frozenset({".mkv", ".webm", ".mp4", ".m4v", ".mov"})
_TEXT_CODECS = frozenset({"subrip", "srt", "ass", "ssa", "mov_text", "webvtt", "text"})
# ISO 639-1 codes, as file names have them, and the 639-2 codes that containers use.
_LANGUAGES = {
    "ar": "ara", "cs": "cze ces", "da": "dan", "de": "ger deu", "el": "gre ell", "en": "eng english", "es": "spa",
    "fa": "per fas", "fi": "fin", "fr": "fre fra", "he": "heb", "hi": "hin", "hu": "hun", "id": "ind", "it": "ita",
    "ja": "jpn", "ko": "kor", "nl": "dut nld", "no": "nor", "pl": "pol", "pt": "por", "ro": "rum ron", "ru": "rus",
    "sv": "swe", "th": "tha", "tr": "tur", "uk": "ukr", "vi": "vie", "zh": "chi zho",
}  # fmt: skip
_SHORT_CODES = {long: short for short, longs in _LANGUAGES.items() for long in longs.split()}


def language_code(tag: str) -> str:
    """`en` for `en-GB`, `eng` or `English`."""
    language = tag.lower().replace("_", "-").replace(".", "-").partition("-")[0]
    return _SHORT_CODES.get(language, language)


def choose_language(tags: dict[str, str], wanted: str | None) -> str:
    """The one key of `tags` (a file or track, with its language tag) to read."""
    names = list(tags)
    if wanted:
        names = (
            [name for name in names if tags[name].lower() == wanted.lower()]
            or [name for name in names if language_code(tags[name]) == language_code(wanted)]
            or [name for name in names if language_code(tags[name]) in ("", "und")]
        )
    if len(names) == 1:
        return names[0]
    found = ", ".join(f"{name} ({tags[name] or 'no language'})" for name in names or tags)
    if not names:
        raise InputError(f"no subtitles in --subtitle-language {wanted}; there are: {found}")
    raise InputError(f"several subtitles could be meant: {found}; choose with --subtitle-language")


class TrackReader:
    """Reads the subtitles inside these clips' videos, unless the store has them and the video is unchanged."""

    def __init__(self, root: Path, clips: list[Clip], language: str | None, context: ScanContext) -> None:
        self._language, self._tracks, unread = language, dict[str, Track](), dict[str, str]()
        for clip in clips:
            if suffix(clip.id) in _CONTAINERS and os.path.isfile(path := f"{root}/{clip.sources[0]}"):
                stored, new = context.stored.get(clip.id), Track(stamp([path]), language, None)
                is_current = stored is not None and (stored.stamp, stored.language) == (new.stamp, language)
                self._tracks[clip.id] = stored if stored and is_current else new
                unread |= {} if is_current else {clip.id: path}
        with ThreadPoolExecutor(8) as pool:  # most videos have no track, and their headers show that quickly
            found = zip(unread.items(), pool.map(_has_subtitles, unread.values()), strict=True)
            self._unread = {clip_id: path for (clip_id, path), has_subtitles in found if has_subtitles}

    def read(self, clip: Clip, notes: Counter[str]) -> Track | None:
        """None for a kind of file that holds no subtitles."""
        track = self._tracks.get(clip.id)
        if track and clip.id in self._unread and (found := read_track(Path(self._unread[clip.id]), self._language)):
            return Track(track.stamp, track.language, usable_cues(found, notes))
        return track


def _has_subtitles(path: str) -> bool:
    from vqa_pipe.pipeline.media.container import open_container

    with suppress(ClipError), open_container(path, header_only=True) as container:
        return bool(container.streams.subtitles)
    return False


def read_track(path: Path, language: str | None) -> Subtitles | None:
    """The video's own subtitles, or None if it has none."""
    import av

    from vqa_pipe.pipeline.media.container import open_container

    try:
        with open_container(str(path)) as container:
            streams = list(container.streams.subtitles)
            texts = [stream for stream in streams if stream.codec_context and stream.codec_context.name in _TEXT_CODECS]
            if streams and not texts:
                raise InputError(f"{path.name} has only subtitles made of pictures: put a text file beside it")
            # A forced track has only the lines that are spoken in a foreign language.
            texts = [stream for stream in texts if not stream.disposition & av.stream.Disposition.forced] or texts
            if not (tracks := {f"track {stream.index}": stream for stream in texts}):
                return None
            tags = {track: stream.language or "" for track, stream in tracks.items()}
            track = f"track {language}" if f"track {language}" in tags else choose_language(tags, language)
            return tidy(track_cues(container, tracks[track]), f"{path.name}, {track}")
    except ClipError:
        return None  # decoding names the cause
    except (av.FFmpegError, UnicodeError) as error:
        raise InputError(f"{path.name}: its subtitles cannot be read ({cause(error)})") from None
