import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from benchmarks.harness import flags
from benchmarks.media import make_gif
from vqa_pipe.pipeline import extract

CHECKOUT = Path(__file__).parents[1]
SOURCES = ("pipeline", "models", "data_manifests")


def imported_by(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "vqa_pipe.cli", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    assert imported_by("--help") & {"click", "torch", "numpy", "zarr", "av"} == {"click"}


def test_a_run_with_nothing_to_do_loads_no_model(tmp_path, tiny):
    make_gif(tmp_path / "v/a.gif")
    (tmp_path / "v/questions.csv").write_text("video,question,answer\na.gif,What?,noise\n")
    options = {"dataset": "folder", "root": tmp_path / "v", "out": tmp_path / "s"} | tiny
    extract(**options)
    assert imported_by("extract", *flags(**options)) & {"zarr", "torch", "spacy"} == {"zarr"}


def test_scoring_files_of_predictions_loads_no_torch(tmp_path):
    make_gif(tmp_path / "v/a.gif")
    (tmp_path / "v/questions.csv").write_text("id,video,question,answer,split\nq,a.gif,What?,noise,test\n")
    store = extract("folder", root=tmp_path / "v", out=tmp_path / "s", stages="text").store
    (file := tmp_path / "p.jsonl").write_text('{"id": "q", "prediction": "noise"}')
    for command in (["evaluate", file], ["compare", file, file]):
        assert imported_by(*command, "--store", store) & {"numpy", "torch"} == {"numpy"}


def test_every_package_is_listed():
    listed = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(CHECKOUT) for source in SOURCES for path in (CHECKOUT / source).rglob("*.py")}
    assert set(listed) == {"vqa_pipe", *(".".join(("vqa_pipe", *folder.parts)) for folder in folders)}


def test_a_wheel_works_outside_the_checkout(tmp_path):
    for name in SOURCES:
        shutil.copytree(CHECKOUT / name, tmp_path / "source" / name)
    for name in ("cli.py", "pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, tmp_path / "source")
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, tmp_path / "source"], check=True
    )
    make_gif(tmp_path / "data/folder/a.gif")
    where = "import vqa_pipe.cli as cli, sys; print(cli.__file__); cli.main()"
    command = [sys.executable, "-c", where, "extract", "--dataset", "folder", "--dry-run"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(site / "vqa_pipe/cli.py"))
    assert (site / "bin/vqa-pipe").exists()
    assert not (site / "models").exists()


def test_a_huge_timeout_for_the_hub_still_lets_a_file_be_fetched(tmp_path):
    script = "from vqa_pipe.pipeline.core.hub import hub_file; print(hub_file('timm/resnet18.a1_in1k', 'config.json'))"
    environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": str(10**9), "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.startswith(str(tmp_path)), done.stderr
