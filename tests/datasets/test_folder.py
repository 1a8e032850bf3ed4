import csv
import io
import json
import os
import random
import unicodedata

import pytest

from benchmarks.media import write_srt
from tests.layouts import make_tgif_qa
from tests.reference import run
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.manifest import load_manifest


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def read(root, questions=None, name="questions.csv", **options):
    if questions is not None:
        touch(root, "a.mp4", "b.mp4")
        (root / name).write_bytes(questions if isinstance(questions, bytes) else questions.encode())
    return scan(root, load_manifest("folder", **options))


def test_which_files_are_clips(tmp_path):
    touch(tmp_path, "10.mp4", "2.MP4", "sub dir/-é%:[1].gif", "frames/1.jpg", "frames/2.jpg", "2.jpg", "notes.txt")
    touch(tmp_path, ".DS_Store", "._2.MP4", "__MACOSX/x.mp4", "out.zarr/zarr.json", "out.zarr/1.png", "art/cover.jpg")
    (tmp_path / "sub dir/loop").symlink_to(tmp_path)
    (tmp_path / "link.mov").symlink_to(tmp_path / "10.mp4")
    (tmp_path / "self").symlink_to(tmp_path / "self")
    assert [clip.id for clip in read(tmp_path).clips] == [
        "2.MP4",
        "10.mp4",
        "frames",
        "link.mov",
        "sub dir/-é%:[1].gif",
    ]


def test_a_name_that_is_not_utf8_fails_alone(tmp_path):
    touch(tmp_path, os.fsdecode(b"caf\xe9.mp4"), "a.mp4")
    assert [(clip.id, bool(clip.problem)) for clip in read(tmp_path).clips] == [
        ("a.mp4", False),
        ("caf\\xe9.mp4", True),
    ]


def test_subtitles_beside_a_video(tmp_path):
    touch(tmp_path, "a.mp4", "a.b.mp4", "c.mp4", "d.mp4", "e.mp4", "e.part2.srt")
    for name in ("a.srt", "a.vtt", "a.b.srt", "C.EN.SRT", "d.en.srt", "d.sv.vtt"):
        write_srt(tmp_path / name, [(0, 1, name)])
    clips = {clip.id: clip for clip in read(tmp_path, sampling="midpoints").clips}
    assert [clips[f"{name}.mp4"].captions for name in ("a", "a.b", "c", "e")] == [
        ("a.srt",),
        ("a.b.srt",),
        ("C.EN.SRT",),
        ("",),
    ]
    assert "--subtitle-language" in clips["d.mp4"].subtitle_problem
    clips = {clip.id: clip for clip in read(tmp_path, sampling="midpoints", subtitle_language="swe").clips}
    assert clips["d.mp4"].captions == ("d.sv.vtt",)
    assert "no subtitles in --subtitle-language swe" in clips["c.mp4"].subtitle_problem


HEADER = ["video", "question", "answer", "a0", "a1", "a2", "split"]
ROWS = [
    ["a.mp4", 'Who said "go, now; café"?', "0", "null", "NA", "007", "train"],
    ["b.mp4", "What’s left?", "2", "x", "y", "z", "test"],
]


def test_a_table_saved_in_any_way_reads_the_same(tmp_path):
    for seed in range(200):
        draw, text = random.Random(seed), io.StringIO()
        separator = draw.choice(",;\t|")
        writer = csv.writer(
            text,
            delimiter=separator,
            lineterminator=draw.choice(["\n", "\r\n", "\r"]),
            quoting=draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
        )
        order, case, tail = (
            draw.sample(range(7), 7),
            draw.choice([str.upper, str.title, " {} ".format]),
            [""] * draw.randrange(3),
        )
        writer.writerows(draw.choice([[], [["My questions"], []], [[f"sep={separator}"]]]))
        for row in [list(map(case, HEADER)), *ROWS]:
            writer.writerow(
                [row[column] + (".0" if row[column] == "2" and seed % 2 else "") for column in order] + tail
            )
            writer.writerows(draw.choice([[], [[]], [[""] * 7]]))
        data = text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
        found = [[*q.clips, q.text, str(q.answer), *q.options, q.split] for q in read(tmp_path, data).questions]
        assert found == ROWS, seed


