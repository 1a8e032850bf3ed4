"""Made-up questions in the shapes of today's benchmarks, and in the other ways that people write them."""

import csv
import io
import json
import random
from datetime import time

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tests.datasets.test_folder import touch
from tests.reference import run
from vqa_pipe.pipeline import InputError, extract, open_store

VIDEOS, QUESTION = ["Ab-1", "ab-2", "007"], "What colour is the kettle?"
OPTIONS, RIGHT = ["red", "green", "blue", "grey"], [0, 3, 1]
LETTERED = [f"{letter}. {option}" for letter, option in zip("ABCD", OPTIONS, strict=True)]
WITH_LINES = "\n".join([QUESTION, *LETTERED])


def each(record):
    return [record(video, right, number) for number, (video, right) in enumerate(zip(VIDEOS, RIGHT, strict=True))]


def write(path, content):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [["A title"], [], list(content[0]), *([*record.values()] for record in content), [None]]:
            book.active.append([str(cell) if isinstance(cell, list | dict) else cell for cell in row])
        book.save(path)
    elif path.suffix == ".csv":
        table = csv.DictWriter(text := io.StringIO(), list(content[0]))
        table.writeheader()
        table.writerows(content)
        path.write_text(text.getvalue())
    else:
        path.write_text(json.dumps(content))


def load(root, files, **options):
    """The stored questions, and the summary of how they were read."""
    touch(root, *(f"videos/{video}.mp4" for video in VIDEOS))
    for name, content in files.items():
        write(root / name, content)
    named = [name for name in files if not name.startswith("questions.")]
    result = extract("folder", root=root, out=root / "s", stages="text", overwrite=True, questions=named, **options)
    return open_store(root / "s").questions(), result.tables


