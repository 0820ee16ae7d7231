"""Why an image cannot be used."""

CUT_SHORT = "it is cut short"
DAMAGED = "it is damaged"


class BadImageError(Exception):
    """An image cannot be used. The text is a lower-case phrase, to follow the name of its row."""
