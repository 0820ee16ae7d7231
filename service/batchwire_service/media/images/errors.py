"""Why an image cannot be used."""

CUT_SHORT = "it is cut short"
DAMAGED = "it is damaged"


class BadImageError(Exception):
    """An image cannot be used. The text is a lower-case phrase, to follow the name of its row."""


def unfit(problem: str) -> BadImageError:
    """The error for a sound image whose values would not survive as one picture of 8 bits."""
    return BadImageError(
        f"{problem}; save what you want of it as an 8-bit PNG, or leave `image` out and decode "
        "the file's bytes in a `map`"
    )
