"""What is done once to each chunk of rows, between reading it and caching it."""
