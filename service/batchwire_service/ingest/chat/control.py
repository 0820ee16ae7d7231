"""`sanitize_control_tokens` of transformers: a control token that a message spells is plain text.

Such tokens are put between two private characters before the template sees them. The encoder
breaks the rendered text at those characters.
"""

import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

# These are the ones that transformers takes. A template may move or count them.
START, END = "\U000f0000", "\U000f0001"

_PIECE = re.compile(f"[^{START}{END}]+")


class Marker:
    """Marks the control tokens in every text of a JSON value, but not in its keys."""

    def __init__(self, tokens: Iterable[str]) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._token.sub(rf"{START}\g<0>{END}", value.replace(START, "").replace(END, ""))
        if isinstance(value, dict):
            return {key: self(each) for key, each in value.items()}
        return list(map(self, value)) if isinstance(value, list) else value


def has_marks(text: str) -> bool:
    return START in text or END in text


def pieces(text: str, tokens: Container[str]) -> Iterator[tuple[int, str, bool]]:
    """Each run between the marks: its offset, its text, and whether it is a marked token.

    A template that splits a text may leave marks around what is none of `tokens`.
    """
    for found in _PIECE.finditer(text):
        is_enclosed = text.endswith(START, 0, found.start()) and text.startswith(END, found.end())
        yield found.start(), found[0], is_enclosed and found[0] in tokens
