"""Passages of speech to cues, by a Whisper model."""

import zlib
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Cue
from vqa_pipe.pipeline.encoders.beam_search import Decoding, beam_search
from vqa_pipe.pipeline.encoders.embedder import Embedder
from vqa_pipe.pipeline.encoders.encoder import Backbone
from vqa_pipe.pipeline.encoders.lanes import Lanes
from vqa_pipe.pipeline.encoders.layers import Readout
from vqa_pipe.pipeline.encoders.networks import computing_in
from vqa_pipe.pipeline.encoders.precision import fallback_modes
from vqa_pipe.pipeline.encoders.pretrained import SAFELY, check_tokenizer, load_model, loading, title
from vqa_pipe.pipeline.media.sound import RATE
from vqa_pipe.pipeline.media.speech import Passage, Span

Sound = tuple[Passage, np.ndarray]
_TICK_SECONDS = 0.02  # between Whisper's time tokens
_SLACK_SECONDS = 1.0  # how far its times may be off
_MOST_TOKENS_PER_SECOND = 14
_LOOP_COMPRESSION = 2.4  # text that compresses better than this is one phrase over and over
_LONGEST_REPEAT = 12  # in tokens, once such a loop has been seen
_LONGEST_CUE_SECONDS = 8
_MOST_BATCH = 32
_CHECK_COSINE = 0.9995  # it needs no margin, since only the words are stored


