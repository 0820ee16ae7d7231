"""The server's and the datasets' settings, and loading them."""
