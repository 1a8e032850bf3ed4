"""The baselines for models of transformers: what a researcher's own script does. It shares no code with vqa-pipe.

    python -m benchmarks.usual_scripts frames|speech|sentences MODEL INPUT OUT

Each runs its library's model in eager fp32, on all cores or on a GPU.
"""

import json
import sys
from pathlib import Path

import av
import numpy as np
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, BATCH = 36, 36


def sampled(path):
    """36 equal steps of a GIF, and one frame for each second of anything else, by decoding in order."""
    with av.open(str(path)) as container:
        frames, rate = (
            sum(1 for packet in container.demux(video=0) if packet.size),
            container.streams.video[0].average_rate,
        )
    step = frames / STEPS if path.suffix == ".gif" else float(rate)
    wanted = [int(place) for place in np.arange(0.5, frames / step - 1e-9) * step]
    with av.open(str(path)) as container:
        container.streams.video[0].thread_type = "AUTO"
        for number, frame in enumerate(container.decode(video=0)):
            if number in wanted:
                yield from [frame.to_image()] * wanted.count(number)


@torch.inference_mode()
def frames(name, root, out):
    from transformers import AutoImageProcessor, AutoModel

    processor, model = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name).to(DEVICE)
    embed, features = getattr(model, "get_image_features", model), {}
    for path in sorted([*root.glob("*.gif"), *root.glob("*.mp4")]):
        pixels = torch.cat([processor(image, return_tensors="pt").pixel_values for image in sampled(path)])
        batches = [embed(pixel_values=batch.to(DEVICE)).pooler_output for batch in pixels.split(BATCH)]
        features[path.name] = torch.cat(batches).cpu().numpy()
    np.savez(out, **features)


def sound(path):
    with av.open(str(path)) as container:
        resampler = av.AudioResampler("flt", "mono", 16_000)
        pieces = [piece for frame in container.decode(audio=0) for piece in resampler.resample(frame)]
    return np.concatenate([piece.to_ndarray()[0] for piece in pieces])


def speech(name, root, out):
    """Short clips go in batches and without times, which is quicker. A long recording needs the times."""
    from transformers import pipeline

    paths, transcribe = sorted(root.rglob("*.mp4")), pipeline("automatic-speech-recognition", name, device=DEVICE)
    results = transcribe([sound(path) for path in paths], return_timestamps=len(paths) == 1)
    out.write_text(json.dumps({path.name: result["text"] for path, result in zip(paths, results, strict=True)}))


def sentences(name, file, out):
    from sentence_transformers import SentenceTransformer

    np.save(out, SentenceTransformer(name, device=DEVICE).encode(json.loads(file.read_text())))


if __name__ == "__main__":
    {"frames": frames, "speech": speech, "sentences": sentences}[sys.argv[1]](sys.argv[2], *map(Path, sys.argv[3:]))
