"""The server's one pool of worker processes. Start at `pool`."""
