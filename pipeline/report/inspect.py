"""`inspect`: a page on a store, or on one of its clips."""

import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.report.audit import audit
from vqa_pipe.pipeline.report.lines import store_rows
from vqa_pipe.pipeline.report.pages import Page, chart, page_path, write_page
from vqa_pipe.pipeline.report.pictures import slot_pictures
from vqa_pipe.pipeline.store.pictures import DatasetRoot
from vqa_pipe.pipeline.store.reader import Store, open_store
from vqa_pipe.pipeline.store.text import Text, Tokens

_FLAGS = ("capital", "numeric", "pronoun", "unigram", "bigram")
_LISTED = 200  # of any one list on a page
_BINS = 30


def inspect(
    store: str | os.PathLike[str],
    clip: str | None = None,
    *,
    stream: str | None = None,
    root: DatasetRoot = None,
    out: str | os.PathLike[str] | None = None,
) -> Page:
    """Write an HTML page on a store, or on one clip's frames, captions and questions.

    Args:
        stream: The stream whose frames are shown and checked; by default the first.
        root: The dataset's folder, if it has moved. Pictures are decoded again from its videos.
        out: By default, a name made from the store's and the clip's, in the current folder.
    """
    opened = open_store(store)
    opened = opened.select([stream or opened.selected[0].name])
    name = "-".join(re.sub(r"[^\w.-]+", "_", word)[:100] for word in (stream, clip) if word)
    path = page_path(out or f"{Path(opened.url).stem}{name and '-'}{name}.html")
    if clip is None:
        findings = audit(opened)
        values = {
            "rows": store_rows(opened.info(stream)),
            "failures": list(opened.failures.items()),
            "findings": findings,
        }
        write_page(path, "store.html", store=opened, listed=_LISTED, **values, **_lengths(opened))
        return {"out": str(path), "notes": [f"{finding.title}: {len(finding.clips):,}" for finding in findings]}
    values = _clip(opened, clip, root)
    write_page(path, "clip.html", listed=_LISTED, flags=_FLAGS, **values)
    return {"out": str(path), "notes": [str(values["no_pictures"])] if values["no_pictures"] else []}


def _histogram(title: str, unit: str, values: Sequence[float] | np.ndarray) -> list[dict[str, str]]:
    if not len(values):
        return []
    low, high = np.floor(np.min(values)), np.ceil(np.max(values))
    step = max(1, np.ceil((high - low) / _BINS))
    counts, edges = np.histogram(values, np.arange(low - 0.5, high + step + 0.5, step))

    def draw(axes: Any) -> None:
        axes.bar(edges[:-1] + step / 2, counts, 0.9 * step, color="#2f6f9f")
        axes.set_xlim(min(edges[0], max(-0.5, low - 3)), max(edges[-1], high + 3))
        axes.yaxis.get_major_locator().set_params(integer=True, nbins=5)

    return [chart(title, unit, draw)]


def _lengths(store: Store) -> dict[str, Any]:
    entries = store.stream().entries.values()
    stats = [entry.stats for entry in entries if entry.stats]
    charts = _histogram("Clips by length", "seconds", [each.seconds for each in stats if each.seconds is not None])
    charts += _histogram("Clips by frames", "frames in the video", [each.frames for each in stats])
    charts += _histogram("Clips by captions", "captions", [len(entry.captions) for entry in entries if entry.captions])
    if store.text_metadata is None:
        return {"charts": charts, "unknown": []}
    text = store.stored_text
    corpus, own = text.corpus, text.corpus.question_sentences
    lengths, firsts = corpus.sentences.lengths, own.offsets[:-1]
    charts += _histogram("Questions by length", "tokens", lengths[own.values[firsts]])
    charts += _histogram("Options by length", "tokens", lengths[np.delete(own.values, firsts)])
    charts += _histogram("Captions by length", "tokens", lengths[corpus.clip_sentences.values])
    uses = corpus.word_counts() * ~text.found * (text.vectors is not None)
    commonest = np.argsort(-uses, kind="stable")[:60]
    return {"charts": charts, "unknown": [(text.vocabulary[word], int(uses[word])) for word in commonest if uses[word]]}


def _clip(store: Store, clip_id: str, root: DatasetRoot) -> dict[str, Any]:
    if clip_id in store.failures:
        raise InputError(f"clip {clip_id} failed: {store.failures[clip_id]}")
    if clip_id not in store.stream().entries:
        like = difflib.get_close_matches(clip_id, store.clip_ids[:5000], 1, 0)
        raise InputError(f"{store.url} has no clip {clip_id}" + (f"; it has one named {like[0]}" if like else ""))
    clip, text = store.clip(clip_id), store.text() if store.text_metadata else None
    pictures, no_pictures = slot_pictures(store, clip_id, root, range(len(clip.features)))
    questions = [question for question in store.questions(include_missing=True) if clip_id in question.clips]
    return {
        "clip": clip,
        "pictures": pictures,
        "no_pictures": no_pictures,
        "tokens": [_spelled(text, tokens) for tokens in text.captions(clip_id)] if text and clip.captions else [],
        "question_count": len(questions),
        "questions": [
            (
                question,
                _spelled(text, text.question(question)),
                [_spelled(text, each) for each in text.options(question)],
            )
            for question in questions[:_LISTED]
            if text
        ],
    }


def _spelled(text: Text, tokens: Tokens) -> list[tuple[str, list[str]]]:
    return [
        (text.vocabulary[word], [name for name, is_set in zip(_FLAGS, flags, strict=True) if is_set])
        for word, flags in zip(*tokens, strict=True)
    ]
