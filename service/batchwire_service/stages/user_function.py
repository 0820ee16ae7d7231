"""Calling a transform, in any process."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from batchwire_service.stages.base import Seeds
from batchwire_service.user_code import columns, functions
from batchwire_service.user_code.values import MisfitError

# What went wrong, in a line and in full.
Failure = tuple[str, str]


@dataclass(frozen=True)
class UserFunction:
    """A `module:function`, which a process imports when it first calls it."""

    name: str

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch | Failure:
        """Failures are returned as text, since the user's exception may not pickle."""
        function = functions.with_augment(self.name, "transform", seeds.augment)
        try:
            result = function(batch, seeds.values)
            result = columns.record_batch(result) if isinstance(result, Mapping) else result
        except MisfitError as error:
            return str(error).removesuffix("."), ""
        except BaseException as error:
            return functions.raised(error), traceback.format_exc()
        if not isinstance(result, pa.RecordBatch):
            kind = type(result).__name__
            return f"returned a {kind}, not a pyarrow.RecordBatch or a dict of arrays", ""
        return result
