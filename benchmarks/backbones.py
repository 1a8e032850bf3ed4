"""Backbones with seeded weights, and a way to compare features. The tests use these too."""

import numpy as np
import torch

# A real timm architecture of 0.4 M parameters. With seeded weights it makes whole runs quick.
TINY = "test_resnet.r160_in1k"


def seeded(network, seed=0):
    """Random weights and batch-norm statistics under which no block is silent and nothing overflows."""
    torch.manual_seed(seed)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.uniform_(0.8, 1.2).mul_(0.1 if name.endswith("bn3") else 1)
            module.bias.data.normal_(0, 0.05)
            module.running_mean.normal_(0, 0.05)
            module.running_var.uniform_(0.8, 1.2)
    return network.eval()


def cosines(first, second):
    first, second = first.astype(float), second.astype(float)
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
