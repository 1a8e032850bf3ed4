import gzip
import zipfile

import numpy as np
import pytest
import spacy

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.text.vectors import identify, look_up

GLOVE = "the 0.1 0.2 0.3\n. . . 9 9 9\n. 1 1 1\nThe 4 5 6\nnull -1e-2 0 7\ncafé 2 2 2\nthe 8 8 8\na\u00a0b 3 3 3\n"
WORDS = ["the", "The", "THE", ".", "null", "Café", "a", "absent"]
EXPECTED = [
    [0.1, 0.2, 0.3],
    [4, 5, 6],
    [0.1, 0.2, 0.3],
    [1, 1, 1],
    [-0.01, 0, 7],
    [2, 2, 2],
    [np.nan] * 3,
    [np.nan] * 3,
]
FORMS = {
    "plain": GLOVE,
    "crlf": GLOVE.replace("\n", "\r\n"),
    "bom": "\ufeff" + GLOVE,
    "word2vec header": "8 3\n" + GLOVE.replace("\n", " \n"),
    "title and empty rows": "My vectors\n\n" + GLOVE.replace("\n", "\n\n"),
    "tabs": GLOVE.replace(" ", "\t"),
    "no last line end": GLOVE.rstrip(),
}


@pytest.mark.parametrize("form", FORMS)
def test_as_written_then_in_lower_case(tmp_path, form):
    (tmp_path / "v.txt").write_bytes(FORMS[form].encode())
    np.testing.assert_allclose(look_up(str(tmp_path / "v.txt"), WORDS), EXPECTED)


def test_archives(tmp_path):
    with zipfile.ZipFile(tmp_path / "glove.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("glove.50d.txt", "the 1 1\n")
        archive.writestr("glove.300d.txt", GLOVE)
    (tmp_path / "v.txt.gz").write_bytes(gzip.compress(GLOVE.encode()))
    for name in ("glove.zip", "v.txt.gz"):
        np.testing.assert_allclose(look_up(str(tmp_path / name), WORDS), EXPECTED)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
        with pytest.raises(InputError, match=name):
            look_up(str(tmp_path / name), WORDS)


@pytest.mark.parametrize(
    "content, line",
    [
        ("x 1 2\nthe 1\ny 1 2\n", 2),
        ("x 1 2\nthe 1 nan\n", 2),
        ("x 1 2 3\ny 1", 2),
        ("x 1 2\nthe 0.1 0.2 0.3\n", 2),
        ("the 0,1 0,2\n", 1),
    ],
)
def test_a_damaged_line_is_named(tmp_path, content, line):
    (tmp_path / "v.txt").write_text(content)
    with pytest.raises(InputError, match=f"v.txt, line {line}:"):
        look_up(str(tmp_path / "v.txt"), ["the"])


def test_a_spacy_model(tmp_path):
    model = spacy.blank("en")
    model.to_disk(tmp_path / "bare")
    model.vocab.set_vector("dog", np.array([1, 2], np.float32))
    model.to_disk(tmp_path / "model")
    np.testing.assert_array_equal(look_up(str(tmp_path / "model"), ["Dog", "cat"]), [[1, 2], [np.nan] * 2])
    with pytest.raises(InputError, match="no word vectors"):
        look_up(str(tmp_path / "bare"), ["dog"])


def test_published_names_are_read_from_the_hub_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--stanfordnlp--glove"
    (repository / "snapshots/abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    with zipfile.ZipFile(repository / "snapshots/abc/glove.6B.zip", "w") as archive:
        archive.writestr("glove.6B.50d.txt", "the 1 1\n")
        archive.writestr("glove.6B.300d.txt", GLOVE)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    np.testing.assert_allclose(look_up("glove.6B", WORDS), EXPECTED)
    assert look_up("glove.6B.50d", ["the"]).tolist() == [[1, 1]]


def test_an_unknown_source():
    with pytest.raises(InputError, match=r"--word-vectors glove.7B is not"):
        identify("glove.7B")
