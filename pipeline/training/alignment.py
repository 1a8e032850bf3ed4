"""How a clip's streams and cues meet: which stored row of each stream fills each slot of a story."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.store.format import ClipEntry
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import Stream, slots_of

_TIE_SECONDS = 1e-6  # stored times are rounded to microseconds


def samples_at_cues(store: Store) -> bool:
    """Whether the first selected stream has a row for each caption."""
    first = store.selected[0]
    return first.metadata is not None and first.settings.row_per_caption


class Alignment:
    """The first selected stream sets the slots, and each other gives the row that is nearest in time.

    With `by_cues`, the cues of a clip that has some set its slots instead.
    """

    def __init__(self, store: Store, by_cues: bool) -> None:
        self._store, self._streams, self._by_cues = store, store.selected, by_cues
        self._dialogues: dict[str, ClipEntry | None] = {}

    def check(self, clips: Iterable[str], needs_rows: bool) -> None:
        """Raise `InputError` now for any of these clips that could not be loaded later."""
        for stream in (each for each in self._streams if needs_rows and not each.settings.width):
            raise InputError(
                f"the stream {stream.name} of {self._store.url} has no features, since it was made with "
                "--backbone none: name another in --streams"
            )
        for clip in clips if self._by_cues or len(self._streams) > 1 else ():
            videos = {s.entries[clip].content for s in self._streams if not s.settings.is_import}
            if len(videos) > 1:
                raise InputError(
                    f"{self._store.url}: its streams were made from different versions of the video {clip}; "
                    "run `vqa-pipe extract` again, on all streams"
                )
            if self.dialogue(clip) and needs_rows and not all(s.settings.row_per_caption for s in self._streams):
                self._cue_times(clip)

    def dialogue(self, clip: str) -> ClipEntry | None:
        """The entry whose cues set the clip's slots, or None if the first stream sets them."""
        if self._by_cues and clip not in self._dialogues:
            every_stream = chain(self._streams, map(self._store.stream, self._store.streams))
            entries, text = (stream.entries.get(clip) for stream in every_stream), self._store.stored_text
            entry = next((entry for entry in entries if entry and text.has_captions(clip, entry.captions)), None)
            if entry is None:
                raise self._store.outdated_text(clip)
            if entry.subtitle_problem:
                raise InputError(
                    f"{self._store.url} has no cues for the clip {clip} ({entry.subtitle_problem}): "
                    "mend or remove its subtitles and extract again, or use a model that reads no captions"
                )
            self._dialogues[clip] = entry if any(entry.captions) else None
        return self._dialogues.get(clip)

    def slots(self, clip: str) -> int:
        dialogue = self.dialogue(clip)
        return len(dialogue.captions) if dialogue else self._streams[0].entry(clip).rows

    def rows(self, clip: str) -> list[np.ndarray | None]:
        """For each stream, its row for each slot; None where its rows are the slots."""
        by_cues, first = self.dialogue(clip) is not None, self._streams[0]
        is_exact = [stream.settings.row_per_caption if by_cues else stream is first for stream in self._streams]
        if all(is_exact):
            return [None] * len(is_exact)
        times = self._cue_times(clip) if by_cues else self._row_times(first, clip)
        return [
            None if exact else nearest(self._row_times(stream, clip), times)
            for stream, exact in zip(self._streams, is_exact, strict=True)
        ]

    def features(self, clip: str) -> np.ndarray:
        """[slots, width]: the streams' rows side by side. A grid gives its mean."""
        parts = []
        for stream, rows in zip(self._streams, self.rows(clip), strict=True):
            features = self._store.clip(clip, stream.name).features
            features = features if rows is None else features[rows]
            parts.append(features.mean((1, 2), np.float32).astype(features.dtype) if features.ndim == 4 else features)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def seconds(self, clip: str) -> float | None:
        """The clip's length; None if no stream has timed its video."""
        ends = self._source_ends(clip)
        return None if ends is None else float(ends[-1])

    def slot_times(self, clip: str) -> np.ndarray:
        """[slots, 2]: when each slot starts and ends. In a clip of unknown length, these are shares of it."""
        dialogue, is_timed = self.dialogue(clip), self.seconds(clip) is not None
        if dialogue and dialogue.cue_times and is_timed:
            return np.array(dialogue.cue_times)
        if dialogue:
            times = self._cue_times(clip) if is_timed else (np.arange(self.slots(clip)) + 0.5) / self.slots(clip)
        else:
            times = self._row_times(self._streams[0], clip)
        return np.stack([times, times], 1)

    def cut_times(self, clip: str) -> np.ndarray:
        """`slot_times` in true seconds, which cutting a story to a question's span needs."""
        entry = self.dialogue(clip) or self._streams[0].entry(clip)
        if self.seconds(clip) is not None:
            return self.slot_times(clip)
        if len(entry.cue_times) == self.slots(clip) and (self.dialogue(clip) or samples_at_cues(self._store)):
            return np.array(entry.cue_times)
        raise InputError(
            f"{self._store.url}: the rows of {clip} have no times, so they cannot be cut to a question's span: "
            "add a stream of the videos to --streams, or give --no-spans"
        )

    def _source_ends(self, clip: str) -> np.ndarray | None:
        """When each of the clip's files ends, if they are played in order; None if no stream has timed the video."""
        entries = [entry for entry in (*(s.entries[clip] for s in self._streams), self.dialogue(clip)) if entry]
        timed = [(entry, entry.stats) for entry in entries if entry.stats and entry.stats.seconds]
        if not timed:
            return None
        entry, stats = max(timed, key=lambda pair: len(pair[1].source_seconds))
        files = len(slots_of(entry).files)  # format 1 has no lengths for them, so they are then taken as equal
        return np.cumsum(stats.source_seconds or [(stats.seconds or 0) / files] * files)

    def _cue_times(self, clip: str) -> np.ndarray:
        dialogue, ends = self.dialogue(clip), self._source_ends(clip)
        assert dialogue is not None
        if ends is None:
            raise InputError(
                f"{self._store.url}: the rows of {clip} have no times, so they cannot be matched to its cues: "
                "give --frames-fps for folders of frames, add a stream of the videos to --streams, "
                "or use a model that reads no captions"
            )
        if dialogue.cue_times:
            return np.mean(dialogue.cue_times, axis=1)
        if len(ends) == len(dialogue.captions):  # one caption for each file
            return ends - np.diff(ends, prepend=0) / 2
        return np.array(slots_of(dialogue).times, np.float64)  # format 1 has only the frames at the midpoints

    def _row_times(self, stream: Stream, clip: str) -> np.ndarray:
        """Rows without times, such as imported ones, are taken to be spread evenly over the video."""
        entry, ends = stream.entries[clip], self._source_ends(clip)
        slots = slots_of(entry)
        if ends is not None and None not in slots.times:
            starts, files = np.append(0, ends), np.array(slots.file_indices)
            return np.minimum(starts[files] + slots.times, ends[files])
        if ends is not None and stream.settings.row_per_caption and entry.cue_times:
            return np.mean(entry.cue_times, axis=1)
        return (np.arange(entry.rows) + 0.5) / entry.rows * (1 if ends is None else ends[-1])


def inside(times: np.ndarray, span: tuple[float, float]) -> range:
    """The slots, each with a start and an end, from the first to the last that meet the span. It may be empty."""
    meeting = np.flatnonzero((times[:, 1] >= span[0] - _TIE_SECONDS) & (times[:, 0] <= span[1] + _TIE_SECONDS))
    return range(meeting[0], meeting[-1] + 1) if len(meeting) else range(0)


def nearest(times: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each wanted time, the index of the nearest of `times`. Of two that are as near, the earlier is taken."""
    distinct, firsts = np.unique(times, return_index=True)
    return firsts[np.searchsorted((distinct[:-1] + distinct[1:]) / 2 + _TIE_SECONDS, wanted)]
