"""A store mirrors one dataset: through moves, deletions, faults, other roots and partial copies."""

import multiprocessing
import random
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from benchmarks.media import make_gif, write_srt
from tests.layouts import make_tgif_qa
from tests.reference import assert_same_stores, read_with_zarr, snapshot
from vqa_pipe.pipeline import InputError, export, extract, open_store, train, verify


class Project:
    """Numbered GIFs with a question on each."""

    def __init__(self, root, out, tiny, clips=6, seed=0):
        self.root, self.out, self.tiny = root, out, tiny
        for number in range(clips):
            make_gif(root / f"c{number}.gif", 3, seed=1000 * seed + number)
        self.ask(*(f"c{number}.gif" for number in range(clips)))

    def ask(self, *videos):
        rows = "".join(f"{video},What is in {self.root.name}?,noise\n" for video in videos)
        (self.root / "questions.csv").write_text("video,question,answer\n" + rows)

    def extract(self, **options):
        steps = {} if options.get("sampling") == "midpoints" else {"frames": 2}
        return extract("folder", **{"root": self.root, "out": self.out, "cores": 1} | self.tiny | steps | options)

    @property
    def store(self):
        return open_store(self.out)


@pytest.fixture
def project(tmp_path, tiny):
    return Project(tmp_path / "first", tmp_path / "store", tiny)


def test_moved_and_swapped_videos_are_listed_under_their_new_names_alone(project, tmp_path):
    project.extract()
    (project.root / "clips").mkdir()
    names = {"c0.gif": "clips/a.gif", "c1.gif": "c0.gif", "c2.gif": "c1.gif", "c3.gif": "clips/c3.gif"}
    for old, new in names.items():
        (project.root / old).rename(project.root / new)
    project.ask(*names.values())
    result = project.extract()
    assert (result.extracted, result.reused, result.failed) == (0, 6, [])
    project.extract(out=tmp_path / "fresh")
    assert_same_stores(project.out, tmp_path / "fresh")
    assert verify(project.out).ok
    with pytest.raises(KeyError):
        read_with_zarr(project.out, "c3.gif")


def test_shards_recognise_a_move_in_any_order(project):
    project.extract()
    for number in range(6):
        (project.root / f"c{number}.gif").rename(project.root / f"d{number}.gif")
    project.ask("d0.gif")
    assert [project.extract(shard=f"{number}/3").extracted for number in (2, 0, 1)] == [0, 0, 0]
    assert project.store.clip_ids == [f"d{number}.gif" for number in range(6)]


def test_features_are_kept_while_they_are_wanted(project):
    project.ask("c0", "C1.GIF", "c2.gif", "absent")
    project.extract()
    features = project.store.clip("c2.gif").features
    for number in range(4):
        (project.root / f"c{number}.gif").unlink()
    project.ask("c0", "C1.GIF")
    assert project.extract().failed == []
    assert (project.store.clip_ids, project.store.failures) == (["c0.gif", "c1.gif", "c4.gif", "c5.gif"], {})
    assert [question.clips for question in project.store.questions(True)] == [("c0.gif",), ("c1.gif",)]
    project.ask("c2")
    assert project.extract().failed == []
    np.testing.assert_array_equal(project.store.clip("c2.gif").features, features)


def test_a_dataset_with_no_questions_keeps_deleted_videos_but_not_old_names(project):
    project.extract()
    (project.root / "questions.csv").unlink()
    before = snapshot(project.out)
    with pytest.raises(InputError, match=r"6 questions.*has gone.*--overwrite"):
        project.extract()
    assert snapshot(project.out) == before
    (project.root / "c0.gif").unlink()
    (project.root / "c1.gif").rename(project.root / "new.gif")
    assert project.extract(overwrite=True).extracted == 0
    assert project.store.clip_ids == ["c0.gif", "c2.gif", "c3.gif", "c4.gif", "c5.gif", "new.gif"]
    assert project.store.questions(True) == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_after_any_edits_the_store_equals_a_fresh_one(project, tmp_path, seed):
    draw = random.Random(seed)
    for step in range(4):
        project.extract(limit=draw.choice([None, 3]))
        for edit in range(3):
            video, other = draw.sample(sorted(project.root.rglob("*.gif")), 2)
            new = project.root / f"{draw.choice(['', 'x'])}{step}-{edit}.gif"
            match draw.randrange(5):
                case 0:
                    video.rename(new)
                case 1:
                    shutil.copy(video, new)
                case 2:
                    make_gif(draw.choice([video, new]), 3, draw.randrange(10**6))
                case 3:
                    shutil.copy(video, other)
                case 4:
                    video.unlink()
                    make_gif(new, 4, draw.randrange(10**6))
        project.ask(*(video.name for video in sorted(project.root.glob("*.gif"))[1:]))
    project.extract()
    project.extract(out=tmp_path / "fresh")
    assert_same_stores(project.out, tmp_path / "fresh")
    assert verify(project.out).ok