@pytest.mark.parametrize("form", ["lines", "list", "bom and blank lines", "capitals"])
def test_json_forms(tmp_path, form):
    records = [dict(zip(HEADER, row, strict=True)) | {"answer": int(row[2])} for row in ROWS]
    text = {
        "lines": "\n".join(map(json.dumps, records)),
        "list": json.dumps(records, indent=2),
        "bom and blank lines": "\ufeff\r\n" + "\r\n\r\n".join(map(json.dumps, records)),
        "capitals": "\n".join(json.dumps({key.title(): value for key, value in record.items()}) for record in records),
    }[form]
    assert [
        [*q.clips, q.text, str(q.answer), *q.options, q.split]
        for q in read(tmp_path, text, "questions.jsonl").questions
    ] == ROWS


def choices(answers, options="x,y,z", header="a0,a1,a2"):
    return f"video,question,answer,{header}\n" + "".join(f"a.mp4,q,{answer},{options}\n" for answer in answers)


@pytest.mark.parametrize(
    "table, given, expected",
    [
        (choices([0, 2]), None, [0, 2]),
        (choices(["y", "Z"]), None, [1, 2]),
        (choices(["y", 0]), None, [1, 0]),
        (choices([1, 3]), "from-1", [0, 2]),
        (choices([5, 7], "5,6,7"), None, [0, 2]),
        (choices([0, 2], "1,2,3"), None, [0, 2]),
        (choices([1, 2], "1,2,3"), "text", [0, 1]),
        (choices([0, 2], header="a1,a2,a3"), None, [0, 2]),
        (choices([1, 3]), None, "line 3: .*--answers from-1"),
        (choices([1, 2] * 10), None, "could be an index from 0 or an index from 1"),
        (choices([1], header="a1,a2,a3"), None, "could be an index from 0 or an index from 1"),
        (choices([1, 2], "1,2,3"), None, "line 2: .*an index from 0 or an index from 1"),
        (choices([1]), None, "line 2: .*no row settles it"),
        (choices([1, 3], "2,3,1"), None, "line 2: .*an index from 1 or an option's text"),
        (choices([1, 3], "1,2,3"), None, [0, 2]),
        (choices(["y", 1]), None, "line 3: .*no row settles it"),
        (choices([0, 7]), None, "line 3: .*index from 0 to 2"),
        (choices([0, -1]), None, "line 3"),
        (choices([0, "w"]), None, "line 3"),
    ],
)
def test_an_answer_is_never_guessed(tmp_path, table, given, expected):
    if isinstance(expected, list):
        assert [q.answer for q in read(tmp_path, table, answers=given).questions] == expected
    else:
        with pytest.raises(InputError, match=expected):
            read(tmp_path, table, answers=given)


def test_what_exports_leave_in_a_cell(tmp_path):
    record = {"video": "a.mp4", "question": "\x1b[32mWho\x1b[0m\nelse?\0", "answer": "0E+00", "options": ["x", 2.0]}
    (question,) = read(tmp_path, json.dumps(record), "questions.jsonl").questions
    assert (question.text, question.answer, question.options) == ("Who else?", 0, ("x", "2"))


def test_open_answers(tmp_path):
    for answers, expected, task in [("3 4.0", [3, 4], "count"), ("3 007 NA", ["3", "007", "NA"], "word")]:
        table = "video,question,answer\n" + "".join(f"a.mp4,q,{answer}\n" for answer in answers.split())
        assert [(q.answer, q.task) for q in read(tmp_path, table).questions] == [(answer, task) for answer in expected]


