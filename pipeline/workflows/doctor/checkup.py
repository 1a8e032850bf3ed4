"""The whole checkup, and its lines."""

import logging
import math
import os
import platform
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

import torch

from vqa_pipe.pipeline.core.cores import check_cores, usable_cores
from vqa_pipe.pipeline.core.devices import choose_device, local_devices, unusable
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.extraction.engine import library_versions
from vqa_pipe.pipeline.report.lines import columns
from vqa_pipe.pipeline.workflows.doctor.backbone import (
    PrecisionCheck,
    check_precisions,
    exact_features,
    offline_backbone,
)
from vqa_pipe.pipeline.workflows.doctor.decoders import DecoderSpeed, measure_decoders
from vqa_pipe.pipeline.workflows.doctor.learning import LearningCheck, check_learning

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
_MOST_CROPS = 16
_NVIDIA_DRIVER = "/proc/driver/nvidia"


class Limit(TypedDict):
    video: str
    limit: str  # `model` or `decoders`
    cores_needed: int | None  # for the decoders and the main process to keep a GPU busy


class DeviceCheck(TypedDict):
    device: str
    name: str
    problem: str | None
    precisions: list[PrecisionCheck]
    limits: list[Limit]
    training: list[LearningCheck]


class Checkup(TypedDict):
    ok: bool
    platform: str
    versions: dict[str, str]
    cores: int
    real_weights: bool
    decoders: list[DecoderSpeed]
    devices: list[DeviceCheck]
    seconds: float


def doctor(
    videos: PathLike | Sequence[PathLike] = (),
    *,
    device: str = "auto",
    cores: int | None = None,
    weights: PathLike | None = None,
) -> Checkup:
    """Check that each device works, and measure it and the decoders, with no network.

    Args:
        videos: Files to time the decoders on. By default, a made-up GIF and a made-up 720p clip.
        device: `cpu`, `cuda:N` or a list with commas. `auto` is the CPU and every GPU.
        cores: By default, all that the job has.
        weights: ResNet-152's state dict. By default the downloaded one, or else seeded random weights.
    """
    check_cores(cores)
    started, cores, names = time.monotonic(), cores or usable_cores(), _device_names(device)
    backbone, real_weights = offline_backbone(Path(weights) if weights else None)
    log.info("Timing the decoders")
    decoders, crops = measure_decoders(
        list(map(Path, [videos] if isinstance(videos, str | os.PathLike) else videos)), cores
    )
    exact, devices = exact_features(backbone, crops := crops[:_MOST_CROPS]), []
    for name in names:
        log.info("Checking %s", name)
        devices.append(check := DeviceCheck(device=name, name="", problem=None, precisions=[], limits=[], training=[]))
        try:
            if name != "cpu" and not torch.cuda.device_count() and os.path.exists(_NVIDIA_DRIVER):
                raise unusable(name, "CUDA does not start" if torch.version.cuda else "it was built without CUDA")
            chosen = choose_device(name)
        except InputError as error:
            check["problem"] = str(error)
            continue
        is_gpu = chosen.type == "cuda"
        check["name"] = torch.cuda.get_device_name(chosen) if is_gpu else torch.backends.cpu.get_cpu_capability()
        check["precisions"] = list(check_precisions(backbone, chosen, cores, crops, exact))
        check["training"] = list(check_learning(name))
        usable = (each for each in check["precisions"] if not each["problem"] and "int8" not in each["precision"])
        if rate := max((each["frames_per_second"] or 0 for each in usable), default=0):
            check["limits"] = [limit(rate, each, is_gpu) for each in decoders]
        else:
            check["problem"] = "no precision gives the CPU's features"
    return Checkup(
        ok=not any(each["problem"] for check in devices for each in (check, *check["training"])),
        platform=f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        versions=library_versions() | {"cuda": torch.version.cuda or "none"},
        cores=cores,
        real_weights=real_weights,
        decoders=decoders,
        devices=devices,
        seconds=round(time.monotonic() - started, 1),
    )


def _device_names(device: str) -> list[str]:
    """A driver whose GPU torch does not see is a fault to report, unless the user has hidden the GPU."""
    if device != "auto":
        return local_devices(device) if "," in device or not device.startswith("cuda") else [device]
    has_unseen = os.path.exists(_NVIDIA_DRIVER) and "CUDA_VISIBLE_DEVICES" not in os.environ
    return ["cpu", *(f"cuda:{index}" for index in range(max(torch.cuda.device_count(), has_unseen)))]


def limit(model_rate: float, decoders: DecoderSpeed, is_gpu: bool) -> Limit:
    return Limit(
        video=decoders["video"],
        limit="model" if model_rate < decoders["frames_per_second"] else "decoders",
        cores_needed=1 + math.ceil(model_rate / decoders["frames_per_core_second"]) if is_gpu else None,
    )


def checkup_lines(result: Checkup) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    yield f"{result['platform']}, {result['cores']} cores; {versions}"
    rates = [
        (each["video"], f"{each['frames_per_second']:,.0f}", f"{each['frames_per_core_second']:,.0f}")
        for each in result["decoders"]
    ]
    yield ""
    yield from columns([("decoding 36 frames of", "frames/s", "on one core"), *rates])
    for check in result["devices"]:
        yield ""
        yield (
            f"{check['device']}: {check['problem']}"
            if check["problem"]
            else f"{check['device']} ({check['name']}) works."
        )
        yield from (f"  {line}" for line in _device_lines(check))
    yield ""
    if not result["real_weights"]:
        yield "ResNet-152 had random weights. They time as the real ones do, but flatter its cosines: give --weights."
    yield f"{'All is well' if result['ok'] else 'Some checks failed'}. The checks took {result['seconds']:.0f} s."


def _device_lines(check: DeviceCheck) -> Iterator[str]:
    rows = [
        (
            each["precision"],
            "" if each["cosine"] is None else f"{each['cosine']:.5f}",
            "" if each["frames_per_second"] is None else f"{each['frames_per_second']:,.1f}",
            f"not used: {each['problem']}" if each["problem"] else "",
        )
        for each in check["precisions"]
    ]
    yield from columns([("ResNet-152 in", "cosine to fp32", "frames/s", ""), *rows] if rows else [])
    for each in check["limits"]:
        cores = f"; it takes {each['cores_needed']} cores to keep this GPU busy" if each["cores_needed"] else ""
        yield f"On {each['video']} the limit is the {each['limit']}{cores}."
    for steps in check["training"]:
        losses, expected = steps["losses"], steps["cpu_losses"]
        said = steps["problem"] or (
            f"its loss falls from {losses[0]:.3f} to {losses[-1]:.3f}, and in fp32 on the CPU to {expected[-1]:.3f}"
        )
        yield f"Training {steps['model']} in {steps['precision']}: {said}."
