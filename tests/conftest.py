import os
from pathlib import Path

import pytest

from benchmarks.media import make_gif
from vqa_pipe.pipeline import extract
from vqa_pipe.pipeline.core.hub import limit_timeout

limit_timeout()  # the libraries that serve as references ask the Hub themselves

# `make check` leaves these out, since they start many processes, train at length or run real weights.
SLOW_FILES = [
    *"executors/ test_faults test_mirror test_exchange test_more test_frames test_fuzz test_package".split(),
    *"test_features test_modern test_devices test_learning test_runs test_evaluation test_pages".split(),
    *"test_streams test_joined_streams test_rewrite test_hub test_motion test_grids test_sentences test_speech".split(),
]


def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames or any(name in item.nodeid.partition("::")[0] for name in SLOW_FILES):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared():
    """Real media and annotation files, which are other people's work and so are not in the repository."""
    path = Path(os.environ.get("VQA_PIPE_SHARED", Path(__file__).parents[2] / "shared"))
    if not (path / "media").is_dir():
        pytest.skip("real media and annotations are absent; set VQA_PIPE_SHARED to their folder")
    return path


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The options that choose a tiny backbone with seeded weights."""
    import timm
    import torch

    from benchmarks.backbones import TINY, seeded

    weights = tmp_path_factory.mktemp("weights") / "tiny.pth"
    torch.save(seeded(timm.create_model(TINY)).state_dict(), weights)
    return {"backbone": TINY, "weights": weights}


@pytest.fixture(scope="session")
def options(tmp_path_factory, tiny):
    """The options that extract 120 small GIFs."""
    root = tmp_path_factory.mktemp("gifs")
    for seed in range(120):
        make_gif(root / f"{seed}.gif", 8, seed)
    (root / "questions.csv").write_text("video,question,answer\n7.gif,What is it?,noise\n")
    return {"dataset": "folder", "root": root, "frames": 8} | tiny


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, options):
    """Their store, from one undisturbed local run."""
    return extract(**options, out=tmp_path_factory.mktemp("store")).store
