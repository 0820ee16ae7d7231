"""Why an image, a clip of sound or a video cannot be used."""

CUT_SHORT = "it is cut short"
DAMAGED = "it is damaged"

# Of sound alone.
CONVERT = "convert it, as with `ffmpeg -i FILE clip.flac`"
EMPTY = "it has no samples"
TOO_LONG = "it goes on past the end that its header gives"
UNREADABLE = f"it is damaged, or in a format that libsndfile does not read; {CONVERT}"


class BadMediaError(Exception):
    """A file cannot be used. The text is a lower-case phrase, to follow "cannot be used, as"."""


def unfit(problem: str) -> BadMediaError:
    """The error for an intact image whose values would not survive as one picture of 8 bits."""
    return BadMediaError(
        f"{problem}; save what you want of it as an 8-bit PNG, or leave `image` out and decode "
        "the file's bytes in a `map`"
    )