# For each: its file's name, its content, and what its second question must have besides text, options and answer.
BENCHMARKS = {
    "MVBench": (
        "action_sequence.json",
        each(
            lambda v, a, n: {
                "video": f"{v}.mp4",
                "question": QUESTION,
                "candidates": OPTIONS,
                "answer": OPTIONS[a],
                "start": 1.5,
                "end": 4,
            }
        ),
        {"start": 1.5, "end": 4, "fields": {}},
    ),
    "MLVU": (
        "1_plotQA.json",
        each(
            lambda v, a, n: {
                "video": f"{v}.mp4",
                "duration": 9.5,
                "question": QUESTION,
                "candidates": OPTIONS,
                "answer": OPTIONS[a],
                "question_type": "plotQA",
            }
        ),
        {"type": "plotQA", "fields": {"duration": 9.5}},
    ),
    "Video-MME": (
        "test-00000-of-00001.parquet",
        each(
            lambda v, a, n: {
                "video_id": f"00{n}",
                "duration": "short",
                "videoID": v,
                "question_id": f"00{n}-1",
                "task_type": "Counting",
                "question": QUESTION,
                "options": [f"{o}." for o in LETTERED],
                "answer": "ABCD"[a],
            }
        ),
        {"id": "001-1", "type": "Counting", "split": "test", "fields": {"video_id": "001", "duration": "short"}},
    ),
    "Video-MME, nested": (
        "output.json",
        each(
            lambda v, a, n: {
                "video_id": v,
                "domain": "Life",
                "questions": [
                    {
                        "question_id": f"{n}-1",
                        "task_type": "Counting",
                        "question": QUESTION,
                        "options": LETTERED,
                        "answer": "ABCD"[a],
                        "response": "",
                    }
                ],
            }
        ),
        {"id": "1-1", "fields": {"domain": "Life"}},
    ),
    "EgoSchema": (
        "subset.parquet",
        each(
            lambda v, a, n: {
                "question_idx": f"0000{n}",
                "question": QUESTION,
                "video_idx": v,
                "option": LETTERED,
                "answer": str(a),
            }
        ),
        {"id": "00001"},
    ),
    "STAR": (
        "STAR_val.json",
        each(
            lambda v, a, n: {
                "question_id": f"Sequence_T1_{n}",
                "question": QUESTION,
                "video_id": v,
                "start": 2.0,
                "end": 3.5,
                "answer": OPTIONS[a],
                "choices": [{"choice_id": k, "choice": o, "choice_program": []} for k, o in enumerate(OPTIONS)],
                "question_program": [{"function": "Query"}],
                "situations": {"000012": {"actions": ["a1"]}},
            }
        ),
        {"id": "Sequence_T1_1", "split": "val", "end": 3.5},
    ),
    "NExT-GQA": (
        "val.csv",
        each(
            lambda v, a, n: (
                {"video_id": v, "frame_count": 90, "question": QUESTION, "answer": OPTIONS[a], "qid": 4, "type": "CW"}
                | {f"a{k}": o for k, o in enumerate(OPTIONS)}
            )
        ),
        {"id": "ab-2_4", "type": "CW", "split": "val", "fields": {"frame_count": "90"}},
    ),
    "TempCompass": (
        "multi-choice.json",
        dict(each(lambda v, a, n: (v, {"speed": [{"question": WITH_LINES, "answer": LETTERED[a]}]}))),
        {"type": "speed", "fields": {}},
    ),
    "TempCompass, flat": (
        "multi-choice.parquet",
        each(lambda v, a, n: {"video_id": v, "question": WITH_LINES, "answer": LETTERED[a], "dim": "speed"}),
        {"type": "speed"},
    ),
    "LongVideoBench": (
        "lvb_val.json",
        each(
            lambda v, a, n: {
                "video_id": "x",
                "id": f"{v}_0",
                "video_path": f"{v}.mp4",
                "question": QUESTION,
                "question_wo_referring_query": "Which?",
                "candidates": OPTIONS,
                "correct_choice": a,
                "position": [5, 9],
                "question_category": "S2E",
            }
        ),
        {"id": "ab-2_0", "type": "S2E", "split": "val"},
    ),
    "LongVideoBench, flat": (
        "validation.parquet",
        each(
            lambda v, a, n: (
                {"video_path": f"{v}.mp4", "question": QUESTION, "correct_choice": a}
                | {f"option{k}": o for k, o in enumerate([*OPTIONS, "N/A"])}
            )
        ),
        {"split": "val"},
    ),
    "Perception Test": (
        "mc_question_valid.json",
        dict(
            each(
                lambda v, a, n: (
                    v,
                    {
                        "metadata": {"split": "valid", "video_id": v},
                        "mc_question": [
                            {
                                "id": 0,
                                "question": QUESTION,
                                "options": OPTIONS,
                                "answer_id": a,
                                "area": "physics",
                                "tag": ["motion", "colour"],
                            }
                        ],
                    },
                )
            )
        ),
        {"id": "ab-2_0", "type": "physics", "split": "val"},
    ),
}


def assert_read(questions):
    expected = [
        (f"videos/{video}.mp4", QUESTION, OPTIONS, right, "choice") for video, right in zip(VIDEOS, RIGHT, strict=True)
    ]
    assert [(*q.clips, q.text, [o.rstrip(".") for o in q.options], q.answer, q.task) for q in questions] == expected


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmarks_file_is_read_as_it_is(tmp_path, name):
    file, content, more = BENCHMARKS[name]
    questions, _ = load(tmp_path, {file: content})
    assert_read(questions)
    assert {field: getattr(questions[1], field) for field in more} == more


def test_egoschemas_questions_alone_and_with_their_answers(tmp_path):
    files = {
        "all.json": each(
            lambda v, a, n: {"q_uid": v, "question": QUESTION} | {f"option {k}": o for k, o in enumerate(OPTIONS)}
        )
    }
    questions, (summary,) = load(tmp_path, files)
    assert [(q.id, q.answer, q.split) for q in questions] == [(video, None, "test") for video in VIDEOS]
    assert "no answers" in summary
    assert_read(load(tmp_path, files | {"subset_answers.json": dict(zip(VIDEOS, RIGHT, strict=True))})[0])
    with pytest.raises(InputError, match="no question has that id"):
        load(tmp_path, files | {"subset_answers.json": {"other": 0}})


