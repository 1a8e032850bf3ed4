"""Sentences to vectors, by a sentence encoder or by the text tower of an image-text model."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Precision
from vqa_pipe.pipeline.encoders.embedder import Embedder
from vqa_pipe.pipeline.encoders.encoder import Backbone
from vqa_pipe.pipeline.encoders.lanes import Lanes
from vqa_pipe.pipeline.encoders.layers import Readout
from vqa_pipe.pipeline.encoders.precision import fallback_modes
from vqa_pipe.pipeline.encoders.pretrained import (
    SAFELY,
    check_tokenizer,
    is_image_text,
    load_model,
    loading,
    model_class,
    read_config,
    title,
)

_COUNTED_AT_ONCE = 10_000
TokenCounts = Callable[[Sequence[str]], list[int]]


def encode_sentences(
    folder: Path, sentences: Sequence[str], precision: Precision, device: torch.device, cores: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of sentences of like length: their numbers, and their float32 vectors."""
    backbone, token_counts = _load(folder)
    blocks = range(0, len(sentences), _COUNTED_AT_ONCE)
    counts = np.concatenate([token_counts(sentences[start : start + _COUNTED_AT_ONCE]) for start in blocks])
    with closing(Lanes(device, cores)) as lanes:
        embedder = Embedder(
            backbone, fallback_modes(backbone, device, "fp32" if precision == "fp32" else "auto"), lanes
        )
        running: deque[tuple[np.ndarray, Future[np.ndarray]]] = deque()
        # The longest come first, so that the precision check sees the hardest, and too little memory shows at once.
        for batch in np.array_split(np.argsort(-counts, kind="stable"), -(-len(counts) // embedder.batch_size)):
            running.append((batch, embedder.submit([sentences[number] for number in batch])))
            if len(running) > 2 * lanes.count:
                yield (oldest := running.popleft())[0], oldest[1].result()
        yield from ((batch, future.result()) for batch, future in running)


def _load(folder: Path) -> tuple[Backbone, TokenCounts]:
    config = read_config(folder)
    kind = model_class(config)
    if not is_image_text(kind) and getattr(kind, "main_input_name", None) != "input_ids":
        raise InputError(f"--text-encoder {title(folder)} is not a model of text (its type is {config.model_type})")
    with loading(folder):
        backbone, tokenizer = _text_tower(folder) if is_image_text(kind) else _sentence_encoder(folder)
        check_tokenizer(folder, tokenizer)
        with torch.inference_mode():
            backbone.network(["A trial.", ""])
    counter = copy.deepcopy(tokenizer)  # a tokenizer keeps the options of its last call
    return backbone, lambda texts: list(map(len, counter(list(texts), verbose=False)["input_ids"]))


def _sentence_encoder(folder: Path) -> tuple[Backbone, Any]:
    from sentence_transformers import SentenceTransformer

    def read(model: Any, sentences: Sequence[str]) -> Tensor:
        return model.encode(sentences, batch_size=len(sentences), convert_to_tensor=True, show_progress_bar=False)

    model = SentenceTransformer(str(folder), device="cpu", **SAFELY).float().eval().requires_grad_(False)
    return Backbone(Readout(model, read), None, input_cost=1 / 32), model.tokenizer


def _text_tower(folder: Path) -> tuple[Backbone, Any]:
    from transformers import AutoTokenizer

    (model, _), tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder, **SAFELY)
    model.vision_model = None
    # SigLIP reads its last position, and was trained with every sentence padded to the full length.
    padding = "max_length" if model.config.model_type.startswith("siglip") else "longest"
    options = {"padding": padding, "truncation": True, "max_length": model.config.text_config.max_position_embeddings}

    def read(model: Any, sentences: Sequence[str]) -> Tensor:
        tokens = tokenizer(list(sentences), return_tensors="pt", **options)
        return model.get_text_features(**tokens.to(next(model.parameters()).device)).pooler_output

    return Backbone(Readout(model, read), None, input_cost=1 / 4), tokenizer
