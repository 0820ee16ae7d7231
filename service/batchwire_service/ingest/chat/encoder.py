"""Tokenizing texts, and finding the tokens that overlap some spans of each.

The tokenizer takes a third longer if it must tell where its tokens are. Most tokenizers of language
models lose nothing, so that a text's tokens spell it, and their lengths give their places. That is
checked for each text, and any other is tokenized again with offsets.
"""

import functools
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.chat import control
from batchwire_service.ingest.chat.messages import ChatError, Span

# A byte-level vocabulary writes these bytes as characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenized(NamedTuple):
    """Some texts, and the tokenizer's result for each."""

    texts: Sequence[str]
    encodings: list[Any]
    has_offsets: bool


class TokenizedText(NamedTuple):
    """A text's tokens, and the runs of them that overlap its spans."""

    tokens: Array
    spans: list[Span]


class TextEncoder:
    """Tokenizes batches of texts, adding no special tokens."""

    def __init__(self, backend: Any, column: str) -> None:
        self._backend, self._column = backend, column
        self._spellings = _spellings(backend)
        self._added = {token.content for token in backend.get_added_tokens_decoder().values()}
        # Whether to try without offsets. Lengths cannot give offsets that are trimmed of spaces.
        self._is_spelled = '"trim_offsets": true' not in _described(backend.post_processor)

    def tokenize(self, texts: Sequence[str]) -> Tokenized:
        """Runs the tokenizer, which frees the GIL, so this may be called on another thread."""
        if self._is_spelled:
            return Tokenized(texts, self._encoded(self._backend.encode_batch_fast, texts), False)
        return Tokenized(texts, self._encoded(self._backend.encode_batch, texts), True)

    def locate(self, batch: Tokenized, spans: Sequence[Sequence[Span]]) -> list[TokenizedText]:
        """Finds the tokens that overlap the `spans` of each text."""
        found = {} if batch.has_offsets else self._by_spelling(batch, spans)
        rest = [index for index in range(len(spans)) if index not in found]
        encodings = batch.encodings
        if not batch.has_offsets:
            self._is_spelled = 2 * len(rest) <= len(spans)
            again = [batch.texts[index] for index in rest]
            encodings = self._encoded(self._backend.encode_batch, again) if again else []
        for index, encoding in zip(rest, encodings, strict=True):
            runs = [_by_offsets(encoding, span) for span in spans[index]]
            found[index] = TokenizedText(np.array(encoding.ids, np.int32), runs)
        return [found[index] for index in range(len(spans))]

    def encode_marked(self, text: str, spans: Sequence[Span]) -> TokenizedText:
        """Tokenizes a text piece by piece, with its marked control tokens as plain text."""
        tokens, places = list[int](), list[Span]()
        newline = self._piece("\n", False)[0]
        for start, piece, is_marked in control.pieces(text, self._added):
            # After a newline, SentencePiece adds no space. transformers does the same.
            ids, offsets = self._piece("\n" + piece, is_marked)
            if start and ids[: len(newline)] == newline:
                ids, offsets, start = ids[len(newline) :], offsets[len(newline) :], start - 1
            else:
                ids, offsets = self._piece(piece, is_marked)
            if is_marked and self._backend.token_to_id(piece) in ids:
                raise ChatError(
                    f"a message has the control token {piece!r}, which the tokenizer cannot write "
                    "as plain text, as `sanitize_control_tokens` asks"
                )
            tokens += ids
            places += [(start + low, start + high) for low, high in offsets]
        starts, ends = [low for low, _ in places], [high for _, high in places]
        runs = [(bisect_right(ends, low), bisect_left(starts, high)) for low, high in spans]
        return TokenizedText(np.array(tokens, np.int32), runs)

    def _piece(self, text: str, is_plain: bool) -> tuple[list[int], list[Span]]:
        """A text's tokens and their offsets. With `is_plain`, no added token is matched."""
        backend = self._backend
        if not is_plain:
            [encoding] = self._encoded(backend.encode_batch, [text])
            return encoding.ids, encoding.offsets
        normal = backend.normalizer.normalize_str(text) if backend.normalizer else text
        words = [(normal, None)]
        if backend.pre_tokenizer:
            words = backend.pre_tokenizer.pre_tokenize_str(normal)
        ids = [token.id for word, _ in words for token in backend.model.tokenize(word)]
        return ids, [(int(text.startswith("\n")), len(text))] * len(ids)

    def _encoded(self, encode: Callable[..., list[Any]], texts: Sequence[str]) -> list[Any]:
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:  # The library raises plain exceptions.
            raise DataError(f"The tokenizer failed on {self._column!r}: {error}.") from error

    def _by_spelling(
        self, batch: Tokenized, spans: Sequence[Sequence[Span]]
    ) -> dict[int, TokenizedText]:
        ids = [encoding.ids for encoding in batch.encodings]
        bounds = [0, *accumulate(map(len, ids))]
        tokens = np.fromiter(chain.from_iterable(ids), np.int32, bounds[-1])
        if not len(tokens):
            return {}
        _, offsets, data = self._spellings.take(tokens).buffers()
        # Of each token in `spelled`. A view gives Python's integers, which are quick to search.
        starts, spelled = memoryview(offsets).cast("B").cast("q"), data.to_pybytes()
        found = {}
        for index, (low, high) in enumerate(pairwise(bounds)):
            text, base = batch.texts[index], starts[low]
            if spelled[base : starts[high]] == text.encode():
                runs = [
                    (
                        bisect_right(starts, base + start, low, high + 1) - 1 - low,
                        bisect_left(starts, base + end, low, high) - low,
                    )
                    for start, end in _in_bytes(text, spans[index])
                ]
                found[index] = TokenizedText(tokens[low:high], runs)
        return found


def _described(part: Any) -> str:
    return json.dumps(json.loads(part.__getstate__())) if part is not None else ""


# Every part of a dataset has an encoder of its own.
@functools.lru_cache(1)
def _spellings(backend: Any) -> pa.Array:
    """The bytes that each token is likely to stand for."""
    vocabulary = backend.get_vocab()
    is_byte_level = '"ByteLevel"' in _described(backend.pre_tokenizer)
    spellings = [b""] * (max(vocabulary.values(), default=0) + 1)
    for token, index in vocabulary.items():
        if is_byte_level:
            spellings[index] = token.translate(_BYTE_OF).encode("latin-1", "replace")
        elif byte := _FALLBACK_BYTE.fullmatch(token):
            spellings[index] = bytes.fromhex(byte[1])
        else:
            spellings[index] = token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
    for index, token in backend.get_added_tokens_decoder().items():
        spellings[index] = token.content.encode()
    return pa.array(spellings, pa.large_binary())


def _in_bytes(text: str, spans: Sequence[Span]) -> Sequence[Span]:
    """Spans of characters, as spans of the text's UTF-8 bytes."""
    if text.isascii():
        return spans
    places = sorted({0, *chain.from_iterable(spans)})
    sizes = (len(text[start:end].encode()) for start, end in pairwise(places))
    offsets = dict(zip(places, accumulate(sizes, initial=0), strict=True))
    return [(offsets[start], offsets[end]) for start, end in spans]


def _by_offsets(encoding: Any, span: Span) -> Span:
    """The tokens that overlap a span, by a search, since it is slow to list all offsets."""
    indices, chars = range(len(encoding)), encoding.token_to_chars
    first = bisect_right(indices, span[0], key=lambda index: chars(index)[1])
    return first, bisect_left(indices, span[1], first, key=lambda index: chars(index)[0])
