"""Giving a loader the share of the data that a Trainer expects this process to read.

Processes that hold parts of one model, or of one sequence, need the same rows. With different ones
they give no error, and add up activations of unrelated rows.
"""

import warnings
from typing import Any

import torch

from batchwire._core import ranks
from batchwire._loader.loader import Loader
from batchwire_proto.errors import OptionError
from batchwire_proto.tokens import IGNORED, LABELS


def follow_layout(loader: Loader, trainer: Any, *, training: bool) -> None:
    """Makes the Trainer's data-parallel rank and size the loader's defaults, and checks its own."""
    if training:
        _refuse_ulysses(trainer)
    loader._layout = expected = data_parallel(trainer)
    rank, world_size = found = loader._resolved_ranks()
    if loader._sampler:
        rank, world_size = loader._sampler.ranks(found)
    # Evaluation counts a row once even if every process reads it.
    if (rank, world_size) == expected or (world_size == 1 and not training):
        return
    difference = (
        f"This Loader has rank={rank} and world_size={world_size}, but the Trainer's "
        f"data-parallel rank is {expected[0]} of {expected[1]}"
    )
    remedy = "Leave rank and world_size out, and the Loader takes the Trainer's."
    if (sharing := trainer.args.world_size // expected[1]) > 1:
        raise OptionError(
            f"{difference}, since {sharing} processes work on each batch together. {remedy}"
        )
    # It may be meant: each process can have a dataset of its own, or a job read a part of one.
    warnings.warn(f"{difference}, so rows may be repeated or left out. {remedy}", stacklevel=3)


def data_parallel(trainer: Any) -> tuple[int, int]:
    """This process's rank among those that read different rows, and their number."""
    model, args = trainer.model, trainer.args
    size = ranks.group_size(trainer.accelerator.state, getattr(model, "tp_size", None) or 1)
    # The stages of a pipeline are the first dimension of transformers' mesh.
    loaded_with = getattr(getattr(model, "config", None), "distributed_config", None)
    in_stage = max(1, args.world_size // (getattr(loaded_with, "pp_size", None) or 1))
    return args.process_index % in_stage // size, max(1, in_stage // size)


def label_counting(trainer: Any) -> dict[str, Any]:
    """The method to replace, if any, so that a batch's loss is its mean on each process.

    The Trainer divides its count of labels by the number of processes that share a batch, even if
    it has not added up their counts. Which ones it means depends on the version, so it is asked.
    """
    name, labels = "_get_num_items_in_batch", trainer.args.world_size
    if labels == 1 or (count := getattr(trainer, name, None)) is None:
        return {}
    # A causal model does not count a row's first label.
    counted = count([{LABELS: torch.tensor([[IGNORED] + [0] * labels])}], "cpu")
    if counted is None or (divisor := round(labels / float(counted))) == 1:
        return {}
    return {name: lambda batches, device: count(batches * divisor, device)}


def _refuse_ulysses(trainer: Any) -> None:
    """Refuses Ulysses, which takes `sp_size` batches at once and queues all but one."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    if (size := getattr(config, "sp_size", 1)) > 1:
        raise OptionError(
            f"The Trainer cannot train from a Loader with sp_size={size}: DeepSpeed's Ulysses "
            "holds batches back, and a resumed run would lose their rows. Split sequences with "
            "cp_size instead, or write the loop with Accelerate."
        )
