"""The `Stage` protocol, its kinds, and the workers that run users' code."""
