"""Videos in which a synthetic voice says made-up sentences at known times. The tests use these too."""

import re
import wave
from collections import Counter
from functools import cache

import numpy as np

from benchmarks.media import run_ffmpeg
from vqa_pipe.pipeline.core.hub import hub_file

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 22_050
_PARTS = (
    "the teacher, my brother, a young doctor, the old farmer, her neighbor, the driver, our captain, a tired student",
    "carried, painted, found, dropped, opened, cleaned, borrowed, bought, repaired, counted",
    "the yellow basket, a heavy table, the broken window, some green bottles, a wooden ladder, the small radio",
    "in the kitchen, behind the station, near the river, before breakfast, during the storm, after the meeting",
)


def made_up_sentence(draw):
    return " ".join(draw.choice(part.split(", ")) for part in _PARTS).capitalize() + "."


@cache
def spoken(sentence):
    """int16 samples at `RATE`. The voice's own randomness is off, so they are the same every time."""
    from piper_tts import SynthesisConfig

    chunks = _voice().synthesize(sentence, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return np.concatenate([chunk.audio_int16_array for chunk in chunks])


@cache
def _voice():
    from piper_tts import PiperVoice

    return PiperVoice.load(hub_file("rhasspy/piper-voices", VOICE), hub_file("rhasspy/piper-voices", f"{VOICE}.json"))


def make_talk(path, script, args=""):
    """`script` has sentences, and pauses in seconds. Returns each sentence with its start and end."""
    parts, cues, at = [], [], 0
    for step in script:
        parts.append(spoken(step) if isinstance(step, str) else np.zeros(round(step * RATE), np.int16))
        start, at = at, at + len(parts[-1]) / RATE
        cues += [(start, at, step)] if isinstance(step, str) else []
    with_sound(path, np.concatenate(parts), args)
    return cues


def with_sound(path, samples, args=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(sound := path.with_suffix(".wav")), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(samples.astype(np.int16).tobytes())
    pictures = f"testsrc2=size=64x48:rate=2:duration={len(samples) / RATE}"
    run_ffmpeg("-f", "lavfi", "-i", pictures, "-i", sound, *args.split(), path)
    sound.unlink()
    return path


def words(text):
    return re.findall(r"[a-z]+|[0-9]", text.lower())


def words_right(said, heard):
    """How many of the words that were said are among those heard, each counted as often as both have it."""
    return (Counter(words(said)) & Counter(words(heard))).total()
