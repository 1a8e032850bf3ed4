"""No --out replaces what vqa-pipe did not write."""

import resource
import shutil
import subprocess

import numpy as np
import pytest

from benchmarks.harness import COMMAND
from tests.reference import snapshot
from tests.training.worlds import TINY, world_store
from vqa_pipe.pipeline import InputError, download, ensemble, export, inspect, predict, train, write_report


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    train(world_store(folder / "s", 10), out=folder / "runs", seeds=2, **TINY["sta"])
    return folder


WRITERS = {
    "predict": lambda made, out: predict(made / "runs/seed-0", out=out),
    "npy": lambda made, out: export(made / "s", format="npy", out=out, overwrite=True),
    "hdf5": lambda made, out: export(made / "s", format="hdf5", out=out, overwrite=True),
    "inspect": lambda made, out: inspect(made / "s", out=out),
    "report": lambda made, out: write_report(made / "runs/seed-0", out=out),
    "train": lambda made, out: train(made / "s", out=out, overwrite=True, **TINY["sta"]),
    "ensemble": lambda made, out: ensemble([made / "runs"], out=out, trials=0, overwrite=True),
}


@pytest.mark.parametrize("command", WRITERS)
def test_a_command_replaces_its_own_output_and_nothing_else(made, tmp_path, command):
    (tmp_path / "labels.jsonl").write_text('{"id": "1", "prediction": 0, "answer": 0}\n')
    shutil.copy(made / "runs/seed-0/best.safetensors", tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "labels.jsonl")
    (tmp_path / "arrays").mkdir()
    np.save(tmp_path / "arrays/clip0.npy", np.ones((2, 2)))
    (tmp_path / "experiment").mkdir()
    for name in ("run.json", "ensemble.json", "metrics.jsonl"):
        (tmp_path / "experiment" / name).write_text('{"owner": "another program"}')
    before = snapshot(tmp_path)
    for name in ("labels.jsonl", "best.safetensors", "link", "arrays", "experiment"):
        with pytest.raises(InputError, match="--out"):
            WRITERS[command](made, tmp_path / name)
    assert snapshot(tmp_path) == before
    for _ in range(2):
        WRITERS[command](made, tmp_path / "new/out")


@pytest.mark.parametrize("command, edited", [("predict", "out"), ("hdf5", "out"), ("npy", "out/mine.npy")])
def test_an_output_that_the_user_has_changed_is_the_users(made, tmp_path, command, edited):
    WRITERS[command](made, tmp_path / "out")
    with open(tmp_path / edited, "ab") as file:
        file.write(b"more")
    with pytest.raises(InputError, match="left as it is"):
        WRITERS[command](made, tmp_path / "out")


def test_a_download_replaces_no_weights_of_the_users(tmp_path):
    options = {"backbone": "resnet18.a1_in1k", "out": tmp_path}
    assert download("folder", **options) == download("folder", **options)
    (tmp_path / "resnet18.a1_in1k.safetensors").write_text("fine-tuned")
    with pytest.raises(InputError, match="left as it is"):
        download("folder", **options)


@pytest.mark.parametrize("format, limit", [("hdf5", 1000), ("hdf5", 5000), ("npy", 150)])
def test_an_export_to_a_full_disk_ends_in_one_line_and_leaves_nothing(made, tmp_path, format, limit):
    done = subprocess.run(
        [*COMMAND, "export", made / "s", "--format", format, "--out", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr.count("\n"), list(tmp_path.iterdir())) == (3, 1, []), done.stderr
