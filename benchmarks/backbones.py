"""Backbones with seeded weights, and a way to compare features. The tests use these too."""

import numpy as np

from vqa_pipe.pipeline.encoders.weights import seeded as seeded

# A real timm architecture of 0.4 M parameters. With seeded weights it makes whole runs quick.
TINY = "test_resnet.r160_in1k"


def cosines(first, second):
    first, second = first.astype(float), second.astype(float)
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
