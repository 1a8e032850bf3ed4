"""Real processes, killed and stopped."""

import random
import resource
import signal
import subprocess
import threading
import time

import psutil
import pytest

from benchmarks.harness import COMMAND, flags
from benchmarks.media import make_gif
from tests.processes import HURRIED, assert_gone, start_and_wait_for_a_part
from tests.reference import assert_same_stores, run
from vqa_pipe.pipeline import extract, open_store, verify
from vqa_pipe.pipeline.core.records import Clip, Preprocess, SamplingRule
from vqa_pipe.pipeline.media import pool
from vqa_pipe.pipeline.media.requests import DecodeRequest


def test_kill_9_then_the_same_command(tmp_path, options, unbroken):
    for seed in range(3):
        process, decoders = start_and_wait_for_a_part(options, tmp_path)
        time.sleep(random.Random(seed).uniform(0, 0.06))
        process.kill()
        process.communicate()
        assert_gone(decoders)
        assert verify(tmp_path).ok
    result = extract(**options, out=tmp_path)
    assert result.reused > 0 and result.extracted > 0
    assert_same_stores(tmp_path, unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_cleanly(tmp_path, options, number):
    process, decoders = start_and_wait_for_a_part(options, tmp_path)
    process.send_signal(number)
    _, messages = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in messages) == (3, False)
    assert_gone(decoders)
    assert 0 < verify(tmp_path).verified < 120


def test_a_store_that_cannot_grow_stops_the_run_and_stays_valid(tmp_path, options, unbroken):
    process, _ = start_and_wait_for_a_part(options, tmp_path)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    _, messages = process.communicate(timeout=60)
    assert process.returncode == 3
    assert messages.splitlines()[-1].startswith(f"vqa-pipe: cannot write to {tmp_path}: ")
    assert verify(tmp_path).ok and 0 < len(open_store(tmp_path).clip_ids) < 120
    extract(**options, out=tmp_path)
    assert_same_stores(tmp_path, unbroken)


def test_two_writers_at_once(tmp_path, options, unbroken):
    writers = [subprocess.Popen([*HURRIED, "extract", *flags(**options, out=tmp_path)]) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert verify(tmp_path).ok
    assert_same_stores(tmp_path, unbroken)


def test_four_shards_at_once_complete_the_store(tmp_path, options, unbroken):
    shards = [
        subprocess.Popen([*COMMAND, "extract", *flags(**options, out=tmp_path, shard=f"{n}/4")]) for n in (2, 0, 3, 1)
    ]
    assert [shard.wait() for shard in shards] == [0] * 4
    assert_same_stores(tmp_path, unbroken)
    assert sum(len(record.clips) for record in open_store(tmp_path).stream().parts.values()) == 120


@pytest.mark.parametrize("number, reason", [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "hung")])
def test_a_decoder_that_crashes_or_hangs_costs_one_clip(tmp_path, monkeypatch, number, reason):
    monkeypatch.setattr(pool, "STALL_SECONDS", 4.0)
    make_gif(tmp_path / "long.gif", 200)
    make_gif(tmp_path / "next.gif")
    preprocess, decoders = Preprocess(8, 8, "bilinear", (), (), False), pool.DecoderPool(1, 3 * 8 * 8)
    streams = {"frames": (SamplingRule(200), preprocess)}
    jobs = [DecodeRequest(str(tmp_path), Clip(name, (name,)), streams, "pyav") for name in ("long.gif", "next.gif")]
    before, struck, results = set(psutil.Process().children()), threading.Event(), {}
    for event in decoders.decode(jobs):
        if isinstance(event, pool.Arrays) and not struck.is_set():
            (decoder,) = set(psutil.Process().children()) - before
            decoder.send_signal(number)
            struck.set()
        elif isinstance(event, pool.Finished):
            results[event.clip_id] = event.results["frames"]
    decoders.close()
    assert results["long.gif"].startswith(f"long.gif: its decoder {reason}")
    assert len(results["next.gif"].digests) == 200
    assert set(psutil.Process().children()) == before


def test_the_command_as_typed(tmp_path, tiny):
    make_gif(tmp_path / "data/folder/a.gif")
    (tmp_path / "data/folder/bad\x1b[2J.mp4").write_text("no video")
    status, result, messages = run("extract", dataset="folder", cwd=tmp_path, **tiny)
    assert (status, result["extracted"], result["reused"], result["failed"][0]["clip"]) == (1, 1, 0, "bad\x1b[2J.mp4")
    assert "failed: bad\\x1b[2J.mp4: it is not a video" in messages
    status, result, _ = run("info", "stores/folder.zarr", cwd=tmp_path)
    assert (status, result["clips"], result["slots"], result["settings"]["backbone"]) == (0, 1, 36, tiny["backbone"])
    assert run("verify", "stores/folder.zarr", cwd=tmp_path)[0] == 0
    for arguments in (
        ["info", "data"],
        ["extract", "--dataset", "nope"],
        ["extract", "--dataset", "folder", "--frames", "x"],
    ):
        status, _, messages = run(*arguments, cwd=tmp_path)
        assert (status, messages.count("\n")) == (2, 1)
