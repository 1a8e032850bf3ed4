"""Whole extractions through the Python interface, and what a second one does."""

import os
import pickle
import shutil

import numpy as np
import pytest

from benchmarks.backbones import TINY, cosines
from benchmarks.media import make_gif, make_video, write_srt
from tests.layouts import EPISODE, FILM_CLIPS, make_movieqa, make_pororoqa, make_tgif_qa
from tests.media import reference_frames
from tests.reference import assert_same_stores, read_with_zarr, snapshot, timm_features
from vqa_pipe.pipeline import InputError, extract, open_store, verify

CUES = [(0, 0.2, "The red ball"), (0.2, 0.5, "rolls away"), (9, 10, "credits")]


@pytest.fixture
def job(tmp_path, tiny):
    """Runs `extract` on three GIFs with subtitles and questions."""
    root = tmp_path / "videos"
    for seed, name in enumerate("abc"):
        make_gif(root / f"{name}.gif", seed=seed)
        write_srt(root / f"{name}.srt", CUES)
    (root / "questions.csv").write_text("video,question,answer\na.gif,What rolls?,ball\nc.gif,What colour?,red\n")

    def run(**options):
        return extract("folder", **{"root": root, "out": run.out, "sampling": "midpoints"} | tiny | options)

    run.root, run.out = root, tmp_path / "store.zarr"
    return run


def counts(result):
    return result.extracted, result.reused, [failure["clip"] for failure in result.failed]


def words(text, sentences):
    return [" ".join(text.vocabulary[word] for word in sentence.ids) for sentence in sentences]


def test_rows_belong_to_their_frames_and_captions(job, tiny):
    result = job(precision="fp32")
    assert counts(result) == (3, 0, [])
    assert result.notes == {"cues that start after their video ends, left out": 3}
    store = open_store(job.out)
    for clip in map(store.clip, ["a.gif", "b.gif", "c.gif"]):
        assert (clip.frame_indices.tolist(), clip.times.tolist(), clip.sources) == ([1, 3], [0.1, 0.3], [clip.id] * 2)
        assert clip.captions == words(store.text(), store.text().captions(clip.id)) == ["The red ball", "rolls away"]
        expected = timm_features(TINY, reference_frames(job.root / clip.id, [1, 3]), tiny["weights"])
        np.testing.assert_allclose(clip.features, expected, atol=1e-3 * expected.max())
        np.testing.assert_array_equal(read_with_zarr(job.out, clip.id), clip.features)
    assert pickle.loads(pickle.dumps(store)).clip_ids == store.clip_ids


def test_a_repeated_picture_is_computed_once(job):
    shutil.copy(job.root / "a.gif", job.root / "copy.gif")
    result = job(sampling="uniform")
    assert (result.frames, result.frames_computed) == (4 * 36, 15)
    clip = open_store(job.out).clip("copy.gif")
    assert clip.features.shape[0] == 36
    assert len(np.unique(clip.features, axis=0)) == 5
    assert clip.captions == []


def test_a_flood_of_repeated_pictures_still_makes_small_parts(job, monkeypatch):
    monkeypatch.setattr("vqa_pipe.pipeline.extraction.parts.PART_BYTES", 50_000)
    for number in range(60):
        shutil.copy(job.root / "a.gif", job.root / f"copy{number}.gif")
    assert job(sampling="uniform").extracted == 63
    assert max(shard.stat().st_size for shard in job.out.glob("parts-*/*/c.0.0")) < 60_000


def test_a_second_run_and_a_dry_run_change_nothing(job):
    assert {stage["stage"]: stage["work_left"] for stage in job(dry_run=True).stages}["embed"] == 3
    assert not job.out.exists()
    job()
    before = snapshot(job.out)
    assert counts(job()) == (0, 3, [])
    assert [stage["work_left"] for stage in job(dry_run=True).stages[1:]] == [0] * 9
    assert snapshot(job.out) == before


