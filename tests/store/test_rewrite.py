"""`remove` and `compact`, whole and cut short at every step."""

import shutil

import numpy as np
import pytest

from benchmarks.media import make_gif, write_srt
from tests.reference import read_with_zarr, run, snapshot
from vqa_pipe.pipeline import InputError, Stopped, compact, extract, open_store, remove, verify
from vqa_pipe.pipeline.store import files, rewrite
from vqa_pipe.pipeline.store.format import FailedEntry
from vqa_pipe.pipeline.store.writer import PartWriter

SECRET = "xylophone"


@pytest.fixture(scope="module")
def history(tmp_path_factory, tiny):
    """A store of two streams whose clips were changed, reworded, renamed, dropped and broken; and one clip's rows."""
    top = tmp_path_factory.mktemp("history")
    root, out, old_rows = top / "v", top / "s", []
    (top / "words.txt").write_text(f"{SECRET} 1 2\nhello 3 4\nwhat 5 6\n")

    def update(secret_name, **options):
        rows = [f"{secret_name},What {SECRET}?,yes", "1.gif,What else?,no", "2.gif,What now?,no"]
        (root / "questions.csv").write_text("\n".join(["video,question,answer", *rows]))
        extract("folder", root=root, out=out, cores=1, **options)
        store = open_store(out)
        old_rows.extend(store.clip(secret_name, stream=name).features[0].tobytes() for name in store.streams)

    for seed, name in enumerate(["private", "1", "2", "3", "4"]):
        make_gif(root / f"{name}.gif", seed=seed)
        write_srt(root / f"{name}.srt", [(0, 0.2, f"hello {SECRET if name == 'private' else name}")])
    update("private.gif", sampling="midpoints", word_vectors=top / "words.txt", **tiny)
    update("private.gif", stream="steps", frames=3, **tiny)
    make_gif(root / "private.gif", seed=20)
    make_gif(root / "1.gif", seed=21)
    write_srt(root / "2.srt", [(0, 0.2, "other words")])
    update("private.gif")
    for suffix in ("gif", "srt"):
        (root / f"private.{suffix}").rename(root / f"secret.{suffix}")
    (root / "3.gif").unlink()
    (root / "broken.gif").write_text("no video")
    update("secret.gif")
    return root, out, old_rows


@pytest.fixture
def store(history, tmp_path):
    return shutil.copytree(history[1], tmp_path / "s")


def served(path, without=()):
    """All that readers get from a store."""
    store = open_store(path)
    text = store.text()

    def words(sentences):
        return [([text.vocabulary[word] for word in each.ids], each.flags.tolist()) for each in sentences]

    clips = {
        (name, clip.id): (
            clip.features.tobytes(),
            clip.frame_indices.tolist(),
            clip.cues,
            words(text.captions(clip.id)),
        )
        for name in store.streams
        for clip in (
            store.clip(clip_id, stream=name) for clip_id in store.stream(name).entries if clip_id not in without
        )
    }
    questions = [
        (q, words([text.question(q), *text.story(q)])) for q in store.questions(True) if q.clips[0] not in without
    ]
    return clips, questions, store.failures, text.vectors[text.vocabulary.index("hello")].tolist()


def assert_erased(path, old_rows):
    data = b"".join(snapshot(path).values())
    assert not [trace for trace in (b"secret.gif", b"private.gif", SECRET.encode(), *old_rows) if trace in data]
    assert SECRET not in open_store(path).text().vocabulary
    assert len(list(path.glob("text/*/zarr.json"))) == 2


def test_remove_leaves_no_trace_of_a_clip_and_changes_no_other(history, store):
    root, _, old_rows = history
    data = b"".join(snapshot(store).values())
    assert all(rows in data for rows in old_rows)
    expected = served(store, without=["secret.gif"])
    status, result, messages = run("remove", store, "secret.gif")
    assert (status, result["questions"], "still in the dataset" in messages) == (0, 1, True)
    assert_erased(store, old_rows)
    assert (served(store), verify(store).ok) == (expected, True)
    assert extract(root=root, out=store).extracted == 1


def test_remove_refuses_what_is_not_there_and_changes_nothing(store):
    before = snapshot(store)
    for arguments, options in [
        (["1.gif", "typo.gif"], {}),
        ([], {"stream": "typo"}),
        ([], {}),
        (["1.gif"], {"stream": "steps"}),
    ]:
        with pytest.raises(InputError):
            remove(store, arguments, **options)
    assert snapshot(store) == before


def test_a_copy_of_a_removed_video_is_kept_and_named(tmp_path, tiny):
    make_gif(tmp_path / "v/a.gif")
    write_srt(tmp_path / "v/a.srt", [(0, 0.2, SECRET)])
    extract("folder", root=tmp_path / "v", out=tmp_path / "s", frames=2, **tiny)
    features = open_store(tmp_path / "s").clip("a.gif").features
    shutil.copy(tmp_path / "v/a.gif", tmp_path / "v/b.gif")
    extract(out=tmp_path / "s", shard="1/2")  # which takes the rows of a.gif for b.gif
    compact(tmp_path / "s")
    before = snapshot(tmp_path / "s")
    compact(tmp_path / "s")
    assert snapshot(tmp_path / "s") == before
    assert remove(tmp_path / "s", "a.gif")["copies"] == ["b.gif"]
    assert open_store(tmp_path / "s").clip_ids == ["b.gif"]
    np.testing.assert_array_equal(open_store(tmp_path / "s").clip("b.gif").features, features)
    assert SECRET.encode() not in b"".join(snapshot(tmp_path / "s").values())


