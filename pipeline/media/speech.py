"""Finding the speech in a file's sound, and cutting it into passages that a speech model can take."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from vqa_pipe.pipeline.core.errors import cause
from vqa_pipe.pipeline.core.records import SPEECH, Clip
from vqa_pipe.pipeline.media.sound import RATE, sound_pieces
from vqa_pipe.pipeline.media.worker import FileState, Sender, reading

_STEP, _CONTEXT = 512, 64  # samples: the detector judges each step, and hears the end of the one before
# Whisper hears 30 seconds at a time, but often leaves out the end of a passage that fills them.
PASSAGE_SAMPLES = 26 * RATE // _STEP * _STEP
_BEGINS, _ENDS = 0.5, 0.35  # speech begins where its probability passes the first, and lasts while above the second
_PAUSE_STEPS, _SHORTEST_STEPS = 10, 8
_MARGIN = RATE  # is kept on each side of the speech
Span = tuple[float, float]


class Passage(NamedTuple):
    """Where some samples lie in their clip, and where there is speech in them."""

    start_seconds: float
    speech: list[Span]  # in seconds from the passage's start


@dataclass(frozen=True)
class SpeechRequest:
    """A `Request`. It sends the int16 samples of each stretch of speech, labelled with its `Passage`."""

    root: str
    clip: Clip
    streams = (SPEECH,)

    def run(self, sender: Sender) -> dict[str, FileState | str]:
        def listen() -> None:
            pieces = sound_pieces(os.path.join(self.root, self.clip.sources[0]), sender.heartbeat)
            for start, run in groupby(pieces, lambda piece: piece[0]):
                for passage, samples in passages(start, (samples for _, samples in run)):
                    sender.send(passage, samples)

        try:
            return {SPEECH: reading(self.root, self.clip, sender, listen)[1]}
        except Exception as error:
            return {SPEECH: f"{self.clip.sources[0]}: {cause(error)}"}


def passages(start_seconds: float, pieces: Iterator[np.ndarray]) -> Iterator[tuple[Passage, np.ndarray]]:
    """The passages of an unbroken run of sound. No more than one passage's worth of it is held at a time."""
    held, offset = np.empty(0, np.int16), 0
    while len(held := _filled(held, pieces)):
        heard, is_last = held[:PASSAGE_SAMPLES], len(held) <= PASSAGE_SAMPLES
        chances = speech_probabilities(heard)
        spans, used = _spans(chances), len(heard)
        if not is_last and (not spans or spans[0][0] > 2 * _MARGIN):  # move up to the speech, to fill a passage with it
            spans, used = [], (spans[0][0] if spans else len(heard) - _MARGIN) - _MARGIN
        elif not is_last:
            steps = _quietest_step(chances)
            spans, used = _spans(chances[:steps]), steps * _STEP
        if spans:
            first, last = max(0, spans[0][0] - _MARGIN), min(used, spans[-1][1] + _MARGIN)
            speech = [((start - first) / RATE, (min(end, last) - first) / RATE) for start, end in spans]
            yield Passage(start_seconds + (offset + first) / RATE, speech), heard[first:last]
        held, offset = held[used:], offset + used


def _filled(held: np.ndarray, pieces: Iterator[np.ndarray]) -> np.ndarray:
    parts, size = [held], len(held)
    while size <= PASSAGE_SAMPLES and (piece := next(pieces, None)) is not None:
        parts.append(piece)
        size += len(piece)
    return np.concatenate(parts)


def _spans(chances: np.ndarray) -> list[tuple[int, int]]:
    """The first and last samples of each stretch of speech. A short pause does not end one."""
    steps = np.flatnonzero(chances > _ENDS)
    stretches = np.split(steps, np.flatnonzero(np.diff(steps) > _PAUSE_STEPS) + 1)
    return [
        (int(each[0]) * _STEP, int(each[-1] + 1) * _STEP)
        for each in stretches
        if len(each) >= _SHORTEST_STEPS and chances[each].max() > _BEGINS
    ]


def _quietest_step(chances: np.ndarray) -> int:
    """Where to end a passage: in the clearest pause of its last third, and of equal ones the latest."""
    first = 2 * len(chances) // 3
    levels = np.convolve(chances[first:], np.full(_PAUSE_STEPS, 1 / _PAUSE_STEPS), "valid")
    return first + _PAUSE_STEPS // 2 + int(np.argmin(levels - np.linspace(0, 0.1, len(levels))))


def speech_probabilities(samples: np.ndarray) -> np.ndarray:
    """Silero's voice activity detector, on each step of the samples."""
    padded = np.pad(samples / np.float32(2**15), (_CONTEXT, -len(samples) % _STEP))
    steps = np.lib.stride_tricks.sliding_window_view(padded, _CONTEXT + _STEP)[::_STEP]
    state = np.zeros((1, 1, 128), np.float32)
    return _detector().run(["speech_probs"], {"input": steps.copy(), "h": state, "c": state})[0].ravel()


@cache
def _detector() -> Any:
    """Only the model's file is taken from its package, which would import torch and set its number of threads."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    model = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    return onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
