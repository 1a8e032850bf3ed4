"""Several streams in one store, cues under every sampling, and settings that the store remembers."""

import math
import random
import shutil
import subprocess
import time

import numpy as np
import pytest
import timm
import torch
import zarr

from benchmarks.backbones import TINY, cosines, seeded
from benchmarks.harness import flags
from benchmarks.media import make_gif, make_video, run_ffmpeg, write_srt
from tests.layouts import EPISODE, make_pororoqa
from tests.media import reference_frames, reference_times
from tests.processes import HURRIED, start_and_wait_for_a_part
from tests.reference import run, snapshot, timm_features
from vqa_pipe.pipeline import InputError, export, extract, info, inspect, open_store, verify

CUES = [(0.0, 0.2, "The red ball"), (0.2, 0.5, "rolls away"), (9.0, 10.0, "credits")]


@pytest.fixture(scope="module")
def other_weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "other.pth"
    torch.save(seeded(timm.create_model("resnet10t.c3_in1k")).state_dict(), path)
    return {"backbone": "resnet10t.c3_in1k", "weights": path}


def write_manifest(path, streams):
    def value(given):
        return given if isinstance(given, int | float) else f'"{given}"'

    tables = (
        f"[streams.{name}]\n" + "".join(f"{k} = {value(v)}\n" for k, v in keys.items())
        for name, keys in streams.items()
    )
    path.write_text('reader = "folder"\nname = "folder"\n' + "".join(tables))
    return path


def assert_same_stream(path, name, expected_path, expected_name=None):
    store, expected = open_store(path), open_store(expected_path)
    ours, theirs = store.stream(name), expected.stream(expected_name)
    assert (list(ours.entries), ours.failures, ours.settings) == (
        list(theirs.entries),
        theirs.failures,
        theirs.settings,
    )
    for clip_id in ours.entries:
        clip, other = store.clip(clip_id, stream=name), expected.clip(clip_id, stream=expected_name)
        assert (clip.frame_indices.tolist(), clip.cues) == (other.frame_indices.tolist(), other.cues)
        assert cosines(clip.features, other.features).min() > 0.9995


@pytest.fixture
def root(tmp_path):
    for seed, name in enumerate("abc"):
        make_gif(tmp_path / f"v/{name}.gif", seed=seed)
    write_srt(tmp_path / "v/a.srt", CUES)
    (tmp_path / "v/questions.csv").write_text("video,question,answer\na.gif,What rolls?,ball\nc.gif,What colour?,red\n")
    return tmp_path / "v"


@pytest.fixture
def job(root, tmp_path):
    def run(**options):
        return extract("folder", **{"root": root, "out": run.out, "cores": 1} | options)

    run.out = tmp_path / "store.zarr"
    return run


def test_streams_made_together_equal_separate_stores(root, tmp_path, tiny, other_weights):
    make_video(root / "film.mp4", seconds=3, args="-pix_fmt yuv420p -g 5")
    write_srt(root / "b.srt", [(600, 601, "another film's")])
    streams = {
        "frames": tiny | {"sampling": "midpoints"},
        "steps": tiny | {"frames": 4},
        "wide": other_weights | {"fps": 3},
    }
    result = extract(write_manifest(tmp_path / "m.toml", streams), root=root, out=tmp_path / "all")
    assert open_store(tmp_path / "all").streams == list(streams)
    assert [(each["clip"], each["reason"][:40]) for each in result.failed] == [
        ("b.gif", "stream frames: the subtitles do not fit ")
    ]
    assert {name: counts["extracted"] for name, counts in result.streams.items()} == {
        "frames": 3,
        "steps": 4,
        "wide": 4,
    }
    for name, options in streams.items():
        extract("folder", root=root, out=tmp_path / name, **options)
        assert_same_stream(tmp_path / "all", name, tmp_path / name)
    clip = open_store(tmp_path / "all").clip("film.mp4", stream="wide")
    pictures = reference_frames(root / "film.mp4", clip.frame_indices.tolist())
    assert (
        cosines(clip.features, timm_features(other_weights["backbone"], pictures, other_weights["weights"])).min()
        > 0.9995
    )


