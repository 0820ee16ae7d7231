"""The sending side of each transport. Start at `base`."""