def test_only_what_changed_is_redone(job, tmp_path):
    job(limit=2)
    assert [question.clips for question in open_store(job.out).questions()] == [("a.gif",)]
    assert len(open_store(job.out).questions(include_missing=True)) == 2
    assert counts(job()) == (1, 2, [])
    make_gif(job.root / "a.gif", seed=9)
    write_srt(job.root / "b.srt", [(0.3, 0.5, "other times")])
    write_srt(job.root / "c.srt", [(start, end, text.upper()) for start, end, text in CUES])
    assert counts(job()) == (2, 1, [])
    assert open_store(job.out).clip("c.gif").captions == ["THE RED BALL", "ROLLS AWAY"]
    job(out=tmp_path / "fresh")
    assert_same_stores(job.out, tmp_path / "fresh")
    np.testing.assert_array_equal(read_with_zarr(job.out, "c.gif"), open_store(job.out).clip("c.gif").features)


def test_a_copied_dataset_and_a_moved_store_redo_nothing(job, tmp_path):
    job()
    shutil.copytree(job.root, tmp_path / "copy", copy_function=shutil.copy)
    job.out = job.out.rename(tmp_path / "moved")
    assert counts(job(root=tmp_path / "copy")) == (0, 3, [])
    before = snapshot(job.out)
    job(root=tmp_path / "copy")  # the new times were recorded
    assert snapshot(job.out) == before


def test_word_vectors_redo_no_frame(job, tmp_path):
    job()
    (tmp_path / "v.txt").write_text("ball 1 2\nthe 3 4\n")
    result = job(word_vectors=tmp_path / "v.txt")
    assert {stage["stage"] for stage in result.stages if stage["work_left"]} == {"scan", "vectors", "write text"}
    text = open_store(job.out).text()
    assert text.vectors[text.vocabulary.index("The")].tolist() == [3, 4]
    assert result.text["coverage"]["words"] == 2 / len(text.vocabulary) == text.found.mean()
    assert len(list((job.out / "text").glob("*/zarr.json"))) == 2


def test_stages_run_apart(job, tmp_path):
    job(stages="text")
    assert (open_store(job.out).clip_ids, len(open_store(job.out).questions())) == ([], 2)
    job(stages="frames")
    with pytest.raises(InputError, match="text is older"):
        open_store(job.out).text()
    extract("folder", root=job.root, out=job.out, stages=["text"])
    job(out=tmp_path / "at once")
    assert_same_stores(job.out, tmp_path / "at once")


def test_other_settings_are_refused(job, tmp_path, tiny):
    import torch

    job()
    before = snapshot(job.out)
    state = torch.load(tiny["weights"])
    torch.save(state | {"bn1.bias": state["bn1.bias"] + 1}, tmp_path / "other.pth")
    changes = {"sampling": "uniform", "precision": "fp32", "backbone": "resnet152", "weights": tmp_path / "other.pth"}
    for name, value in changes.items():
        with pytest.raises(InputError, match=f"made with --{name} .*--overwrite"):
            job(**{name: value})
    assert snapshot(job.out) == before
    assert counts(job(sampling="uniform", frames=4, overwrite=True, limit=1)) == (1, 0, [])
    assert open_store(job.out).clip_ids == ["a.gif"]
    assert counts(job(sampling="uniform", frames=4, overwrite=True)) == (2, 1, [])
    assert len(list(job.out.glob("parts-*"))) == 1


def test_overwrite_with_no_videos_deletes_nothing(job):
    job()
    before = snapshot(job.out)
    for video in job.root.glob("*.gif"):
        video.unlink()
    with pytest.raises(InputError, match="nothing is overwritten"):
        job(sampling="uniform", overwrite=True)
    assert snapshot(job.out) == before