@pytest.mark.parametrize("stages", ["frames,text", "text"])
def test_another_dataset_is_refused(project, tmp_path, tiny, stages):
    project.extract(stages=stages)
    second, before = Project(tmp_path / "second", project.out, tiny, seed=1), snapshot(project.out)
    for number in range(4):
        make_gif(second.root / f"c{number}.gif", 4, seed=50 + number)
    for options in ({}, {"stages": "text"}, {"limit": 1}, {"dry_run": True}):
        with pytest.raises(InputError, match=r"under .*first.* under .*second.*--out.*--overwrite"):
            second.extract(**options)
    assert snapshot(project.out) == before
    (second.root / "c5.gif").unlink()
    result = second.extract(overwrite=True)
    assert (result.extracted, [failure["clip"] for failure in result.failed]) == (5, ["c5.gif"])
    second.extract(out=tmp_path / "fresh")
    assert_same_stores(project.out, tmp_path / "fresh")


def test_the_same_dataset_is_known_under_another_root(project, tmp_path):
    project.extract()
    shutil.copytree(project.root, tmp_path / "outer/inner", ignore=shutil.ignore_patterns("*.csv"))
    (tmp_path / "annotations").mkdir()
    shutil.copy(project.root / "questions.csv", tmp_path / "annotations")
    assert project.extract(root=tmp_path / "annotations").reused == 6
    project.root = tmp_path / "outer"
    project.ask("inner/c0.gif")
    assert (project.extract().extracted, project.store.clip_ids) == (0, [f"inner/c{n}.gif" for n in range(6)])


def import_at_once(root, out, barrier):
    import vqa_pipe.pipeline.text.tokens as tokens

    tokens.tokenise(["warm"])
    barrier.wait()
    try:
        return extract("folder", root=root, features=root / "f", out=out, progress=False).extracted
    except InputError as error:
        return str(error)


@pytest.mark.slow
def test_of_two_datasets_at_once_one_is_refused(tmp_path):
    for name in "AB":
        (tmp_path / name / "f").mkdir(parents=True)
        for number in range(20):
            np.save(tmp_path / name / f"f/c{number}.npy", np.random.default_rng([ord(name), number]).random((3, 4)))
        (tmp_path / name / "questions.csv").write_text(f"video,question,answer\nc0,{name},x\n")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        for out in (tmp_path / f"{attempt}.zarr" for attempt in range(5)):
            barrier = manager.Barrier(2)
            futures = {name: pool.submit(import_at_once, tmp_path / name, out, barrier) for name in "AB"}
            winner, loser = sorted(futures, key=lambda name: futures[name].result() != 20)
            assert futures[winner].result() == 20 and "--out" in futures[loser].result()
            store = open_store(out)
            assert [question.text for question in store.questions()] == [winner]
            for clip in map(store.clip, store.clip_ids):
                np.testing.assert_allclose(clip.features, np.load(tmp_path / winner / f"f/{clip.id}.npy"), rtol=1e-6)


PROBLEMS = {
    "a second language": lambda root: write_srt(root / "c0.de.srt", [(0, 0.1, "hallo")]),
    "unreadable subtitles": lambda root: (root / "c0.en.srt").write_text("no cues"),
    "another film's subtitles": lambda root: write_srt(root / "c0.en.srt", [(600, 601, "late")]),
}


@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_problem_with_an_input_replaces_no_good_entry(project, tmp_path, problem):
    write_srt(project.root / "c0.en.srt", [(0, 0.1, "hello")])
    project.extract(sampling="midpoints")
    shutil.copytree(project.out, tmp_path / "before")
    PROBLEMS[problem](project.root)
    (project.root / "c0.gif").touch()
    result = project.extract(sampling="midpoints")
    assert ([kept["clip"] for kept in result.kept], result.failed) == (["c0.gif"], [])
    assert_same_stores(project.out, tmp_path / "before")
    make_gif(project.root / "c0.gif", seed=99)
    assert [failure["clip"] for failure in project.extract(sampling="midpoints").failed] == ["c0.gif"]
    assert "c0.gif" not in project.store.clip_ids


