"""Faults of devices and of torch's private operators.

A machine with no GPU cannot have a real one that fails, so torch is told that it sees some. Their kernels then fail
as they do under a driver that is too old.
"""

import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.backbones import cosines
from benchmarks.harness import flags
from benchmarks.media import make_gif
from tests.encoders.test_features import CPU, PLAIN, RESNET18, embed, extracted, small_resnet18
from tests.reference import timm_features
from tests.training.worlds import TINY, world_store
from vqa_pipe.models.batch import SequenceLayout
from vqa_pipe.models.mdam import MDAMConfig, QuestionAttention, SelfAttention
from vqa_pipe.pipeline import InputError, Stopped, extract, train
from vqa_pipe.pipeline.core.context import TaskContext, running_in
from vqa_pipe.pipeline.core.devices import choose_device, true_fp32
from vqa_pipe.pipeline.encoders.encoder import Backbone
from vqa_pipe.pipeline.encoders.precision import FP32, PrecisionMode
from vqa_pipe.pipeline.encoders.resnet import onednn
from vqa_pipe.pipeline.training.hardware import Hardware


@pytest.fixture
def unusable_gpus(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("CUDA works here")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "cuda:0,cuda:1"])
def test_a_gpu_that_was_asked_for_is_never_replaced(unusable_gpus, tmp_path, tiny, device):
    make_gif(tmp_path / "v/a.gif")
    with pytest.raises(InputError, match=r"cannot use it.*pip install"):
        extract("folder", root=tmp_path / "v", out=tmp_path / "out", device=device, **tiny)
    with pytest.raises(InputError, match=r"cannot use it.*pip install"):
        train(world_store(tmp_path / "s", 10), out=tmp_path / "out", seeds=2, **TINY["sta"] | {"device": device})
    assert not (tmp_path / "out").exists()


def test_auto_says_what_to_install_and_takes_the_cpu_except_on_a_worker(unusable_gpus, caplog):
    assert choose_device("auto") == CPU
    assert "pip install" in caplog.text
    with running_in(TaskContext(worker_rank=3)), pytest.raises(InputError, match="--device cuda:1"):
        choose_device("auto")


@pytest.mark.slow
def test_workers_that_cannot_use_their_gpus_do_not_take_the_cpu(unusable_gpus, monkeypatch, tmp_path, options):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match=r"worker .*--device cuda"):
        extract(**options, out=tmp_path / "s", device="cuda:0,cuda:1")


class Hungry(torch.nn.Module):
    def __init__(self, message, most):
        super().__init__()
        self.message, self.most = message, most

    def forward(self, x):
        if len(x) > self.most:
            raise RuntimeError(self.message)
        return x.mean((2, 3))


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "FIND was unable to find an engine to execute this computation",
        "CUDA error: out of memory",
    ],
)
def test_lack_of_memory_shrinks_the_batch_and_keeps_the_arithmetic(message):
    crops, modes = [np.full((8, 8, 3), 255, np.uint8)] * 4, [PrecisionMode(torch.float16), FP32]
    _, embedder = embed(Backbone(Hungry(message, 1), PLAIN), modes, crops)
    assert (embedder.batch_size, embedder.used) == (1, {"fp16"})
    with pytest.raises(Stopped, match="out of memory"), Hardware.choose("cpu").running():
        embed(Backbone(Hungry(message, 0), PLAIN), modes, crops)


def test_fp32_is_not_tf32_in_convolutions_or_lstms():
    def precisions():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision

    with true_fp32():
        assert precisions() == ("ieee", "ieee")
    assert precisions() == ("tf32", "tf32")


@pytest.mark.gpu
def test_the_second_gpu_takes_no_memory_on_the_first(tmp_path, options):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    script = "import sys, torch, vqa_pipe.cli as c\ntry: c.main()\nfinally: print(torch._C._cuda_hasPrimaryContext(0))"
    command = [sys.executable, "-c", script, "extract", *flags(**options, out=tmp_path, device="cuda:1")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("False\n")


@pytest.mark.parametrize("kind", [SelfAttention, QuestionAttention])
def test_mdams_attention_scores_may_pass_the_limit_of_fp16(kind):
    torch.manual_seed(0)
    layer, slots = kind(16, 16, MDAMConfig(width=16, heads=2)).requires_grad_(False), SequenceLayout(torch.tensor([3]))
    layer.pivot.weight.mul_(2000)
    layer.key.weight.mul_(2000)
    arguments = torch.randn(3, 16), slots, *((torch.randn(1, 16), None) if kind is QuestionAttention else ())
    with torch.autocast("cpu", torch.float16):
        found = layer(*arguments)
    torch.testing.assert_close([part.float() for part in found], list(layer(*arguments)), atol=0.05, rtol=0)


needs_onednn = pytest.mark.skipif(not onednn.available(), reason="needs an x86 processor")


@needs_onednn
def test_the_probes_accept_the_installed_torch():
    assert onednn.available(torch.int8)
    assert onednn.available(torch.bfloat16) or not onednn.has_bf16()


@needs_onednn
@pytest.mark.parametrize("precision", ["auto", "fp32", "int8"])
@pytest.mark.parametrize("fault", ["renamed", "wrong"])
def test_private_operators_that_have_changed_are_not_used(tmp_path, monkeypatch, request, fault, precision):
    for kind in (onednn.FusedConv, onednn.QuantisedConv):
        call = kind.__call__
        faults = {
            "renamed": lambda *_, **__: torch.ops.mkldnn.no_such_operator(),
            "wrong": lambda *arguments, call=call, **keywords: call(*arguments, **keywords).flip(1),
        }
        monkeypatch.setattr(kind, "__call__", faults[fault])
    onednn.available.cache_clear()
    request.addfinalizer(onednn.available.cache_clear)
    make_gif(tmp_path / "v/a.gif", size=(240, 240))
    features, pictures = extracted(tmp_path / "v", backbone=RESNET18, frames=2, device="cpu", precision=precision)
    assert cosines(features, timm_features(RESNET18, pictures)).min() > 0.999


@needs_onednn
def test_an_operator_that_passes_its_probe_is_still_checked_against_the_plain_network(monkeypatch):
    assert onednn.available()
    call = onednn.FusedConv.__call__
    monkeypatch.setattr(
        onednn.FusedConv, "__call__", lambda *arguments, **keywords: call(*arguments, **keywords).flip(1)
    )
    backbone, crops = small_resnet18(), list(np.random.default_rng(0).integers(0, 256, (4, 64, 64, 3), np.uint8))
    _, embedder = embed(backbone, [PrecisionMode(torch.bfloat16, 4), FP32], crops)
    assert embedder.used == {"plain fp32"}
