"""Prepared rows on disk, laid out for random access."""
