"""The request that a decoding process is usually given: the crops of a clip's sampled frames."""

from dataclasses import dataclass

import numpy as np
import xxhash
from msgspec import Struct
from PIL import Image

from vqa_pipe.pipeline.core.records import Clip, Decoder, Preprocess, SamplingRule, Slots, VideoStats
from vqa_pipe.pipeline.media.crop import crop, quick_crop
from vqa_pipe.pipeline.media.sampling import Timeline
from vqa_pipe.pipeline.media.worker import FileState, Sender, failure, reading

_BLACK_LEVEL = 16


class Decoded(Struct, frozen=True):
    slots: Slots
    digests: list[bytes]  # of each slot's pixels
    stats: VideoStats
    files: FileState


@dataclass(frozen=True)
class DecodeRequest:
    """A `Request`. It sends each distinct crop or window of crops, labelled with its stream and its digest."""

    root: str
    clip: Clip
    streams: dict[str, tuple[SamplingRule, Preprocess]]  # by name: which frames each takes, and how it crops them
    decoder: Decoder
    threads: int = 1
    quick: frozenset[str] = frozenset()  # the streams whose models allow `quick_crop`

    def run(self, sender: Sender) -> dict[str, Decoded | str]:
        """After a fault, each stream is tried alone, since the damaged frame may be one that only some of them take."""
        sent: set[tuple[str, bytes]] = set()

        def attempt(streams: list[str]) -> dict[str, Decoded | str]:
            try:
                return dict(zip(streams, self._decode(streams, sender, sent), strict=True))
            except Exception as error:
                if len(streams) > 1:
                    return {stream: attempt([stream])[stream] for stream in streams}
                return {streams[0]: failure(self.clip, error)}

        return attempt(list(self.streams))

    def _decode(self, streams: list[str], sender: Sender, sent: set[tuple[str, bytes]]) -> list[Decoded]:
        from vqa_pipe.pipeline.media.fetch import fetch_frames

        rules = [self.streams[stream][0] for stream in streams]
        ways = [(quick_crop if stream in self.quick else crop, self.streams[stream][1]) for stream in streams]
        black: set[bytes] = set()

        def prepare(image: Image.Image, numbers: list[int]) -> list[np.ndarray]:
            crops = {way: np.asarray(way[0](image, way[1])) for way in {ways[number] for number in numbers}}
            return [crops[ways[number]] for number in numbers]

        def take(number: int, crops: list[np.ndarray]) -> bytes:
            pixels = np.stack(crops) if len(crops) > 1 else crops[0]
            digest = xxhash.xxh3_128_digest(pixels.data)
            if pixels.max() <= _BLACK_LEVEL:
                black.add(digest)
            if (label := (streams[number], digest)) not in sent:
                sent.add(label)
                sender.send(label, pixels)
            sender.heartbeat()
            return digest

        (sampled, timelines), files = reading(
            self.root,
            self.clip,
            sender,
            lambda: fetch_frames(
                self.root, self.clip, rules, prepare, take, self.decoder, sender.heartbeat, self.threads
            ),
        )
        return [Decoded(slots, digests, _stats(timelines, digests, black), files) for slots, digests in sampled]


def _stats(timelines: list[Timeline], digests: list[bytes], black: set[bytes]) -> VideoStats:
    lengths = tuple(timeline.end_seconds for timeline in timelines)
    return VideoStats(
        frames=sum(map(len, timelines)),
        seconds=None if np.isnan(sum(lengths)) else sum(lengths),
        distinct=len(set(digests)),
        black=sum(digest in black for digest in digests),
        source_seconds=lengths if len(lengths) > 1 else (),
    )
