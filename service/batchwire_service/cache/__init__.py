"""Datasets on disk, laid out for random access. docs/reference/architecture.md shows the layout."""
