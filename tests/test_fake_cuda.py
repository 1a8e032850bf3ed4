"""The CUDA branches on fake tensors, so that a tensor on the wrong device fails without a GPU."""

from types import SimpleNamespace

import pytest
import timm
import torch

from benchmarks.backbones import TINY
from tests.fake_cuda import CUDA, fake_cuda, gradients
from tests.training.test_own_models import NET
from tests.training.worlds import world_store
from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.encoders.encoder import Backbone
from vqa_pipe.pipeline.encoders.networks import Networks
from vqa_pipe.pipeline.encoders.precision import PLAIN_FP32, fallback_modes
from vqa_pipe.pipeline.training.answerer import Answerer
from vqa_pipe.pipeline.training.batches import load
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.losses import LOSSES
from vqa_pipe.pipeline.training.own_models import identity, own_class
from vqa_pipe.pipeline.training.recipe import MODELS, resolve_recipe
from vqa_pipe.pipeline.training.tasks import load_task

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="its fake tensors need a CUDA driver")
CASES = [
    (name, variant, kind)
    for name, spec in MODELS.items()
    for variant in spec.variants
    for kind in (spec.answer_kinds if variant == "full" else ["choice"])
    if spec.learns
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return world_store(tmp_path_factory.mktemp("fake") / "store", 10)


def test_mixing_devices_fails_and_the_walk_gives_torchs_own_gradients():
    layer = torch.nn.GRU(3, 4)
    loss = layer(torch.rand(5, 2, 3))[0].square().mean()
    expected, found = torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True), gradients(loss)
    torch.testing.assert_close([found[id(each)] for each in layer.parameters()], list(expected))
    with fake_cuda(), pytest.raises(RuntimeError, match="device"):
        torch.ones(2, device=CUDA) + torch.ones(2)


@pytest.mark.parametrize(("model", "variant", "kind"), CASES)
def test_a_training_step_keeps_to_the_device(model, variant, kind, store):
    network = own_class(NET) if model == "own" else None
    settings = {"task": kind, "variant": variant, "width": 16, "word_width": 8} | (identity(network) if network else {})
    recipe, task = resolve_recipe({}, model, "default", settings), load_task(store, kind)
    answerer, hardware = Answerer.create(store, task, recipe, network), Hardware(CUDA, "fp16", 10**6)
    dataset = answerer.dataset(store, task.labelled("train"), hardware)
    targets = torch.from_numpy(answerer.answers.targets(dataset.questions))
    with fake_cuda():
        answerer.model.to(CUDA)
        ((batch, _),) = load(dataset, [list(range(len(dataset)))])
        for phase in answerer.spec.phases(recipe, kind):
            with hardware.autocast():
                scores = answerer.model.train()(batch).scores
            found = gradients(LOSSES[phase.loss](scores.float(), batch.choices.send(targets)))
            assert found and {each.device for each in found.values()} == {CUDA}
        with torch.no_grad():
            scores, attention = answerer.model.eval()(batch)
        assert {each.device for each in (answerer.answers.predictions(scores), *attention.values())} == {CUDA}


@pytest.mark.parametrize("name", ["resnet18", TINY, "test_vit.r160_in1k"])
def test_a_backbone_keeps_to_the_device_in_every_mode(name, monkeypatch):
    def with_residual(x, weight, residual, alpha, *rest):
        return (torch.conv2d(x, weight, *rest) + alpha * residual).relu()

    # These two have no fake kernels.
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *arguments: torch.conv2d(*arguments).relu())
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", with_residual)
    network = timm.create_model(name, num_classes=0).eval().requires_grad_(False)
    backbone = Backbone(network, Preprocess(160, 160, "bilinear", (0.5,) * 3, (0.5,) * 3, False))
    stacked = lambda crops, size: torch.zeros(size, 160, 160, 3, dtype=torch.uint8).to(CUDA)  # noqa: E731
    with fake_cuda():
        networks = Networks(backbone, SimpleNamespace(device=CUDA, on_gpu=True, count=1, batch_size=4, stacked=stacked))
        for mode in [*fallback_modes(backbone, CUDA, "auto"), PLAIN_FP32]:
            features = networks._features(networks.get(mode), [None] * 3, 4)
            assert (features.device, features.shape) == (CUDA, (3, network.num_features))
