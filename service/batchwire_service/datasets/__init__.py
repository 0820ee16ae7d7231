"""A served dataset, the selections that clients make of it, and the catalog of all."""
