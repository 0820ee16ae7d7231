"""The errors that both sides raise.

BatchwireError       the only public one
`-- OptionError      an argument or setting is wrong; also a ValueError
"""

import difflib
from collections.abc import Iterable

_MAX_NAMES_SHOWN = 20


class BatchwireError(Exception):
    """The root of every error that batchwire raises."""


class OptionError(BatchwireError, ValueError):
    """An argument or setting is wrong."""


def choices(wrong: str, known: Iterable[str]) -> str:
    """The sentence that follows "there is no such name": the nearest name, and the rest."""
    names = list(known)
    shown = ", ".join(map(repr, names[:_MAX_NAMES_SHOWN])) or "nothing"
    if len(names) > _MAX_NAMES_SHOWN:
        shown += f" and {len(names) - _MAX_NAMES_SHOWN} more"
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Choose from {shown}."
