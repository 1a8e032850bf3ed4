"""Subtitle tracks inside a video file."""

from pathlib import Path

from vqa_pipe.pipeline.core.errors import ClipError, InputError, cause
from vqa_pipe.pipeline.text.subtitle_formats import track_cues
from vqa_pipe.pipeline.text.subtitles import Subtitles, tidy

CONTAINERS = frozenset({".mkv", ".webm", ".mp4", ".m4v", ".mov"})
_TEXT_CODECS = frozenset({"subrip", "srt", "ass", "ssa", "mov_text", "webvtt", "text"})
# ISO 639-1 codes, as file names have them, and the 639-2 codes that containers use.
_LANGUAGES = {
    "ar": "ara", "cs": "cze ces", "da": "dan", "de": "ger deu", "el": "gre ell", "en": "eng english", "es": "spa",
    "fa": "per fas", "fi": "fin", "fr": "fre fra", "he": "heb", "hi": "hin", "hu": "hun", "id": "ind", "it": "ita",
    "ja": "jpn", "ko": "kor", "nl": "dut nld", "no": "nor", "pl": "pol", "pt": "por", "ro": "rum ron", "ru": "rus",
    "sv": "swe", "th": "tha", "tr": "tur", "uk": "ukr", "vi": "vie", "zh": "chi zho",
}  # fmt: skip
_SHORT_CODES = {long: short for short, longs in _LANGUAGES.items() for long in longs.split()}


def choose_language(tags: dict[str, str], wanted: str | None) -> str:
    """The one key of `tags` (a file or track, with its language tag) to read."""

    def code(tag: str) -> str:
        language = tag.lower().replace("_", "-").replace(".", "-").partition("-")[0]
        return _SHORT_CODES.get(language, language)

    names = list(tags)
    if wanted:
        names = (
            [name for name in names if tags[name].lower() == wanted.lower()]
            or [name for name in names if code(tags[name]) == code(wanted)]
            or [name for name in names if code(tags[name]) in ("", "und")]
        )
    if len(names) == 1:
        return names[0]
    found = ", ".join(f"{name} ({tags[name] or 'no language'})" for name in names or tags)
    if not names:
        raise InputError(f"no subtitles in --subtitle-language {wanted}; there are: {found}")
    raise InputError(f"several subtitles could be meant: {found}; choose with --subtitle-language")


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
