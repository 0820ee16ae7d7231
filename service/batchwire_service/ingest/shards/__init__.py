"""Preparing one shard's part of a dataset: which files those are, and what it learns of them."""
