"""TVQA, NExT-QA, MSVD-QA, MSRVTT-QA and ActivityNet-QA."""

import csv
import json
import shutil

import pytest
from PIL import Image

from benchmarks.media import make_gif, write_srt
from tests.layouts import make_movieqa
from vqa_pipe.pipeline import InputError, extract, open_store
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.evaluation.evaluate import evaluate
from vqa_pipe.pipeline.evaluation.predict import predict
from vqa_pipe.pipeline.training.recipe import resolve_recipe
from vqa_pipe.pipeline.training.train import train

SPLITS = ("train", "val", "test")
OPTIONS = {f"a{index}": f"option {index}" for index in range(5)}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def made_up(name, root):
    for number, split in enumerate(SPLITS):
        ids = range(10 * number, 10 * number + 4)
        if name == "tvqa":
            records = [
                {"qid": n, "q": "Who?", "vid_name": f"{'met_' * (n % 2)}s01_{n}", "ts": "NaN-NaN", **OPTIONS}
                for n in ids
            ]
            label = {} if split == "test" else {"answer_idx": 3}
            write_lines(root / f"tvqa_{split.replace('test', 'test_public')}.jsonl", [each | label for each in records])
        elif name == "nextqa":
            rows = [f"{n // 2},why,{n % 5},{n % 2},{('CW', 'TP')[n % 2]},{','.join(OPTIONS.values())}\n" for n in ids]
            (root / f"{split}.csv").write_text(f"video,question,answer,qid,type,{','.join(OPTIONS)}\n{''.join(rows)}")
        elif name == "activitynet-qa":
            (root / f"{split}_q.json").write_text(
                json.dumps([{"video_name": f"-v{n}", "question": "is it", "question_id": f"v_{n}"} for n in ids])
            )
            (root / f"{split}_a.json").write_text(
                json.dumps([{"answer": f"{n % 2}", "type": 7, "question_id": f"v_{n}"} for n in ids[::-1]])
            )
        else:
            (root / f"{split}_qa.json").write_text(
                json.dumps([{"answer": "man", "id": n, "question": "who runs?", "video_id": n} for n in ids])
            )


def real(name, root, shared):
    """The samples lack some splits, and TVQA's lacks labels, so training gets copies of what there is."""
    shutil.copytree(shared / "data" / name, root, dirs_exist_ok=True, copy_function=shutil.copyfile)
    root.chmod(0o755)
    if name == "tvqa":
        records = list(map(json.loads, (root / "tvqa_test_public.jsonl").read_text().splitlines()))[:40]
        write_lines(
            root / "tvqa_train.jsonl", [each | {"qid": n, "answer_idx": n % 5} for n, each in enumerate(records)]
        )
    elif name == "nextqa":
        (root / "val.csv").rename(root / "train.csv")
    elif name == "msrvtt-qa":
        rows = csv.DictReader((root / "val_converted.csv").read_text().splitlines())
        records = [
            {"answer": r["answer"], "id": int(r["qid"]), "question": r["question"], "video_id": int(r["video"])}
            for r in rows
        ]
        for split, part in (("train", records[:70]), ("test", records[70:])):
            (root / f"{split}_qa.json").write_text(json.dumps(part))


def add_stand_ins(name, root):
    (root / "subtitles").mkdir()
    mapping = root / "youtube_mapping.txt"
    original = dict(line.split()[::-1] for line in mapping.read_text().splitlines()) if mapping.exists() else {}
    for seed, clip in enumerate(scan(root, load_manifest(name)).clips):
        if name == "tvqa":
            (root / clip.sources[0]).mkdir(parents=True)
            for frame in range(1, 7):
                Image.new("RGB", (16, 16), (40 * frame, seed % 256, 0)).save(root / clip.sources[0] / f"{frame:05}.jpg")
            write_srt(root / f"subtitles/{clip.id}.srt", [(0, 1, "(Ann:)Who is there?"), (1, 2, "Me.")])
        else:
            stem = f"v_{clip.id}" if name == "activitynet-qa" else original.get(clip.id, clip.id)
            make_gif(root / f"videos/{seed % 2}/{stem}.gif", 2, seed)


NAMES = {"tvqa": 200, "nextqa": 150, "msvd-qa": 100, "msrvtt-qa": 30, "activitynet-qa": 100}


