"""The server: its order, cache, stages, routes and commands."""