def test_replacing_many_clips_is_refused(job):
    for seed in range(101):
        make_gif(job.root / f"many/{seed}.gif", 1, seed)
    job()
    for seed in range(101):
        make_gif(job.root / f"many/{seed}.gif", 1, seed + 500)
    with pytest.raises(InputError, match=r"101 clips.*--overwrite"):
        job()
    assert counts(job(overwrite=True)) == (101, 3, [])


def test_missing_files_and_a_smaller_limit_delete_nothing(job, tmp_path):
    job()
    shutil.copytree(job.out, tmp_path / "before")
    (job.root / "a.gif").unlink()
    (job.root / "b.srt").unlink()
    assert counts(job()) == (0, 3, [])
    job(limit=1)
    assert_same_stores(job.out, tmp_path / "before")


def test_a_folder_that_is_not_a_store_is_left_alone(job):
    before = snapshot(job.root)
    for out in (job.root, job.root / "a.gif"):
        with pytest.raises(InputError, match="not a vqa-pipe store"):
            job(out=out, overwrite=True)
    assert snapshot(job.root) == before


def test_a_bad_clip_fails_alone_and_is_tried_again(job):
    job()
    (job.root / "a.gif").write_bytes(b"")
    make_gif(job.root / "b.gif", seed=7)
    (job.root / "b.srt").write_text("not subtitles")
    os.mkfifo(job.root / "pipe.gif")
    result = job(max_failures=2)
    assert (counts(result), result.ok) == ((0, 1, ["a.gif", "b.gif", "pipe.gif"]), False)
    assert open_store(job.out).clip_ids == ["c.gif"]
    for read in (open_store(job.out).clip, lambda clip: read_with_zarr(job.out, clip)):
        with pytest.raises(KeyError):
            read("a.gif")
    before = snapshot(job.out)
    assert job(max_failures=3).ok
    assert snapshot(job.out) == before
    make_gif(job.root / "a.gif")
    assert counts(job()) == (1, 1, ["b.gif", "pipe.gif"])


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "shard deleted": ("parts-*/*/c.0.0", lambda path: path.unlink()),
    "shard cut short": ("parts-*/*/c.0.0", lambda path: path.write_bytes(path.read_bytes()[:100])),
    "shard zeroed": ("parts-*/*/c.0.0", lambda path: path.write_bytes(bytes(path.stat().st_size))),
    "a bit of a row": ("parts-*/*/c.0.0", lambda path: flip(path, 10)),
    "a bit of the index": ("parts-*/*/c.0.0", lambda path: flip(path, -14)),
    "a bit of the index's checksum": ("parts-*/*/c.0.0", lambda path: flip(path, -1)),
    "record cut short": ("parts-*/*/zarr.json", lambda path: path.write_bytes(path.read_bytes()[:100])),
    "record deleted": ("parts-*/*/zarr.json", lambda path: path.unlink()),
    "a frame's number": ("parts-*/*/zarr.json", lambda path: flip(path, path.read_bytes().index(b"[1,3]") + 1)),
    "tokens deleted": ("text/tokens-*/sentences/c.0", lambda path: path.unlink()),
    "a bit of the questions": ("text/tokens-*/questions/c.0", lambda path: flip(path, 20)),
    "text's metadata": ("text/zarr.json", lambda path: path.write_text("{")),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_verify_finds_damage_and_extract_mends_it(job, tmp_path, kind):
    job()
    assert verify(job.out).ok
    shutil.copytree(job.out, tmp_path / "before")
    pattern, damage = DAMAGE[kind]
    damage(next(job.out.glob(pattern)))
    store, before = open_store(job.out), open_store(tmp_path / "before")
    for clip_id in store.clip_ids:
        try:
            np.testing.assert_array_equal(store.clip(clip_id).features, before.clip(clip_id).features)
        except InputError as error:
            assert "damaged" in str(error)
    assert not verify(job.out).ok
    assert not verify(job.out).ok
    job()
    assert verify(job.out).ok
    assert_same_stores(job.out, tmp_path / "before")
    np.testing.assert_array_equal(read_with_zarr(job.out, "a.gif"), open_store(job.out).clip("a.gif").features)


