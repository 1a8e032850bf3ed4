"""Sentences to token ids, by spaCy's English rules."""

from collections.abc import Sequence
from importlib.metadata import distributions

from vqa_pipe.pipeline.text.ragged import Ragged


def tokenizer_name() -> str:
    """Videos without any text can be extracted where spaCy is not installed."""
    return next((f"spaCy {found.version}, blank English" for found in distributions(name="spacy")), "none")


def tokenise(sentences: Sequence[str]) -> tuple[list[str], Ragged]:
    """The vocabulary, as written and in order of first use, and each sentence's ids in it.

    spaCy cuts at white space first and then works on each piece alone, so each distinct piece is given to it once.
    """
    pieces: dict[str, int] = {}
    sentence_pieces = [[pieces.setdefault(piece, len(pieces)) for piece in text.split()] for text in sentences]
    vocabulary: dict[str, int] = {}
    piece_tokens = []
    if pieces:
        import spacy

        for tokens in spacy.blank("en").tokenizer.pipe(pieces):  # type: ignore[union-attr]
            piece_tokens.append([vocabulary.setdefault(token.text, len(vocabulary)) for token in tokens])
    return list(vocabulary), Ragged.from_rows(piece_tokens).join(Ragged.from_rows(sentence_pieces))