@pytest.mark.parametrize(
    "table, message",
    [
        ("video,question\na.mp4,q\n", "no field is `answer`"),
        ("video,question,answer\na.mp4,who, and why,x\n", "line 2: more cells"),
        ('video,question,answer\na.mp4,q,x\na.mp4,"q,x\nb.mp4,q,x\n', "line 3: a quotation mark"),
        ("video,question,answer\na.mp4,,x\n", "line 2: `question` is missing"),
        ("video,question,answer\na.mp4,q\nb.mp4,q,x\n", "line 2: `answer` is missing"),
        ("video,question,answer,split\na.mp4,q,x,trian\n", "line 2: `split`"),
        ("id,video,question,answer\n1,a.mp4,q,x\n1,b.mp4,q,x\n", "line 3: the id 1 is repeated.*line 2"),
        ("video,question,answer,answer\na.mp4,q,x,y\n", "two columns named `answer`"),
        ("video,question,answer,option_1,option_3\na.mp4,q,0,x,y\n", "no gap"),
        ("video,question,answer,a0,a1,a2\na.mp4,q,0,x,,z\n", "no empty one"),
        ("video,question,answer\n../x.mp4,q,x\n", "outside"),
        ("video,question,answer\n/etc/x.mp4,q,x\n", "outside"),
        ("video,question,answer\na.mp4," + "q" * 10_001 + ",x\n", "limit"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_faulty_table_is_named_with_its_place(tmp_path, table, message):
    with pytest.raises(InputError, match=f"questions.csv.*{message}"):
        read(tmp_path, table)


def test_a_video_named_loosely(tmp_path):
    accented = unicodedata.normalize("NFD", "dir/é.mp4")
    touch(tmp_path, accented)
    names = ["./a.mp4", "B", "dir\\é.mp4", tmp_path / "a.mp4", "absent.mp4"]
    dataset = read(tmp_path, "video,question,answer\n" + "".join(f"{name},q,x\n" for name in names))
    assert [q.clips[0] for q in dataset.questions] == ["a.mp4", "b.mp4", accented, "a.mp4", "absent.mp4"]
    assert "absent.mp4" in [clip.id for clip in dataset.clips]


def test_the_fixed_split_keeps_a_video_together_and_never_moves_it(tmp_path):
    def splits(videos):
        table = "video,question,answer\n" + "".join(f"v{n}.mp4,q,x\n" for n in range(videos) for _ in "12")
        return [q.split for q in read(tmp_path, table).questions]

    many = splits(400)
    assert many[::2] == many[1::2]
    assert many[:100] == splits(50)
    assert [many.count(split) / 800 for split in ("train", "val", "test")] == pytest.approx([0.7, 0.15, 0.15], abs=0.05)


def test_a_users_manifest(tmp_path):
    touch(tmp_path, "data/films/a.mp4")
    write_srt(tmp_path / "data/subs/a.srt", [(0, 1, "hello")])
    path = tmp_path / "mine.toml"
    path.write_text(
        '\ufeffreader = "folder"\r\nsampling = "midpoints"\r\n[layout]\r\nvideos = "films"\r\nsubtitles = "subs"\r\n'
    )
    manifest = load_manifest(str(path))
    (clip,) = scan(tmp_path / "data", manifest).clips
    assert (manifest.name, clip.id, clip.sources, clip.captions) == ("mine", "a.mp4", ("films/a.mp4",), ("hello",))
    for text, message in [
        ('reader = "folder"\n[layout]\nvidoes = "x"', "vidoes.*layout"),
        ('reader = "folder"\nframes = 0', "frames"),
        ("frames = 3", "`reader`"),
        ("a = ", "TOML"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=f"mine.toml.*{message}"):
            load_manifest(str(path))


def test_whatever_looks_like_an_input_is_read_or_named(tmp_path):
    read_files = ["a.mp4", "a.srt", "b.mp4", "frames/1.jpg", "frames/2.jpg", "questions.csv"]
    unread = {
        ".hidden.mp4": "hidden",
        "a.de.srt": "another file",
        "a.jpg": "not in a numbered series",
        "b.idx": "convert",
        "b.sub": "pictures",
        "c.mp4.part": "not finished",
        "d.wtv": "convert",
        "frames/thumb1.jpg": "not in a numbered series",
        "labels/train.parquet": "--questions",
        "lost.vtt": "named for no video",
        "questions.xlsx": "--questions",
    }
    touch(tmp_path, *read_files, *unread, "a.info.json", "notes.txt", "._a.mp4")
    (tmp_path / "questions.csv").write_text("video,question,answer\na,q,x\n")
    found = read(tmp_path, sampling="midpoints").passed_over
    assert found.keys() == unread.keys()
    assert all(reason in found[file] for file, reason in unread.items()), found
    assert read(tmp_path).passed_over == read(tmp_path, sampling="midpoints").passed_over


def test_the_summary_names_a_few_and_json_lists_all(tmp_path):
    touch(tmp_path, "a.mp4", *(f"{number}.mp4.part" for number in range(20)))
    _, result, messages = run(
        "extract", dataset="folder", root=tmp_path, out=tmp_path / "s", dry_run=True, frames_fps=3
    )
    assert (len(result["passed_over"]), messages.count("not read: "), "12 more" in messages) == (20, 8, True)
    assert "--frames-fps does nothing" in messages


def test_a_published_layout_names_what_it_does_not_read(tmp_path):
    make_tgif_qa(tmp_path)
    touch(tmp_path, "gifs/spare.gif", "dataset/Total_action_question.csv")
    assert list(scan(tmp_path, load_manifest("tgif-qa")).passed_over) == [
        "dataset/Total_action_question.csv",
        "gifs/spare.gif",
    ]
