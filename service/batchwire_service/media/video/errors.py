"""The error for a video that cannot be used."""


class BadVideoError(Exception):
    """Says why a video cannot be used, in words that follow "as"."""
