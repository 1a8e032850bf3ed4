import json

import pytest
import torch

from benchmarks.media import make_gif
from vqa_pipe.pipeline import InputError, doctor
from vqa_pipe.pipeline.training.learner import Learner
from vqa_pipe.pipeline.workflows.doctor import backbone, checkup, decoders, learning


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_it_measures_the_cpu_and_says_what_to_install_for_a_gpu_that_torch_misses(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(checkup, "_NVIDIA_DRIVER", tmp_path)
    for module in (backbone, decoders):
        monkeypatch.setattr(module, "_SECONDS", 0)
    result = doctor(make_gif(tmp_path / "private/a.gif", 12), cores=1)
    cpu, gpu = result["devices"]
    assert (result["ok"], result["real_weights"], cpu["problem"]) == (False, False, None)
    assert "pip install" in gpu["problem"] and gpu["problem"] in "\n".join(checkup.checkup_lines(result))
    assert cpu["precisions"][-1]["precision"] == "fp32" and cpu["precisions"][-1]["cosine"] > 0.999999
    assert cpu["limits"] == [{"video": "a.gif", "limit": "model", "cores_needed": None}]
    assert {each["model"]: each["problem"] for each in cpu["training"]} == dict.fromkeys(["mdam", "sta", "transformer"])
    assert str(tmp_path) not in json.dumps(result, allow_nan=False)


def test_a_gpu_needs_cores_for_its_decoders_and_one_more():
    speed = {"video": "a.gif", "frames_per_second": 1600, "frames_per_core_second": 400}
    assert checkup.limit(6100, speed, is_gpu=True) == {"video": "a.gif", "limit": "decoders", "cores_needed": 17}


def test_a_device_that_trains_wrongly_is_noticed(monkeypatch):
    step, learners = Learner.step, []

    def doubled_in_every_second_run(self, batch, targets, loss):
        learners.extend([self] * (self not in learners))
        return step(self, batch, targets, loss) * (1 + learners.index(self) % 2)

    monkeypatch.setattr(Learner, "step", doubled_in_every_second_run)
    assert all("not those of fp32" in check["problem"] for check in learning.check_learning("cpu"))


@pytest.mark.parametrize("options", [{"videos": __file__}, {"cores": 0}, {"device": "tpu"}, {"weights": "absent.pth"}])
def test_bad_input_is_refused(options):
    with pytest.raises(InputError):
        doctor(**options)
