"""Making test clips with FFmpeg's libraries, so that measuring needs neither files nor the ffmpeg program."""

from itertools import islice
from pathlib import Path

import av

# By suffix: the codec, its pixel format and its options.
_CODECS = {
    ".gif": ("gif", "rgb8", {}),
    ".mp4": ("libx264", "yuv420p", {"preset": "veryfast"}),
    ".jpg": ("mjpeg", "yuvj420p", {"qmin": "4", "qmax": "4"}),
}


def write_clip(path: Path, graph: str, frames: int, rate: int) -> None:
    """Encode the first frames of a filter graph. A path such as `clip/%04d.jpg` makes a folder of pictures."""
    codec, layout, options = _CODECS[path.suffix]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"{graph},format={layout}", format="lavfi") as source, av.open(str(path), "w") as output:
        made, stream = source.streams.video[0], output.add_stream(codec, rate, options)
        assert isinstance(stream, av.VideoStream)
        given, encoder = made.codec_context, stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = given.width, given.height, layout
        for frame in islice(source.decode(made), frames):
            frame.pict_type = av.video.frame.PictureType.NONE  # the source marks every frame as a key frame
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
