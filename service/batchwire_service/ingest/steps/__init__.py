"""The steps that rows take between a reader and the cache: checking, tokenizing and packing."""
