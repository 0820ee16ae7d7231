"""Iterate over a batchwire server's data as batches of tensors, in a reproducible order."""

from batchwire._convert.collate import Arrays, Tensors
from batchwire._core.memory_stats import memory_stats
from batchwire._data.dataset import Dataset
from batchwire._data.mixture import Mixture
from batchwire._device.send import send_to_device
from batchwire._loader.loader import Loader
from batchwire._loader.out_of_memory import find_executable_batch_size
from batchwire_proto.errors import BatchwireError

__all__ = [
    "Arrays",
    "BatchwireError",
    "Dataset",
    "Loader",
    "Mixture",
    "Tensors",
    "find_executable_batch_size",
    "memory_stats",
    "send_to_device",
]
