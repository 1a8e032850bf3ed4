"""Subtitle tracks inside a video file."""

from pathlib import Path

from vqa_pipe.pipeline.errors import ClipError, InputError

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


def read_track(path: Path, language: str | None) -> str | None:
    """The video's own subtitles as SubRip text, or None if it has none."""
    import av
    import ffmpeg

    from vqa_pipe.pipeline.video.container import open_container

    try:
        with open_container(str(path)) as container:
            demuxer = container.format.name.partition(",")[0]
            streams = list(container.streams.subtitles)
            texts = [stream for stream in streams if stream.codec_context and stream.codec_context.name in _TEXT_CODECS]
            # A forced track has only the lines that are spoken in a foreign language.
            texts = [stream for stream in texts if not stream.disposition & av.stream.Disposition.forced] or texts
            tags = {f"track {stream.index}": stream.language or "" for stream in texts}
    except ClipError:
        return None  # decoding names the cause
    if not tags:
        if streams:
            raise InputError(f"{path.name} has only subtitles made of pictures: put a text file beside it")
        return None
    track = f"track {language}" if f"track {language}" in tags else choose_language(tags, language)
    source = ffmpeg.input(f"file:{path.absolute()}", format=demuxer, protocol_whitelist="file", nostdin=None)
    try:
        return source[track.split()[1]].output("pipe:", format="srt").run(quiet=True)[0].decode().replace("\r", "")
    except FileNotFoundError:
        raise InputError(f"{path.name} has a subtitle track: install the ffmpeg program to read it") from None
    except (ffmpeg.Error, UnicodeDecodeError):
        raise InputError(f"{path.name}: ffmpeg cannot read its subtitle {track}") from None
