"""The `Transport` protocol, its kinds, and the choice among them. Start at `base`."""
