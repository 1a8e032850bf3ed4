"""decord as the decoder. It is given only the files on which its frames are the default decoder's."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
from PIL import Image

from vqa_pipe.pipeline.core.errors import ClipError
from vqa_pipe.pipeline.media.pyav import PyAVVideo

_MOST_MEAN_DIFFERENCE = 0.5  # in levels of 255


def _refusal(reason: str) -> ClipError:
    return ClipError(f"decord {reason}: use --decoder pyav")


class DecordVideo:
    """The timeline is the default decoder's, which also checks decord's count and its first and last wanted frames."""

    def __init__(self, path: str, heartbeat: Callable[[], None]) -> None:
        self._reference, self._heartbeat = PyAVVideo(path, heartbeat), heartbeat
        if self._reference.geometry.pixel_aspect not in (1, None):  # pixels that change shape fail the check below
            raise _refusal("ignores non-square pixels")
        self.timeline = self._reference.timeline

    def frames(self, indices: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        import decord

        expected = dict(self._reference.frames({min(indices), max(indices)} if indices else ()))
        self.timeline = self._reference.timeline
        try:
            reader = decord.VideoReader(self._reference.path, num_threads=1)
        except (decord.DECORDError, RuntimeError):
            raise _refusal("cannot open this format (it reads no GIF and no AV1)") from None
        if len(reader) != len(self.timeline):
            raise _refusal(f"counts {len(reader)} frames where a player shows {len(self.timeline)}")
        position = 0
        try:
            for index in sorted(index for index in indices if index < len(reader)):
                # In order, never by seeking, after which decord may return other frames or grow without bound.
                for _ in range(index - position):
                    reader.skip_frames(1)
                    self._heartbeat()
                pixels, position = reader.next().asnumpy(), index + 1
                if index in expected and not _alike(pixels, np.asarray(expected[index].convert("RGB"))):
                    raise _refusal("gives other pixels than a player shows")
                yield index, Image.fromarray(pixels)
        except (decord.DECORDError, StopIteration):
            raise _refusal(f"cannot decode past frame {position}") from None


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.abs(first.astype(np.int16) - second).mean() <= _MOST_MEAN_DIFFERENCE
