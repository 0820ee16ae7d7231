"""Preparing a dataset in parts: each a file or a run of small ones, read apart from the others."""
