"""Why a clip cannot be used."""

CONVERT = "convert it, as with `ffmpeg -i FILE clip.flac`"
CUT_SHORT = "it is cut short"
DAMAGED = "it is damaged"
EMPTY = "it has no samples"
TOO_LONG = "it goes on past the end that its header gives"
UNREADABLE = f"it is damaged, or in a format that libsndfile does not read; {CONVERT}"


class BadClipError(Exception):
    """A clip cannot be used. The text is a lower-case phrase, to follow the name of its row."""
