"""An encoder and a model each take one new file. The two files are the examples in docs/architecture.md."""

import inspect
import re
import shutil
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.media import make_gif
from tests.reference import run
from vqa_pipe import cli, pipeline
from vqa_pipe.pipeline import open_store

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.slow
def test_an_encoder_and_a_model_are_added_in_one_file_each(tmp_path, monkeypatch):
    package = tmp_path / "site/vqa_pipe"
    for name in ("pipeline", "models", "data_manifests"):
        shutil.copytree(CHECKOUT / name, package / name)
    shutil.copy(CHECKOUT / "cli.py", package)
    (package / "__init__.py").touch()  # so that the copy comes before an editable install
    examples = re.findall(r"```py\n# (\S+)\n(.*?)```", (CHECKOUT / "docs/architecture.md").read_text(), re.S)
    assert [(package / name).exists() for name, _ in examples] == [False, False]
    for name, code in examples:
        (package / name).write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    monkeypatch.chdir(tmp_path)

    torch.manual_seed(0)
    torch.save((layer := torch.nn.Conv2d(3, 16, 8, 8)).state_dict(), "patches.pth")
    rows = ["video,question,answer,split"]
    for number in range(12):
        make_gif(tmp_path / f"v/{number}.gif", 1, seed=number % 2, size=(64, 64))
        rows.append(f"{number}.gif,Which?,{'ab'[number % 2]},{('train', 'val', 'test')[number % 3]}")
    Path("v/questions.csv").write_text("\n".join(rows))
    assert run("extract", dataset="folder", root="v", frames=2, backbone="patches", weights="patches.pth")[0] == 0
    pixels = torch.tensor(np.array(Image.open("v/1.gif").convert("RGB"))).permute(2, 0, 1) / 127.5 - 1
    expected = layer(pixels).relu().mean((1, 2)).detach()
    np.testing.assert_allclose(open_store("stores/folder.zarr").clip("1.gif").features[0], expected, atol=0.01)

    status, result, _ = run("train", model="pooled", epochs=20, layers=2)
    assert (status, result["runs"][0]["run"]) == (0, "runs/folder-pooled")
    assert run("evaluate", "runs/folder-pooled")[1]["accuracy"] == 1
    assert run("ask", "runs/folder-pooled", "v/1.gif", "Which?", weights="patches.pth")[1]["prediction"] == "b"
    assert run("report", "runs")[0] == 0
    assert [row["row"] for row in run("ablate", model="pooled", seeds=1, epochs=1)[1]["rows"]] == ["full"]


@pytest.mark.parametrize("name", sorted(set(cli.cli.commands) - {"datasets", "demo"}))
def test_a_commands_function_has_its_options_as_keywords_and_a_typed_result(name):
    function = getattr(pipeline, "write_report" if name == "report" else name)
    options = {option.name for option in cli.cli.commands[name].params if option.opts[0].startswith("--")}
    assert options - {"as_json"} <= inspect.signature(function).parameters.keys()
    result = typing.get_type_hints(function)["return"]
    assert all(kind.__annotations__ for kind in typing.get_args(result) or [result]) and function.__doc__
