"""The baselines: what a researcher's own script does. It shares no code with vqa-pipe.

    python -m benchmarks.plain_loop plain|loader ROOT WEIGHTS OUT

`plain` decodes each video in order, preprocesses with PIL, and runs eager fp32 ResNet-152 on a CPU in batches of 36.
`loader` decodes in a DataLoader on all cores, and runs the model in fp16 on a GPU.
"""

import os
import sys
from pathlib import Path

import av
import numpy as np
import torch
import torchvision
from PIL import Image

STEPS = 36
TRANSFORM = torchvision.models.ResNet152_Weights.IMAGENET1K_V1.transforms()


def sample(path: Path, is_scene: bool) -> list[torch.Tensor]:
    with av.open(str(path)) as container:
        packets = [(p.pts * p.time_base, p.duration * p.time_base) for p in container.demux(video=0) if p.size]
    times = np.sort([float(time) for time, _ in packets])
    if is_scene or path.with_suffix(".srt").exists():
        import pysrt

        cues = [] if is_scene else pysrt.open(str(path.with_suffix(".srt")))
        midpoints = [(cue.start.ordinal + cue.end.ordinal) / 2000 for cue in cues] or [float(sum(max(packets))) / 2]
        wanted = (np.searchsorted(times, np.array(midpoints) + 1e-6) - 1).tolist()
    else:
        wanted = [int((step + 0.5) * len(times) / STEPS) for step in range(STEPS)]
    with av.open(str(path)) as container:
        kept = {n: TRANSFORM(frame.to_image()) for n, frame in enumerate(container.decode(video=0)) if n in wanted}
    return [kept[number] for number in wanted]


class Clips(torch.utils.data.Dataset):
    def __init__(self, root: Path) -> None:
        self.paths = sorted(root.glob("Scenes_Dialogues/*/*")) or sorted(set(root.iterdir()) - set(root.glob("*.srt")))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[str, torch.Tensor]:
        path = self.paths[index]
        if pictures := sorted(path.glob("*.jpg")):
            wanted = [pictures[int((step + 0.5) * len(pictures) / STEPS)] for step in range(STEPS)]
            return path.name, torch.stack([TRANSFORM(Image.open(file).convert("RGB")) for file in wanted])
        files = sorted(path.glob("*.gif"), key=lambda scene: int(scene.stem)) if path.is_dir() else [path]
        return path.name, torch.stack([frame for file in files for frame in sample(file, path.is_dir())])


def loader(root: Path, workers: int, pin_memory: bool = False) -> torch.utils.data.DataLoader:
    """Its workers are forked. Under Python 3.14's default, they would spend seconds on importing torch again."""
    context = "fork" if workers else None
    return torch.utils.data.DataLoader(
        Clips(root), None, num_workers=workers, pin_memory=pin_memory, multiprocessing_context=context
    )


@torch.inference_mode()
def main(kind: str, root: str, weights: str, out: str) -> None:
    on_gpu = kind == "loader" and torch.cuda.is_available()
    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)
    model = torchvision.models.resnet152()
    model.load_state_dict(torch.load(weights))
    model.fc = torch.nn.Identity()
    model.eval().to(device, dtype)
    workers = len(os.sched_getaffinity(0)) if kind == "loader" else 0
    os.makedirs(out, exist_ok=True)
    for name, frames in loader(Path(root), workers, pin_memory=on_gpu):
        features = [model(batch.to(device, non_blocking=True).to(dtype)) for batch in frames.split(STEPS)]
        np.save(f"{out}/{name}.npy", torch.cat(features).cpu().numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