@pytest.mark.parametrize("lost", ["parts-*/000001-*", "parts-*/000002-*", "parts-*", "text"])
def test_a_partial_copy_is_noticed_and_serves_nothing_old(project, tmp_path, lost):
    project.extract()
    make_gif(project.root / "c0.gif", seed=99)
    project.extract()
    whole = open_store(shutil.copytree(project.out, tmp_path / "whole"))
    for path in project.out.glob(lost):
        shutil.rmtree(path)
    assert not verify(project.out).ok
    assert len(project.store.clip_ids) == {"1": 1, "2": 5, "s": 0, "e": 6}[lost[-3]]
    for clip in map(project.store.clip, project.store.clip_ids):
        np.testing.assert_array_equal(clip.features, whole.clip(clip.id).features)
    with pytest.raises(InputError, match="lacks"):
        train(project.out, out=tmp_path / "run")
    with pytest.raises(InputError, match="lacks"):
        project.store.questions() if lost == "text" else export(project.out, format="npy", out=tmp_path / "npy")
    project.extract(shard="1/2")  # which leaves c0.gif to the other shard
    assert ("c0.gif" in project.store.clip_ids) == (lost in ("parts-*/000001-*", "text"))
    project.extract()
    assert verify(project.out).ok
    assert_same_stores(project.out, whole.url)


def test_stray_files_in_a_store_are_neither_read_nor_removed(project, tmp_path):
    project.out.mkdir()
    (project.out / ".DS_Store").write_text("litter")
    project.extract()
    (part,) = project.out.glob("parts-*/0*")
    shutil.copytree(part, part.with_name(f"Copy of {part.name}"))
    shutil.copytree(part.parent, project.out / "parts-backup")
    (tokens,) = project.out.glob("text/tokens-*")
    shutil.copytree(tokens / "questions", tokens / "questions (1)")
    assert verify(project.out).ok
    (part / "c.0.0").unlink()
    (part / "c.0.0").symlink_to(tmp_path / "nowhere")
    assert len(verify(project.out).damaged) == 6
    assert project.extract().extracted == 6
    assert verify(project.out).ok
    assert len([*project.out.glob("parts-*/Copy of */c.0.0"), *project.out.glob("parts-backup/0*/c.0.0")]) == 3


@pytest.mark.parametrize("stages", ["text", "frames,text"])
def test_copies_of_a_video_share_our_split_and_no_other_video_moves(tmp_path, tiny, stages):
    project = Project(tmp_path / "v", tmp_path / "s", tiny, clips=30)
    project.extract(stages=stages)
    before = {question.clips[0]: question.split for question in project.store.questions()}
    for name in before:
        shutil.copy(project.root / name, project.root / f"copy of {name}")
    project.ask(*before, *(f"copy of {name}" for name in before))
    project.extract(stages=stages)
    after = {question.clips[0]: question.split for question in project.store.questions()}
    assert after == before | {f"copy of {name}": split for name, split in before.items()}
    assert len(set(before.values())) == 3


def test_a_row_with_no_split_follows_its_video_and_given_splits_stay(project):
    for name in "abcdefgh":
        shutil.copy(project.root / "c0.gif", project.root / f"{name}.gif")
    rows = [
        "c0.gif,val",
        *(f"{name}.gif," for name in "abcdefgh"),
        "c1.gif,test",
        "c1.gif,",
        "c2.gif,train",
        "c2.gif,test",
    ]
    (project.root / "questions.csv").write_text("video,split,question,answer\n" + "".join(f"{r},q,x\n" for r in rows))
    project.extract(stages="text")
    assert [question.split for question in project.store.questions()] == [*["val"] * 9, "test", "test", "train", "test"]


def test_a_published_training_question_never_becomes_a_test_question(tmp_path):
    make_tgif_qa(tmp_path)
    shutil.copy(tmp_path / "gifs/g1.gif", tmp_path / "gifs/g2.gif")
    extract("tgif-qa", root=tmp_path, out=tmp_path / "s", word_vectors="none", stages="text")
    assert [q.split == "test" for q in open_store(tmp_path / "s").questions()] == [False, True, True, True]
