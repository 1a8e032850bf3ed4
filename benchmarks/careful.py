"""Both models as a careful engineer would write them in plain PyTorch: the main baseline for training.

Batches are padded to their own longest, heads and options are batched, and STA's video LSTM runs once for a question.
"""

import math

import torch
import torch.nn.functional as F

from benchmarks.literal import LiteralMDAM, LiteralSTA, frames_of, look_up, softmax_over


class CarefulMDAM(LiteralMDAM):
    def layer(self, w, keys, real, question=None):
        def heads(linear, x):
            return linear(x).unflatten(2, (self.config.heads, -1)).transpose(1, 2)

        x, y = heads(w.pivot, keys if question is None else question[:, None]), heads(w.key, keys)
        a = softmax_over(x @ y.mT / math.sqrt(y.shape[-1]), real[:, None, None], 3)
        update = w.output((a @ y if question is None else a.mT * y).transpose(1, 2).flatten(2))
        x = w.attention_norm(keys + self.drop(update))
        return w.forward_norm(x + self.drop(w.outer(F.relu(w.inner(x))))), a


class CarefulSTA(LiteralSTA):
    """For multiple choice on clips of one length that the segments divide, as TGIF-QA's 36 steps are."""

    def __call__(self, x):
        model, words = self.model, x.joined.real
        vectors = self.drop(look_up(model.words, x.joined.ids))
        e = self.lstm(model.text_lstm, vectors.flatten(0, 1)).unflatten(0, words.shape[:2])
        ve = self.lstm(model.video_lstm, frames_of(model, x))
        a = torch.einsum("btd,bomd->botm", model.project_video(ve), model.project_text(e))
        a = a.masked_fill(~words[:, :, None], -math.inf)
        c = a.amax(3).unflatten(2, (self.config.segments, -1)).softmax(3).flatten(2)
        video, text = c @ ve, torch.einsum("bom,bomd->bod", a.softmax(3).sum(2), e)
        h = model.fuse_video(self.drop(video)).relu() * model.fuse_text(self.drop(text)).relu()
        return model.decoder(self.drop(h))[..., 0].masked_fill(~x.offered, -math.inf)
