"""`inspect`, `report` and `ask`, on a small store whose every name and sentence tries to be markup."""

import base64
import html
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import timm
from PIL import Image
from torchvision.transforms import Compose

from benchmarks.backbones import TINY
from benchmarks.media import make_gif, write_srt
from tests.media import reference_frames
from tests.reference import run
from vqa_pipe.pipeline import InputError, ask, extract, inspect, write_report
from vqa_pipe.pipeline.evaluation.evaluate import evaluate
from vqa_pipe.pipeline.evaluation.predict import predict
from vqa_pipe.pipeline.training.answerer import Answerer
from vqa_pipe.pipeline.training.runs import Run
from vqa_pipe.pipeline.training.train import train

ATTACK = "<script>document.title='hit'</script>"
CLIP = "<script>1.gif"
OPTIONS = ["the ball", ATTACK]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny):
    folder, records = tmp_path_factory.mktemp("pages"), []
    for seed in range(12):
        path = make_gif(folder / f"v/<script>{seed}.gif", 6, seed)
        write_srt(path.with_suffix(".srt"), [(0, 0.2, f"She has {seed} balls"), (0.3, 0.5, ATTACK)])
        split = ("train", "test", "val")[seed % 3]
        records.append(
            {
                "video": path.name,
                "question": f"Who has {ATTACK}",
                "options": OPTIONS,
                "answer": seed % 2,
                "split": split,
            }
        )
    (folder / "v/questions.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "v/<img src=x>.mp4").touch()
    (folder / "vectors.txt").write_text("has 1 0 0\nball 0 1 0\nunseen 5 -5 9\n")
    extract(
        "folder", root=folder / "v", out=folder / "s", sampling="midpoints", word_vectors=folder / "vectors.txt", **tiny
    )
    for model in ("mdam", "sta"):
        train(store=folder / "s", out=folder / "runs" / model, model=model, epochs=2, width=16)
    return folder


def page(result):
    with open(result["out"]) as file:
        return file.read()


def test_a_clips_page_shows_what_the_backbone_saw(folder, tmp_path):
    text = page(inspect(folder / "s", CLIP, out=tmp_path / "p.html"))
    shown = [
        Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall('data:image/jpeg;base64,([^"]+)', text)
    ]
    config = timm.data.resolve_data_config(model=timm.create_model(TINY))
    resize_and_crop = Compose(timm.data.create_transform(**config).transforms[:2])
    for image, frame in zip(shown, reference_frames(folder / "v" / CLIP, [1, 4]), strict=True):
        assert np.abs(np.array(image, int) - np.array(resize_and_crop(Image.fromarray(frame)))).mean() < 4
    assert "frame 4, 0.40&nbsp;s" in text
    assert 'title="capital, pronoun">She<' in text


def test_a_changed_video_is_not_shown(folder, tmp_path):
    make_gif(tmp_path / CLIP, 6, seed=99)
    result = inspect(folder / "s", CLIP, root=tmp_path, out=tmp_path / "p.html")
    assert "has changed" in result["notes"][0]
    assert "image/jpeg" not in page(result)


def test_likely_mistakes(tmp_path, tiny):
    for name, frames in {"fine": 4, "still": 1, "leak": 4, "early": 4}.items():
        make_gif(tmp_path / f"v/{name}.gif", frames, seed=ord(name[0]), delays=10_000)
        write_srt(tmp_path / f"v/{name}.srt", [(0, 1, "a"), (9, 2 * (14 if name == "early" else 35) - 9, "b")])
    Image.new("RGB", (8, 8)).save(tmp_path / "v/dark.gif")
    (tmp_path / "v/questions.csv").write_text(
        "video,question,answer,split\nleak,q,x,train\nleak,q,x,test\nfine,q,x,val\n"
    )
    extract("folder", root=tmp_path / "v", out=tmp_path / "s", sampling="midpoints", **tiny)
    text = page(inspect(tmp_path / "s", out=tmp_path / "p.html"))
    found = {
        title: re.findall(r'token">(\w+)', body)
        for title, body in re.findall(r"<b>([^:]+):(.*?)</details>", text, re.S)
    }
    assert found == {
        "Stills": ["dark", "still"],
        "Black frames": ["dark"],
        "Clips in two splits": ["leak"],
        "Subtitles that cover little": ["early"],
    }


def test_a_page_replaces_only_a_page(folder, tmp_path):
    for _ in range(2):
        inspect(folder / "s", out=tmp_path / "p.html")
    with pytest.raises(InputError, match="left as it is"):
        inspect(folder / "s", out=folder / "vectors.txt")


def test_the_report_has_each_runs_score(folder, tmp_path):
    text = page(write_report(folder / "runs", out=tmp_path / "r.html"))
    for model in ("mdam", "sta"):
        assert f"</span> {model}</td>\n<td><b>{evaluate(folder / 'runs' / model)['accuracy']:.1%}</b>" in text
    assert "longest option" in text and "image/jpeg" in text


def test_users_text_stays_text_in_a_browser(folder, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking".split()
    flags += ["--disable-component-update", "--disable-sync"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    pages = {
        inspect(folder / "s", out=tmp_path / "store.html")["out"]: "<img src=x>.mp4",
        inspect(folder / "s", CLIP, out=tmp_path / "clip.html")["out"]: ATTACK,
        write_report(folder / "runs/sta", out=tmp_path / "report.html")["out"]: f"Who has {ATTACK}",
    }
    for path, expected in pages.items():
        document = subprocess.run(
            [browser, *flags, "--dump-dom", f"file://{path}"], capture_output=True, text=True, timeout=120
        ).stdout
        assert html.escape(expected, quote=False) in document
        assert "<script" not in document
        assert all(address.startswith("data:") for address in re.findall(r'<[^>]* (?:src|href)="([^"]*)', document))


@pytest.mark.parametrize("model", ["mdam", "sta"])
def test_ask_gives_the_scores_of_predict(folder, tmp_path, tiny, model):
    with open(predict(folder / "runs" / model, out=tmp_path / "p.jsonl")["out"]) as file:
        expected = json.loads(file.readline())
    answer = ask(
        folder / "runs" / model, folder / "v" / CLIP, f"Who has {ATTACK}", options=OPTIONS, weights=tiny["weights"]
    )
    assert answer["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
    frames = [moment for moment in answer["moments"] if moment["stream"] == "frames"]
    assert sorted(moment["seconds"] for moment in frames) == [0.1, 0.4]
    assert sum(moment["attention"] for moment in frames) == pytest.approx(1)


def test_ask_refuses_scores_that_are_not_finite(folder, tmp_path, tiny):
    best = Run(shutil.copytree(folder / "runs/sta", tmp_path / "run")).best
    answerer = Answerer.load(best)
    answerer.words.learned.data.fill_(float("nan"))
    answerer.words.pretrained.fill_(float("nan"))
    answerer.save(best)
    with pytest.raises(InputError, match="not finite"):
        ask(tmp_path / "run", folder / "v" / CLIP, "Who has", options=OPTIONS, weights=tiny["weights"])


def test_a_word_that_training_never_saw_gets_its_vector(folder, tiny):
    def scores(word):
        options = {"options": [word, "the ball"], "weights": tiny["weights"]}
        return ask(folder / "runs/sta", folder / "v" / CLIP, "Who has", **options)["probabilities"]

    assert scores("nowhere") == scores("neither") != scores("unseen")


def test_ask_as_a_command(folder, tmp_path, tiny):
    video, subtitles = make_gif(tmp_path / "new", 6, 50), write_srt(tmp_path / "x.txt", [(0.1, 0.3, "new words")])
    asked = ("ask", folder / "runs/mdam", video, "Who?", "--option=a", "--option=b")
    status, answer, _ = run(*asked, subtitles=subtitles, weights=tiny["weights"])
    assert (status, answer["moments"][0]["caption"], answer["text"] in "ab") == (0, "new words", True)
    for options, message in [({"options": OPTIONS}, "--weights"), ({"weights": tiny["weights"]}, "--option")]:
        with pytest.raises(InputError, match=message):
            ask(folder / "runs/mdam", video, "Who?", **options)
