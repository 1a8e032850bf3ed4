import json
import math
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from msgspec.structs import asdict, replace
from safetensors.torch import load_file

from benchmarks.stores import build_store
from tests.training.worlds import TINY, world, world_store
from vqa_pipe.pipeline.core.errors import InputError, Stopped, flag
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.encoders.resnet import onednn
from vqa_pipe.pipeline.evaluation.evaluate import evaluate
from vqa_pipe.pipeline.training import loop
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.losses import LOSSES
from vqa_pipe.pipeline.training.products import LargeProducts
from vqa_pipe.pipeline.training.recipe import resolve_recipe
from vqa_pipe.pipeline.training.runs import Run
from vqa_pipe.pipeline.training.tasks import load_task
from vqa_pipe.pipeline.training.train import train

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}
GPU = pytest.param({"device": "cuda", "precision": "auto"}, marks=pytest.mark.gpu, id="cuda")


def outcome(folder):
    """All that a run leaves, but for its timings."""
    run = Run(folder)
    history = [{name: value for name, value in line.items() if "seconds" not in name} for line in run.history()]
    return history, run.best.read_bytes(), {name: tensor.tolist() for name, tensor in load_file(run.last).items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def command(*words, **options):
    flags = [str(word) for name, value in options.items() for word in (flag(name), value)]
    return [sys.executable, "-m", "vqa_pipe.cli", *map(str, words), *flags]


@pytest.mark.parametrize("model", TINY)
@pytest.mark.parametrize("hardware", [{}, {"precision": "bf16"}, GPU], ids=str)
def test_the_seed_decides_the_result(store, tmp_path, model, hardware):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train(store, out=tmp_path / name, seed=seed, **TINY[model] | hardware)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b") != outcome(tmp_path / "c")


@pytest.mark.parametrize(("model", "precision"), [("mdam", "fp32"), ("sta", "fp16")])
def test_a_run_cut_short_at_any_write_ends_as_an_unbroken_one(store, tmp_path, monkeypatch, model, precision):
    options = TINY[model] | {"epochs": 4, "precision": precision, "learning_rate": 0.01, "batch_size": 24}
    if model == "mdam":
        options |= {"hinge_share": 0.5, "hinge_learning_rate": 0.001, "attention_layers": 1}
    fsync, writes, fail_at = os.fsync, [], 0

    def filling_disk(descriptor):
        writes.append(descriptor)
        if len(writes) == fail_at:
            raise OSError(28, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", filling_disk)
    train(store, out=tmp_path / "whole", **options)
    for fail_at in range(1, len(writes) + 1):
        writes.clear()
        with pytest.raises(Stopped, match="No space left"):
            train(store, out=tmp_path / str(fail_at), **options)
        train(store, out=tmp_path / str(fail_at), **options)
        assert outcome(tmp_path / str(fail_at)) == outcome(tmp_path / "whole"), fail_at


def test_a_killed_command_goes_on_and_holds_its_folder_meanwhile(store, tmp_path):
    options, run = TINY["mdam"] | {"epochs": 16}, Run(tmp_path / "killed")
    with subprocess.Popen(command("train", store=store.url, out=run.folder, **options), env=ONE_THREAD) as process:
        try:
            while len(run.history()) < 2 and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(InputError, match="another process"):
                train(store, out=run.folder, **options)
        finally:
            process.kill()
    before = run.history()
    assert 2 <= len(before) < 16
    train(store, out=run.folder, **options)
    train(store, out=tmp_path / "whole", **options)
    assert run.history()[: len(before)] == before
    assert outcome(run.folder) == outcome(tmp_path / "whole")


def test_the_hinge_phase_starts_from_the_best_checkpoint(store, tmp_path):
    options = {"epochs": 8, "hinge_share": 0.125, "hinge_learning_rate": 1e-30, "learning_rate": 0.05}
    train(store, out=tmp_path, recipe="paper", **TINY["mdam"] | options)
    *first, hinge = Run(tmp_path).history()
    best = min(first, key=lambda line: (-line["val_accuracy"], line["val_loss"]))
    assert ({line["loss"] for line in first}, hinge["loss"]) == ({"cross-entropy"}, "categorical-hinge")
    assert hinge["val_loss"] == best["val_loss"] != first[-1]["val_loss"]
    assert evaluate(tmp_path, split="val")["accuracy"] == best["val_accuracy"]


def test_test_labels_have_no_say_in_a_run(trained, tmp_path):
    def relabelled(questions):
        return [replace(q, answer=0, text="secret") if q.split == "test" and q.options else q for q in questions]

    train(world_store(tmp_path / "s.zarr", edit=relabelled), out=tmp_path / "run", **TINY["mdam"])
    assert outcome(tmp_path / "run") == outcome(trained)


def test_a_finished_run_is_replaced_only_on_request(store, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    assert train(store, out=folder, **TINY["mdam"])["runs"][0]["reused"]
    with pytest.raises(InputError, match=r"--seed 0.*--overwrite"):
        train(store, out=folder, seed=1, **TINY["mdam"])
    with pytest.raises(InputError, match="other questions"):
        train(world_store(tmp_path / "s.zarr", 41), out=folder, **TINY["mdam"])
    with pytest.raises(InputError, match="holds one run"):
        train(store, out=folder, seeds=2, overwrite=True, **TINY["mdam"])
    with pytest.raises(InputError, match="holds other files"):
        train(store, out=tmp_path, overwrite=True, **TINY["mdam"])
    assert contents(folder) == before
    train(store, out=folder, overwrite=True, **TINY["mdam"] | {"epochs": 1})
    assert (len(Run(folder).history()), (folder / "notes.txt").read_text()) == (1, "mine")


def test_a_loss_that_is_not_finite_stops_the_run(store, tmp_path):
    with pytest.raises(Stopped, match=r"not finite in epoch 1.*--learning-rate"):
        train(store, out=tmp_path, **TINY["mdam"] | {"learning_rate": 1e30})
    assert not Run(tmp_path).best.exists()
    assert train(store, out=tmp_path, **TINY["mdam"])["runs"][0]["epochs"] == 2  # nothing was there to protect


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("best.safetensors", lambda data: data[:-9], "damaged"),
        ("run.json", lambda data: data[:30], "damaged"),
        ("metrics.jsonl", lambda data: b"{", "damaged"),
        ("run.json", lambda data: data.replace(b'"format_version": 2', b'"format_version": 3'), "upgrade"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(trained, tmp_path, name, damage, message):
    path = shutil.copytree(trained, tmp_path / "run") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        evaluate(path.parent)


def test_tensorboard_reads_the_metrics(trained):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reader.EventAccumulator(str(trained / "tensorboard")).Reload().Scalars("train_loss")
    lines = [json.loads(line) for line in (trained / "metrics.jsonl").read_text().splitlines()]
    assert [(e.step, e.value) for e in events] == [(n["epoch"], pytest.approx(n["train_loss"])) for n in lines]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "count"}, "MDAM cannot give; use --model sta"),
        ({"task": "nonsense"}, "choose from choice, count, word"),
        ({"variant": "visual-only"}, "MDAM has no variant"),
        ({"segments": 2}, "--segments is not a setting of MDAM"),
        ({"width": 18}, "--width 18 must be a multiple"),
        ({"epochs": 0}, "--epochs 0: Expected `int` >= 1"),
        ({"learning_rate": math.nan}, "--learning-rate nan"),
        ({"device": "tpu"}, "--device tpu"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(store, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(store, out=tmp_path / "run", **TINY["mdam"] | options)
    assert not (tmp_path / "run").exists()


def test_a_store_says_what_it_lacks(tmp_path):
    features, questions, _ = world(10)
    features = {clip: rows[:3] for clip, rows in features.items()}
    store = build_store(tmp_path / "uniform.zarr", features, questions)
    with pytest.raises(InputError, match=r"no captions.*--variant frame-only"):
        train(store, out=tmp_path / "run", **TINY["mdam"])
    assert train(store, out=tmp_path / "run", variant="frame-only", **TINY["mdam"])["runs"][0]["model"] == "mdam"
    with pytest.raises(InputError, match="holds no questions"):
        train(build_store(tmp_path / "bare.zarr", features))
    with pytest.raises(InputError, match=r"no labelled training questions \(12 lack their clips\)"):
        train(build_store(tmp_path / "few.zarr", {"clip4": features["clip4"]}, questions), task="choice")


def test_manifests_and_then_flags_override_a_models_recipes():
    def values(dataset, model, name, **flags):
        return asdict(resolve_recipe(load_manifest(dataset).training, model, name, flags | {"task": "t"})).items()

    mdam = {"batch_size": 16, "epochs": 160, "learning_rate": 0.01, "hinge_learning_rate": 1e-4, "optimizer": "adam"}
    assert values("pororoqa", "mdam", "paper") >= (mdam | {"story_length": 20, "positions": 100}).items()
    assert values("movieqa", "mdam", "paper") >= (mdam | {"story_length": 40, "positions": 60}).items()
    assert values("tgif-qa", "sta", "paper") >= {"batch_size": 128, "epochs": 30, "optimizer": "adamax"}.items()
    assert (
        values("movieqa", "mdam", "default", epochs=3) >= {"positions": 60, "epochs": 3, "schedule": "cosine"}.items()
    )
    with pytest.raises(InputError, match=r"\[training.sta\].*unknown field `epoch`"):
        resolve_recipe({"sta": {"default": {"epoch": 1}}}, "sta", "default", {"task": "t"})


def test_the_hinge_losses_on_a_worked_example():
    scores = torch.tensor([[2.0, 1.5, 2.5, -torch.inf], [0.0, 3.0, 1.0, 2.25]], requires_grad=True)
    targets = torch.tensor([0, 1])
    assert LOSSES["categorical-hinge"](scores, targets).item() == (1.5 + 0.25) / 2
    loss = LOSSES["pairwise-hinge"](scores, targets)
    assert loss.item() == (0.5 + 1.5 + 0.25) / 2
    assert torch.autograd.grad(loss, scores)[0].tolist() == [[-1, 0.5, 0.5, 0], [0, -0.5, 0, 0.5]]


def test_each_step_has_its_scheduled_rate_and_a_clipped_gradient(store):
    overrides = {"task": "count", "width": 8, "epochs": 2, "batch_size": 1, "learning_rate": 0.1, "clip": 0.01}
    trainer = loop.Trainer(
        store,
        load_task(store, "count"),
        resolve_recipe({}, "sta", "default", overrides),
        Hardware.choose("cpu", "fp32"),
    )
    rates, norms = [], []

    def record(optimizer, *_):
        rates.append(optimizer.param_groups[0]["lr"])
        norms.append(torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()]).norm())

    trainer.optimizer.register_step_pre_hook(record)
    for epoch in (1, 2):
        trainer.epoch(trainer.phases[0], epoch)
    assert rates[0] < rates[1] < rates[2] == pytest.approx(0.1, rel=0.01)
    assert rates[2:] == sorted(rates[2:], reverse=True)
    assert rates[-1] < 0.001
    assert max(norms) == pytest.approx(0.01, rel=1e-3)


def test_cores_sets_the_threads_for_the_run_alone(store, tmp_path):
    seen, before = set(), torch.get_num_threads()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(torch.get_num_threads())):
        train(store, out=tmp_path, cores=3, **TINY["sta"] | {"standardize": False})
    assert (seen, torch.get_num_threads()) == ({3}, before)
    with pytest.raises(InputError, match="--cores 0"):
        train(store, out=tmp_path, cores=0, **TINY["sta"] | {"standardize": False})


@pytest.mark.skipif(not onednn.has_linear(torch.float32), reason="needs an x86 processor")
def test_large_products_have_torchs_own_values_and_gradients():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(300, 260), torch.randn(8, 30, 400, requires_grad=True)
    results = []
    for context in (nullcontext(), LargeProducts()):
        with context:
            y = layer(x[..., :300])
        results.append((y, *torch.autograd.grad(y.sin().sum(), (x, *layer.parameters()))))
    assert "_Linear" in y.grad_fn.name()
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


def test_running_out_of_memory_is_a_plain_message():
    with pytest.raises(Stopped, match="cpu is out of memory"), Hardware.choose("cpu").running():
        torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.gpu
def test_features_that_fit_stay_on_the_gpu(store):
    recipe = resolve_recipe({}, "sta", "default", {"task": "count", "width": 8})
    dataset = loop.Trainer(store, load_task(store, "count"), recipe, Hardware.choose("cuda")).dataset
    assert dataset[0].story.frames.is_cuda
    assert dataset[0].story.frames is dataset[0].story.frames


def test_seeds_spread_over_workers_equal_those_trained_here(store, trained, tmp_path):
    options = TINY["mdam"] | {"device": "cpu,cpu", "store": store.url, "out": "runs", "seeds": 2}
    done = subprocess.run(command("train", "--json", **options), cwd=tmp_path, capture_output=True, timeout=200)
    assert [run["run"] for run in json.loads(done.stdout)["runs"]] == ["runs/seed-0", "runs/seed-1"], done.stderr
    ours, theirs = load_file(Run(trained).best), load_file(tmp_path / "runs/seed-0/best.safetensors")
    torch.testing.assert_close(theirs, ours, atol=1e-3, rtol=0)  # workers may have more threads
    assert outcome(tmp_path / "runs/seed-0") != outcome(tmp_path / "runs/seed-1")


@pytest.mark.parametrize("epochs_done", [1, 4, 6])
def test_an_overwrite_that_is_cut_short_goes_on(store, tmp_path, monkeypatch, epochs_done):
    options, epoch, done = TINY["sta"] | {"epochs": 3, "seeds": 3, "overwrite": True}, loop.Trainer.epoch, []
    train(store, out=tmp_path, **options | {"width": 8})

    def counted(*arguments):
        done.append(None)
        if len(done) == epochs_done + 1:
            raise KeyboardInterrupt
        return epoch(*arguments)

    monkeypatch.setattr(loop.Trainer, "epoch", counted)
    with pytest.raises(KeyboardInterrupt):
        train(store, out=tmp_path, **options)
    train(store, out=tmp_path, **options)
    assert len(done) == 9 + 1
    resumed = [outcome(folder) for folder in sorted(tmp_path.iterdir())]
    train(store, out=tmp_path, **options)  # all are finished now, so all are trained again
    assert (len(done), [outcome(folder) for folder in sorted(tmp_path.iterdir())]) == (18 + 1, resumed)


def test_stray_and_lost_files_in_a_run_lead_to_no_dead_end(store, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    mine = [folder / name for name in ("predictions-old/a.txt", "predictions-mine.jsonl", "tensorboard/events.mine")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for name in ("run.json", "last.safetensors", "metrics.jsonl", "seen.json", "best.safetensors"):
        (folder / name).write_text("{")
        train(store, out=folder, overwrite=True, **TINY["mdam"])
        assert outcome(folder) == outcome(trained)
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_runs_on_a_users_own_pool_equal_those_trained_here(store, trained, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        runs = train(store, out=tmp_path, seeds=2, executor=pool, **TINY["mdam"])["runs"]
    assert [run["seed"] for run in runs] == [0, 1]
    ours, theirs = load_file(Run(trained).best), load_file(tmp_path / "seed-0/best.safetensors")
    torch.testing.assert_close(theirs, ours, atol=1e-3, rtol=0)  # the pool's process may have more threads
