"""The permutation and the orders built on it. Pure functions, with no I/O."""
