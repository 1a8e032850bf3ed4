import pytest
import torch

from tests.training.worlds import TINY, world_store
from vqa_pipe.pipeline.training.train import train


@pytest.fixture(autouse=True, scope="package")
def _one_thread():
    """These models are too small to gain from a second."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return world_store(tmp_path_factory.mktemp("store") / "world.zarr")


@pytest.fixture(scope="session")
def trained(store, tmp_path_factory):
    """A finished MDAM run, which no test may change."""
    folder = tmp_path_factory.mktemp("run")
    train(store, out=folder, cores=1, **TINY["mdam"])  # this may come before `_one_thread`
    return folder