def test_options_and_answers_written_in_any_way_read_the_same(tmp_path):
    for seed in range(60):
        draw = random.Random(seed)
        mark = draw.choice(["{}. {}", "({}) {}", "{}) {}", "{}: {}", "Caption {}: {}"])
        letters = draw.choice(["ABCD", "abcd"])
        marked = [mark.format(*pair) for pair in zip(letters, OPTIONS, strict=True)]
        texts = draw.choice([OPTIONS, marked])
        column = draw.choice(["option_{n}", "Option {letter}", "{letter}", "choice{m}", "a{n}"])
        options = draw.choice(
            [
                {draw.choice(["options", "Choices", "candidates"]): texts},
                {"options": dict(reversed(list(zip(letters, OPTIONS, strict=True))))},
                {column.format(n=n, m=n + 1, letter=letters[n]): text for n, text in enumerate(texts)},
                {"question": "\n".join([QUESTION, *draw.choice([[], ["", "Options:"]]), *marked])},
            ]
        )
        answers = draw.choice([range(4), OPTIONS, letters, [f"({letter})" for letter in letters], marked])
        video = draw.choice(["video", "Video Path", "vid_name"])
        rows = [
            {video: v, "question": QUESTION, "answer": answers[a]} | options for v, a in zip(VIDEOS, RIGHT, strict=True)
        ]
        root = tmp_path / str(seed)
        assert_read(load(root, {"questions" + draw.choice([".json", ".csv", ".xlsx", ".parquet"]): rows})[0])


def test_the_command_says_how_it_read_the_files(tmp_path):
    touch(tmp_path, "a.mp4", "b.mp4")
    for split, video in (("train", "a"), ("test", "b")):
        write(tmp_path / f"{split}.json", [{"film": video, "question": "Who?", "alts": OPTIONS, "key": "B"}] * 2)
    arguments = "extract --dataset folder --root . --stages text --questions train.json --questions test.json".split()
    status, _, messages = run(*arguments, cwd=tmp_path)
    assert (status, "--columns video=NAME" in messages) == (2, True)
    _, result, messages = run(*arguments, columns="video=film,answer=key,options=alts", cwd=tmp_path)
    assert "train.json: 2 multiple-choice questions; options from `alts`; answers as letters" in messages
    assert result["text"]["tasks"] == {"choice": {"train": 2, "test": 2}}


@pytest.mark.parametrize(
    "fields, columns",
    [
        ({"alts": OPTIONS, "answer": "red"}, "options=alts"),
        ({"alts": OPTIONS, "answer": 0}, "options=alts"),
        ({"alts": str(OPTIONS), "answer": "A"}, "options=alts"),
        ({"by_letter": dict(zip("ABCD", OPTIONS, strict=True)), "answer": "A"}, "options=by_letter"),
        ({"pick_1": "red", "pick_2": "green", "answer": 0}, "options=pick"),
        ({"right": "red", "distractor1": "green", "answer": "red"}, "options=right+distractor1"),
        ({"answer1": "red", "answer2": "green", "answer": "red"}, "options=answer1+answer2"),
        ({"mc_options": OPTIONS, "answer": 0}, "options=mc_options"),
    ],
)
def test_fields_that_could_be_options_stop_the_command(tmp_path, fields, columns):
    files = {"questions.json": [{"video": "007", "question": QUESTION} | fields]}
    with pytest.raises(InputError, match=r"could hold options.*--columns options="):
        load(tmp_path, files)
    (question,), _ = load(tmp_path, files, columns=columns)
    assert (question.options[:2], question.answer) == (("red", "green"), 0)
    (question,), _ = load(tmp_path, files, columns="options=none")
    assert (question.options, question.fields.keys()) == ((), fields.keys() - {"answer"})


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"question": "Which? A. red B. green", "answer": "B"}, "a letter, but no options"),
        ({"options": OPTIONS, "solution": "B"}, "--columns answer=solution"),
        ({"options": OPTIONS, "answer": "B. red"}, "is not an index"),
        ({"options": OPTIONS, "answer": "E"}, "is not an index"),
        ({"options": ["B", "A"], "answer": "A"}, "a letter or an option's text"),
        ({"options": "red; green", "answer": "red"}, "must be a list"),
        ({"options": "['red' 'green']", "answer": "red"}, "two or more"),
        ({"options": {"A": "red", "C": "green"}, "answer": "A"}, "no gap"),
        ({"a0": "red", "a1": "green", "option_e": "blue", "answer": 0}, "`option_e` could hold options"),
        ({"answer": "x", "start": "soon"}, "seconds or h:mm:ss"),
        ({"answer": "x", "end": "1,200"}, "thousands"),
        ({"answer": "x", "start": 5, "end": 2}, "before it starts"),
    ],
)
def test_what_cannot_be_read_for_certain_is_named(tmp_path, fields, message):
    with pytest.raises(InputError, match=f"questions.json, record 1: .*{message}"):
        load(tmp_path, {"questions.json": [{"video": "007", "question": QUESTION} | fields] * 2})


