"""The project's own hash, from which every order and seed is made, on both sides.

Saved loader states resume into its results, so **no value computed here may ever change**.
"""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from batchwire_proto.nesting import Indices

# 2**64 over the golden ratio. Its multiples spread over the 64-bit numbers as evenly as any can.
GOLDEN = 0x9E3779B97F4A7C15


def keys(purpose: str, *numbers: int) -> bytes:
    """32 key bytes. Any two argument lists give unrelated ones."""
    packed = struct.pack(f"<{len(numbers)}Q", *numbers)
    return hashlib.sha256(f"batchwire/1/{purpose}".encode() + packed).digest()


def hash64(key: bytes, numbers: Indices) -> NDArray[np.uint64]:
    """Output `numbers` of the SplitMix64 sequence that the first 8 bytes of `key` seed."""
    x = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(GOLDEN)
    x += np.frombuffer(key, "<u8", 1)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: NDArray[np.uint64] = x ^ (x >> np.uint64(31))
    return mixed
