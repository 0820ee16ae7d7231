"""Packing all shards' manifests into one field of a request. Manifests compress well."""

import hashlib
from collections.abc import Iterable

import pyarrow as pa

_MAX_BYTES = 256 * 2**20


def pack(manifests: Iterable[bytes]) -> bytes:
    """Compresses the manifests into one zstd frame, with a manifest on each line."""
    return bytes(pa.compress(b"\n".join(manifests), "zstd", asbytes=True))


def unpack(packed: bytes) -> list[bytes]:
    lines, size = [], 0
    with pa.CompressedInputStream(pa.BufferReader(packed), "zstd") as stream:
        while block := stream.read(2**20):
            lines.append(block)
            if (size := size + len(block)) > _MAX_BYTES:
                raise ValueError("The manifests are too large.")
    return b"".join(lines).split(b"\n")


def key(packed: bytes) -> bytes:
    """The hash that a Read sends in place of the packed manifests."""
    return hashlib.sha256(packed).digest()
