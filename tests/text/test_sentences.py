"""Sentence vectors, against the libraries' own."""

import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from benchmarks.backbones import cosines
from benchmarks.media import make_gif, make_video, write_srt
from benchmarks.speaking import made_up_sentence
from tests.reference import run, snapshot
from tests.saved_models import save_clip
from vqa_pipe.pipeline import InputError, download, extract, open_store, remove, verify
from vqa_pipe.pipeline.core.hub import model_folder

MINILM, SIGLIP = "sentence-transformers/all-MiniLM-L6-v2", "google/siglip-base-patch16-224"
QUESTIONS = "video,question,a0,a1,answer\na.mp4,What falls?,a ball,a cup,0\nb.gif,What rolls?,a ball,the dice,1\n"
SENTENCES = ["What falls?", "a ball", "a cup", "What rolls?", "the dice", "Watch out."]


@pytest.fixture
def root(tmp_path):
    make_video(tmp_path / "v/a.mp4")
    make_gif(tmp_path / "v/b.gif")
    write_srt(tmp_path / "v/a.srt", [(0, 1, "Watch out."), (1, 2, "Watch out.")])
    (tmp_path / "v/questions.csv").write_text(QUESTIONS)
    return tmp_path / "v"


def stored(out, sentences, encoder=None):
    text = open_store(out).text()
    return np.stack([text.vector(sentence, encoder=encoder) for sentence in sentences])


def encoded(result):
    return next(stage["work_left"] for stage in result.stages if stage["stage"] == "encode")


def test_vectors_are_those_of_sentence_transformers(root, tmp_path):
    draw = random.Random(0)
    more = [" ".join(made_up_sentence(draw) for _ in range(draw.choice([1, 1, 2, 5]))) for _ in range(300)]
    more += ["Où est le café?", "猫はどこ", "?", "long " * 600 + "end"]
    (root / "questions.csv").write_text(QUESTIONS + "".join(f"b.gif,{each},a ball,a cup,0\n" for each in more))
    result = extract("folder", root=root, out=tmp_path / "s", backbone="none", text_encoder=MINILM)
    sentences = list({*SENTENCES, *more})
    found, expected = stored(tmp_path / "s", sentences, MINILM), SentenceTransformer(MINILM).encode(sentences)
    assert encoded(result) == result.text["sentences"] == len(sentences)
    assert cosines(found, expected).min() >= 0.9995
    np.testing.assert_allclose(found, expected, atol=0.005)


@pytest.mark.parametrize("name", [SIGLIP, "clip"])
@torch.inference_mode()
def test_an_image_text_stream_brings_its_own_vectors(name, root, tmp_path):
    name, padding = (name, "max_length") if name == SIGLIP else (str(save_clip(tmp_path / name)), True)
    options = {
        "dataset": "folder",
        "root": root,
        "out": tmp_path / "s",
        "stream": "both",
        "backbone": name,
        "frames": 1,
    }
    assert encoded(extract(**options, dry_run=True)) == encoded(extract(**options)) == len(SENTENCES)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=padding, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name).get_text_features(**tokens).pooler_output.numpy()
    assert cosines(stored(tmp_path / "s", SENTENCES, "both"), expected).min() >= 0.9995


def test_editing_one_question_encodes_one_question(root, tmp_path):
    out = tmp_path / "s"
    extract("folder", root=root, out=out, backbone="none", text_encoder=MINILM)
    before, files = stored(out, SENTENCES[1:]), snapshot(out)
    assert encoded(extract(out=out)) == 0 and snapshot(out) == files
    (root / "questions.csv").write_text(QUESTIONS.replace("What falls?", "Which thing breaks?"))
    assert encoded(extract(out=out)) == 1
    assert np.array_equal(stored(out, SENTENCES[1:]), before) and len(list(out.glob("text/sentences-*"))) == 1
    assert (
        cosines(stored(out, ["Which thing breaks?"]), SentenceTransformer(MINILM).encode(["Which thing breaks?"]))
        > 0.9995
    )
    with pytest.raises(KeyError, match="What falls"):
        stored(out, ["What falls?"])
    extract(out=out, text_encoder="")
    assert not list(out.glob("text/sentences-*"))


def test_vectors_are_verified_mended_and_erased(root, tmp_path):
    out, copy = tmp_path / "s", download("folder", backbone="none", text_encoder=MINILM, out=tmp_path)["text_encoder"]
    extract("folder", root=root, out=out, backbone="none", text_encoder=copy)
    before = stored(out, SENTENCES, copy)
    next(out.glob("text/sentences-*/vectors/c*")).write_bytes(b"cut")
    assert "sentences-" in verify(out).problems[0]
    assert encoded(extract(out=out)) == len(SENTENCES) and verify(out).ok
    assert "6 sentence vectors" in run("info", out)[2]
    remove(out, "a.mp4")
    assert len(open_store(out).text().sentence_vectors().vectors) == 3
    assert np.array_equal(stored(out, ["a ball", "the dice"]), before[[1, 4]])


def test_vectors_of_a_replaced_stream_are_never_served(root, tmp_path):
    out = tmp_path / "s"
    extract("folder", root=root, out=out, backbone=save_clip(tmp_path / "one"), text_encoder=MINILM, frames=1)
    before = stored(out, SENTENCES, "frames")
    with pytest.raises(InputError, match="2 sentence encoders: name one"):
        stored(out, SENTENCES)
    extract(out=out, backbone=save_clip(tmp_path / "two", seed=1), overwrite=True, stages="frames")
    with pytest.raises(InputError, match="no sentence vectors of frames"):
        stored(out, SENTENCES, "frames")
    assert encoded(extract(out=out)) == len(SENTENCES)
    assert cosines(stored(out, SENTENCES, "frames"), before).max() < 0.9


def test_a_wrong_or_incomplete_model_is_refused(root, tmp_path):
    options = {"dataset": "folder", "root": root, "out": tmp_path / "s", "backbone": "none"}
    for name in ("facebook/dinov2-small", "openai/whisper-tiny"):
        with pytest.raises(InputError, match="is not a model of text"):
            extract(**options, text_encoder=name)
    copy = shutil.copytree(model_folder(MINILM), tmp_path / "copy", ignore=shutil.ignore_patterns("vocab*", "token*"))
    with pytest.raises(InputError, match="tokenizer"):
        extract(**options, text_encoder=copy)
    assert not (tmp_path / "s").exists()
