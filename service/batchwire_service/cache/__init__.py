"""Datasets on disk, laid out for random access. docs/architecture.md shows the layout."""
