"""The `Table` protocol and its kinds: cached, packed and windowed."""