def test_other_fields_and_spans_are_kept(tmp_path):
    row = {"video": "007", "question": "How many?", "answer": 2, "start": "1:02:03.5", "end": "70:00"}
    (question,), _ = load(tmp_path, {"questions.json": [row | {"Level": 3, "x1": 0, "x2": 9, "box": [1.5, 9.0]}]})
    assert (question.task, question.start, question.end) == ("count", 3723.5, 4200)
    assert question.fields == {"level": 3, "x1": 0, "x2": 9, "box": [1.5, 9.0]}
    assert len({question, question}) == 1


def test_a_workbook_with_a_sheet_for_each_split(tmp_path):
    touch(tmp_path, "1.mp4", "2.mp4")
    book = openpyxl.Workbook()
    book.active.append(["Notes on this file"])
    for split, video in (("Train", 1.0), ("Test", 2)):
        sheet = book.create_sheet(split)
        sheet.append(["Video", "Question", "Answer", "Start"])
        sheet.append([video, "How many?", 3, time(0, 1, 5)])
    sheet["XFD9"] = ""
    book.save(tmp_path / "questions.xlsx")
    questions, summary = load(tmp_path, {})
    assert summary[0] == "questions.xlsx, sheet Sheet: no questions under a header; not read"
    assert [(*q.clips, q.answer, q.split, q.start) for q in questions] == [
        ("1.mp4", 3, "train", 65),
        ("2.mp4", 3, "test", 65),
    ]


@pytest.mark.parametrize("suffix", [".csv", ".json", ".xlsx", ".parquet"])
@pytest.mark.parametrize("limit", ["TABLE_BYTES", "TABLE_ROWS"])
def test_a_table_past_a_limit_is_refused(tmp_path, monkeypatch, suffix, limit):
    monkeypatch.setattr(f"vqa_pipe.pipeline.core.limits.{limit}", 5)
    with pytest.raises(InputError, match="past the limit"):
        load(tmp_path, {f"questions{suffix}": [{"video": "007", "question": "Who?", "answer": "x"}] * 6})


def test_one_question_whose_options_were_missed_does_not_become_a_word(tmp_path):
    texts = [WITH_LINES, f"{WITH_LINES}\nAnswer with a letter.", "Which vitamin?"]
    with pytest.raises(InputError, match="record 2: the answer is a letter"):
        load(tmp_path, {"questions.json": [{"video": "007", "question": text, "answer": "B"} for text in texts]})


def test_the_keys_around_questions_may_be_splits_ids_or_nothing(tmp_path):
    first, second, third = each(lambda v, a, n: {"video": v, "question": QUESTION, "answer": "x"})

    def read(content):
        return load(tmp_path, {"questions.json": content})[0]

    by_split = read({"info": {"version": 1}, "Train": [first], "test": [second, third]})
    assert [question.split for question in by_split] == ["train", "test", "test"]
    assert [question.id for question in read({"Q1": first, "q2": second})] == ["Q1", "q2"]
    assert [(q.id, q.type) for q in read({"mine": [first, first]})] == [(f"videos/Ab-1.mp4#{n}", None) for n in (1, 2)]
    with pytest.raises(InputError, match="record 2: `question` is missing"):
        read({"questions": [first, {"video": "007", "answer": "x"}]})


def test_a_file_with_no_splits_follows_those_that_other_files_give(tmp_path):
    rows = each(lambda v, a, n: {"video": v, "question": QUESTION, "answer": "x"})
    assert {question.split for question in load(tmp_path, {"val.json": rows, "more.json": rows})[0]} == {"val"}
