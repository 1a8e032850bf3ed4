"""Beam search with Whisper's decoder, in which a passage's beams share its sound.

transformers' `generate` copies the sound's keys and values for every beam, and copies them again at every step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

BEAMS = 5  # as in Whisper's own program, and in transformers' pipeline


class Decoding:
    """The decoder's state for some passages. Its rows are each passage's beams in turn; at first there is one."""

    def __init__(self, decoder: Any, vocabulary: torch.nn.Module, states: Tensor) -> None:
        self._decoder, self._vocabulary, self._position = decoder, vocabulary, 0
        self._sound = [_keys_and_values(layer.encoder_attn, states) for layer in decoder.layers]
        self._words = [each[:, :, :, :0] for each in self._sound]

    def scores(self, tokens: Tensor) -> Tensor:
        """[rows, vocabulary]: the logits of what follows `tokens`, which are the rows' whole sequences so far."""
        for column in tokens.to(self._sound[0].device).T[self._position :]:
            x = (self._decoder.embed_tokens(column) + self._decoder.embed_positions.weight[self._position])[:, None]
            for number, layer in enumerate(self._decoder.layers):
                normed = layer.self_attn_layer_norm(x)
                self._words[number] = torch.cat([self._words[number], _keys_and_values(layer.self_attn, normed)], 3)
                x = x + _attend(layer.self_attn, normed, self._words[number])
                by_passage = layer.encoder_attn_layer_norm(x).view(self._sound[number].shape[1], -1, x.shape[2])
                x = x + _attend(layer.encoder_attn, by_passage, self._sound[number]).view_as(x)
                x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
            self._position += 1
        return self._vocabulary(self._decoder.layer_norm(x[:, 0])).cpu()

    def keep(self, passages: list[int], rows: Tensor) -> None:
        """Go on with these passages alone, and with these rows as their beams."""
        self._words = [each.index_select(1, rows.to(each.device)) for each in self._words]
        if len(passages) < self._sound[0].shape[1]:
            self._sound = [each[:, passages] for each in self._sound]


def _heads(attention: Any, x: Tensor) -> Tensor:
    return x.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)


def _keys_and_values(attention: Any, x: Tensor) -> Tensor:
    """[2, batch, heads, positions, width]."""
    return torch.stack([_heads(attention, attention.k_proj(x)), _heads(attention, attention.v_proj(x))])


def _attend(attention: Any, x: Tensor, keys_and_values: Tensor) -> Tensor:
    mixed = scaled_dot_product_attention(_heads(attention, attention.q_proj(x)), *keys_and_values)
    return attention.out_proj(mixed.transpose(1, 2).flatten(2))


def beam_search(
    decoding: Decoding, prompts: Tensor, rules: Callable[[Tensor, Tensor], Tensor], end: int, limits: list[int]
) -> list[list[int]]:
    """For each passage, the tokens after its prompt that have the best mean log-probability, without the `end`.

    `rules` is given the rows' tokens and logits, and forbids some. `limits` has each passage's most tokens.
    """
    tokens, totals, passages = prompts, torch.zeros(len(prompts), 1), list(range(len(prompts)))
    best: list[tuple[float, list[int]]] = [(-torch.inf, [])] * len(prompts)
    while passages:
        gains, choices = rules(tokens, decoding.scores(tokens)).log_softmax(1).topk(BEAMS + 1)
        length, beams = tokens.shape[1] - prompts.shape[1] + 1, len(tokens) // len(passages)
        ranked, places = (totals + gains).view(len(passages), -1).sort(descending=True)
        going, extended = [], []
        for number, passage in enumerate(passages):
            own: list[tuple[float, int, int]] = []
            for total, place in zip(ranked[number].tolist(), places[number].tolist(), strict=True):
                row, token = number * beams + place // (BEAMS + 1), int(choices.view(len(passages), -1)[number, place])
                if token == end or length >= limits[passage]:
                    best[passage] = max(best[passage], (total / length, tokens[row, prompts.shape[1] :].tolist()))
                elif len(own := [*own, (total, row, token)]) == BEAMS:
                    break
            if own and own[0][0] / length > best[passage][0]:
                going.append(number)
                extended += own
        if passages := [passages[number] for number in going]:
            totals, rows, added = map(torch.tensor, zip(*extended, strict=True))
            decoding.keep(going, rows)
            tokens, totals = torch.cat([tokens[rows], added[:, None]], 1), totals[:, None]
    return [found for _, found in best]
