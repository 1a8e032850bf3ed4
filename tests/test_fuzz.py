"""Mutated files end in a result or in our own error, and soon. VQA_PIPE_FUZZ_ROUNDS makes the search longer."""

import json
import os
import random
import time
from contextlib import suppress

import msgspec
import pytest

from benchmarks.media import make_video, run_ffmpeg
from tests.datasets.test_benchmarks import BENCHMARKS, write
from tests.decoding.test_bad_files import CONTAINERS
from tests.layouts import EPISODE, make_movieqa, make_pororoqa, make_tgif_qa
from tests.media import fetch_one
from tests.text.test_subtitles import OTHER_FORMATS
from vqa_pipe.pipeline.core.errors import ClipError, InputError
from vqa_pipe.pipeline.core.records import Clip
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.text.vectors import look_up

ROUNDS = int(os.environ.get("VQA_PIPE_FUZZ_ROUNDS", 100))
PIECES = [
    *(bytes([byte]) for byte in b"\"',;:\t\n\r\0{}[]<>\\-.0 \xff"),
    b"-->",
    b"9" * 30,
    b"null",
    b"1e999",
    b"\\ud800",
    b"\\u0000",
    b"../",
    "²".encode(),
]
TEXTS = {
    "questions.csv": 'video,question,answer,a0,a1,split\na.mp4,"Who, me?",0,x,y,train\nb.mp4,Why?,y,x,y,\n',
    "questions.jsonl": '{"video": "a.mp4", "question": "Who?", "answer": 0, "options": ["x", "y"], "id": 4}\n',
    "a.srt": "1\n00:00:01,000 --> 00:00:02,500\n<i>Hi</i> &amp;\nyou\n\n2\n00:03,000 --> 00:04,000\n{\\an8}Yes\n",
    "a.vtt": "WEBVTT\n\nNOTE x\n\nid\n00:01.000 --> 00:02.500 align:start\n<v Ann>Hello<00:00:01.500><c> there</c>\n",
    "a.ass": "[Events]\nFormat: Start, End, Text\nDialogue: 0:00:01.00,0:00:04.23,{\\p1}m 0 0{\\p0}One\\Ntwo\n",
    "questions.json": json.dumps(
        {"a": {"speed": [{"question": "Who?\nA. x\nB. y", "answer": "B. y", "start": "0:01"}]}}
    ),
    "questions.tsv": "vid\tq\tchoices\tgt\tlevel\na\tWho?\t['(a) x', '(b) y']\tb\t3\n",
    **OTHER_FORMATS,
}


def mutated(draw, data):
    data = bytearray(data)
    for _ in range(draw.randint(1, 4)):
        at, other = draw.randrange(len(data) + 1), draw.randrange(len(data) + 1)
        piece = draw.choice([draw.choice(PIECES), draw.randbytes(1), data[other : other + 20], b""])
        data[at : at + draw.choice([0, 1, len(piece), 9])] = piece * draw.choices([1, 3000], [30, 1])[0]
    return bytes(data)


def fuzz(path, read, rounds=ROUNDS):
    original = path.read_bytes()
    read()
    for seed in range(rounds):
        path.write_bytes(mutated(random.Random(seed), original))
        started = time.process_time()
        with suppress(InputError, ClipError):
            read()
        assert time.process_time() - started < 20, f"seed {seed} hangs"


def reader(name, root):
    manifest = load_manifest(name, sampling="midpoints")
    return lambda: msgspec.json.encode(scan(root, manifest).questions)


@pytest.mark.parametrize("name", TEXTS)
def test_a_folders_files(tmp_path, name):
    (tmp_path / "a.mp4").touch()
    (tmp_path / name).write_text(TEXTS[name])
    fuzz(tmp_path / name, reader("folder", tmp_path))


@pytest.mark.parametrize(
    "dataset, make, name",
    [
        ("pororoqa", make_pororoqa, "qa.json"),
        ("pororoqa", make_pororoqa, f"Scenes_Dialogues/Show_1/{EPISODE}/subtitles.txt"),
        ("movieqa", make_movieqa, "data/qa.json"),
        ("movieqa", make_movieqa, "story/matidx/tt1.matidx"),
        ("tgif-qa", make_tgif_qa, "dataset/Train_action_question.csv"),
    ],
)
def test_published_layouts(tmp_path, dataset, make, name):
    make(tmp_path)
    fuzz(tmp_path / name, reader(dataset, tmp_path))


def test_a_manifest(tmp_path):
    (tmp_path / "a.mp4").touch()
    (tmp_path / "m.toml").write_text(
        'reader = "folder"\nword_vectors = "none"\nencodings = ["utf-8"]\n[layout]\nvideos = "."\n[split]\nval = 0.2\n'
    )
    fuzz(tmp_path / "m.toml", lambda: scan(tmp_path, load_manifest(str(tmp_path / "m.toml"))))


def test_word_vectors(tmp_path):
    (tmp_path / "v.txt").write_text("the 0.1 0.2\n. . . 1 2\nball -1e-2 3\n")
    fuzz(tmp_path / "v.txt", lambda: look_up(str(tmp_path / "v.txt"), ["the", ".", "ball"]))


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".json"])
def test_benchmarks_files(tmp_path, suffix):
    write(tmp_path / f"questions{suffix}", BENCHMARKS["STAR" if suffix == ".json" else "Video-MME"][1])
    fuzz(tmp_path / f"questions{suffix}", reader("folder", tmp_path))


def test_a_subtitle_track(tmp_path):
    (tmp_path / "text").write_text(TEXTS["a.vtt"])
    run_ffmpeg("-i", make_video(tmp_path / "v.nut", 0.5, size="16x16"), "-i", tmp_path / "text", tmp_path / "a.mkv")
    fuzz(tmp_path / "a.mkv", reader("folder", tmp_path))


@pytest.mark.parametrize("name", [*CONTAINERS, "a.mp4"])
def test_videos(tmp_path, name):
    path = make_video(tmp_path / name, seconds=0.5, size="32x32", args=CONTAINERS.get(name, ""))
    fuzz(path, lambda: fetch_one(str(tmp_path), Clip(name, (name,)), 3, lambda image: image.tobytes()))
