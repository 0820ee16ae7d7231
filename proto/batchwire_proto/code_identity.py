"""The identity of the users' code that makes a dataset's rows, and comparing two of them.

Each `source`, `map` or `transform` without a version has a hash of its text, and a signature for
each of a few rows that it made. Processors round differently, so a signature may differ by chance.
That is why identities are compared, and are not hashed into the fingerprint.

Streamed files have an identity of the same form, since their fingerprint covers only their footers.

Loader states hold the text that `encode` gives.
"""

from collections.abc import Iterable
from typing import NamedTuple

# In place of a setting: the content of streamed files, which their fingerprint does not cover.
FILES = "files"
SIGNATURE_LENGTH = 2
# Up to this share of the signatures may differ by rounding.
_BY_CHANCE = 1 / 4


class CodeIdentity(NamedTuple):
    """Identifies the code that one setting names.

    Attributes:
        setting: `source`, `map` or `transform`.
        scheme: How the text was hashed, which depends on the version of Python.
        rows: The sample rows' signatures, joined. Empty if the rows cannot be compared.
    """

    setting: str
    scheme: str
    text: str
    rows: str


def encode(identities: Iterable[CodeIdentity]) -> str:
    return "+".join(":".join(identity) for identity in identities)


def difference(ours: str, theirs: str) -> str | None:
    """Says how two encoded identities differ, or None. A part that only one has is ignored."""
    if ours == theirs:
        return None
    known = _decode(theirs)
    for setting, own in _decode(ours).items():
        other = known.get(setting, own)
        if own.scheme == other.scheme and own.text != other.text:
            if setting == FILES:
                return "a file has other bytes behind the same size and footer"
            return f"the code of its {setting} is different"
        if are_unlike(own.rows, other.rows):
            return f"its {setting} gives other rows"
    return None


def are_unlike(ours: str, theirs: str) -> bool:
    """Whether two runs of signatures differ by more than rounding explains."""
    starts = range(0, min(len(ours), len(theirs)), SIGNATURE_LENGTH)
    differing = sum(ours[at:][:SIGNATURE_LENGTH] != theirs[at:][:SIGNATURE_LENGTH] for at in starts)
    return differing > _BY_CHANCE * len(starts)


def _decode(text: str) -> dict[str, CodeIdentity]:
    parts = (each.split(":") for each in text.split("+"))
    return {
        each[0]: CodeIdentity(*each) for each in parts if len(each) == len(CodeIdentity._fields)
    }