def test_plain_zarr_reads_a_deleted_chunk_as_nan(job):
    job()
    for shard in job.out.glob("parts-*/*/c.0.0"):
        shard.unlink()
    assert np.isnan(read_with_zarr(job.out, "a.gif")).all()
    assert counts(job()) == (3, 0, [])


def test_pororoqa(tmp_path, tiny):
    make_pororoqa(tmp_path, episodes=[EPISODE, "Show_2_ep1"])
    result = extract("pororoqa", root=tmp_path, out=tmp_path / "s", word_vectors="none", **tiny)
    assert counts(result) == (1, 0, ["Show_2_ep1"])
    store = open_store(tmp_path / "s")
    assert store.clip(EPISODE).captions == ["one", "", "three"]
    assert [source[-5:] for source in store.clip(EPISODE).sources] == ["1.gif", "2.gif", "3.gif"]
    assert [question.id for question in store.questions()] == ["0"]


def test_movieqa(tmp_path, tiny):
    make_movieqa(tmp_path)
    assert counts(extract("movieqa", root=tmp_path, out=tmp_path / "s", word_vectors="none", **tiny)) == (2, 0, [])
    store = open_store(tmp_path / "s")
    assert store.clip_ids == FILM_CLIPS
    assert words(store.text(), store.text().story(store.questions()[0])) == ["starts early", "ends late", "second clip"]
    assert store.questions()[1].answer is None


def test_tgif_qa(tmp_path, tiny):
    make_tgif_qa(tmp_path)
    options = {"root": tmp_path, "out": tmp_path / "s", "word_vectors": "none"} | tiny
    assert counts(extract("tgif-qa", **options)) == (2, 0, [])
    (tmp_path / "dataset/Test_count_question.csv").unlink()
    with pytest.raises(InputError, match=r"2 questions .*Test_count_question.csv.*--overwrite"):
        extract("tgif-qa", **options)
    assert counts(extract("tgif-qa", overwrite=True, **options)) == (0, 2, [])
    assert sorted(q.task for q in open_store(tmp_path / "s").questions()) == ["action", "frameqa"]


def test_decord_shares_a_store_with_the_default_decoder(tmp_path, tiny):
    pytest.importorskip("decord")
    make_video(tmp_path / "v/a.mp4", args="-pix_fmt yuv420p")
    for decoder in ("pyav", "decord"):
        extract("folder", root=tmp_path / "v", out=tmp_path / decoder, decoder=decoder, frames=5, **tiny)
    first, second = (open_store(tmp_path / decoder) for decoder in ("pyav", "decord"))
    assert first.fingerprint == second.fingerprint
    assert second.info()["made_with"]["decoder"] == ["decord"]
    assert cosines(first.clip("a.mp4").features, second.clip("a.mp4").features).min() > 0.9999


@pytest.mark.parametrize(
    "options, message",
    [
        ({"limit": 0}, "--limit"),
        ({"sampling": "random"}, "--sampling"),
        ({"frames": 5}, "--sampling uniform"),
        ({"stages": "frame"}, "--stages"),
        ({"shard": "2/2"}, "--shard"),
        ({"stream": "../up"}, "--stream"),
        ({"fps": 1}, "--fps"),
        ({"sampling": "rate"}, "needs --fps"),
        ({"subtitle_encoding": "klingon"}, "klingon"),
        ({"word_vectors": "absent.txt"}, "--word-vectors"),
        ({"root": "absent"}, "--root"),
        ({"backbone": "resnet5000", "dry_run": True}, "--backbone"),
        ({"device": "cuda:99", "dry_run": True}, "--device"),
        ({"features_name": "clip"}, "--features"),
    ],
)
def test_bad_options_change_nothing(job, options, message):
    with pytest.raises(InputError, match=message):
        job(**options)
    assert not job.out.exists()
