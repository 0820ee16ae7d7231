"""Making one shard's cached rows part of the whole dataset, once it has every shard's manifest."""
