"""The server's life cycle, its console and `local()`."""
