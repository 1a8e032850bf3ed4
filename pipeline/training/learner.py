"""One step of learning, in the hardware's arithmetic."""

import numpy as np
import torch
from torch import Tensor, nn

from vqa_pipe.models.batch import Batch
from vqa_pipe.models.spec import Recipe
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.losses import LOSSES


class Learner:
    def __init__(self, model: nn.Module, recipe: Recipe, hardware: Hardware) -> None:
        self.model, self.recipe, self.hardware = model.to(hardware.device), recipe, hardware
        self.optimizer, self.scaler = self._new_optimizer(), hardware.scaler()

    def _new_optimizer(self) -> torch.optim.Optimizer:
        groups = [{"params": list(self.model.parameters())}]  # a model that learns nothing has none
        if self.recipe.optimizer == "adam":
            return torch.optim.Adam(groups, fused=True)
        return torch.optim.Adamax(groups, foreach=True)  # torch has no fused Adamax

    def step(self, batch: Batch, targets: np.ndarray, loss_name: str) -> Tensor:
        """Learn from one batch. Returns its loss, which stays on the device."""
        with self.hardware.quick_fp32(self.recipe) if self.hardware.precision == "fp32" else self.hardware.autocast():
            scores = self.model(batch).scores
        loss = LOSSES[loss_name](scores.float(), batch.choices.send(torch.from_numpy(targets)))
        self.scaler.scale(loss).backward()
        if self.recipe.clip:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()
