"""A store on a real S3 server (SeaweedFS) on loopback."""

import json
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks.harness import COMMAND, flags
from benchmarks.stores import build_store
from tests.processes import free_port, wait_until
from tests.reference import assert_same_stores, read_with_zarr, run
from tests.training.worlds import world_store
from vqa_pipe.pipeline import (
    InputError,
    QuestionDataset,
    collate,
    compact,
    extract,
    open_store,
    predict,
    remove,
    train,
    verify,
)
from vqa_pipe.pipeline.core.records import Question

SECRET = "not-a-real-secret"


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    s3fs = pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    folder = tmp_path_factory.mktemp("weed")
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    settings = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true", "s3.config": folder / "s3.json"}
    settings |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 30, "s3.port.iceberg": 0}
    command = ["weed", "server", *(f"-{name}={value}" for name, value in (settings | ports).items())]
    with (
        subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        s3 = s3fs.S3FileSystem(use_listings_cache=False)

        def made():
            with suppress(Exception):
                s3.makedirs("bucket", exist_ok=True)
                s3.pipe_file("bucket/ready", bytes(5000))
                return True

        try:
            wait_until(made)
            yield s3
        finally:
            server.kill()


@pytest.mark.s3
def test_extract_read_verify_and_mend(bucket, options, unbroken):
    url = "s3://bucket/a store.zarr"
    shards = [subprocess.Popen([*COMMAND, "extract", *flags(**options, out=url, shard=f"{n}/2")]) for n in range(2)]
    assert [shard.wait() for shard in shards] == [0, 0]
    assert_same_stores(url, unbroken)
    np.testing.assert_array_equal(read_with_zarr(url, "7.gif"), open_store(url).clip("7.gif").features)
    assert extract(**options, out=url).extracted == 0
    files = bucket.find(url)
    assert not any(SECRET.encode() in bucket.cat_file(file) for file in files)
    bucket.rm_file(next(file for file in files if file.endswith("c.0.0")))
    assert extract(**options, out=url).extracted > 0
    assert verify(url).ok
    with pytest.raises(InputError, match="not a vqa-pipe store"):
        extract(**options, out="s3://bucket")


@pytest.mark.s3
def test_streams_are_added_compacted_and_removed(bucket, options, unbroken):
    url = "s3://bucket/streams"
    second = options | {"stream": "second", "frames": 2}
    writers = [subprocess.Popen([*COMMAND, "extract", *flags(**own, out=url, limit=60)]) for own in (options, second)]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert {name: counts["extracted"] for name, counts in extract(out=url).streams.items()} == {
        "frames": 60,
        "second": 60,
    }
    assert compact(url)["parts_after"] == 2
    assert_same_stores(url, unbroken)
    assert remove(url, "7.gif")["questions"] == 1
    assert not any(b'"7.gif"' in bucket.cat_file(file) for file in bucket.find(url))
    assert (verify(url).ok, verify(url).verified) == (True, 119)
    remove(url, stream="second")
    assert (open_store(url).streams, bucket.du(f"{url}/streams/second")) == (["frames"], 0)


@pytest.mark.s3
def test_training_gives_the_same_scores_as_from_a_disk(bucket, tmp_path):
    features = {str(n): np.random.default_rng(n).random((4, 8)) for n in range(30)}
    splits = ("train", "val", "test")
    questions = [
        Question(id=c, clips=(c,), text="How many?", answer=n % 4, split=splits[n % 3], task="t")
        for n, c in enumerate(features)
    ]
    scores = []
    for number, place in enumerate(("s3://bucket/training", tmp_path / "s")):
        train(build_store(place, features, questions).url, out=tmp_path / str(number), epochs=2, width=8)
        scores.append(Path(predict(tmp_path / str(number))["out"]).read_text())
    assert scores[0] == scores[1] != ""


@pytest.mark.s3
def test_wrong_credentials_get_one_line(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped-secret")
    status, _, messages = run("info", "s3://bucket/store")
    assert (status, messages.count("\n"), "mistyped-secret" in messages) == (2, 1, False)


@pytest.mark.s3
def test_a_forked_data_loader_reads_from_s3(bucket):
    dataset = QuestionDataset(world_store("s3://bucket/forked", 10), task="choice")
    expected = [batch.frames for batch, _ in DataLoader(dataset, 4, collate_fn=collate)]
    loader = DataLoader(dataset, 4, collate_fn=collate, num_workers=2, multiprocessing_context="fork", timeout=60)
    torch.testing.assert_close([batch.frames for batch, _ in loader], expected)


@pytest.mark.parametrize("scheme", ["memory", "local"])  # like a file server, the latter makes no folder by itself
def test_any_fsspec_url_holds_a_store(tmp_path, options, unbroken, scheme):
    url = f"{scheme}://{tmp_path}/new/store"
    extract(**options | {"frames": 2}, out=url, limit=1)
    extract(**options, out=url, overwrite=True)
    assert_same_stores(url, unbroken)
    assert verify(url).ok


def test_credentials_in_a_url_are_refused_without_being_shown():
    with pytest.raises(InputError, match="credentials") as refusal:
        open_store(f"memory://key:{SECRET}@bucket/store")
    assert SECRET not in str(refusal.value)
