"""Iterate over a batchwire server's data as batches of tensors, in a reproducible order."""

from batchwire._collate import Arrays, Tensors
from batchwire._dataset import Dataset
from batchwire._loader import Loader
from batchwire_proto.errors import BatchwireError

__all__ = ["Arrays", "BatchwireError", "Dataset", "Loader", "Tensors"]
