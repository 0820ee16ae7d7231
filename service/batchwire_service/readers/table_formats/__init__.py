"""Table formats, whose metadata says which rows each version holds. One module reads each."""
