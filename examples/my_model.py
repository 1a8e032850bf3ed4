"""A small model of your own. Train it with `vqa-pipe train --model examples/my_model.py:Net`."""

import torch
from torch import nn


class Net(nn.Module):
    """It attends to the frames that suit the question and the option, and scores each option on its own."""

    def __init__(self, shapes):
        super().__init__()
        width = shapes.width
        self.words = nn.Embedding(shapes.vocabulary, width, padding_idx=0)
        self.see = nn.Sequential(nn.LayerNorm(shapes.features), nn.Linear(shapes.features, width))
        self.answer = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, shapes.outputs))

    def read(self, ids):
        """The mean of a sentence's word vectors. Id 0 is padding."""
        return self.words(ids).sum(-2) / (ids > 0).sum(-1, keepdim=True).clamp(min=1)

    def forward(self, batch):
        text = self.read(batch.question_ids)[:, None]  # [questions, 1, width]
        if batch.option_ids is not None:
            text = text + self.read(batch.option_ids)  # [questions, options, width]
        frames = self.see(batch.frames)  # [questions, slots, width]
        seen = nn.functional.scaled_dot_product_attention(text, frames, frames, batch.frames_mask[:, None])
        return self.answer(torch.cat([text, text * seen], -1)).flatten(1)