class Transcriber(Embedder):
    """Whisper's encoder is the backbone, under the usual precision check. Its decoder runs in fp32."""

    def __init__(self, folder: Path, lanes: Lanes) -> None:
        from transformers import AutoProcessor, WhisperForConditionalGeneration

        model, _ = load_model(folder, WhisperForConditionalGeneration)
        with loading(folder):
            processor = AutoProcessor.from_pretrained(folder, **SAFELY)
        check_tokenizer(folder, processor.tokenizer)
        if not hasattr(model.generation_config, "no_timestamps_token_id"):
            raise InputError(
                f"{title(folder)} lacks generation_config.json: copy it from the model that it was made from"
            )
        self._tokenizer, self._config = processor.tokenizer, model.generation_config
        self._decoder = model.get_decoder().to(lanes.device)
        self._vocabulary, self._computing = model.proj_out.to(lanes.device), computing_in(torch.float32, lanes.device)
        self.passages_at_once = min(_MOST_BATCH, lanes.batch_size)

        def hear(encoder: Any, sounds: Sequence[np.ndarray]) -> Tensor:
            waves = [samples / np.float32(2**15) for samples in sounds]
            spectra = processor.feature_extractor(waves, sampling_rate=RATE, return_tensors="pt").input_features
            return encoder(spectra.to(encoder.device)).last_hidden_state.flatten(1)

        backbone = Backbone(Readout(model.get_encoder(), hear), None, input_cost=8)
        super().__init__(backbone, fallback_modes(backbone, lanes.device, "auto"), lanes, _CHECK_COSINE)

    def transcribe(self, sounds: Sequence[Sound], language: str | None) -> list[list[Cue]]:
        """Each passage's cues, in its clip's time. It must be called in a lane."""
        states = torch.from_numpy(self.embed([samples for _, samples in sounds]))
        states = states.view(len(sounds), -1, self._vocabulary.in_features).to(self.lanes.device)
        found: dict[int, list[Cue]] = {}
        for is_timed in set(timed := list(map(_needs_times, sounds))):
            numbers = [number for number, each in enumerate(timed) if each == is_timed]
            decoded = self._decode(states[numbers], [sounds[number] for number in numbers], language)
            for number, tokens in zip(numbers, decoded, strict=True):
                text = self._text(tokens).encode()
                if len(text) > _LOOP_COMPRESSION * len(zlib.compress(text)):
                    (tokens,) = self._decode(states[[number]], [sounds[number]], language, may_repeat=False)
                found[number] = self._cues(tokens, sounds[number], language)
        return [found[number] for number in range(len(sounds))]

    @torch.inference_mode()
    def _decode(
        self, states: Tensor, sounds: list[Sound], language: str | None, may_repeat: bool = True
    ) -> list[list[int]]:
        """The tokens of passages that all need times, or that all do not."""
        config, is_timed = self._config, _needs_times(sounds[0])
        with self._computing():
            decoding = Decoding(self._decoder, self._vocabulary, states)
            prompts = torch.full((len(states), 1), config.decoder_start_token_id)
            columns = []
            if getattr(config, "is_multilingual", False):
                languages, key = config.lang_to_id, f"<|{language}|>"
                known = torch.tensor([languages[key]] if key in languages else list(languages.values()))
                spoken = known[decoding.scores(prompts)[:, known].argmax(1, keepdim=True)]
                columns += [spoken, torch.full_like(prompts, config.task_to_id["transcribe"])]
            columns += [] if is_timed else [torch.full_like(prompts, config.no_timestamps_token_id)]
            prompts = torch.cat([prompts, *columns], 1)
            rules = self._rules(prompts.shape[1], is_timed, may_repeat)
            room = self._decoder.max_target_positions - prompts.shape[1]
            limits = [min(room, 24 + _MOST_TOKENS_PER_SECOND * len(samples) // RATE) for _, samples in sounds]
            return beam_search(decoding, prompts, rules, config.eos_token_id, limits)

    def _rules(self, prompt_length: int, is_timed: bool, may_repeat: bool) -> Any:
        """transformers' own rules for which tokens may come next."""
        from transformers import generation

        config = self._config
        rules: list[Any] = [generation.SuppressTokensLogitsProcessor(config.suppress_tokens or [])]
        rules += [] if may_repeat else [generation.NoRepeatNGramLogitsProcessor(_LONGEST_REPEAT)]
        if is_timed:
            rules.append(generation.WhisperTimeStampLogitsProcessor(config, prompt_length))
        else:
            rules.append(
                generation.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens or [], prompt_length)
            )
        return generation.LogitsProcessorList(rules)

    def _text(self, tokens: list[int]) -> str:
        words = [token for token in tokens if token < self._config.eos_token_id]
        return " ".join(self._tokenizer.decode(words, clean_up_tokenization_spaces=False).split())

    def _cues(self, tokens: list[int], sound: Sound, language: str | None) -> list[Cue]:
        """Where Whisper has stopped before the speech does, the rest is transcribed on its own."""
        (start, speech), samples, first_time = *sound, self._config.no_timestamps_token_id + 1
        runs = [list(run) for _, run in groupby(tokens, lambda token: token >= first_time)]  # times, words, times, ...
        segments = zip(runs[::2], runs[1::2], runs[2::2], strict=False) if _needs_times(sound) else ()
        said = [
            ((before[-1] - first_time) * _TICK_SECONDS, (after[0] - first_time) * _TICK_SECONDS, words)
            for before, words, after in segments
        ] or [(0.0, len(samples) / RATE, tokens)]
        cues: list[Cue] = []
        for begins, ends, words in said:
            text = self._text(words)
            if any(map(str.isalnum, text)) and (span := fitted((begins, ends), speech)):
                after = max([start + span[0], *(cue.end_seconds for cue in cues[-1:])])
                cues.append(Cue(round(after, 3), round(max(start + span[1], after + _TICK_SECONDS), 3), text))
        done = max([said[-1][1], *(cue.end_seconds - start for cue in cues[-1:])])
        left = [(max(begins - done, 0), ends - done) for begins, ends in speech if ends > done]
        is_closed = len(runs) % 2 == 1 and len(runs[-1]) == 1  # a lone last time says that nothing follows
        if done and sum(ends - begins for begins, ends in left) > _SLACK_SECONDS * (2 if is_closed else 0.3):
            cues += self.transcribe([(Passage(start + done, left), samples[round(done * RATE) :])], language)[0]
        return cues


def _needs_times(sound: Sound) -> bool:
    """A short utterance makes one cue, whose times are known. Whisper gets more words right if it need not give any."""
    (_, speech), samples = sound
    return len(speech) > 1 or len(samples) > _LONGEST_CUE_SECONDS * RATE


def fitted(span: Span, speech: list[Span]) -> Span | None:
    """Whisper's rough times, moved to the edges of the speech that they cover. None if there is no speech near."""
    start, end = span
    overlaps = {(begins, ends): min(end, ends) - max(start, begins) for begins, ends in speech}
    if max(overlaps.values()) < -_SLACK_SECONDS:
        return None
    own = [each for each, overlap in overlaps.items() if overlap >= min(_SLACK_SECONDS, (each[1] - each[0]) / 2)]
    own = own or [max(overlaps, key=overlaps.__getitem__)]
    begins, ends = own[0][0], own[-1][1]
    return begins if begins > start - _SLACK_SECONDS else start, ends if ends < end + _SLACK_SECONDS else end
