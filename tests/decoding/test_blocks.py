"""The memory that a decoder lends."""

import mmap
import random

import numpy as np
import pytest
import torch

from vqa_pipe.pipeline.media.blocks import Blocks, memory_file


@pytest.mark.parametrize("seed", range(5))
def test_an_array_is_never_overwritten_while_something_holds_it(seed):
    chance, held, lent = random.Random(seed), {}, 0
    with memory_file() as file:
        blocks = Blocks(file, 8)
        decoders_side = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    for number in range(250):
        decoders_side[blocks.current], before = number, blocks.current
        view = np.ndarray((2, 4), np.uint8, blocks.take(16), 8)
        held[number] = chance.choice([lambda x: x, lambda x: x[1:], torch.from_numpy])(view)
        lent += blocks.current != before
        del view
        if chance.random() < 0.05:
            held = {key: held[key] for key in chance.sample(list(held), len(held) // 4)}
        assert all((array == key).all() for key, array in held.items())
    assert 50 < lent < 250  # blocks came back to be lent again, and some had to be copied
