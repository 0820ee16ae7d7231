"""The `seeds` that a `collate_fn` may ask for: one for each position of each epoch.

They are worked out in the trainer, so any server will do. Users' runs are reproduced from them, so
**no value computed here may ever change**.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import hashing


def wants_seeds(collate: Callable[..., Any]) -> bool:
    """Whether a `collate_fn` has a parameter `seeds` after the batch, with no value yet."""
    # A torch Module takes anything, and passes it on.
    if (torch := sys.modules.get("torch")) and isinstance(collate, torch.nn.Module):
        return wants_seeds(collate.forward)
    inner: Any = collate
    while isinstance(inner := inspect.unwrap(inner), functools.partial):
        if "seeds" in inner.keywords:
            return False
        inner = inner.func
    try:
        # A decorator shows the signature of what it wraps, but may take less.
        inspect.signature(collate, follow_wrapped=False).bind_partial(None, seeds=None)
        signature = inspect.signature(collate)
        named = signature.bind_partial(None, seeds=None).arguments
    except (TypeError, ValueError):  # The second: some built-in functions have no signature.
        return False
    if "seeds" not in named or (found := signature.parameters["seeds"]).kind is found.VAR_KEYWORD:
        return False
    return found.default is found.empty or found.default is None


def seeded(
    collate: Callable[..., Any], seed: int, epoch: int, starts: Iterator[int]
) -> Callable[[pa.RecordBatch], Any]:
    """`collate` with its seeds, for batches whose first positions are `starts`, in turn."""
    key = hashing.keys("collate", seed, epoch)

    def call(batch: pa.RecordBatch) -> Any:
        return collate(batch, seeds=hashing.hash64(key, next(starts) + np.arange(len(batch))))

    return call
