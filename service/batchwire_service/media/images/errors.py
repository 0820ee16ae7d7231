"""Why an image cannot be used."""

CUT_SHORT = "it is cut short"
DAMAGED = "it is damaged"


class BadImageError(Exception):
    """The text is a lower-case phrase, to follow the name of the file or row."""
