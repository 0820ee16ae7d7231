"""Weighting a Trainer's losses by the labels in each batch, which vary under `max_tokens`.

A batch of many short rows and one of a few long ones would otherwise count alike in training, and
by their rows in evaluation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from batchwire_proto.tokens import IGNORED, LABELS


def label_count(trainer: Any, batch: Any) -> int | None:
    """How many labels of a batch its loss is the mean of. None if it has no labels."""
    labels = batch.get(LABELS) if isinstance(batch, Mapping) else None
    if not isinstance(labels, torch.Tensor) or not labels.dim():
        return None
    if labels.dim() > 1 and trainer._model_inputs.predicts_next_token():
        labels = labels[..., 1:]
    return int((labels != IGNORED).sum())


def step_weights(trainer: Any, batches: Sequence[Any]) -> list[float]:
    """The factor for the loss of each batch of one update, so that all labels count alike."""
    counts = [trainer._loss_terms(batch) for batch in batches]
    if not counts or None in counts:
        return []
    own = torch.tensor(counts, dtype=torch.float32, device=trainer.accelerator.device)
    weights: list[float] = (own / trainer.accelerator.gather(own).mean().clamp(min=1)).tolist()
    return weights


class MeanLoss:
    """The mean loss of all labels of an evaluation, over all processes."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._total, self._labels = trainer, 0.0, 0

    def add(self, loss: torch.Tensor | None, labels: int | None) -> None:
        if loss is not None and labels:
            self._total, self._labels = self._total + float(loss) * labels, self._labels + labels

    def result(self) -> float | None:
        accelerator = self._trainer.accelerator
        sums = torch.tensor([[self._total, self._labels]], device=accelerator.device)
        total, labels = accelerator.gather(sums).sum(0).tolist()
        return float(total / labels) if labels else None
