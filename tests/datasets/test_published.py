import json
import shutil
from collections import Counter

import pytest

from benchmarks.media import make_video
from tests.layouts import EPISODE, FILM_CLIPS, make_movieqa, make_pororoqa, make_tgif_qa
from tests.media import fetch_one
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.manifest import load_manifest


def read(name, root):
    return scan(root, load_manifest(name))


def slots(root, clip, steps=None):
    return fetch_one(str(root), clip, steps, lambda image: None)[0]


def test_pororoqa_scenes(tmp_path):
    lines = [f"line {n} " if n != 2 else "" for n in range(1, 12)]
    make_pororoqa(tmp_path, lines, episodes=[f"{EPISODE},", "Show_2_ep1"])
    dataset = read("pororoqa", tmp_path)
    episode, absent = dataset.clips
    assert episode.captions == tuple(line.strip() for line in lines)
    assert [source.rpartition("/")[2] for source in episode.sources] == [f"{n}.gif" for n in range(1, 12)]
    assert slots(tmp_path, episode).frame_indices[:4] == (2, 2, 3, 3)  # half of 0.4, 0.5, 0.6 and 0.7 s
    assert slots(tmp_path, episode, 2).file_indices == (2, 8)
    assert (dataset.questions[0].clips, dataset.questions[0].answer) == ((EPISODE,), 3)
    assert absent.problem == "Scenes_Dialogues/Show_2/Show_2_ep1 is missing"


@pytest.mark.parametrize(
    "text, expected",
    [
        ("\ufeffa\r\n\r\nc", ("a", "", "c")),
        ("a\nb\nc\n\n\n", ("a", "b", "c")),
        ("\nb\n\n", ("", "b", "")),
        ("a\x0cb\nc\u2028d\ne\n", ("a b", "c d", "e")),
        ("a\nb\n", "2 lines for 3 scenes"),
        ("Title\na\nb\nc\n", "4 lines for 3 scenes"),
    ],
)
def test_pororoqa_lines_never_shift(tmp_path, text, expected):
    (make_pororoqa(tmp_path) / "subtitles.txt").write_bytes(text.encode())
    (clip,) = read("pororoqa", tmp_path).clips
    assert clip.scene_captions == expected if isinstance(expected, tuple) else expected in clip.problem


def test_pororoqa_missing_scene(tmp_path):
    (make_pororoqa(tmp_path) / "2.gif").unlink()
    assert f"{EPISODE}/2.gif is missing" in read("pororoqa", tmp_path).clips[0].problem


def test_an_archive_unpacked_too_deep(tmp_path):
    make_pororoqa(tmp_path / "inner")
    with pytest.raises(InputError, match=f"use --root {tmp_path}/inner$"):
        read("pororoqa", tmp_path)


def test_movieqa_maps_film_time_into_clips(tmp_path):
    make_movieqa(tmp_path)
    dataset = read("movieqa", tmp_path)
    assert [(q.id, q.split, q.answer, list(q.clips)) for q in dataset.questions] == [
        ("train:4", "train", 2, FILM_CLIPS),
        ("test:9", "test", None, FILM_CLIPS[1:]),
    ]
    assert [clip.captions for clip in dataset.clips] == [("starts early", "ends late"), ("second clip",)]
    assert [slots(tmp_path, clip).frame_indices for clip in dataset.clips] == [(1, 19), (5,)]
    # A clip that was encoded again at another rate is matched by time.
    make_video(tmp_path / dataset.clips[1].sources[0], rate=30)
    assert slots(tmp_path, dataset.clips[1]).frame_indices == (15,)


def test_movieqa_milliseconds_and_a_short_table(tmp_path):
    make_movieqa(tmp_path)
    (tmp_path / "story/subtt/tt1.srt").write_bytes("1\n00:00:11,98 --> 00:00:12,2\ncafé\n".encode("cp1252"))
    table = tmp_path / "story/matidx/tt1.matidx"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:130]))
    first, second = read("movieqa", tmp_path).clips
    assert (first.captions, slots(tmp_path, first).frame_indices) == (("café",), (5,))
    assert "ends at frame 129" in second.subtitle_problem


def test_tgif_qa_tasks_share_gifs(tmp_path):
    make_tgif_qa(tmp_path)
    dataset = read("tgif-qa", tmp_path)
    assert [(clip.id, clip.sources) for clip in dataset.clips] == [("g1", ("gifs/g1.gif",)), ("g2", ("gifs/g2.gif",))]
    assert [(q.task, q.answer, q.type) for q in dataset.questions] == [
        ("action", 4, None),
        ("frameqa", "red", "colour"),
        ("count", 0, None),
        ("count", 10, None),
    ]
    assert dataset.questions[0].options == ("run", 'say "no"', "null", "sit", "nod")
    assert "secret" not in repr(dataset)
    table = tmp_path / "dataset/Train_action_question.csv"
    table.write_text(table.read_text().replace("nod\t4", "nod\t5"))
    with pytest.raises(InputError, match=r"line 2: `answer` is '5'.* from 0 to 4"):
        read("tgif-qa", tmp_path)


def test_real_tgif_qa(tmp_path, shared):
    (tmp_path / "dataset").symlink_to(shared / "data/tgif-qa")
    dataset = read("tgif-qa", tmp_path)
    assert Counter((q.task, q.split == "test") for q in dataset.questions) == {
        ("action", False): 20471, ("action", True): 2274, ("count", False): 26839, ("count", True): 3554,
        ("transition", True): 6232, ("frameqa", True): 13691,
    }  # fmt: skip
    assert len(dataset.clips) == 36379
    train, val = ({q.clips for q in dataset.questions if q.split == split} for split in ("train", "val"))
    assert not train & val
    assert len(val) / len(train | val) == pytest.approx(0.1, abs=0.01)


def test_real_pororoqa(tmp_path, shared):
    shutil.copy(shared / "data/pororoqa/qa.json", tmp_path)
    for source in (shared / "data/pororoqa").glob("*/*/*/subtitles.txt"):
        folder = tmp_path / source.parent.relative_to(shared / "data/pororoqa")
        folder.mkdir(parents=True)
        shutil.copy(source, folder)
        for scene in range(source.read_text().count("\n")):
            (folder / f"{scene + 1}.gif").touch()
    dataset = read("pororoqa", tmp_path)
    whole = {clip.id for clip in dataset.clips if not clip.problem}
    assert (len(whole), sum(clip.missing for clip in dataset.clips)) == (39, 129)
    assert (len(dataset.questions), sum(q.clips[0] in whole for q in dataset.questions)) == (8835, 2658)
    assert Counter({q.clips: q.split for q in dataset.questions}.values()) == {"train": 100, "val": 33, "test": 33}


def test_real_movieqa(tmp_path, shared):
    (tmp_path / "data").symlink_to(shared / "data/movieqa")
    records = json.loads((tmp_path / "data/qa.json").read_text())
    assert [(q.id, q.answer, set(q.clips)) for q in read("movieqa", tmp_path).questions] == [
        (record["qid"], record["correct_index"], set(record["video_clips"])) for record in records
    ]
