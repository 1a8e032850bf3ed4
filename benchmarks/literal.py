"""Both papers, equation by equation, on zero-padded tensors, with nothing shared or saved.

This is the reference for the tests and the baseline for the benchmark. It borrows a model's
parameters and runs none of its code. Questions are batched, as anyone would write it.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Words:
    ids: Tensor  # [..., M]
    flags: Tensor  # [..., M, 5]
    real: Tensor  # [..., M]


@dataclass
class Padded:
    question: Words  # [B, M]
    options: Words | None  # [B, O, M]
    joined: Words  # [B, O, M]: the question followed by each option
    offered: Tensor  # [B, O]
    frames: Tensor | None  # [B, N, F]
    captions: Words | None  # [B, N, M]
    slots: Tensor  # [B, N]


def pad_words(groups, count, length):
    """Lists of (ids, flags) -> [groups, count, length], or longer if a sentence is."""
    length = max([length, *(len(ids) for group in groups for ids, _ in group)])
    shape = (len(groups), count, length)
    words = Words(torch.zeros(shape).long(), torch.zeros(*shape, 5), torch.zeros(shape).bool())
    for b, group in enumerate(groups):
        for s, (ids, flags) in enumerate(group):
            words.ids[b, s, : len(ids)] = ids
            words.flags[b, s, : len(ids)] = flags
            words.real[b, s, : len(ids)] = True
    return words


def sentences_of(sentences):
    lengths = sentences.words.lengths.tolist()
    return list(zip(sentences.ids.split(lengths), sentences.flags.split(lengths), strict=True))


def grouped(items, counts):
    items = iter(items)
    return [[next(items) for _ in range(count)] for count in counts.tolist()]


def pad(batch, slots=0, words=1):
    """A batch as the papers have it: every question with its own copy of its story."""
    asked = sentences_of(batch.questions)
    question = pad_words([[sentence] for sentence in asked], 1, words)
    question = Words(question.ids[:, 0], question.flags[:, 0], question.real[:, 0])
    count = max(1, batch.choices.longest)
    options, joined = None, [[sentence] for sentence in asked]
    if batch.options is not None:
        offered = grouped(sentences_of(batch.options), batch.choices.lengths)
        options = pad_words(offered, count, words)
        joined = [
            [(torch.cat([q[0], o[0]]), torch.cat([q[1], o[1]])) for o in group] + [q] * missing
            for q, group in zip(asked, offered, strict=True)
            for missing in [count - len(group)]
        ]

    slots = max(slots, batch.slots.longest)
    frames = captions = None
    if batch.frames is not None:
        stories = batch.frames.split(batch.slots.lengths.tolist())
        frames = torch.stack([F.pad(stories[s], (0, 0, 0, slots - len(stories[s]))) for s in batch.story])
    if batch.captions is not None:
        stories = grouped(sentences_of(batch.captions), batch.slots.lengths)
        captions = pad_words([stories[s] for s in batch.story], slots, words)
        captions.flags[..., 3:][captions.real] = batch.matches.float()
    return Padded(
        question,
        options,
        pad_words(joined, count, words),
        torch.arange(count) < batch.choices.lengths[:, None],
        frames,
        captions,
        torch.arange(slots) < batch.slots.lengths[batch.story, None],
    )


def softmax_over(scores, real, dim):
    return scores.masked_fill(~real, -math.inf).softmax(dim)


def look_up(words, ids):
    return F.embedding(ids, torch.cat([words.learned, words.pretrained]))


def frames_of(model, x):
    return (x.frames.to(model.standardize.mean) - model.standardize.mean) * model.standardize.scale


class LiteralMDAM:
    def __init__(self, model, config, dropout=0.0):
        self.model, self.config = model, config
        self.drop = lambda x: F.dropout(x, dropout)
        self.attention = {}

    def conv_max(self, convolutions, x, real):
        """Eq. 2-4, 9-10: max(ReLU(conv(x))) along the last but one axis."""
        rows = (x * real[..., None]).flatten(0, -3).transpose(1, 2)
        outputs = []
        for size, w in enumerate(convolutions.filters, 1):
            kernel = w.weight.view(len(w.weight), size, -1).transpose(1, 2)
            y = F.conv1d(F.pad(rows, (0, size - 1)), kernel, w.bias).relu()
            outputs.append((y * real.flatten(0, -2)[:, None]).max(2).values)
        return torch.cat(outputs, 1).view(*x.shape[:-2], -1)

    def sentence(self, words, flags):
        encoder = self.model.sentences
        i = torch.arange(words.ids.shape[-1]).clamp(max=self.config.positions - 1)
        e = self.drop(look_up(encoder.words, words.ids) + encoder.positions[i])  # Eq. 1
        return self.conv_max(encoder.convolutions, torch.cat([e, flags.to(e)], -1), words.real)

    def layer(self, w, keys, real, question=None):
        h = self.config.heads
        pivots = keys if question is None else question[:, None]
        heads, maps = [], []
        for w_p, w_k in zip(w.pivot.weight.chunk(h), w.key.weight.chunk(h), strict=True):
            x, y = pivots @ w_p.T, keys @ w_k.T
            a = softmax_over(x @ y.mT / math.sqrt(y.shape[-1]), real[:, None], 2)  # Eq. 6
            heads.append(a @ y if question is None else a.mT * y)  # Eq. 5; Section 3.3
            maps.append(a * real[..., None] if question is None else a[:, 0])
        update = torch.cat(heads, 2) @ w.output.weight.T  # Eq. 7
        x = self.norm(w.attention_norm, keys + self.drop(update))
        inner = F.linear(x, w.inner.weight, w.inner.bias).relu()
        ffn = F.linear(inner, w.outer.weight, w.outer.bias)  # Eq. 8
        return self.norm(w.forward_norm, x + self.drop(ffn)), torch.stack(maps, 1)

    @staticmethod
    def norm(w, x):
        return F.layer_norm(x, x.shape[-1:], w.weight, w.bias)

    def dual_attention(self, name, memory, real, q):
        w, depth = self.model.streams[name], self.config.attention_layers
        passes = [(name, w.question_attention, q)]
        if self.config.variant != "no-self-attn":
            passes.insert(0, (f"{name}_self", w.self_attention, None))
        for key, layers, pivot in passes:
            maps = []
            for index in range(depth):
                memory, weights = self.layer(layers[index], memory, real, pivot)
                maps.append(weights)
            self.attention[key] = torch.stack(maps, 1)
        return self.conv_max(w.aggregate, memory, real)

    def residual(self, blocks, q, x, depth):
        """Eq. 12 as printed: a sum of products, not a recurrence."""

        def shortcuts(h, first):
            for n in range(first, depth):
                h = h @ blocks[n].shortcut.weight.T
            return h

        total = shortcuts(q, 0)
        for level in range(depth):
            w, h = blocks[level], self.residual(blocks, q, x, level)
            seen = torch.tanh(torch.tanh(x @ w.first.weight.T) @ w.second.weight.T)
            total = total + shortcuts(torch.tanh(h @ w.gate.weight.T) * seen, level + 1)  # Eq. 13
        return total

    def __call__(self, x):
        model, variant, depth = self.model, self.config.variant, self.config.fusion_layers
        memories, flags = {}, x.question.flags.clone()
        if variant not in ("caption-only", "blind"):
            memories["frames"] = frames_of(model, x)
            if self.config.frame_width:
                w = model.narrow
                memories["frames"] = F.linear(memories["frames"], w.weight, w.bias)
        if variant in ("frame-only", "blind"):
            flags[..., 3:] = 0
        else:
            memories["captions"] = self.sentence(x.captions, x.captions.flags)  # Eq. 2
        q = self.sentence(x.question, flags)  # Eq. 3
        answers = self.sentence(x.options, x.options.flags)  # Eq. 4

        if variant == "early-fusion":
            fused = self.residual(model.early_fusion, memories["captions"], memories["frames"], depth)
            o = self.dual_attention("fused", fused, x.slots, q)
        else:
            parts = [q] if variant == "blind" else []
            for name, memory in memories.items():
                v = self.dual_attention(name, memory, x.slots, q)
                multiply = variant == "mul-fusion"
                parts.append(q * v if multiply else self.residual(model.fusion[name], q, v, depth))
            o = torch.tanh(self.drop(torch.cat(parts, 1)) @ model.output.weight.T)  # Eq. 11

        tile = o[:, None].expand_as(answers)
        o_a = torch.cat([tile * answers, tile + answers], 2)  # Eq. 14
        z = (o_a @ model.score.weight.T + model.score.bias)[..., 0]  # Eq. 15, before its softmax
        return z.masked_fill(~x.offered, -math.inf)


class LiteralSTA:
    def __init__(self, model, config, dropout=0.0):
        self.model, self.config = model, config
        self.drop = lambda x: F.dropout(x, dropout)
        self.attention = {}

    @staticmethod
    def linear(layer, x):
        """Weight normalisation: w = g v / |v|."""
        g, v = layer.parametrizations.weight.original0, layer.parametrizations.weight.original1
        return F.linear(x, g * v / v.norm(dim=1, keepdim=True), layer.bias)

    @staticmethod
    def lstm(layer, x):
        return torch.nn.LSTM.forward(layer, x.transpose(0, 1))[0].transpose(0, 1)

    def two_streams(self, ve, e, words):
        """Eq. 10-16 for clips of one length."""
        model, length, count = self.model, ve.shape[1], self.config.segments
        edges = [math.ceil(i * length / count) for i in range(count + 1)]
        projected = self.linear(model.project_text, e)
        v_sum = e_sum = 0
        on_frames, on_words = [], []
        for ve_i in ve.tensor_split(edges[1:-1], 1):  # Eq. 3
            a = self.linear(model.project_video, ve_i) @ projected.mT  # Eq. 10
            c = a.masked_fill(~words[:, None], -math.inf).max(2).values.softmax(1)  # Eq. 11
            v_sum = v_sum + (c[..., None] * ve_i).sum(1)  # Eq. 12, 15
            b = softmax_over(a, words[:, None], 2)  # Eq. 13
            e_sum = e_sum + (b @ e).sum(1)  # Eq. 14, 16
            on_frames.append(c)
            on_words.append(b)
        return v_sum, e_sum, torch.cat(on_frames, 1), torch.cat(on_words, 1)

    def answer(self, x, option):
        """The whole network on one text: Q' = [Q, O] of Eq. 6, or the question alone."""
        model, words = self.model, x.joined.real[:, option]
        vectors = self.drop(look_up(model.words, x.joined.ids[:, option]))  # Eq. 4, 7
        e = self.lstm(model.text_lstm, vectors)  # Eq. 5, 8
        text, h = e[torch.arange(len(e)), words.sum(1) - 1], 1
        if self.config.variant != "blind":
            ve = self.lstm(model.video_lstm, frames_of(model, x))  # Eq. 2
            video, attended = torch.zeros_like(text), torch.zeros_like(text)
            lengths = x.slots.sum(1).cpu()
            for length in lengths.unique().tolist():
                rows = (lengths == length).nonzero()[:, 0]
                streams = self.two_streams(ve[rows, :length], e[rows], words[rows])
                video[rows], attended[rows] = streams[:2]
                self.attention[option, length] = (rows, *streams[2:])
            text = attended if self.config.variant == "full" else text
            h = self.linear(model.fuse_video, self.drop(video)).relu()
        h = h * self.linear(model.fuse_text, self.drop(text)).relu()  # Eq. 17
        return self.linear(model.decoder, self.drop(h))  # Eq. 18-20

    def __call__(self, x):
        if self.config.decoder != "choice":
            return self.answer(x, 0)
        scores = torch.cat([self.answer(x, option) for option in range(x.offered.shape[1])], 1)
        return scores.masked_fill(~x.offered, -math.inf)
