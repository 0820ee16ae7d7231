"""A loader in the form in which a Trainer iterates it, for training and for evaluation."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import find_batch_size, recursively_apply

from batchwire._loader.loader import Loader
from batchwire._trainers.losses import MeanLoss
from batchwire_proto.tokens import BOUNDS


class LoaderBatches:
    """A loader without its `set_epoch`.

    The Trainer derives the epoch from its step count, which is wrong once the global batch has
    changed. The loader's own count never loses or repeats a row.

    Older Trainers update the weights after a short last accumulation only once they have counted
    an epoch's length in batches. They count a resumed epoch from zero, so they must be told how
    many are left, or those gradients go into the next epoch or are dropped.

    Attributes:
        left: The length, at the moment when a Trainer before 5.3 asks for that of its first epoch.
    """

    def __init__(self, loader: Loader, prepare: Callable[[Any], Any]) -> None:
        self.loader = loader
        self._prepare = prepare
        self.dataset = loader.dataset
        self.left: int | None = None

    def __len__(self) -> int:
        return len(self.loader) if self.left is None else self.left

    def __iter__(self) -> Iterator[Any]:
        return map(self._prepare, self.loader)


class Evaluation(LoaderBatches):
    """One pass over epoch 0.

    Attributes:
        loss: Under `max_tokens`, takes the place of the Trainer's mean over rows.
    """

    def __init__(self, loader: Loader, trainer: Any) -> None:
        super().__init__(loader, trainer._adapted)
        self.at_last_step = False
        self.loss = MeanLoss(trainer) if loader.max_tokens else None
        self._accelerator = trainer.accelerator
        # This process's rows in this step, and whether they are flattened into one sequence.
        self._rows, self._flattened = 0, False
        self._shares: list[tuple[int, int]] = []

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(0, step=0)
        last = len(self)
        for step, batch in enumerate(super().__iter__(), 1):
            self._flattened = isinstance(batch, Mapping) and BOUNDS[0] in batch
            rows = self.loader._turn.rows if self._flattened else find_batch_size(_tensors(batch))
            self._rows = 0 if self.loader.repeated else rows
            self._shares = self._share_out(self._rows)
            self.at_last_step = step == last
            yield batch

    def gather(self, data: Any) -> Any:
        """All ranks' rows of this step, in order. Accelerate's own needs batches of one size."""

        def join(tensor: torch.Tensor) -> torch.Tensor:
            shares = self._share_out(self._entries(tensor)) if self._flattened else self._shares
            width = max(rows for _, rows in shares)
            # Only a batch's loss, which comes once for each GPU, has fewer entries than rows.
            is_loss = tensor.dim() < 2 and tensor.numel() < max(2, self._rows)
            tensor = tensor.flatten()[:1].expand(width) if is_loss else tensor[:width]
            padding = tensor.new_zeros((width - len(tensor), *tensor.shape[1:]))
            parts = self._accelerator.gather(torch.cat([tensor, padding])).split(width)
            return torch.cat([parts[process][:rows] for process, rows in shares])

        return recursively_apply(join, data)

    def _entries(self, tensor: torch.Tensor) -> int:
        """The entries of a flattened batch's output: a loss for each row, or one sequence."""
        is_loss = tensor.shape in ((), (1,))
        return self._rows if is_loss or not self._rows else len(tensor)

    def _share_out(self, count: int) -> list[tuple[int, int]]:
        """For each of the loader's ranks, the first process that has it, and its `count`."""
        rank = self.loader._resolved_ranks()[0]
        mine = torch.tensor([[rank, count]], device=self._accelerator.device)
        shares: dict[int, tuple[int, int]] = {}
        for process, (share, theirs) in enumerate(self._accelerator.gather(mine).tolist()):
            shares.setdefault(share, (process, theirs))
        return [shares[share] for share in sorted(shares)]


def _tensors(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    recursively_apply(found.append, batch)
    return [tensor for tensor in found if tensor.dim()]
