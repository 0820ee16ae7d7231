"""From files to cached rows: discovery, splits, merging schemas, column settings, tokenizing."""