def test_two_streams_open_each_video_as_often_as_one(root, tmp_path, tiny, other_weights, monkeypatch):
    make_video(root / "film.mp4", seconds=3, args="-pix_fmt yuv420p -g 5")
    (tmp_path / "sitecustomize.py").write_text(
        "import av, os\nreal = av.open\n"
        "def counted(name, *args, **options):\n"
        "    with open(os.environ['OPENED'], 'a') as log: print(name, file=log)\n"
        "    return real(name, *args, **options)\n"
        "av.open = counted\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    opened = []
    for streams in ({"a": tiny | {"frames": 4}}, {"a": tiny | {"frames": 4}, "b": other_weights | {"fps": 2}}):
        monkeypatch.setenv("OPENED", str(log := tmp_path / f"log{len(streams)}"))
        manifest = write_manifest(tmp_path / "m.toml", streams)
        assert run("extract", dataset=manifest, root=root, out=tmp_path / f"s{len(streams)}", cores=1)[0] == 0
        opened.append(sorted(log.read_text().splitlines()))
    assert opened[0] == opened[1]
    assert {name.rpartition("/")[2] for name in opened[0]} == {"a.gif", "b.gif", "c.gif", "film.mp4"}


@pytest.fixture(scope="module")
def two_streams(tmp_path_factory, options, tiny):
    """The options that extract the 120 GIFs as two streams, and the store that they give."""
    folder = tmp_path_factory.mktemp("two")
    manifest = write_manifest(folder / "m.toml", {"frames": tiny | {"frames": 8}, "rate": tiny | {"fps": 5}})
    both = {"dataset": manifest, "root": options["root"]}
    return both, extract(**both, out=folder / "store").store


def test_two_streams_survive_kill_9(tmp_path, two_streams, unbroken):
    both, whole = two_streams
    for seed in range(3):
        process, _ = start_and_wait_for_a_part(both, tmp_path)
        time.sleep(random.Random(seed).uniform(0, 0.06))
        process.kill()
        process.communicate()
        assert verify(tmp_path).ok
    result = extract(out=tmp_path)
    assert result.extracted > 0 and result.streams["frames"]["reused"] > 0
    assert_same_stream(tmp_path, "frames", unbroken)
    assert_same_stream(tmp_path, "rate", whole, "rate")


@pytest.mark.parametrize(
    "commands",
    [[{"shard": "0/2"}, {"shard": "1/2"}], [{"stream": "frames"}, {"stream": "rate"}], [{"device": "cpu,cpu"}]],
    ids=str,
)
def test_two_streams_by_shards_by_commands_at_once_and_on_dask(tmp_path, two_streams, commands):
    both, whole = two_streams
    processes = [subprocess.Popen([*HURRIED, "extract", *flags(**both, **own, out=tmp_path)]) for own in commands]
    assert [process.wait() for process in processes] == [0] * len(commands)
    assert verify(tmp_path).ok and open_store(tmp_path).metadata.streams == ("frames", "rate")
    for name in ("frames", "rate"):
        assert_same_stream(tmp_path, name, whole, name)


def test_a_bare_extract_goes_on_with_the_stores_own_settings(job, root, tmp_path, tiny, other_weights, monkeypatch):
    (tmp_path / "v.txt").write_text("ball 1 2\nthe 3 4\n")
    (root / "questions.csv").rename(root / "table.csv")
    monkeypatch.chdir(tmp_path)
    job(**tiny, frames=3, precision="fp32", word_vectors="v.txt", questions="v/table.csv")
    job(stream="second", fps=4, **other_weights)
    monkeypatch.chdir(root)
    make_gif(root / "new.gif", seed=9)
    result = extract(out=job.out)
    assert (result.extracted, result.reused, sorted(result.remembered)) == (1, 3, ["questions", "word_vectors"])
    store = open_store(job.out)
    assert [store.clip("new.gif", stream=name).features.shape for name in store.streams] == [(3, 96), (2, 512)]
    assert (store.clip("new.gif").features.dtype, store.text().vectors.shape[1], len(store.questions())) == (
        np.float32,
        2,
        2,
    )
    assert job(word_vectors="").remembered.keys() == {"questions"} and open_store(job.out).text().vectors is None


def test_a_copied_project_reads_its_own_data_folder(root, tmp_path, tiny, monkeypatch):
    shutil.copytree(root, tmp_path / "first/data/folder")
    monkeypatch.chdir(tmp_path / "first")
    extract("folder", frames=2, **tiny)
    monkeypatch.chdir(shutil.copytree(tmp_path / "first", tmp_path / "second"))
    make_gif(tmp_path / "second/data/folder/new.gif", seed=9)
    assert extract("folder").extracted == 1
    assert extract().reused == 4


def test_remembered_files_are_needed_only_for_new_work(job, root, tmp_path, tiny):
    weights, vectors = shutil.copy(tiny["weights"], tmp_path / "w.pth"), tmp_path / "v.txt"
    vectors.write_text("ball 1 2\n")
    job(backbone=TINY, weights=weights, word_vectors=vectors)
    weights.unlink()
    vectors.unlink()
    assert job().reused == 3
    before = snapshot(job.out)
    make_gif(root / "new.gif", seed=9)
    with pytest.raises(InputError, match=r"made with --weights w\.pth: give it again"):
        job()
    write_srt(root / "b.srt", CUES[:1])
    with pytest.raises(InputError, match=r"--word-vectors .*v\.txt is not a file"):
        job(weights=tiny["weights"])
    assert snapshot(job.out) == before


def test_overwrite_replaces_only_the_stream_that_differs(job, tiny):
    job(**tiny, frames=3)
    job(**tiny, stream="second", frames=2)
    first = snapshot(next(job.out.glob("parts-*")))
    with pytest.raises(InputError, match=r"stream second .* --frames 2, not 4.*--overwrite"):
        job(stream="second", frames=4)
    assert job(stream="second", frames=4, overwrite=True).streams == {
        "second": {"extracted": 3, "reused": 0, "failed": 0}
    }
    assert snapshot(next(job.out.glob("parts-*"))) == first
    assert len(list(job.out.glob("streams/second/parts-*"))) == 1
    assert job(frames=5, overwrite=True).streams["second"] == {"extracted": 0, "reused": 3, "failed": 0}


def test_a_stream_that_is_not_computed_follows_moves_and_says_what_it_lacks(job, root, tiny):
    job(**tiny, frames=3)
    (root / "b.gif").rename(root / "moved.gif")
    make_gif(root / "c.gif", seed=50)
    result = job(**tiny, stream="second", frames=2)
    assert open_store(job.out).clip_ids == ["a.gif", "c.gif", "moved.gif"]
    assert [count for note, count in result.notes.items() if "out of date in the stream frames" in note] == [1]
    assert job().streams["frames"]["extracted"] == 1


def test_every_reader_takes_a_stream(job, tmp_path, tiny):
    job(**tiny, stream="only", frames=2)
    assert open_store(job.out).clip("a.gif").features.shape[0] == 2
    job(**tiny, stream="second", frames=3)
    store = open_store(job.out)
    for call in (lambda: store.clip("a.gif"), lambda: export(job.out, format="npy", out=tmp_path / "npy")):
        with pytest.raises(InputError, match="several streams: name one of only, second"):
            call()
    with pytest.raises(InputError, match="no stream 'third': it has only, second"):
        store.clip("a.gif", stream="third")
    export(job.out, format="npy", stream="second", out=tmp_path / "npy")
    np.testing.assert_array_equal(np.load(tmp_path / "npy/a.gif.npy"), store.clip("a.gif", stream="second").features)
    assert [(name, each["slots"]) for name, each in info(job.out)["streams"].items()] == [("only", 6), ("second", 9)]
    assert info(job.out, stream="second")["settings"]["frames"] == 3
    inspect(job.out, "a.gif", stream="second", out=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<img"), "rolls away" in page) == (3, True)
    root, index = zarr.open_group(job.out, mode="r"), {}
    parts = root[root["streams/second"].attrs["parts"]]
    for _, part in sorted(parts.arrays()):
        index |= part.attrs["clips"]
    rows = parts[index["b.gif"]["part"]][index["b.gif"]["start"] : index["b.gif"]["stop"]]
    np.testing.assert_array_equal(rows, store.clip("b.gif", stream="second").features)


@pytest.mark.parametrize("lost", ["streams/second", "streams/second/zarr.json", "streams/second/parts-*/0*"])
def test_a_copy_that_lacks_part_of_a_stream_is_noticed(job, tmp_path, tiny, lost):
    job(**tiny, frames=3)
    job(**tiny, stream="second", frames=2)
    whole = shutil.copytree(job.out, tmp_path / "whole")
    for path in job.out.glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert not verify(job.out).ok
    with pytest.raises(InputError, match="lacks"):
        export(job.out, format="npy", stream="second", out=tmp_path / "npy")
    if "parts" not in lost:
        with pytest.raises(InputError, match="lacks its stream second"):
            job()
    job(**tiny, stream="second", frames=2)
    assert verify(job.out).ok
    assert_same_stream(job.out, "second", whole, "second")


@pytest.mark.parametrize("sampling", [{"frames": 3}, {"fps": 4}, {"sampling": "midpoints"}], ids=str)
def test_cues_are_stored_under_every_sampling(job, root, tiny, sampling):
    def cues(clip_id):
        return [(cue.start_seconds, cue.end_seconds, cue.text) for cue in open_store(job.out).clip(clip_id).cues]

    make_video(root / "plain.mp4", args="-pix_fmt yuv420p")
    run_ffmpeg("-i", root / "plain.mp4", "-i", root / "a.srt", "-c:v", "copy", "-t", 2, root / "inside.mkv")
    job(**tiny, **sampling)
    assert (cues("a.gif"), cues("inside.mkv"), cues("b.gif"), cues("plain.mp4")) == (CUES[:2], CUES[:2], [], [])
    assert bool(open_store(job.out).clip("a.gif").captions) == ("sampling" in sampling)
    write_srt(root / "a.srt", [(start, end, text.upper()) for start, end, text in CUES])
    assert job().extracted == 0
    (root / "a.srt").write_text("not subtitles")
    assert [each["clip"] for each in job().kept] == ["a.gif"]
    (root / "a.srt").unlink()
    assert job().failed == []
    assert [text for _, _, text in cues("a.gif")] == ["THE RED BALL", "ROLLS AWAY"]


def test_subtitles_that_cannot_be_used_cost_a_uniform_stream_no_clip(job, root, tiny):
    (root / "b.srt").write_text("not subtitles")
    write_srt(root / "c.srt", [(600, 601, "another film's")])
    for result in (job(**tiny, frames=2), job()):
        assert (result.ok, [each["clip"] for each in result.without_cues]) == (True, ["b.gif", "c.gif"])
    assert open_store(job.out).clip("c.gif").cues == []
    write_srt(root / "b.srt", CUES[:1])
    (root / "c.srt").unlink()
    assert (job().without_cues, len(open_store(job.out).clip("b.gif").cues)) == ([], 1)


def test_scenes_have_cues_in_the_episodes_time(tmp_path, tiny):
    make_pororoqa(tmp_path)  # its scenes have four frames each, and last 0.4, 0.5 and 0.6 seconds
    extract("pororoqa", root=tmp_path, out=tmp_path / "s", word_vectors="none", fps=10, **tiny)
    clip = open_store(tmp_path / "s").clip(EPISODE)
    assert [cue.text for cue in clip.cues] == ["one", "three"]
    assert [time for cue in clip.cues for time in (cue.start_seconds, cue.end_seconds)] == pytest.approx(
        [0, 0.4, 0.9, 1.5]
    )
    assert clip.frame_indices.tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 3, 0, 1, 2, 3, 3, 3]


@pytest.mark.parametrize("seed", range(3))
def test_fps_takes_the_frame_shown_at_each_steps_middle(tmp_path, tiny, seed):
    draw, lengths = random.Random(seed), {}
    fps = draw.choice([0.5, 1, 2.5, 7, 40])
    for number in range(6):
        delays = [10 * draw.randint(2, 40) for _ in range(draw.randint(1, 12))]
        make_gif(tmp_path / f"v/{number}.gif", len(delays), number, delays if len(delays) > 1 else delays[0])
        lengths[f"{number}.gif"] = sum(delays) / 1000
    extract("folder", root=tmp_path / "v", out=tmp_path / "s", fps=fps, **tiny)
    for name, seconds in lengths.items():
        times = reference_times(tmp_path / "v" / name)
        steps = [(k + 0.5) / fps for k in range(math.ceil(seconds * fps) + 1) if (k + 0.5) / fps < seconds - 1e-9]
        expected = [max(n for n, time in enumerate(times) if time <= step + 1e-9) for step in steps]
        assert open_store(tmp_path / "s").clip(name).frame_indices.tolist() == (expected or [len(times) // 2])


def test_too_many_steps_fail_the_clip_before_it_is_decoded(job, tiny):
    assert "the limit is 50,000" in job(**tiny, fps=1e6).failed[0]["reason"]


def test_imported_arrays_keep_their_lengths_beside_computed_ones(job, root, tmp_path, tiny):
    arrays = {
        name: np.random.default_rng(rows).random((rows, 4), np.float32)
        for name, rows in zip("abc", (7, 1, 40), strict=True)
    }
    (tmp_path / "f").mkdir()
    for name, array in arrays.items():
        np.save(tmp_path / f"f/{name}.npy", array)
    job(**tiny, frames=2)
    job(stream="own", features=tmp_path / "f")
    job(stream="three", features=tmp_path / "f", frames=3)
    shutil.rmtree(tmp_path / "f")
    result, store = job(), open_store(job.out)
    assert (result.reused, result.failed, store.streams) == (3, [], ["frames", "own", "three"])
    for name, array in arrays.items():
        np.testing.assert_array_equal(store.clip(f"{name}.gif", stream="own").features, array)
    np.testing.assert_array_equal(store.clip("a.gif", stream="three").features, arrays["a"][[1, 3, 5]])


def test_a_remembered_folder_that_holds_another_models_arrays_is_not_mixed_in(job, tmp_path):
    def write(width):
        for name in "abc":
            np.save(tmp_path / f"f/{name}.npy", np.random.default_rng(ord(name)).random((3, width), np.float32))

    (tmp_path / "f").mkdir()
    write(4)
    job(features=tmp_path / "f")
    write(6)
    with pytest.raises(InputError, match="imported from other files"):
        job()
    assert (job(overwrite=True).failed, open_store(job.out).clip("a.gif").features.shape) == ([], (3, 6))


def test_the_stages_that_a_dry_run_prints_are_those_that_run(job, root, tiny):
    for change in (lambda: None, lambda: write_srt(root / "b.srt", CUES), lambda: make_gif(root / "d.gif", seed=7)):
        change()
        listed = [stage["stage"] for stage in job(**tiny, dry_run=True).stages if stage["work_left"]]
        assert job(**tiny).seconds.keys() - {"finish", "total"} == set(listed)
    assert listed == ["scan", "load", "embed"]