@pytest.mark.parametrize("source", ["made up", "real"])
@pytest.mark.parametrize("name", NAMES)
def test_from_annotations_to_predictions(tmp_path, request, tiny, name, source):
    root = tmp_path / "data"
    root.mkdir()
    real(name, root, request.getfixturevalue("shared")) if source == "real" else made_up(name, root)
    add_stand_ins(name, root)
    frames = None if name == "tvqa" else 4
    assert extract(name, root=root, out=tmp_path / "s", word_vectors="none", frames=frames, **tiny).failed == []
    train(store=tmp_path / "s", out=tmp_path / "run", epochs=2, width=16)
    result = evaluate(tmp_path / "run")
    assert (result["split"], result["missing"]) == ("val" if name == "tvqa" else "test", 0)
    tests = [question for question in open_store(tmp_path / "s").questions() if question.split == "test"]
    assert len(tests) == (NAMES[name] if source == "real" else 4)
    own = name if name in ("nextqa", "activitynet-qa", "tvqa") else "jsonl"
    with open(predict(tmp_path / "run", format=own)["out"]) as file:
        written = list(map(json.loads, file)) if own == "jsonl" else json.load(file)
    assert len(written) == len(tests)
    if name == "nextqa":
        right = {key: each["prediction"] == each["answer"] for key, each in written.items()}
        causal = [right[question.id] for question in tests if question.type[0] == "C"]
        # The file settles a tie, which the score counts at its expected value.
        assert (
            abs(result["by_type"]["C"]["accuracy"] * len(causal) - sum(causal)) < result["by_type"]["C"]["ties"] + 1e-6
        )
        assert "TP" not in result["by_type"]
    elif name == "tvqa":
        assert written.keys() == {question.id for question in tests} and set(written.values()) <= set(range(5))
    elif name == "activitynet-qa":
        labels = json.loads((root / "test_a.json").read_text())
        given = {each["question_id"]: each["answer"] for each in written}
        if free := [given[each["question_id"]] == each["answer"] for each in labels if each["type"] >= 3]:
            assert result["by_type"]["free"]["accuracy"] == pytest.approx(sum(free) / len(free))
        assert free or source != "real"
        truth = {each["question_id"]: each["answer"] for each in json.loads((root / "test_a.json").read_text())}
        assert result["accuracy"] == pytest.approx(
            sum(truth[each["question_id"]] == each["answer"] for each in written) / len(written)
        )


def test_tvqa_frames_and_preprocessed_subtitles(tmp_path, tiny):
    made_up("tvqa", tmp_path)
    add_stand_ins("tvqa", tmp_path)
    shutil.rmtree(tmp_path / "subtitles")
    cues = [{"start": 1.0, "end": 2.0, "text": "Bo : later"}, {"start": 0.2, "end": 0.6, "text": " <i>first</i>"}]
    write_lines(tmp_path / "tvqa_preprocessed_subtitles.jsonl", [{"vid_name": "met_s01_1", "sub": cues}])
    result = extract("tvqa", root=tmp_path, out=tmp_path / "s", word_vectors="none", **tiny)
    clip = open_store(tmp_path / "s").clip("met_s01_1")
    assert (clip.captions, clip.frame_indices.tolist(), clip.sources[0]) == (
        ["first", "Bo : later"],
        [1, 4],
        "frames/met_frames/met_s01_1",
    )
    assert {failure["reason"] for failure in result.failed} == {"its subtitles are missing"}


def test_tvqas_spans_are_read_and_are_off_by_default(tmp_path):
    made_up("tvqa", tmp_path)
    add_stand_ins("tvqa", tmp_path)
    table = tmp_path / "tvqa_train.jsonl"
    table.write_text(table.read_text().replace("NaN-NaN", "48.62-60.02", 1))
    manifest = load_manifest("tvqa")
    assert [question.span for question in scan(tmp_path, manifest).questions[:2]] == [(48.62, 60.02), None]
    recipes = [
        resolve_recipe(manifest.training, "sta", "default", {"task": "tvqa"} | given) for given in ({}, {"spans": True})
    ]
    assert [recipe.spans for recipe in recipes] == [False, True]


def test_answers_are_joined_by_id_and_videos_by_name(tmp_path):
    made_up("activitynet-qa", tmp_path)
    for name in ("a/v_-v0.gif", "b/v_-v0.gif", "-v1.gif"):
        make_gif(tmp_path / name)
    dataset = scan(tmp_path, load_manifest("activitynet-qa"))
    assert [question.answer for question in dataset.questions[:4]] == ["0", "1", "0", "1"]
    assert [clip.problem and clip.problem[:8] for clip in dataset.clips[:3]] == ["both a/v", None, "no video"]
    (tmp_path / "val_a.json").write_text("[]")
    with pytest.raises(InputError, match=r"val_q.json, record 1: val_a.json has no answer"):
        scan(tmp_path, load_manifest("activitynet-qa"))


def test_tvqa_as_its_archives_unpack_and_with_a_stray_byte(tmp_path, tiny):
    made_up("tvqa", tmp_path)
    add_stand_ins("tvqa", tmp_path)
    (tmp_path / "tvqa_qa_release").mkdir()
    for table in tmp_path.glob("*.jsonl"):
        shutil.move(table, tmp_path / "tvqa_qa_release")
    (tmp_path / "frames").rename(tmp_path / "frames_hq")
    (tmp_path / "subtitles").rename(tmp_path / "tvqa_subtitles")
    (tmp_path / "tvqa_subtitles/met_s01_1.srt").write_bytes(b"00:00,000 --> 00:01,000\ncaf\xe9 \x81au lait\n")
    result = extract("tvqa", root=tmp_path, out=tmp_path / "s", word_vectors="none", **tiny)
    assert (result.failed, result.passed_over) == ([], [])
    assert open_store(tmp_path / "s").clip("met_s01_1").captions == ["café au lait"]


@pytest.mark.parametrize("byte", [0x81, 0x8D, 0x92, 0x9D, 0xE8, 0xFF])
def test_no_stray_byte_fails_a_film(tmp_path, byte):
    make_movieqa(tmp_path)
    subtitles = tmp_path / "story/subtt/tt1.srt"
    subtitles.write_bytes(subtitles.read_bytes().replace(b"before", b"before" + bytes([byte])))
    assert [clip.captions for clip in scan(tmp_path, load_manifest("movieqa")).clips] == [
        ("starts early", "ends late"),
        ("second clip",),
    ]
