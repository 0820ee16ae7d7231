"""Token files, laid out byte for byte as their writers do. None of those is light to install."""

import struct

import numpy as np

CODES = {"uint8": 1, "int32": 4, "int64": 5, "float64": 6, "uint16": 8, "uint32": 9}


def raw(tokens, dtype="uint16"):
    return np.array(tokens, dtype).tobytes()


def llm_c(tokens, magic=20240520, version=1, dtype="uint16", width=0):
    return raw([magic, version, len(tokens), width] + [0] * 252, "int32") + raw(tokens, dtype)


def lit_gpt(tokens, dtype="uint16"):
    return b"LITPKDS" + struct.pack("<QBQ", 1, CODES[dtype], len(tokens)) + raw(tokens, dtype)


def megatron(prefix, sequences, dtype="int32", bounds="each", modes=b""):
    """`bounds` has the first sequence of each document, and then their count. fairseq has none."""
    lengths = np.array([len(sequence) for sequence in sequences], np.int32)
    places = (lengths.cumsum(dtype=np.int64) - lengths) * np.dtype(dtype).itemsize
    bounds = range(len(lengths) + 1) if bounds == "each" else bounds
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, CODES[dtype], len(lengths))
    header += b"" if bounds is None else struct.pack("<Q", len(bounds))
    body = lengths.tobytes() + places.tobytes() + raw(bounds or [], "int64") + modes
    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefix.with_name(f"{prefix.name}.idx").write_bytes(header + body)
    path = prefix.with_name(f"{prefix.name}.bin")
    path.write_bytes(raw([token for sequence in sequences for token in sequence], dtype))
    return path


def datatrove(path, documents, dtype="uint16"):
    tokens = [token for document in documents for token in document]
    path.write_bytes(raw(tokens, dtype))
    ends = np.cumsum([len(document) for document in documents])
    path.with_suffix(".ds.index").write_bytes(raw(ends, "uint64"))
    metadata = f"gpt2|{np.dtype(dtype).itemsize}\n{len(tokens)}\n{len(tokens)} T"
    path.with_suffix(".ds.metadata").write_text(metadata)
    return path