def test_dialogue_goes_even_where_another_video_has_taken_the_clips_old_name(tmp_path, tiny):
    root, out = tmp_path / "v", tmp_path / "s"
    make_gif(root / "a.gif")
    extract("folder", root=root, out=out, frames=2, **tiny)
    write_srt(root / "a.srt", [(0, 0.2, SECRET)])
    extract(out=out)
    for suffix in ("gif", "srt"):
        (root / f"a.{suffix}").rename(root / f"b.{suffix}")
    make_gif(root / "a.gif", seed=5)
    extract(out=out)
    assert remove(out, "b.gif")["copies"] == []
    assert open_store(out).clip_ids == ["a.gif"]
    assert SECRET.encode() not in b"".join(snapshot(out).values())


@pytest.mark.parametrize("name", ["frames", "steps"])
def test_a_dropped_stream_leaves_the_other_whole(history, store, name):
    (other,) = {"frames", "steps"} - {name}
    features = open_store(store).clip("1.gif", stream=other).features
    remove(store, stream=name)
    assert (open_store(store).streams, verify(store).ok, len(list(store.rglob("parts-*")))) == ([other], True, 1)
    np.testing.assert_array_equal(open_store(store).clip("1.gif").features, features)
    assert list(extract(root=history[0], out=store).streams) == [other]


def test_compact_keeps_what_is_served_and_drops_the_rest(history, store):
    expected, reader = served(store), open_store(store)
    result = compact(store)
    assert result["parts_after"] == 2 < result["parts_before"] and result["bytes_after"] < result["bytes_before"]
    assert (served(store), verify(store).ok) == (expected, True)
    for stream in map(open_store(store).stream, ["frames", "steps"]):
        assert sum(part.rows for part in stream.parts.values()) == sum(entry.rows for entry in stream.entries.values())
    np.testing.assert_array_equal(read_with_zarr(store, "2.gif"), reader.clip("2.gif").features)  # opened before
    before = snapshot(store)
    compact(store)
    assert extract(root=history[0], out=store).extracted == 0
    assert snapshot(store) == before


def test_compact_leaves_full_parts_alone_and_makes_none_too_large(history, store, monkeypatch):
    monkeypatch.setattr(rewrite, "PART_BYTES", 1000)
    expected = served(store)
    compact(store)
    assert [len(part.clips) <= 3 for part in open_store(store).stream("steps").parts.values()] == [True, True]
    before = snapshot(store / "streams/steps")
    compact(store)
    assert (snapshot(store / "streams/steps"), served(store)) == (before, expected)


def test_an_incomplete_copy_is_not_rewritten(store):
    shutil.rmtree(next(store.glob("streams/steps/parts-*/000001-*")))
    before = snapshot(store)
    for call in (lambda: compact(store), lambda: remove(store, "1.gif")):
        with pytest.raises(InputError, match="lacks"):
            call()
    assert snapshot(store) == before


def test_compact_gives_way_to_another_writer(store, monkeypatch):
    writer, write = PartWriter.after(open_store(store)), PartWriter.write

    def after_another(*arguments):
        monkeypatch.undo()
        writer.write({"1.gif": FailedEntry("its video has changed")})
        return write(*arguments)

    monkeypatch.setattr(PartWriter, "write", after_another)
    with pytest.raises(Stopped, match="another command"):
        compact(store)
    assert (open_store(store).failures["1.gif"], verify(store).ok) == ("its video has changed", True)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("command", ["compact", "remove", "remove --stream"])
def test_a_kill_at_any_step_leaves_a_valid_store_and_the_same_command_finishes(history, tmp_path, monkeypatch, command):
    """Each change to a store is one atomic step, so stopping before each of them covers every moment."""
    call = {
        "compact": compact,
        "remove": lambda path: remove(path, "secret.gif"),
        "remove --stream": lambda path: remove(path, stream="frames"),
    }[command]
    without, steps_left = ["secret.gif"] * (command == "remove"), [0]
    expected = served(history[1], without)

    def counted(change):
        def step(*arguments):
            steps_left[0] -= 1
            if steps_left[0] == 0:
                raise Killed
            return change(*arguments)

        return step

    for name in ("create", "replace", "publish", "remove"):
        monkeypatch.setattr(files.LocalFiles, name, counted(getattr(files.LocalFiles, name)))
    for steps in range(1, 100):
        store, steps_left[0] = shutil.copytree(history[1], tmp_path / str(steps)), steps
        try:
            call(store)
            break
        except Killed:
            assert verify(store).ok
        if "stream" in command:
            call(store)
            assert (open_store(store).streams, list(store.glob("parts-*"))) == (["steps"], [])
            continue
        assert served(store, without) == expected
        if any("secret.gif" in open_store(store).stream(name).holders for name in ("frames", "steps")):
            call(store)
        assert (served(store), verify(store).ok) == (expected, True)
        if without:
            assert_erased(store, history[2])
    assert 3 < steps < 99
