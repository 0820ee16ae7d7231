"""Getting frames from servers: the `Transport` protocol, replicas, scheduling and backoff."""
